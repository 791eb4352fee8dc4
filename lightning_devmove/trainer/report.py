"""Publishing losses and scores to loggers, callbacks and the progress bar."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from .. import _private
from ..batches.streams import HostCopy
from ..patches import Patches
from ..scores.batch_scores import BatchScores
from ..scores.mean_losses import mean_losses
from ..scores.scoreboard import Scoreboard
from ..scores.scores import Scores
from ..tasks.count_check import CountCheck
from ..tasks.label_counts import LabelCounts
from ..tasks.task_set import TaskSet
from ..tasks.tensors import to_host_array, widest_float
from .adapter import logs, loops
from .adapter.patched_trainer import wrap_result_printing
from .loaders import loader_names
from .lockstep import Lockstep
from .ranks import Meeting

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_STEP_LOSS = "train/loss"
_MOST_NAMED = 5


class Report:
    """Adds up each stage's scores and publishes them, bar the keys that the user logs too."""

    def __init__(
        self, trainer: Trainer, tasks: Callable[[], TaskSet], lockstep: Lockstep, patches: Patches
    ) -> None:
        self._trainer, self._tasks, self._ranks = trainer, tasks, lockstep.ranks
        self._roll_call = lockstep.roll_call
        self._roll_call.figures = self._step_on_host
        self._module: Any = trainer.lightning_module
        # By stage: the board of all loaders, then with several loaders, each one's.
        self._boards: dict[str, dict[str, Scoreboard]] = {}
        self._published: dict[str, Scores] = {}
        self._published_keys: dict[str, set[str]] = {}
        # The running step's summed losses and divisors on this rank, by batch.
        self._step: list[tuple[Tensor | None, np.ndarray]] = []
        self._loss_for_bar: HostCopy | None = None
        patches.on_undo(self._free_pinned_loss)
        wrap_result_printing(trainer, patches, self._compactly)

    def _free_pinned_loss(self) -> None:
        self._loss_for_bar = None

    def check_later(self, counts: LabelCounts) -> None:
        self._count_check.add(counts)

    # Optimizer steps.

    def add_to_step(self, sums: Tensor | None, divisors: np.ndarray) -> None:
        self._step.append((sums, divisors))

    def take_back_from_step(self) -> None:
        self._step.pop()

    def end_step(self) -> None:
        """Only the first step and logging steps wait for the device."""
        trainer, tasks = self._trainer, self._tasks()
        sums, divisors = self._own_step() if self._ranks.count == 1 else self._step_of_all_ranks()
        self._step = []
        if sums is None or not divisors.any():
            return
        values = mean_losses(tasks, sums, divisors)
        is_active = [True, *tasks.sum_by_task(divisors).tolist()]
        keys = self._ours([key for key, active in zip(self._step_keys, is_active) if active])
        by_key = dict(zip(self._step_keys, values.unbind()))
        metrics = _as_copies(keys, [by_key[key] for key in keys])
        logs.callback_metrics(trainer).update(metrics)
        if logs.is_logging_step(trainer) and trainer.loggers:
            on_host = dict(zip(self._step_keys, values.cpu().unbind()))
            self._count_check.verify()
            logs.add_to_next_log(trainer, {key: on_host[key] for key in keys})
            self._warn_of_nan_step(on_host)
        elif values.is_cpu:
            self._warn_of_nan_step(by_key)
        if _STEP_LOSS in metrics and trainer.progress_bar_callback is not None:
            self._show_on_bar(metrics[_STEP_LOSS])

    def _own_step(self) -> tuple[Tensor | None, np.ndarray]:
        sums = [sums for sums, _ in self._step if sums is not None]
        divisors = sum((divisors for _, divisors in self._step), np.zeros(len(self._tasks())))
        return sum(sums[1:], sums[0]) if sums else None, divisors

    def _step_on_host(self) -> np.ndarray:
        """For the roll call: the divisors, and the sums unless reading those would be a sync."""
        if loops.is_accumulating(self._trainer):
            return np.zeros(0)
        sums, divisors = self._own_step()
        if self._trainer.strategy.root_device.type != "cpu":
            return divisors
        return np.append(divisors, 0 * divisors if sums is None else to_host_array(sums))

    def _step_of_all_ranks(self) -> tuple[Tensor | None, np.ndarray]:
        figures, slots = self._roll_call.summed_figures(), len(self._tasks())
        if not figures[:slots].any():
            return None, figures[:slots]
        if len(figures) > slots:
            return torch.from_numpy(figures[slots:]), figures[:slots]
        device, (sums, _) = self._trainer.strategy.root_device, self._own_step()
        total = torch.zeros(slots, dtype=widest_float(device), device=device)
        dist.all_reduce(total if sums is None else total.add_(sums))
        return total, figures

    def _show_on_bar(self, loss: Tensor) -> None:
        """The bar gets the latest loss that has reached the host by itself."""
        bar, copy = logs.progress_bar_metrics(self._trainer), self._loss_for_bar
        if loss.is_cpu or _STEP_LOSS not in bar or logs.is_logging_step(self._trainer):
            bar[_STEP_LOSS], self._loss_for_bar = loss.item(), None
        elif loss.is_cuda and (copy is None or copy.has_arrived()):
            if copy is not None:
                bar[_STEP_LOSS] = copy.value()
            self._loss_for_bar = HostCopy(loss)

    # Epochs.

    def start_epoch(self, stage: str) -> None:
        tasks = self._tasks()
        names = [] if stage == "train" else loader_names(self._trainer)
        prefixes = [stage, *(f"{stage}/{name}" for name in names if len(names) > 1)]
        with_metrics = stage != "train" or self._module.train_metrics
        kept = self._boards.get(stage, {})  # some metrics, such as MinMaxMetric, span epochs
        for board in kept.values():
            board.reset()
        self._boards[stage] = {p: kept.get(p) or Scoreboard(tasks, with_metrics) for p in prefixes}
        if stage == "train":
            self._step = []

    def add(self, stage: str, loader: int, scores: BatchScores) -> None:
        if stage not in self._boards:  # a resumed epoch has no start
            self.start_epoch(stage)
        pooled, *by_loader = self._boards[stage].values()
        for board in (pooled, *by_loader[loader : loader + 1]):
            board.add(scores)

    def end_epoch(self, stage: str) -> None:
        if stage not in self._boards:
            self.start_epoch(stage)
        self._count_check.verify()
        self._published = scores = self._scores(stage)
        for board in self._boards[stage].values():
            board.reset()
        if self._trainer.sanity_checking:
            del self._boards[stage]
        if not self._trainer.sanity_checking and not scores[stage].is_empty:
            self._module.task_scores.update(scores)
            self._publish(stage, scores)
            self._warn_of_nan(stage, scores[stage])

    def _scores(self, stage: str) -> dict[str, Scores]:
        boards = self._boards[stage]
        if self._ranks.count == 1:
            return {prefix: board.scores() for prefix, board in boards.items()}
        meeting = Meeting.TRAINING_SCORES if stage == "train" else Meeting.EVALUATION_SCORES
        ranks = self._ranks.gather(meeting, {p: board.export() for p, board in boards.items()})
        return self._ranks.from_rank(
            meeting,
            0,
            lambda: {
                p: board.scores([rank[p] for rank in ranks or ()]) for p, board in boards.items()
            },
        )

    def _publish(self, stage: str, scores: Mapping[str, Scores]) -> None:
        trainer, figures = self._trainer, _by_logged_key(scores)
        # A key without a value must not keep an earlier epoch's, which a checkpoint would use.
        figures |= dict.fromkeys(self._published_keys.get(stage, set()) - figures.keys(), math.nan)
        self._published_keys[stage] = set(figures)
        dtype = torch.float64 if scores[stage].is_double else torch.float32
        values = torch.tensor(list(figures.values()), dtype=dtype, device="cpu")
        tensors = _as_copies(list(figures), list(values.unbind()))
        metrics = {key: tensors[key] for key in self._ours(figures)}
        logs.callback_metrics(trainer).update(metrics)
        if stage == "train":
            # In loggers, the plain keys are the series of single steps.
            renamed = {f"{k}_epoch" if k.endswith("/loss") else k: v for k, v in tensors.items()}
            logs.add_to_next_log(trainer, {key: renamed[key] for key in self._ours(renamed)})
        else:
            logs.add_evaluation_results(trainer, metrics)
            shown = (f"{stage}/{key}" for key in scores[stage].headline_keys)
            logs.progress_bar_metrics(trainer).update(
                {k: figures[k] for k in shown if k in metrics}
            )

    def _ours(self, keys: Iterable[str]) -> list[str]:
        users = logs.keys_logged_by_user(self._trainer)
        if not users:
            return list(keys)
        if clashes := self._not_yet_said("logged", users.intersection(keys)):
            rank_zero_info(
                f"Your module logs {clashes} itself, so that is what loggers and callbacks get. "
                "The figures over all labels are in its task_scores."
            )
        return [key for key in keys if key not in users]

    def _warn_of_nan_step(self, losses_on_host: Mapping[str, Tensor]) -> None:
        if not math.isfinite(losses_on_host[_STEP_LOSS]):
            by_task = zip(self._tasks().tasks, self._step_keys[1:])
            self._warn_of_first_bad_loss({t.name: float(losses_on_host[key]) for t, key in by_task})

    def _warn_of_first_bad_loss(self, losses: Mapping[str, float]) -> None:
        """An infinite loss makes the later ones NaN, and has other causes."""
        infinite = [repr(name) for name, loss in losses.items() if math.isinf(loss)]
        undefined = [repr(name) for name, loss in losses.items() if math.isnan(loss)]
        if not (infinite or undefined) or not self._not_yet_said("loss", ["not finite"]):
            return
        if infinite:
            rank_zero_warn(
                f"The loss is infinite for these tasks: {_listed(infinite)}. Likely causes are a "
                "label to which the output gives no chance, as when a CTC target is too long for "
                "its frames, a very large label, and an overflow in float16."
            )
        else:
            rank_zero_warn(
                f"The loss is NaN for these tasks: {_listed(undefined)}. One likely cause is a NaN "
                "among the inputs, which `describe_batch` marks. In an unlabelled row that leaves "
                "the loss finite, but backward makes every weight NaN. Fill it in, or run the "
                "model on `self.active[name].select(inputs)`. Others are a learning rate that is "
                "too high, an overflow in float16, and a loss of your own that divides by 0."
            )

    def _warn_of_nan(self, stage: str, scores: Scores) -> None:
        if not math.isfinite(scores.figures.get("loss", 0)):
            rows = {name: scores.rows[name] for name in self._tasks().names}
            self._warn_of_first_bad_loss({n: r["loss"] for n, r in rows.items() if r["labels"]})
        if keys := self._not_yet_said("undefined", (f"{stage}/{key}" for key in scores.undefined)):
            rank_zero_warn(
                f"Undefined, for lack of labels or of one of their classes: {keys}. These are "
                "logged as NaN and left out of means."
            )
        if keys := self._not_yet_said("diverged", (f"{stage}/{key}" for key in scores.diverged)):
            rank_zero_warn(
                f"The model's outputs were not finite at labelled positions, so these are NaN, and "
                f"so are their means: {keys}. It may have diverged, or its inputs may hold NaN."
            )

    def _not_yet_said(self, topic: str, keys: Iterable[str]) -> str:
        """The keys of which this has not been said for the module, as text."""
        said = vars(self._module).setdefault("_devmove_said", set())
        new = [key for key in keys if (topic, key) not in said]
        said.update((topic, key) for key in new)
        return _listed(new)

    def _compactly(self, print_results: Callable[..., None]) -> Callable[..., None]:
        """With many figures, print their own table in place of a line for each key."""

        def print_compactly(results: list[dict[str, Any]], stage: str) -> None:
            if not any(scores.is_long for scores in self._published.values()):
                return print_results(results, stage)
            hidden = {
                f"{prefix}/{key}"
                for prefix, scores in self._published.items()
                for key in scores.figures.keys() - scores.headline_keys
            }
            print_results([{k: v for k, v in r.items() if k not in hidden} for r in results], stage)
            print(next(iter(self._published.values())))

        return print_compactly

    @cached_property
    def _step_keys(self) -> list[str]:
        """In the order of `mean_losses`."""
        return [_STEP_LOSS, *(f"train/{task.name}/loss" for task in self._tasks().tasks)]

    @cached_property
    def _count_check(self) -> CountCheck:
        return CountCheck(self._tasks())


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _as_copies(keys: list[str], values: list[Tensor]) -> dict[str, Tensor]:
    """A view would take all the values with it into each copy and checkpoint."""
    return dict(zip(keys, _private.clone_all(values))) if keys else {}


def _by_logged_key(scores: Mapping[str, Scores]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for prefix, part in scores.items():
        keyed = {f"{prefix}/{key}": value for key, value in part.figures.items()}
        if clash := keyed.keys() & figures.keys():
            raise ValueError(
                f"Loaders and tasks need different names. Found two meanings of {min(clash)!r}."
            )
        figures |= keyed
    return figures
