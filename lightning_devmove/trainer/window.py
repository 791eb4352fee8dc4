"""The batches of one optimizer step, and what their losses are divided by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..tasks.label_counts import LabelCounts
from .ranks import Ranks


class Window(NamedTuple):
    """One optimizer step.

    Attributes:
        scale: Undoes DDP's mean over ranks and Lightning's division by `accumulate_grad_batches`,
            which it also applies to a short last window.
        totals: The divisors of all its batches on all ranks, as `divisors_both_ways` gives them.
            None without accumulation, where the ranks can wait for the step's own labels.
    """

    scale: float
    totals: np.ndarray | None = None

    @classmethod
    def add_up(
        cls, counts: Sequence[LabelCounts], slots: int, accumulation: int, ranks: Ranks
    ) -> Window:
        """Call it on every rank."""
        local = sum((batch.divisors_both_ways() for batch in counts), np.zeros((2, slots)))
        return cls(float(accumulation * ranks.count), ranks.sum(local))

    def divisors(self, counted: LabelCounts, gathered: LabelCounts, ranks: Ranks) -> np.ndarray:
        """The step's divisors, for a batch that was `counted` on the host and is now `gathered`."""
        if self.totals is None:
            return ranks.sum(gathered.divisors)
        is_vector = gathered.vector_slots()
        if gathered.divisors is not counted.divisors:
            _require_same(_as_read(counted.divisors_both_ways(), is_vector), gathered)
        return _as_read(self.totals, is_vector)


def _as_read(both_ways: np.ndarray, is_vector: np.ndarray) -> np.ndarray:
    return np.where(is_vector, both_ways[1], both_ways[0])


def _require_same(expected: np.ndarray, gathered: LabelCounts) -> None:
    changed = np.flatnonzero(~np.isclose(gathered.divisors, expected, rtol=1e-12, atol=0))
    if changed.size:
        slot = changed[0]
        raise RuntimeError(
            f"Task {gathered.tasks.names[slot]!r}: with accumulate_grad_batches > 1, a batch's "
            "label count must not change after on_before_batch_transfer, since the step's other "
            f"batches are weighted by it. It was {expected[slot]:g} and is now "
            f"{gathered.divisors[slot]:g}. Make or edit the labels in on_before_batch_transfer or "
            "the loader; or give the task a count= that the host batch decides; or, for a count "
            'that only the step knows, return one loss and its "sample_size" to ExactLoss.'
        )
