"""The mixin for models with several, partly labelled tasks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..batches.paths import Path
from ..tasks.active import Active
from ..tasks.gather import Gathered, LossShares
from ..tasks.scores import Scores
from ..tasks.task import Task
from .task_run import TaskRun
from .task_state import TaskState
from .transfer_mixin import MixinCallback, TransferMixin


class MultiTaskMixin(TransferMixin):
    """Exact losses, scores and default steps for the tasks of `configure_tasks`.

    `forward(batch)` returns raw logits or values by output key. List this before LightningModule.

    Attributes:
        uid: The path of the rows' ids.
        train_metrics: Whether the tasks' metrics are computed in training too.
    """

    uid: Path | None = None
    train_metrics: bool = True
    _devmove_tasks: TaskState | None = None

    def configure_tasks(self) -> Iterable[Task]:
        """The tasks. Called once for each fit, validate, test or predict, after `setup`."""
        raise NotImplementedError(
            f"{type(self).__name__} must define configure_tasks() and return a list of tasks."
        )

    def combine_losses(self, shares: LossShares) -> Tensor:
        """Turn the tasks' losses into one. To stay exact, be linear in both of the shares."""
        return shares.losses.sum()

    @property
    @torch.compiler.disable
    def active(self) -> Mapping[str, Active]:
        """By task or column name, the labels of the batch in hand."""
        return self._devmove_state().active()

    @property
    def task_scores(self) -> dict[str, Scores]:
        """The latest epoch's scores by stage: "train", "val", "test", or "val/<loader>"."""
        return vars(self).setdefault("_devmove_scores", {})

    @torch.compiler.disable
    def gather_losses(self, outputs: Any, batch: Any, *, log: bool = True) -> Gathered:
        """Gather the tasks' losses. In training, call it equally often on every rank.

        Of a step's calls, the first with `log` is the one that is scored and logged.
        """
        return self._devmove_state().gather(outputs, batch, log)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Find, check and count the labels while they are on the host."""
        batch = super().on_before_batch_transfer(batch, dataloader_idx)
        self._devmove_state().survey_on_host(batch)
        return batch

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        return self.gather_losses(self(batch), batch).loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.gather_losses(self(batch), batch).loss

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.gather_losses(self(batch), batch).loss

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self(batch)

    if not TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if args and self._devmove_tasks is not None:
                self._devmove_tasks.offer(args[0])
            return super().__call__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_devmove_tasks", None)
        return state

    def _devmove_state(self) -> TaskState:
        """Outside a run nothing is kept, so `configure_tasks` is always heeded."""
        return self._devmove_tasks or TaskState(self)

    def _devmove_callback(self) -> MixinCallback:
        return TaskRun(self)
