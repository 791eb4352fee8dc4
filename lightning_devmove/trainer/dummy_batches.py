"""The batch that a rank runs when it has none of its own. It counts for nothing."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from ..batches.walk import walk
from .ranks import Meeting, Ranks


class DummyBatches:
    """Keeps each of a loop's loaders' first batch, as it was before any hook had it."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._kept: dict[int, Any] = {}
        self._kept_everywhere: set[int] = set()

    def keep(self, loader: int, batch: Any) -> None:
        if loader not in self._kept:
            self._kept[loader] = _copy_of(batch)

    def forget(self, loader: int) -> None:
        self._kept.pop(loader, None)

    def make(self, loader: int) -> Any:
        """None if no rank has had a batch yet."""
        return _copy_of(self._kept.get(loader))

    def is_kept_everywhere(self, loader: int) -> bool:
        return self._ranks.count == 1 or loader in self._kept_everywhere

    def lend(self, loader: int) -> None:
        """Give one to the ranks that have had no batch yet. Call it on every rank."""
        has_one = self._ranks.exchange(Meeting.DUMMY_BATCH, loader in self._kept)
        if not any(has_one):
            return
        if not all(has_one):
            lent = self._ranks.from_rank(
                Meeting.DUMMY_BATCH,
                has_one.index(True),
                lambda: walk(self._kept[loader], Tensor.cpu),
            )
            self._kept.setdefault(loader, lent)
        self._kept_everywhere.add(loader)


def _copy_of(batch: Any) -> Any:
    """Hooks and steps edit batches in place, and loaders refill them."""
    copied = walk(batch, lambda tensor: tensor.detach().clone())
    return copy.copy(batch) if copied is batch and isinstance(batch, (dict, list)) else copied
