"""The mixin for models with several, partly labelled tasks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from ..batches.empty import is_empty
from ..batches.paths import Path
from ..scores.scores import Scores
from ..tasks.active import Active, ActiveTasks
from ..tasks.gather import Gathered, LossShares, gather_losses
from ..tasks.task import Task
from ..tasks.task_weights import save_weights
from .adapter.namespaces import is_users
from .default_step import default_step
from .pipeline import Pipeline
from .task_run import TaskRun
from .transfer_mixin import TransferMixin


class MultiTaskMixin(TransferMixin):
    """A `TransferMixin` that adds exact losses, scores and default steps for a module's tasks.

    List it before LightningModule, and define `configure_tasks` and `forward`. `forward(batch)`
    returns raw logits or values by output key; with one task, a bare tensor will do. The mixin
    supplies whichever of the training, validation, test and predict steps the module lacks.

    The loss is the sum over tasks of `weight * (sum of the task's losses / its count)`, where the
    count is taken over the whole optimizer step and all ranks.

    Attributes:
        uid: The path of the rows' ids, for `Gathered.uids` and `PredictionCollector`. None by
            default.
        train_metrics: Whether the tasks' metrics are computed in training too. True by default.

    Example:
        >>> import lightning as L, torch
        >>> from lightning_devmove import MultiTaskMixin, RegressionTask
        >>> class Means(MultiTaskMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.guess = torch.nn.Parameter(torch.zeros(2))
        ...     def configure_tasks(self):
        ...         return [RegressionTask("y", columns=["logp", "pka"])]
        ...     def forward(self, batch):
        ...         return {"y": self.guess.expand_as(batch["y"])}
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.5)
        >>> rows = [{"y": torch.tensor([1.0, torch.nan])}, {"y": torch.tensor([3.0, 7.0])}]
        >>> model, options = Means(), {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
        >>> trainer = L.Trainer(accumulate_grad_batches=2, **options)
        >>> trainer.fit(model, torch.utils.data.DataLoader(rows))
        >>> model.guess.tolist()  # each column's mean over the labels that it has
        [2.0, 7.0]
        >>> model.task_scores["train"]
        task    labels  coverage   loss
        ------  ------  --------  -----
        y/logp       2    100.0%  5.000
        y/pka        1     50.0%  49.00
    """

    uid: Path | None = None
    train_metrics: bool = True
    _devmove_run = None
    __jit_unused_properties__ = [
        *LightningModule.__jit_unused_properties__,
        "active",
        "task_scores",
    ]

    def configure_tasks(self) -> Iterable[Task]:
        """Return the module's tasks. Every subclass must define this.

        It is called once for each fit, validate, test or predict, after `setup`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define configure_tasks() and return a list of tasks."
        )

    def combine_losses(self, shares: LossShares) -> Tensor:
        """Turn the tasks' losses into one. By default it is their sum.

        Under accumulation or on several ranks, an override must be linear in `shares.losses` and
        `shares.fractions`, as `UncertaintyWeighting` is. For others, use `GradientAggregation`.

        Args:
            shares: This batch's part of each task's weighted loss.

        Returns:
            This batch's part of the step's loss, as a tensor with no dimensions.
        """
        return shares.losses.sum()

    @property
    def active(self) -> Mapping[str, Active]:
        """The labels of the batch in hand, as an `Active` for each task or column name."""
        run = self._devmove_run
        if run is None:
            return ActiveTasks(self.configure_tasks)
        return ActiveTasks(self.configure_tasks, run.current, run.runs_every_head)

    @property
    def task_scores(self) -> dict[str, Scores]:
        """The latest epoch's `Scores` by stage, under "train", "val", "test" or "val/<loader>"."""
        return vars(self).setdefault("_devmove_scores", {})

    @torch.compiler.disable
    def gather_losses(self, outputs: Any, batch: Any, *, log: bool = True) -> Gathered:
        """Gather the tasks' losses in a step of your own.

        In training, call it equally often on every rank.

        Args:
            outputs: What `forward` returned. An idle task's output may be left out.
            batch: The batch with the labels, which the step may have made or changed.
            log: Whether this call may be the one that is scored and logged. Of a step's calls, the
                first with `log` is.

        Returns:
            The batch's losses. The step should return their `loss`, which is scaled so that
            Lightning's averaging over batches and ranks gives the true gradient.
        """
        run = self._devmove_run
        if run is not None and run.current is not None:
            return run.gather(outputs, batch, log)
        tasks = self.configure_tasks() if run is None else run.tasks.tasks
        combine = self.combine_losses if is_users("combine_losses", self) else None
        return gather_losses(tasks, outputs, batch, uid=self.uid, combine=combine)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Count the labels while they are on the host. After a hook of yours, that follows it."""
        batch = super().on_before_batch_transfer(batch, dataloader_idx)
        pipeline = self._devmove_pipeline
        return (
            batch
            if pipeline is None
            else pipeline.prepare_unless_user_hook_follows(batch, dataloader_idx)
        )

    @default_step
    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        return None if is_empty(batch) else self.gather_losses(self(batch), batch).loss

    @default_step
    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return None if is_empty(batch) else self.gather_losses(self(batch), batch).loss

    @default_step
    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return None if is_empty(batch) else self.gather_losses(self(batch), batch).loss

    @default_step
    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self(batch)

    if not TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            current = None if self._devmove_run is None else self._devmove_run.current
            given = args[0] if args else kwargs.get("batch", next(iter(kwargs.values()), None))
            # Compiled code cannot check for itself that `active` is up to date.
            if current and (given is not current.batch or torch.compiler.is_compiling()):
                current.take_up_if_batch(given)
            return super().__call__(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Also store the weights of tasks that were changed in training."""
        super().on_save_checkpoint(checkpoint)
        save_weights(self, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_devmove_run", None)
        state.pop("_devmove_weights", None)
        return state

    def _devmove_join(self, pipeline: Pipeline) -> None:
        super()._devmove_join(pipeline)
        pipeline.task_run = TaskRun(pipeline)
        pipeline.patches.set(self, "_devmove_run", pipeline.task_run)
