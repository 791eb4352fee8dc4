"""Following rows from the sampler to the step, for the length of one run."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ..trainer.adapter import loops
from ..trainer.adapter.batch_hooks import HOOKS
from ..trainer.adapter.namespaces import is_users
from ..trainer.adapter.patched_trainer import set_up_validation_as_such
from ..trainer.pipeline import Pipeline
from ..trainer.task_run import TaskRun
from .row_indices import watched_copy
from .row_moves import RowSample, needs_uid


class RowWatch:
    """Has loaders record their indices and, where those are the ids, sees that no row moves.

    Attributes:
        keeps_outputs: Whether any collector keeps an output that is no task's.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._trainer = pipeline, pipeline.trainer
        self.keeps_outputs = False
        self._as_loaded: RowSample | None = None
        pipeline.on_loaded = self._note_batch
        set_up_validation_as_such(self._trainer, pipeline.patches)

    @classmethod
    def of(cls, pipeline: Pipeline) -> RowWatch:
        """The run's one watch, however many collectors it has."""
        if not isinstance(watch := pipeline.loaders.for_evaluation, cls):
            watch = pipeline.loaders.for_evaluation = cls(pipeline)
        return watch

    def __call__(self, loader: Any) -> Any:
        return watched_copy(loader, self._pipeline.module, self._ids_are_indices)

    def require_same_order(self, prepared_batch: Any, steps_batch: Any) -> None:
        if not self._users_code_may_reorder:
            return
        # With prefetch the latest loaded batch is a later one, but then no hook came before.
        sample = RowSample.of(prepared_batch) if self._pipeline.can_prefetch else self._as_loaded
        if sample is not None and sample.is_reordered_in(steps_batch):
            raise needs_uid("a batch hook or the step reorders them")

    @cached_property
    def _ids_are_indices(self) -> bool:
        run = TaskRun.find(self._trainer)
        assert run is not None
        has_rows = any(task._has_labels and not task.uid for task in run.tasks.tasks)
        return run.module.uid is None and (has_rows or self.keeps_outputs)

    @cached_property
    def _users_code_may_reorder(self) -> bool:
        owners = self._pipeline.module, loops.datamodule_of(self._trainer)
        names = *HOOKS, "validation_step", "test_step", "predict_step"
        return self._ids_are_indices and any(
            hasattr(owner, name) and is_users(name, owner) for owner in owners for name in names
        )

    def _note_batch(self, batch: Any) -> None:
        has_hook_before = not self._pipeline.can_prefetch
        if not self._trainer.training and has_hook_before and self._users_code_may_reorder:
            self._as_loaded = RowSample.of(batch)
