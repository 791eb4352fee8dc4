"""The one look-ahead over a loop's batches, for counting labels and for prefetching."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class _Fetched:
    entry: list[Any] | None  # [batch, batch index, loader index], as the fetcher expects
    error: Exception | None
    states_before: list[Any] | None


class LookAhead(Iterator[Any]):
    """Stands between a loop's fetcher and its loaders, so the fetcher's counts are unaffected."""

    def __init__(self, fetcher: Any, keeps_states: bool) -> None:
        # The fetcher holds this, and a circle would keep replaced loaders and their workers alive.
        self._fetcher, self._source = weakref.ref(fetcher), fetcher.iterator
        self._loaders = fetcher.combined_loader
        self._keeps_states = keeps_states and bool(self._loaders._state_dicts())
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

    def peek(self, offset: int) -> list[Any] | None:
        """The entry that is `offset` after the next. A batch put in it is what the loop will get.

        None past the end, or at a loader's error, which is kept until the loop reaches it.
        """
        fetcher: Any = self._fetcher()
        buffer = self._buffer
        # With an unsized loader, the fetcher already holds a batch to learn of the end in time.
        if offset < len(fetcher.batches):
            entry = fetcher.batches[offset] = list(fetcher.batches[offset])
            return entry
        offset -= len(fetcher.batches)
        if fetcher.done or (
            fetcher.length is not None and fetcher.fetched + offset >= fetcher.length
        ):
            return None
        while len(buffer) <= offset and not (buffer and buffer[-1].error):
            buffer.append(self._fetch())
        return buffer[offset].entry if offset < len(buffer) else None

    def states_to_save(self) -> list[Any] | None:
        """The loaders' states from before the batches that were fetched but not yet used."""
        fetcher = self._fetcher()
        if fetcher is not None and fetcher.batches and self._states_before_latest is not None:
            return self._states_before_latest
        return self._buffer[0].states_before if self._buffer else None

    def give_back(self) -> None:
        """Rewind the loaders, for the sake of a checkpoint that is saved after the run."""
        if self._buffer and (states := self.states_to_save()) is not None:
            self._loaders._load_state_dicts(states)
        self._buffer.clear()

    def _fetch(self) -> _Fetched:
        states = copy.deepcopy(self._loaders._state_dicts()) if self._keeps_states else None
        try:
            return _Fetched(list(next(self._source)), None, states)
        except Exception as error:
            return _Fetched(None, error, states)
