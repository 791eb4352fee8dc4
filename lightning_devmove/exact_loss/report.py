"""Publishing the exact means to loggers and callbacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from ..trainer.adapter import logs
from ..trainer.loaders import loader_names
from .totals import Number, Totals, is_known_to_be

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRAIN = "train/exact_loss"


class ExactLossReport:
    """A key that the user logs too keeps the user's value.

    Args:
        verify: Called wherever the device is waited for anyway, before a figure is logged.
    """

    def __init__(self, trainer: Trainer, verify: Callable[[], None]) -> None:
        self._trainer, self._verify = trainer, verify
        self._dtype = torch.float32
        self._epoch: Totals | None = None
        self._evaluation_keys: set[str] = set()

    def note_dtype(self, dtype: torch.dtype) -> None:
        if dtype is torch.float64:
            self._dtype = dtype

    def start_training_epoch(self) -> None:
        self._epoch = None

    def end_step(self, totals: Totals) -> None:
        """Only a logging step waits for the device."""
        trainer = self._trainer
        self._epoch = (self._epoch or Totals()) + totals
        if is_known_to_be(totals.count, 0):
            return
        metrics = self._ours({_TRAIN: totals.mean()})
        logs.callback_metrics(trainer).update(metrics)
        if trainer.loggers and logs.is_logging_step(trainer):
            self._verify()
            logs.add_to_next_log(trainer, {key: value.cpu() for key, value in metrics.items()})

    def end_training_epoch(self) -> None:
        self._verify()
        totals, self._epoch = self._epoch, None
        if totals is not None:
            if not totals.count:
                rank_zero_warn(
                    "ExactLoss counted nothing in a whole epoch, so nothing was learnt. Check "
                    "count, shift and ignore_index, and that training_step returns its loss."
                )
            mean = float(totals.mean())
            logs.callback_metrics(self._trainer).update(self._ours({_TRAIN: mean}))
            # In loggers, the plain key is the series of single steps.
            logs.add_to_next_log(self._trainer, self._ours({f"{_TRAIN}_epoch": mean}))

    def end_evaluation(self, stage: str, by_loader: Mapping[str, Totals]) -> None:
        self._verify()
        trainer = self._trainer
        if trainer.sanity_checking:
            return
        # A key without a value must not keep an earlier epoch's, which a checkpoint would use.
        figures: dict[str, Number] = dict.fromkeys(self._evaluation_keys, math.nan)
        if by_loader:
            figures[f"{stage}/exact_loss"] = sum(by_loader.values(), Totals()).mean()
        if len(loader_names(trainer)) > 1:
            figures |= {f"{stage}/{name}/exact_loss": t.mean() for name, t in by_loader.items()}
        self._evaluation_keys = set(figures)
        metrics = self._ours(figures)
        logs.callback_metrics(trainer).update(metrics)
        logs.add_evaluation_results(trainer, metrics)

    def _ours(self, figures: Mapping[str, Number]) -> dict[str, Tensor]:
        users = logs.keys_logged_by_user(self._trainer)
        return {key: self._as_tensor(value) for key, value in figures.items() if key not in users}

    def _as_tensor(self, value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self._dtype)
        return torch.scalar_tensor(value, dtype=self._dtype, device="cpu")
