"""Adding up losses and metrics over the batches of an epoch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tasks.task_set import TaskSet
from ..tasks.tensors import to_host_array, widest_float
from .batch_scores import BatchScores
from .metric_feed import FeedState, MetricFeed
from .scores import Scores

# Entries wait for the metrics until they fill this much memory.
MOST_PENDING_BYTES = 64 << 20
_BYTES_PER_BATCH = 1024
_MOST_PENDING_SUMS = 64


class BoardState(NamedTuple):
    """What another process needs in order to count this one's batches."""

    sums: np.ndarray
    tallies: np.ndarray
    is_double: bool
    batches: int
    feeds: dict[int, FeedState]


class Scoreboard:
    """One epoch's running sums and metrics, for one loader or for all.

    It waits for the device only at the epoch's end, and when pending entries fill their room.
    """

    def __init__(self, tasks: TaskSet, with_metrics: bool = True) -> None:
        self.tasks = tasks
        self._feeds = {
            number: MetricFeed(task, with_metrics)
            for number, task in enumerate(tasks.tasks)
            if (task.metrics and with_metrics) or task._is_sliced
        }
        self.reset()

    def reset(self) -> None:
        self._sums: list[Tensor] = []
        self._tallies = np.zeros((3, len(self.tasks)))
        self._is_double = False
        self._batches = self._pending_bytes = 0
        for feed in self._feeds.values():
            feed.reset()

    def add(self, batch: BatchScores) -> None:
        """Call it between steps, where no autocast is in force."""
        self._batches += 1
        self._tallies += batch.tallies
        if batch.sums is not None:
            self._is_double |= batch.sums.dtype is torch.float64
            self._sums.append(batch.sums)
            if len(self._sums) > _MOST_PENDING_SUMS:
                self._sums = [self._summed()]
        for number, entries in batch.entries.items():
            self._feeds[number].add(entries)
        self._pending_bytes += sum(e.nbytes + _BYTES_PER_BATCH for e in batch.entries.values())
        if self._pending_bytes > MOST_PENDING_BYTES:
            self._pending_bytes = 0
            for feed in self._feeds.values():
                feed.flush()

    def export(self) -> BoardState:
        return self._state({key: feed.export() for key, feed in self._feeds.items()})

    def scores(self, by_rank: Sequence[BoardState] | None = None) -> Scores:
        """The epoch's scores: this process's, or those of the boards that ranks exported."""
        states = [self._state({})] if by_rank is None else by_rank
        values = {
            key: feed.compute(None if by_rank is None else [rank.feeds[key] for rank in by_rank])
            for key, feed in self._feeds.items()
        }
        return Scores(
            self.tasks,
            np.sum([state.sums for state in states], axis=0),
            np.sum([state.tallies for state in states], axis=0),
            values,
            is_double=any(state.is_double for state in states),
            is_empty=not any(state.batches for state in states),
        )

    def _summed(self) -> Tensor:
        return torch.stack(self._sums).sum(0, dtype=widest_float(self._sums[0].device))

    def _state(self, feeds: dict[int, FeedState]) -> BoardState:
        sums = to_host_array(self._summed()) if self._sums else np.zeros(len(self.tasks))
        return BoardState(sums, self._tallies, self._is_double, self._batches, feeds)
