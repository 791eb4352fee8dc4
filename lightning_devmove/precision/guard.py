"""The callback that logs the loss scale and stops a run whose scale has collapsed."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from ..trainer.adapter import logs, loops
from ..trainer.adapter.namespaces import Callback
from .master_weights import MasterWeightsPrecision
from .scale_watch import DEFAULT_MIN_SCALE, ScaleWatch, positive_number


class LossScaleGuard(Callback):
    """A callback that logs the loss scale, and stops a run whose scale has collapsed.

    It serves `precision="16-mixed"` and `MasterWeightsPrecision`, and logs `train/loss_scale` and
    `train/skipped_steps`. On CUDA it reads the scale one step late, so that it never stalls the
    device.

    Args:
        min_scale: Under this scale it raises FloatingPointError. By default, the minimum of
            `MasterWeightsPrecision`, or else 1e-4.

    Example:
        >>> import lightning as L
        >>> from lightning.pytorch.demos import BoringModel
        >>> from lightning_devmove import LossScaleGuard, MasterWeightsPrecision
        >>> class Overflowing(BoringModel):
        ...     def training_step(self, batch, batch_idx):
        ...         return self(batch).float().sum() * 1e6
        >>> guard, plugin = LossScaleGuard(), MasterWeightsPrecision("float16", init_scale=128)
        >>> options = {"accelerator": "cpu", "max_steps": 3, "barebones": True}
        >>> L.Trainer(callbacks=[guard], plugins=[plugin], **options).fit(Overflowing())
        >>> guard.scale, guard.skipped_steps
        (16.0, 3)
    """

    def __init__(self, min_scale: float | None = None) -> None:
        self._min_scale = None if min_scale is None else positive_number("min_scale", min_scale)
        self._watch = self._own_watch = ScaleWatch(self._min_scale or DEFAULT_MIN_SCALE)
        self._is_active = self._has_stepped = False

    @property
    def scale(self) -> float:
        """The loss scale. NaN before training, and under a precision that has none."""
        return self._watch.scale

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps have overflowed, and so were skipped."""
        return self._watch.skipped_steps

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":  # which may be running from within a fit
            return
        self._has_stepped = False
        loops.check_lightning(trainer)
        plugin = trainer.precision_plugin
        self._watch = self._own_watch
        self._is_active = trainer.scaler is not None and trainer.scaler.is_enabled()
        if not self._is_active:
            _say_idle(trainer.precision)
        elif isinstance(plugin, MasterWeightsPrecision):
            self._watch = plugin.watch
            self._watch.min_scale = self._min_scale or self._watch.min_scale

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_active:
            self._watch.reset_to(trainer.scaler)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._feeds_watch:
            self._end_step(trainer)  # manual optimization may step several times in a batch
            self._watch.note_backward(trainer, loss)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._end_step(trainer)
        self._has_stepped = self._feeds_watch

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._end_step(trainer)
        if self._is_active and not loops.is_accumulating(trainer):
            metrics = self._publish(trainer)
            if logs.is_logging_step(trainer):
                logs.add_to_next_log(trainer, metrics)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._is_active:
            self._watch.catch_up()
            self._publish(trainer)
            self._watch.check(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self._feeds_watch:
            self._watch.reset_to(trainer.scaler)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        logs.drop_next_log(trainer)
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        return self._watch.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._watch.load_state_dict(state_dict)

    @property
    def _feeds_watch(self) -> bool:
        """`MasterWeightsPrecision` feeds its own."""
        return self._is_active and self._watch is self._own_watch

    def _end_step(self, trainer: Any) -> None:
        if self._has_stepped:
            self._has_stepped = False
            self._watch.note_step(trainer, trainer.scaler)

    def _publish(self, trainer: Any) -> dict[str, Tensor]:
        """Not by `self.log`, which would copy each number to the device and wait for it."""
        figures = {"train/loss_scale": self.scale, "train/skipped_steps": self.skipped_steps}
        metrics = {
            key: torch.tensor(value, dtype=torch.float32, device="cpu")
            for key, value in figures.items()
        }
        logs.callback_metrics(trainer).update(metrics)
        return metrics


def _say_idle(precision: str) -> None:
    message = f"LossScaleGuard does nothing here: precision {precision!r} has no loss scale."
    if precision == "16-true":
        rank_zero_warn(f"{message} For float16 weights with one, use MasterWeightsPrecision.")
    else:
        rank_zero_info(message)
