"""Publishing losses and scores to loggers, callbacks and the progress bar.

`self.log` costs too much for hundreds of keys, and pairs the ranks' values by their order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from .. import _private
from ..patches import Patches
from ..tasks.gather import loss_factors
from ..tasks.measure import Measurement
from ..tasks.score_views import MOST_LISTED_TASKS
from ..tasks.scoreboard import Scoreboard
from ..tasks.scores import Scores, loss_figures
from ..tasks.shipped import Shipped, widest_float
from .loaders import loader_names
from .ranks import Ranks
from .task_state import TaskState
from .window import Window


class Report:
    def __init__(self, trainer: Any, state: TaskState, ranks: Ranks, patches: Patches) -> None:
        self._trainer, self._state, self._ranks = trainer, state, ranks
        self._module = state.module
        # By stage: the board of all loaders, then with several loaders, each one's.
        self._boards: dict[str, dict[str, Scoreboard]] = {}
        self._step_sums: Tensor | None = None
        self._dtype = torch.float32
        if any(parameter.dtype is torch.float64 for parameter in self._module.parameters()):
            self._dtype = torch.float64
        self._published: dict[str, Scores] = {}
        _private.wrap_result_printing(trainer, patches, self._compactly)

    def start_epoch(self, stage: str) -> None:
        tasks = self._state.tasks
        names = [] if stage == "train" else loader_names(self._trainer)
        prefixes = [stage, *(f"{stage}/{name}" for name in names if len(names) > 1)]
        with_metrics = stage != "train" or self._module.train_metrics
        kept = self._boards.get(stage, {})  # some metrics, such as MinMaxMetric, span epochs
        for board in kept.values():
            board.reset()
        self._boards[stage] = {p: kept.get(p) or Scoreboard(tasks, with_metrics) for p in prefixes}
        if stage == "train":
            self._step_sums = None

    def add(self, stage: str, loader: int, measurement: Measurement) -> None:
        if stage not in self._boards:  # a resumed epoch has no start
            self.start_epoch(stage)
        pooled, *by_loader = self._boards[stage].values()
        boards = [pooled, *by_loader[loader : loader + 1]]
        Scoreboard.record(boards, measurement)
        for board in boards:
            board.tidy()
        if stage == "train" and measurement.sums is not None:
            sums = measurement.sums
            self._step_sums = sums if self._step_sums is None else self._step_sums + sums
            self._dtype = measurement.dtype

    def end_step(self, window: Window) -> None:
        """Publish the loss of an optimizer step. Only a logging step waits for the device."""
        trainer, tasks, totals = self._trainer, self._state.tasks, window.logged_totals
        sums, self._step_sums = self._step_sums, None
        if totals is None or not totals.any():
            return
        if self._ranks.count > 1:
            device = trainer.strategy.root_device
            total = torch.zeros(len(tasks), dtype=widest_float(device), device=device)
            sums = total if sums is None else total.add_(sums)
            dist.all_reduce(sums)
        if sums is None:
            return
        if _private.is_logging_step(trainer) and (trainer.loggers or trainer.progress_bar_callback):
            figures = loss_figures(tasks, sums.numpy(force=True), totals, with_columns=False)
            for number, task in enumerate(tasks.tasks):
                if not totals[tasks.slots(number)].any():
                    del figures[f"{task.name}/loss"]
            metrics = self._publish("train", figures, self._dtype is torch.float64, ["loss"])
            _private.log_to_loggers(trainer, metrics)
        else:
            _private.callback_metrics(trainer)["train/loss"] = self._step_loss(sums, totals, window)

    def end_epoch(self, stage: str) -> None:
        if stage not in self._boards:
            self.start_epoch(stage)
        self._published = scores = self._scores(self._boards[stage])
        for board in self._boards[stage].values():
            board.reset()
        if self._trainer.sanity_checking:
            del self._boards[stage]
        if self._trainer.sanity_checking or scores[stage].is_empty:
            return
        self._module.task_scores.update(scores)
        metrics: dict[str, Tensor] = {}
        for prefix, part in scores.items():
            shown = part.headline_keys if prefix == stage != "train" else []
            published = self._publish(prefix, part.figures, part.is_double, shown)
            if clash := published.keys() & metrics.keys():
                raise ValueError(
                    f"Loaders and tasks need different names. Found two meanings of {min(clash)!r}."
                )
            metrics |= published
        if stage == "train":
            # In loggers, the plain keys are the series of single steps.
            renamed = {k + "_epoch" * k.endswith("/loss"): value for k, value in metrics.items()}
            _private.log_to_loggers(self._trainer, renamed, epoch_ended=True)
        else:
            _private.add_evaluation_results(self._trainer, metrics)
        self._report_undefined(stage, scores[stage].undefined)

    def _step_loss(self, sums: Tensor, totals: np.ndarray, window: Window) -> Tensor:
        factors = loss_factors(self._state.tasks, totals, window.scale)
        if len(factors) == 1:
            return (sums * (factors.item() / window.scale)).squeeze()
        if window.factors is None or not np.array_equal(window.factors.host, factors):
            window.factors = Shipped(factors)
        return (sums.dot(window.factors.on(sums.device)) / window.scale).to(self._dtype)

    def _scores(self, boards: Mapping[str, Scoreboard]) -> dict[str, Scores]:
        if self._ranks.count == 1:
            return {prefix: board.scores() for prefix, board in boards.items()}
        ranks = self._ranks.gather({prefix: board.export() for prefix, board in boards.items()})
        return self._ranks.from_first(
            lambda: {
                p: board.scores([rank[p] for rank in ranks or ()]) for p, board in boards.items()
            }
        )

    def _publish(
        self, prefix: str, figures: Mapping[str, float], is_double: bool, shown: list[str]
    ) -> dict[str, Tensor]:
        dtype = torch.float64 if is_double else torch.float32
        values = torch.tensor(list(figures.values()), dtype=dtype, device="cpu")
        # Clones, since a view would take all the values with it into each copy and checkpoint.
        metrics = {f"{prefix}/{k}": value.clone() for k, value in zip(figures, values.unbind())}
        _private.callback_metrics(self._trainer).update(metrics)
        bar = _private.progress_bar_metrics(self._trainer)
        bar.update({f"{prefix}/{key}": figures[key] for key in shown})
        return metrics

    def _report_undefined(self, stage: str, keys: list[str]) -> None:
        reported = vars(self._module).setdefault("_devmove_undefined", set())
        new = [f"{stage}/{key}" for key in keys if f"{stage}/{key}" not in reported]
        reported.update(new)
        if new:
            more = f" and {len(new) - 5} more" if len(new) > 5 else ""
            rank_zero_warn(
                f"Undefined, for lack of labels or of one of their classes: {', '.join(new[:5])}"
                f"{more}. These are logged as NaN and left out of means."
            )

    def _compactly(self, print_results: Callable[..., None]) -> Callable[..., None]:
        """With many tasks, print how their scores are spread in place of a line for each key."""

        def print_compactly(results: list[dict[str, Any]], stage: str) -> None:
            if len(self._state.tasks) <= MOST_LISTED_TASKS:
                return print_results(results, stage)
            hidden = {
                f"{prefix}/{key}"
                for prefix, scores in self._published.items()
                for key in scores.figures.keys() - scores.headline_keys
            }
            print_results([{k: v for k, v in r.items() if k not in hidden} for r in results], stage)
            print(next(iter(self._published.values())))

        return print_compactly
