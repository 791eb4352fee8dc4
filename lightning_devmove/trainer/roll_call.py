"""The one exchange with which the ranks close each training batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..patches import Patches
from .adapter import loops, turns
from .ranks import Meeting, Ranks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_NOTHING = np.zeros(0)


class RollCall:
    """There they agree on whether to stop or to validate. It replaces Lightning's own broadcast.

    Attributes:
        figures: Gives further values to add up, so that they need no collective of their own.
    """

    def __init__(self, trainer: Trainer, patches: Patches, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self.figures: Callable[[], np.ndarray] = lambda: _NOTHING
        self._summed_figures: np.ndarray | None = None
        self._unheard: Callable[[], np.ndarray] | None = None
        if ranks.count == 1 or trainer.predicting:
            return
        self._sigterm = turns.Sigterm(trainer, patches)
        if trainer.training:
            self._clock = turns.ValidationClock(trainer, patches)
            turns.after_training_batch(trainer, patches, self._end_batch)

    def begin_in_backward(self, values: np.ndarray) -> Callable[[], np.ndarray]:
        """Hold it now, and add up `values` in it. The result waits for their total."""
        if self._ranks.count == 1:
            return lambda: values
        if not self._trainer.lightning_module.automatic_optimization:  # the step is not over
            return self._ranks.begin_sum(Meeting.BACKWARD, values)
        return self._begin(Meeting.BACKWARD, values)

    def summed_figures(self) -> np.ndarray:
        """After a step's last backward. Holds the roll call, unless that has."""
        if self._summed_figures is None:
            self._begin(Meeting.BATCH_END, _NOTHING)()
        assert self._summed_figures is not None
        return self._summed_figures

    def begin_evaluation(self) -> None:
        if self._trainer.state.fn == "fit":
            self._hear_earlier()
            self._clock.is_due = False
        self.stop_if_signalled(Meeting.EVALUATION_START)

    def stop_if_signalled(self, meeting: Meeting) -> None:
        """Outside training. Call it on every rank."""
        if self._ranks.sum(meeting, [self._sigterm.has_come]).item():
            self._sigterm.stop_now()

    def leave_evaluation_if_signalled(self) -> None:
        """The other ranks come when they have the signal too, or have run out of batches."""
        if self._sigterm.has_come:
            self.stop_if_signalled(Meeting.EVALUATION_END)

    def _begin(self, meeting: Meeting, values: np.ndarray) -> Callable[[], np.ndarray]:
        flags = [self._sigterm.has_come, self._clock.has_run_out()]
        wait = self._ranks.begin_sum(meeting, np.concatenate([flags, values, self.figures()]))
        self._hear_earlier()

        def hear() -> np.ndarray:
            total, end = wait(), len(flags) + len(values)
            if total[0]:
                self._sigterm.tell_lightning()
            self._clock.is_due, self._summed_figures = bool(total[1]), total[end:]
            return total[len(flags) : end]

        return hear

    def _hear_earlier(self) -> None:
        hear, self._unheard = self._unheard, None
        if hear is not None:
            hear()
            self._summed_figures = None

    def _end_batch(self) -> None:
        if self._summed_figures is None and loops.is_accumulating(self._trainer):
            # Within a step nothing else makes the ranks wait, so the answer is heard a batch later.
            self._unheard = self._begin(Meeting.BATCH_END, _NOTHING)
        else:
            self.summed_figures()
        self._summed_figures = None
