"""The one exchange with which the ranks close each training batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..patches import Patches
from .adapter import loops, own_decisions
from .ranks import Meeting, PendingSum, Ranks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_NOTHING = np.zeros(0)
_MOST_WAITS, _SECONDS_A_WAIT = 3, 2.0


class RollCall:
    """There they agree on whether to stop or to validate. It replaces Lightning's own broadcast.

    Attributes:
        figures: Gives further values to add up, so that they need no collective of their own.
    """

    def __init__(self, trainer: Trainer, patches: Patches, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self.figures: Callable[[], np.ndarray] = lambda: _NOTHING
        self._is_held = False  # for the batch in hand
        self._summed_figures = _NOTHING
        self._hear_earlier: Callable[[], Any] | None = None
        self._call_to_leave: PendingSum | None = None
        self._waits_left = _MOST_WAITS
        if ranks.count == 1 or trainer.predicting:
            return
        self._sigterm = own_decisions.Sigterm(trainer, patches)
        if trainer.training:
            self._clock = own_decisions.ValidationClock(trainer, patches)
            own_decisions.after_training_batch(trainer, patches, self._end_batch)
            # Or a rank that has stopped alone would leave the others waiting.
            meet = partial(ranks.sum, Meeting.EPOCH_END, ())
            own_decisions.after_training_epoch(trainer, patches, meet)

    def begin_in_backward(self, values: np.ndarray) -> Callable[[], np.ndarray]:
        """Hold it now, and add up `values` in it. The result waits for their total."""
        if self._ranks.count == 1:
            return lambda: values
        if not self._trainer.lightning_module.automatic_optimization:  # the step is not over
            return self._ranks.begin_sum(Meeting.BACKWARD, values)
        return self._begin(Meeting.BACKWARD, values)

    def summed_figures(self) -> np.ndarray:
        """After a step's last backward. Holds the roll call, unless that has."""
        if not self._is_held:
            self._begin(Meeting.BATCH_END, _NOTHING)()
        return self._summed_figures

    def begin_evaluation(self) -> None:
        if self._trainer.state.fn == "fit":
            self._catch_up()
            self._clock.is_due = False
        self.stop_if_signalled(Meeting.EVALUATION_START)

    def leave_evaluation_if_signalled(self) -> None:
        """The other ranks come when they have the signal too, or have run out of batches.

        They may instead be waiting in a collective of the next step, so this rank goes on if
        they do not come soon.
        """
        if not self._sigterm.has_come:
            return
        if self._call_to_leave is None:
            self._call_to_leave = self._ranks.begin_vote(Meeting.EVALUATION_END, True)
        self._waits_left -= 1
        if self._call_to_leave.is_done_within(_SECONDS_A_WAIT if self._waits_left >= 0 else 0):
            self.end_evaluation()

    def end_evaluation(self) -> None:
        if self._call_to_leave is None:
            return self.stop_if_signalled(Meeting.EVALUATION_END)
        self._call_to_leave.wait()
        self._sigterm.stop_now()

    def stop_if_signalled(self, meeting: Meeting) -> None:
        """Outside training. Call it on every rank."""
        if self._ranks.begin_vote(meeting, self._sigterm.has_come).wait().item():
            self._sigterm.stop_now()

    def _begin(self, meeting: Meeting, values: np.ndarray) -> Callable[[], np.ndarray]:
        votes = [self._sigterm.has_come, self._clock.has_run_out()]
        wait = self._ranks.begin_sum(meeting, np.concatenate([votes, values, self.figures()]))
        self._is_held = True
        self._catch_up()

        def hear() -> np.ndarray:
            (signalled, due), total, self._summed_figures = np.split(wait(), [2, 2 + len(values)])
            if signalled:
                self._sigterm.tell_lightning()
            self._clock.is_due = bool(due)
            return total

        return hear

    def _catch_up(self) -> None:
        hear, self._hear_earlier = self._hear_earlier, None
        if hear is not None:
            hear()

    def _end_batch(self) -> None:
        if not self._is_held and loops.is_accumulating(self._trainer):
            # Within a step nothing else makes the ranks wait, so the answer is heard a batch later.
            self._hear_earlier = self._begin(Meeting.BATCH_END, _NOTHING)
        else:
            self.summed_figures()
        self._is_held = False
