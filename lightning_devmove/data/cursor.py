"""Where a mixer is in its stream, and where it goes on from when it is next iterated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class FitProgress(NamedTuple):
    """Where the fit loop takes itself to be.

    Lightning tells a loader only the epoch's number. That is one higher than the saved one both
    when an epoch was finished and when `max_steps` broke it off and it is to go on.

    Attributes:
        done: The batches of this epoch that it has completed.
        limit: The batches in its epochs.
        unloaded_state: The loader's state in the checkpoint, if Lightning has not loaded it.
    """

    done: int
    limit: float
    unloaded_state: dict[str, Any] | None


@dataclass
class Cursor:
    """Attributes:
    lap: How often the epoch was begun again, as a CombinedLoader does with its shorter loaders.
    position: The batches handed out in this lap.
    shift: How far the caller's epoch number is ahead of `epoch`. Lightning uses up a number when
        `max_steps` breaks an epoch off.
    asked: What `set_epoch` was given since the last iteration began.
    """

    epoch: int = 0
    lap: int = 0
    position: int = 0
    shift: int = 0
    asked: int | None = None
    is_loaded: bool = False
    is_begun: bool = False
    is_told_epochs: bool = False

    def ask(self, epoch: int) -> None:
        self.asked, self.is_told_epochs = epoch, True
        if not self.is_loaded:
            self._go_to(epoch)

    def begin(self, length: int, fit: FitProgress | None) -> None:
        asked = self.asked
        epoch_is_over = self.position >= length if self.is_loaded else self.is_begun
        if asked is not None and fit is not None:
            self._follow(asked, length, fit)
        elif asked is not None:
            if asked != self.epoch + self.shift:
                self._go_to(asked)
        elif epoch_is_over:
            self.position = 0
            if self.is_told_epochs:
                self.lap += 1
            else:
                self.epoch += 1
        self.asked, self.is_loaded, self.is_begun = None, False, True

    def _follow(self, asked: int, length: int, fit: FitProgress) -> None:
        if fit.done:
            self.shift = asked - self.epoch
            # Batches that were fetched for a step which was never taken are due again.
            if not self.is_loaded or self.lap * length + self.position > fit.done:
                self.lap, self.position = divmod(fit.done, length)
        elif asked > self.epoch + self.shift:
            self.epoch += bool(self.lap or self.position)
            self.lap, self.position, self.shift = 0, 0, asked - self.epoch
        else:
            self._go_to(asked)

    def _go_to(self, asked: int) -> None:
        if asked < self.epoch + self.shift:  # another run
            self.shift = 0
        self.epoch, self.lap, self.position = asked - self.shift, 0, 0
