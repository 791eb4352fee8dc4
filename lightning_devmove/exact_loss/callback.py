"""The callback that gives any module one big batch's gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ..tasks.count import Count
from ..trainer.adapter import loops
from ..trainer.adapter.namespaces import Callback, is_users
from ..trainer.multitask_mixin import MultiTaskMixin
from ..trainer.origins import Origins
from ..trainer.pipeline import Pipeline, Settings
from ..trainer.task_run import GATHERING_BESIDE_EXACT_LOSS
from ..trainer.unsupported import refuse_unsupported
from .evaluation import Evaluation
from .report import ExactLossReport
from .step_count import StepCount
from .training import Training

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_MEMBER = "exact_loss"


class ExactLoss(Callback):
    """A callback that gives a module whose step returns one loss the gradient of one big batch.

    Lightning averages the means of an optimizer step's batches, so a label in a batch with few
    weighs more than one in a batch with many. With this callback all weigh the same, over
    accumulation, ranks and a short last step. It logs `train/exact_loss`, and `val/exact_loss` and
    `test/exact_loss` where those steps return their loss.

    Args:
        count: What the loss is a mean over. The path of labels counts those that are not missing,
            or the True ones of a bool tensor. It may also be the path of one number, a function of
            the batch, or None for the batch's rows. A "sample_size" in the dict that a step
            returns replaces it.
        reduction: "mean", or "sum" if the step returns a sum that is yet to be divided.
        shift: How many leading positions of the labels' dimension 1 are not counted.
        ignore_index: A value that marks a missing label, as NaN always does.

    Example:
        >>> import lightning as L, torch
        >>> from lightning_devmove import ExactLoss
        >>> class Mean(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.guess = torch.nn.Parameter(torch.zeros(()))
        ...     def training_step(self, batch):
        ...         return (self.guess - batch["y"]).square().mean()
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.5)
        >>> batches = [{"y": torch.tensor([8.0])}, {"y": torch.tensor([0.0, 0.0, 0.0])}]
        >>> model, loader = Mean(), torch.utils.data.DataLoader(batches, batch_size=None)
        >>> options = {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
        >>> trainer = L.Trainer(accumulate_grad_batches=2, callbacks=[ExactLoss("y")], **options)
        >>> trainer.fit(model, loader)
        >>> model.guess.item()  # the mean of all four; without the callback, 4.0
        2.0
    """

    def __init__(
        self,
        count: str | int | tuple[str | int, ...] | Callable[[Any], Any] | None = None,
        *,
        reduction: Literal["mean", "sum"] = "mean",
        shift: int = 0,
        ignore_index: int | float | None = -100,
    ) -> None:
        if reduction not in ("mean", "sum"):
            raise ValueError(f"ExactLoss: reduction must be 'mean' or 'sum'. Found {reduction!r}.")
        self._count = Count("ExactLoss", count, shift, ignore_index)
        self._is_mean = reduction == "mean"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "predict":
            _check(trainer, pl_module, stage)
        settings = Settings(weighs_loss=True)
        pipeline = Pipeline.join(trainer, _MEMBER, settings)
        if stage != "predict":
            settings.run = _Run(pipeline, self._count, self._is_mean, is_fit=stage == "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        Pipeline.leave(trainer, _MEMBER)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _Run.of(Pipeline.find(trainer)):
            run.report.start_training_epoch()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if (run := _Run.of(Pipeline.find(trainer))) and run.training:
            run.training.heads.remove_stand_in(optimizer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _Run.of(Pipeline.find(trainer)):
            run.report.end_training_epoch()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _Run.of(Pipeline.find(trainer)):
            run.evaluation.start_epoch()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _Run.of(Pipeline.find(trainer)):
            run.report.end_evaluation(loops.stage_of(trainer), run.evaluation.end_epoch())

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end


class _Run:
    """The parts of one fit, validate or test. The pipeline holds them, so the callback pickles."""

    def __init__(self, pipeline: Pipeline, count: Count, is_mean: bool, is_fit: bool) -> None:
        trainer, lockstep = pipeline.trainer, pipeline.keep_in_step()
        lockstep.repeats.can_halve_batch = True
        pipeline.origins = Origins()
        step_count = StepCount(count, pipeline.module, pipeline.origins, is_mean)
        self.report = ExactLossReport(trainer, step_count.verify)
        self.training = Training(pipeline, step_count, self.report, lockstep) if is_fit else None
        self.evaluation = Evaluation(pipeline, step_count, self.report, lockstep.ranks)

    @staticmethod
    def of(pipeline: Pipeline | None) -> _Run | None:
        member = None if pipeline is None else pipeline.members.get(_MEMBER)
        return None if member is None else member.run


def _check(trainer: Trainer, module: LightningModule, stage: str) -> None:
    count = sum(isinstance(callback, ExactLoss) for callback in trainer.callbacks)  # type: ignore[attr-defined]
    if count > 1:
        raise ValueError(
            f"A Trainer takes one ExactLoss, since a step has one loss. Found {count}. For terms "
            "with different counts, use MultiTaskMixin with a LossTask for each."
        )
    if stage == "fit" and not module.automatic_optimization:
        raise ValueError(
            "ExactLoss cannot weigh a loss under manual optimization, where the step runs backward "
            "itself. Use automatic optimization, or MultiTaskMixin and its `self.gather_losses`."
        )
    has_default_step = isinstance(module, MultiTaskMixin) and not is_users("training_step", module)
    if stage == "fit" and has_default_step:
        raise RuntimeError(GATHERING_BESIDE_EXACT_LOSS)
    refuse_unsupported(trainer, "ExactLoss", has_idle_heads=False)
