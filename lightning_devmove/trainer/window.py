"""The batches of one optimizer step, and their labels' counts over all ranks."""

from __future__ import annotations

import numpy as np

from ..tasks.shipped import Shipped
from ..tasks.survey import Survey
from .lookahead import Item
from .ranks import Ranks


class Window:
    """The ranks' counts are added when the first batch's losses are due.

    Attributes:
        scale: Undoes DDP's mean over ranks and Lightning's division by `accumulate_grad_batches`,
            which it also applies to a short last window.
        totals: Each slot's count over the step.
        logged_totals: The same for the losses that are logged, if a step gathers several.
        factors: What the slots' sums were last multiplied by, kept to spare a copy.
    """

    def __init__(self, items: list[Item], accumulation: int, ranks: Ranks) -> None:
        self.scale = float(accumulation * ranks.count)
        self.totals: np.ndarray | None = None
        self.logged_totals: np.ndarray | None = None
        self.factors: Shipped | None = None
        self._ranks = ranks
        self._counts = {item.index: item.survey.counts for item in items if item.survey is not None}
        self._later = items[1:]

    def totals_with(self, index: int, survey: Survey) -> np.ndarray:
        """The totals, given what the batch at `index` holds now that its losses are due."""
        if self.totals is None or len(self._counts) == 1:
            for item in self._later:
                # The first output may have shown that labels are soft, which changes their count.
                if item.index > index and item.survey is not None and item.survey.is_outdated():
                    item.survey, item.staged = item.survey.again(item.batch), None
                    self._counts[item.index] = item.survey.counts
            self._later = []
            self._counts[index] = survey.counts
            self.totals = self._ranks.sum(self.local_totals())
        elif (counted := self._counts[index]) is not survey.counts:
            changed = np.flatnonzero(~np.isclose(survey.counts, counted, rtol=1e-12, atol=0))
            if changed.size:
                slot = changed[0]
                raise RuntimeError(
                    f"Task {survey.tasks.names[slot]!r}: with accumulate_grad_batches > 1, a "
                    "batch's label count must not change after on_before_batch_transfer, since "
                    f"earlier batches of the step were weighted by it. It was {counted[slot]:g} "
                    f"and is now {survey.counts[slot]:g}. Make or edit the labels in "
                    "on_before_batch_transfer or the loader, or do not accumulate."
                )
        return self.totals

    def local_totals(self) -> np.ndarray:
        first, *others = self._counts.values()
        return sum(others, first)
