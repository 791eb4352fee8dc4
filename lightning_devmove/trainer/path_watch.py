"""Noticing a mistyped path, which would otherwise just select nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from ..batches.paths import ABSENT, Parts, Place, lookup, nearest, show
from ..batches.walk import tensors_in


class PathWatch:
    """Warns of each path that none of the batches shown to it has.

    `wanted` says what each path is for. `settled` outlives the run, so that no path is reported
    twice, nor in predict after it has been found in training.
    """

    def __init__(self, wanted: Mapping[Parts, str], settled: set[Parts]) -> None:
        self.unmatched = {parts: role for parts, role in wanted.items() if parts not in settled}
        self._settled = settled
        self._found: dict[Parts, None] = {}

    def look_at(self, batch: Any) -> None:
        matched = {parts for parts in self.unmatched if lookup(batch, parts) is not ABSENT}
        if len(matched) < len(self.unmatched):
            for _, trail in tensors_in(batch, Place.root((p, p) for p in self.unmatched)):
                matched |= trail.tags
                if len(self._found) < 10_000:
                    self._found[trail.parts] = None
        for parts in matched:
            del self.unmatched[parts]
        self._settled |= matched

    def warn(self) -> None:
        unmatched, self.unmatched = self.unmatched, {}
        self._settled.update(unmatched)
        for parts, role in unmatched.items():
            rank_zero_warn(
                f"{show(parts)} ({role}) matches nothing in any loader's first batch. "
                + nearest(parts, self._found)
            )
