"""Adding up the losses that validation and test steps return."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..trainer.adapter import loops, steps
from ..trainer.loaders import loader_names
from ..trainer.pipeline import Pipeline
from ..trainer.ranks import Meeting, Ranks
from .report import ExactLossReport
from .step_count import StepCount
from .totals import Number, Totals


class Evaluation:
    """The totals of one epoch of validation or test, by loader."""

    def __init__(
        self, pipeline: Pipeline, step_count: StepCount, report: ExactLossReport, ranks: Ranks
    ) -> None:
        self._pipeline, self._trainer = pipeline, pipeline.trainer
        self._step_count, self._report, self._ranks = step_count, report, ranks
        self._totals: dict[int, Totals] = defaultdict(Totals)
        self._without_loss: set[int] = set()  # loaders whose step returned something else
        name = loops.evaluation_step_name(self._trainer)
        steps.wrap_step(self._trainer, pipeline.patches, name, self._run_step)

    def start_epoch(self) -> None:
        self._totals.clear()
        self._without_loss.clear()

    def end_epoch(self) -> dict[str, Totals]:
        """By name, the totals over all ranks of the loaders whose steps returned losses."""
        names = loader_names(self._trainer)
        table = np.zeros((len(names), 4))  # loss, count, has_loss, has_other: one collective
        for loader, totals in self._totals.items():
            table[loader, :3] = float(totals.loss), float(totals.count), 1
        table[list(self._without_loss), 3] = 1
        self.start_epoch()
        rows = zip(names, self._ranks.sum(Meeting.EVALUATION_SCORES, table).tolist())
        return {
            name: Totals(loss, count)
            for name, (loss, count, has_loss, has_other) in rows
            if has_loss and not has_other
        }

    def _run_step(self, step: Callable[[], Any], from_loop: Any, given: Any) -> Any:
        prepared = self._pipeline.in_hand
        if prepared is None or Pipeline.find(self._trainer) is not self._pipeline:
            return step()  # it belongs to a run within this one
        totals_of = self._step_count.watch(from_loop, given, prepared)
        output = step()
        if output is None or prepared.loader in self._without_loss:
            return output
        if (loss := _loss_if_returned(output)) is not None:
            self._totals[prepared.loader] += totals_of(loss, output)
            if isinstance(loss, Tensor):
                self._report.note_dtype(loss.dtype)
        elif not isinstance(output, Mapping) or "loss" in output:
            # Predictions, perhaps, of which a batch of one row could pass for a loss.
            self._without_loss.add(prepared.loader)
        return output


def _loss_if_returned(output: Any) -> Number | None:
    is_named = isinstance(output, Mapping)
    loss = output.get("loss") if is_named else output
    if isinstance(loss, Tensor):
        is_one_number = loss.numel() == 1 if is_named else not loss.ndim
        return loss if is_one_number and loss.is_floating_point() else None
    return float(loss) if isinstance(loss, (float, np.floating)) else None
