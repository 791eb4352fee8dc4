"""Batches that are prepared before their turn, and must reach it as if they had not been."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from .adapter.lookahead import LookAhead
from .hook_effects import HookWatch
from .overwrites import Fingerprint, OverwriteWatch
from .prepared_batch import PreparedBatch


class WaitingBatches:
    """Takes a loop's next batches through `prepare`, and leaves them for the loop to find.

    Args:
        lookahead: Gives the running loop's look-ahead.
        prepare: From a loader's batch, its index and its loader's number to a `PreparedBatch`.
        hook_watch: Follows the user's `on_before_batch_transfer`, if there is one.

    Attributes:
        fetch_seconds: The time spent so far in waiting for the loaders.
    """

    def __init__(
        self,
        lookahead: Callable[[], LookAhead],
        prepare: Callable[[Any, int, int], PreparedBatch],
        hook_watch: HookWatch,
    ) -> None:
        self._lookahead, self._prepare = lookahead, prepare
        self._hook_watch, self._overwrites = hook_watch, OverwriteWatch()
        self.fetch_seconds = 0.0
        self._fingerprints: WeakKeyDictionary[PreparedBatch, Fingerprint] = WeakKeyDictionary()

    def after(
        self, current: PreparedBatch, count: int, is_training: bool
    ) -> Iterator[PreparedBatch]:
        """Up to `count` batches. Each is prepared before the next is fetched."""
        lookahead = self._lookahead()
        for offset in range(count):
            began = time.perf_counter()
            entry = lookahead.peek(offset)
            self.fetch_seconds += time.perf_counter() - began
            if entry is None:
                return
            batch, index, loader = entry
            if not isinstance(batch, PreparedBatch):
                # After a resume, a training loader's own count is not the epoch's.
                index = current.index + offset + 1 if is_training else index
                entry[0] = self._prepare(batch, index, loader)
            yield entry[0]

    def rest_of_step(self, current: PreparedBatch, count: int) -> list[PreparedBatch]:
        """The next training batches, guarded against what happens while they wait."""
        fingerprint, later = self._overwrites.fingerprint, []
        self._fingerprints[current] = fingerprint(current.batch)
        for prepared in self.after(current, count, is_training=True):
            self._fingerprints[prepared] = fingerprint(prepared.batch)
            later.append(prepared)
        self._overwrites.note_sharing([self._fingerprints[one] for one in (current, *later)])
        self._hook_watch.take_back([one.kept for one in later if one.kept is not None])
        return later

    def take_turn(self, prepared: PreparedBatch) -> None:
        if prepared in self._fingerprints:
            self._overwrites.require_unchanged(prepared.batch, self._fingerprints.pop(prepared))
            if prepared.kept is not None:
                self._hook_watch.show(prepared.kept)
