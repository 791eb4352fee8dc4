"""Where a mixer is in its stream, and where it goes on from when it is next iterated."""

from __future__ import annotations

from dataclasses import dataclass

from .._private import FitProgress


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
        asked, is_loaded = self.asked, self.is_loaded
        if asked is not None and fit is not None:
            self._follow(asked, length, fit)
        elif asked is not None:
            if asked != self.epoch + self.shift:
                self._go_to(asked)
        elif self.position >= length if is_loaded else self.is_begun:
            self.position = 0
            if self.is_told_epochs:
                self.lap += 1
            else:
                self.epoch += 1
        self.asked, self.is_loaded, self.is_begun = None, False, True

    def _follow(self, asked: int, length: int, fit: FitProgress) -> None:
        if fit.done:
            self.shift = asked - self.epoch
            # An exception may have struck a batch that was fetched, which is then due again.
            if not self.is_loaded or self.lap * length + self.position == fit.done + 1:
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
