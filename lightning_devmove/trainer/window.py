"""The batches of one optimizer step, and what their losses are divided by."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..tasks.label_counts import LabelCounts
from .ranks import Meeting, Ranks


class Window:
    """A step of several batches on each rank. Their counts are added up during the first forward.

    Attributes:
        scale: Undoes DDP's mean over ranks and Lightning's division by `accumulate_grad_batches`,
            which it also applies to a short last window.
    """

    def __init__(
        self, counts: Sequence[LabelCounts], slots: int, accumulation: int, ranks: Ranks
    ) -> None:
        self.scale = float(accumulation * ranks.count)
        local = sum((batch.divisors_both_ways() for batch in counts), np.zeros((2, slots)))
        self._wait_for_totals = ranks.begin_sum(Meeting.STEP_COUNTS, local)

    def divisors(self, counted: LabelCounts, gathered: LabelCounts) -> np.ndarray:
        """The step's divisors, for a batch that was `counted` on the host and is now `gathered`."""
        is_vector = gathered.vector_slots()
        if gathered.divisors is not counted.divisors:
            _require_same(_as_read(counted.divisors_both_ways(), is_vector), gathered)
        return _as_read(self._totals, is_vector)

    @property
    def is_labelled(self) -> np.ndarray:
        """By slot, whether any batch on any rank counts for it."""
        return self._totals.sum(0) != 0

    def end_training_step(self) -> None:
        self._totals  # noqa: B018 (a rank that has not gathered must learn of a mismatch too)

    @cached_property
    def _totals(self) -> np.ndarray:
        return self._wait_for_totals()


class SingleBatchWindow:
    """A step of one batch on each rank. The ranks add up the labels that it gathers.

    Sending the counts before `forward` would save a wait, but the step may yet change its labels,
    or return None.
    """

    def __init__(self, slots: int, ranks: Ranks) -> None:
        self.scale = float(ranks.count)
        self._slots, self._ranks = slots, ranks
        self._ranks_gathering: float | None = None
        self.is_labelled = np.zeros(slots, dtype=bool)

    def divisors(self, counted: LabelCounts, gathered: LabelCounts) -> np.ndarray:
        if self._ranks.count == 1:
            self.is_labelled |= gathered.divisors != 0
            return gathered.divisors
        return self._add_up(gathered.divisors, is_gathering=True)

    def end_training_step(self) -> None:
        """A rank that has returned without gathering brings zeros, until all have returned."""
        have_all_gathered = self._ranks.count in (1, self._ranks_gathering)
        while not have_all_gathered and self._ranks_gathering != 0:
            self._add_up(np.zeros(self._slots), is_gathering=False)
        self._ranks_gathering = None

    def _add_up(self, divisors: np.ndarray, is_gathering: bool) -> np.ndarray:
        total = self._ranks.sum(Meeting.GATHER_LOSSES, np.append(divisors, is_gathering))
        self._ranks_gathering = total[-1]
        self.is_labelled |= total[:-1] != 0
        return total[:-1]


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
