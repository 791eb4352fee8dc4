"""The one look-ahead over a loop's batches, for counting labels and for prefetching."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _private

if TYPE_CHECKING:
    from ..tasks.survey import Survey
    from .window import Window


@dataclass(eq=False)
class Item(_private.Prepared):
    """A host batch, and what has been done for it so far."""

    batch: Any
    index: int
    loader: int
    survey: Survey | None = None
    window: Window | None = None
    staged: tuple[Any, Any] | None = None  # the moved batch, and the event that ends its copy


@dataclass
class _Fetched:
    entry: list[Any] | None  # [batch, batch index, loader index], as the fetcher expects
    error: Exception | None
    states_before: list[Any] | None


class LookAhead(Iterator[Any]):
    """Stands between a loop's fetcher and its loaders, so the fetcher's counts are unaffected."""

    def __init__(self, fetcher: Any, keeps_states: bool) -> None:
        self._fetcher, self._source = fetcher, fetcher.iterator
        self._loaders = fetcher.combined_loader
        self._keeps_states = keeps_states and bool(_private.loader_states(self._loaders))
        self._buffer: deque[_Fetched] = deque()
        self._states_before_latest: list[Any] | None = None

    @classmethod
    def of(cls, fetcher: Any, keeps_states: bool) -> LookAhead:
        if not isinstance(fetcher.iterator, cls):  # each epoch replaces the iterator
            fetcher.iterator = cls(fetcher, keeps_states)
        return fetcher.iterator

    def __next__(self) -> Any:
        fetched = self._buffer.popleft() if self._buffer else self._fetch()
        self._states_before_latest = fetched.states_before
        if fetched.error is not None:
            raise fetched.error
        return fetched.entry

    def upcoming(self, count: int) -> list[list[Any]]:
        """Up to `count` of the next entries. A batch put in one is what the loop will get.

        A loader's error, like its end, is kept until the loop reaches it.
        """
        fetcher = self._fetcher
        # With an unsized loader, the fetcher already holds a batch to learn of the end in time.
        fetcher.batches[:] = entries = [list(entry) for entry in fetcher.batches]
        wanted = 0 if fetcher.done else count - len(entries)
        if fetcher.length is not None:
            wanted = min(wanted, fetcher.length - fetcher.fetched)
        while len(self._buffer) < wanted and not (self._buffer and self._buffer[-1].error):
            self._buffer.append(self._fetch())
        entries += [fetched.entry for fetched in self._buffer if fetched.entry is not None]
        return entries[:count]

    def states_to_save(self) -> list[Any] | None:
        """The loaders' states from before the batches that were fetched but not yet used."""
        if self._fetcher.batches and self._states_before_latest is not None:
            return self._states_before_latest
        return self._buffer[0].states_before if self._buffer else None

    def give_back(self) -> None:
        """Rewind the loaders, for the sake of a checkpoint that is saved after the run."""
        if self._buffer and (states := self.states_to_save()) is not None:
            _private.load_loader_states(self._loaders, states)
        self._buffer.clear()

    def _fetch(self) -> _Fetched:
        states = (
            copy.deepcopy(_private.loader_states(self._loaders)) if self._keeps_states else None
        )
        try:
            return _Fetched(list(next(self._source)), None, states)
        except Exception as error:
            return _Fetched(None, error, states)
