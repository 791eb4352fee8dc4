"""The points at which each rank decides by itself to stop or to validate."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from ...patches import Patches
from .loops import evaluation_loop

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Sigterm:
    """Keeps a SIGTERM from Lightning until the ranks have agreed on it.

    Lightning's handler starts a collective wherever the signal strikes, and its loop another before
    each batch, for which it waits for the device.

    Attributes:
        has_come: Whether this rank has had the signal.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self.has_come = trainer, False
        patches.set(trainer._signal_connector, "_sigterm_notifier_fn", self._note)
        patches.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)

    def tell_lightning(self) -> None:
        """It then stops at the end of the batch."""
        self._trainer._signal_connector.received_sigterm = True

    def stop_now(self) -> NoReturn:
        self.tell_lightning()
        raise sys.modules[type(self._trainer.fit_loop).__module__].SIGTERMException

    def _note(self, number: Any, _: Any) -> None:
        launcher = self._trainer.strategy.launcher
        if launcher is not None and not self.has_come:
            launcher.kill(number)  # passes the signal on to the processes that it has started
        self.has_come = True


class ValidationClock:
    """Has a time-based `val_check_interval` go by `is_due`, and not by this rank's own clock."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer: Any = trainer
        self._interval = getattr(trainer, "_val_check_time_interval", None)
        self.is_due = False
        if self._interval is not None:
            loop = trainer.fit_loop.epoch_loop
            self._stock = loop._should_check_val_fx
            patches.set(loop, "_should_check_val_fx", self._should_validate)

    def has_run_out(self) -> bool:
        if self._interval is None:
            return False
        return time.monotonic() - self._trainer._last_val_time >= self._interval

    def _should_validate(self, fetcher: Any) -> bool:
        trainer, latest = self._trainer, self._trainer._last_val_time
        trainer._last_val_time = -math.inf if self.is_due else math.inf
        try:
            return self._stock(fetcher)
        finally:
            trainer._last_val_time = latest


def after_training_batch(trainer: Trainer, patches: Patches, action: Callable[[], Any]) -> None:
    """After its hooks, and before the loop decides whether to validate or to stop."""
    patches.call_before(trainer.fit_loop.epoch_loop, "on_advance_end", action)


def after_training_epoch(trainer: Trainer, patches: Patches, action: Callable[[], Any]) -> None:
    """Before its hooks."""
    patches.call_before(trainer.fit_loop, "on_advance_end", action)


def surround_evaluation(
    trainer: Trainer,
    patches: Patches,
    start: Callable[[], None],
    between_batches: Callable[[], None],
    end: Callable[[], None],
) -> None:
    """`start` comes before the loop's hooks for it, and so does `end`."""
    loop = evaluation_loop(trainer)
    patches.call_before(loop, "reset", start)
    patches.call_before(loop, "_evaluation_step", between_batches)
    patches.call_before(loop, "on_run_end", end)
