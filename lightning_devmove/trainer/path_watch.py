"""Noticing a mistyped path, which would otherwise just select nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_warn

from ..batches.empty import is_empty
from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, Place, nearest, show
from ..batches.walk import tensors_in
from .adapter.loops import stage_of
from .first_batches import FirstBatches
from .prepared_batch import PreparedBatch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MOST_REMEMBERED_PATHS = 10_000


class PathWatch:
    """Warns of each path that no loader's first batch has.

    `wanted` says what each path is for. `settled` outlives the run, so that no path is reported
    twice, nor in predict after it has been found in training.

    Attributes:
        first_batch_of: If the latest batch is its loader's first, that loader's name.
    """

    def __init__(self, trainer: Trainer, wanted: Mapping[Parts, str], settled: set[Parts]) -> None:
        self._trainer, self._firsts = trainer, FirstBatches(trainer)
        self._unmatched = {parts: role for parts, role in wanted.items() if parts not in settled}
        self._settled = settled
        self.first_batch_of: str | None = None
        self._found: dict[Parts, None] = {}

    def look_at(self, prepared: PreparedBatch) -> None:
        # The warning waits for the next batch, since labels may yet be made on the device.
        self.warn()
        if is_empty(prepared.batch):
            return
        self.first_batch_of = self._firsts.name_if_first(stage_of(self._trainer), prepared)
        if self.first_batch_of is not None:
            self.look_again(prepared.batch)

    def look_again(self, batch: Any) -> None:
        # TaskCollator puts None at a label's path, though that be mistyped.
        values = ((parts, lookup(batch, parts)) for parts in self._unmatched)
        matched = {parts for parts, value in values if value is not ABSENT and value is not None}
        if len(matched) < len(self._unmatched):
            for _, trail in tensors_in(batch, Place.root((p, p) for p in self._unmatched)):
                matched |= trail.tags
                if len(self._found) < _MOST_REMEMBERED_PATHS:
                    self._found[trail.parts] = None
        for parts in matched:
            del self._unmatched[parts]
        self._settled |= matched

    def has_seen_all_of(self, stage: str) -> bool:
        return self._firsts.is_finished(stage)

    def warn(self, *, run_is_over: bool = False) -> None:
        if not self._unmatched or not self._firsts.are_all_seen(run_is_over=run_is_over):
            return
        unmatched, self._unmatched = self._unmatched, {}
        self._settled.update(unmatched)
        for parts, role in unmatched.items():
            rank_zero_warn(
                f"{show(parts)} ({role}) matches nothing in any loader's first batch. "
                + nearest(parts, self._found)
            )
