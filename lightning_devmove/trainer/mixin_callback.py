"""The callback that a mixin adds to a Trainer, since users override a module's own hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..tasks.task_weights import TaskWeights, save_weights
from .adapter.namespaces import Callback
from .pipeline import Pipeline, Settings
from .task_run import TaskRun

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class MixinCallback(Callback):
    """It keeps nothing: each hook goes to the run that is innermost at the time."""

    @classmethod
    def attach(cls, trainer: Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, cls) for callback in callbacks):
            # First, so that every other callback sees the scores that it publishes.
            trainer.callbacks = [cls(), *callbacks]  # type: ignore[attr-defined]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if hasattr(pl_module, "_devmove_join"):
            settings = vars(pl_module).setdefault("_devmove_settings", Settings())
            pl_module._devmove_join(Pipeline.join(trainer, "mixin", settings))  # type: ignore[operator]
        elif Pipeline.running(trainer):  # a plain module, run from within a mixin's run
            Pipeline.join(trainer, "mixin", Settings())
        else:  # the mixin is only a part of the module being run
            self._detach(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach(trainer)
        Pipeline.leave(trainer, "mixin")

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._detach(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := TaskRun.find(trainer):
            run.tasks  # noqa: B018 (they note their weights, before any hook changes one)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        save_weights(pl_module, checkpoint)  # in case the module's hook does not call the mixin's

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if run := TaskRun.find(trainer):
            TaskWeights(run.tasks).load(checkpoint)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if run := TaskRun.find(trainer):
            run.training.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := TaskRun.find(trainer):
            run.after_backward()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if run := TaskRun.find(trainer):
            run.before_optimizer_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if run := TaskRun.find(trainer):
            run.end_batch(outputs)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := TaskRun.find(trainer):
            run.start_epoch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := TaskRun.find(trainer):
            run.end_epoch()

    on_validation_batch_end = on_test_batch_end = on_train_batch_end
    on_validation_epoch_start = on_test_epoch_start = on_train_epoch_start
    on_validation_epoch_end = on_test_epoch_end = on_train_epoch_end

    def _detach(self, trainer: Trainer) -> None:
        if len(Pipeline.running(trainer)) <= 1:  # or else an outer run still needs it
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            trainer.callbacks = [one for one in callbacks if one is not self]  # type: ignore[attr-defined]
