"""Adding up losses and metrics over the batches of an epoch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .measure import Measurement
from .metric_feed import MetricFeed
from .scores import Scores
from .shipped import widest_float
from .task_set import TaskSet

# Entries wait for the metrics until they fill this much memory.
MOST_PENDING_BYTES = 64 << 20
_BYTES_PER_BATCH = 1024
_MOST_PENDING_SUMS = 64


class Scoreboard:
    """Nothing here waits for the device, except `flush` and what calls it."""

    def __init__(self, tasks: TaskSet, with_metrics: bool = True) -> None:
        self.tasks = tasks
        self._feeds = {
            number: {part: MetricFeed(task) for part in (None, *task.slices)}
            for number, task in enumerate(tasks.tasks)
            if task.metrics and with_metrics
        }
        self.reset()

    def reset(self) -> None:
        self._sums: list[Tensor] = []
        self._tallies = np.zeros((3, len(self.tasks)))  # counts, labels found, positions
        self._is_double = False
        self._batches = self._pending_bytes = 0
        for feeds in self._feeds.values():
            for feed in feeds.values():
                feed.reset()

    @staticmethod
    def record(boards: Sequence[Scoreboard], measurement: Measurement) -> None:
        """Add one batch to several boards, which then share its tensors."""
        survey, sums = measurement.survey, measurement.sums
        for board in boards:
            board._batches += 1
            board._tallies += survey.counts, survey.found, survey.positions
            board._is_double |= measurement.dtype is torch.float64
            if sums is not None:
                board._sums.append(sums)
        for number in boards[0]._feeds:
            if (entries := measurement.entries(number)) is None:
                continue
            task = survey.tasks.tasks[number]
            output, golds = entries[0].detach(), entries[1].detach().clone()
            probs = task.probabilities(output)
            probs = probs.clone() if probs is output else probs  # the model may reuse its buffer
            labels = survey.alone.get(number)
            keep: dict[str | None, Any] = {None: None}
            if labels is not None and task.slices:
                rows = labels.places() // (labels.mask.size // len(labels.mask))
                keep |= {name: survey.marks[marker][rows] for name, marker in task.slices.items()}
            for board in boards:
                board._pending_bytes += probs.nbytes + golds.nbytes + _BYTES_PER_BATCH
                for part, feed in board._feeds[number].items():
                    feed.add(probs, golds, None if labels is None else labels.columns, keep[part])

    def tidy(self) -> None:
        """Keep memory bounded. Call it between steps, where no autocast is in force."""
        if len(self._sums) > _MOST_PENDING_SUMS:
            self._sums = [self._summed()]
        if self._pending_bytes > MOST_PENDING_BYTES:
            self._pending_bytes = 0
            for feeds in self._feeds.values():
                for feed in feeds.values():
                    feed.flush()

    def export(self) -> Any:
        feeds = {n: {p: feed.export() for p, feed in f.items()} for n, f in self._feeds.items()}
        return self._totals(), feeds

    def scores(self, by_rank: Sequence[Any] | None = None) -> Scores:
        """The epoch's scores: this process's, or those of the boards that ranks exported."""
        totals = [self._totals()] if by_rank is None else [rank[0] for rank in by_rank]
        sums, tallies, is_double, batches = (sum(parts[1:], parts[0]) for parts in zip(*totals))
        values = {
            (number, part): feed.compute(by_rank and [rank[1][number][part] for rank in by_rank])
            for number, feeds in self._feeds.items()
            for part, feed in feeds.items()
        }
        return Scores(self.tasks, sums, tallies, values, bool(is_double), batches == 0)

    def _summed(self) -> Tensor:
        return torch.stack(self._sums).sum(0, dtype=widest_float(self._sums[0].device))

    def _totals(self) -> tuple[Any, ...]:
        sums = self._summed().numpy(force=True) if self._sums else np.zeros(len(self.tasks))
        return sums, self._tallies, self._is_double, self._batches
