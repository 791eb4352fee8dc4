"""One run of a multi-task module: the order in which its parts are called."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from ..batches.paths import Parts, literal, parse
from ..scores.batch_scores import BatchScores, score_batch
from ..tasks.current_batch import CurrentBatch
from ..tasks.gather import Combine, Gathered, weigh, zero_through
from ..tasks.label_counts import count_labels
from ..tasks.losses import TaskLosses
from ..tasks.task_set import TaskSet
from ..tasks.unrounded import Rounding
from .adapter import loops
from .adapter.namespaces import is_users
from .adapter.patched_trainer import send_spawn_results_by_file
from .idle_heads import IdleHeads, keep_zero_gradient_zero
from .pipeline import Pipeline
from .prepared_batch import PreparedBatch
from .ranks import Ranks
from .report import Report
from .unsupported import refuse_unsupported
from .window import Window

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

GATHERING_BESIDE_EXACT_LOSS = (
    "ExactLoss cannot weigh a training_step that calls self.gather_losses, whose loss "
    "is exact already. Remove ExactLoss, and make any loss of your own a LossTask; or "
    "write a training_step that returns its own mean, and gather only in validation."
)


class TaskRun:
    """Counts each batch's labels, weighs its losses by its whole step, and reports the scores.

    Attributes:
        prepared: The batch in hand as it left the host, or the latest one.
        current: The batch in hand, from its arrival to the end of its step.
        scores: What its step has gathered and is to be logged.
        gathered: Outside training, the same with its outputs and batch, for the collector.
        runs_every_head: Under sharding each rank must run each shard, so no head may be skipped.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        trainer, module = pipeline.trainer, pipeline.module
        refuse_unsupported(trainer, "MultiTaskMixin", has_idle_heads=True)
        self._trainer, self._pipeline = trainer, pipeline
        self.module: Any = module
        self.ranks = Ranks(trainer)
        self.runs_every_head = loops.is_sharded(trainer)
        self.prepared: PreparedBatch | None = None
        self.current: CurrentBatch | None = None
        self.scores: BatchScores | None = None
        self.gathered: TaskLosses | None = None
        self._report = Report(trainer, lambda: self.tasks, self.ranks, pipeline.patches)
        self._idle = IdleHeads(trainer, self.ranks, self.runs_every_head)
        self._known_vectors: dict[tuple[int, int], bool] = {}
        self._windows: WeakKeyDictionary[PreparedBatch, Window] = WeakKeyDictionary()
        self._window: Window | None = None
        self._step_may_have_idle_task = False  # as of its latest gather, alike on all ranks
        self._stages_with_labels: set[str] = set()
        self._may_have_forgotten_to_gather = True
        if self.ranks.count > 1:
            pipeline.count_each_row_once()
        send_spawn_results_by_file(trainer)

    @staticmethod
    def find(trainer: Trainer) -> TaskRun | None:
        """The innermost run of the Trainer's module, if that has tasks."""
        return vars(trainer.lightning_module).get("_devmove_run")

    @cached_property
    def tasks(self) -> TaskSet:
        """Made at first use, when the module's own `setup` has had its say."""
        tasks = TaskSet(self.module.configure_tasks())
        tasks.require_losses_within(self.module)
        tasks.find(tasks.tasks[0].name)  # builds the index now, since torch.compile cannot
        return tasks

    # Called by the pipeline.

    def label_paths(self) -> dict[Parts, str]:
        """Without the labels of a task that has a `count`, which may be made after the transfer."""
        return {
            literal(path): f"the {'label' if task._has_labels else 'count'} of task {task.name!r}"
            for path, task in self.tasks.label_paths()
            if task.count is None or not task._has_labels
        }

    def exact_paths(self) -> tuple[Parts, ...]:
        uid = self.module.uid
        return self.tasks.exact_paths() + (() if uid is None else (literal(parse(uid)),))

    def count(self, prepared: PreparedBatch) -> PreparedBatch:
        padding = self._pipeline.loaders.padding_in(prepared.index, prepared.loader)
        if self._trainer.predicting or prepared.batch is None:
            return replace(prepared, padding=padding)
        counts = count_labels(self.tasks, prepared.batch, self._known_vectors, padding)
        return replace(prepared, padding=padding, counts=counts)

    def begin_batch(self, prepared: PreparedBatch) -> None:
        """Let go of the last batch. At a step's first, look ahead for the others' counts."""
        self.prepared = self.current = self.scores = self.gathered = self._window = None
        self._step_may_have_idle_task = False
        trainer = self._trainer
        if not trainer.training:
            return
        self._idle.list_parameters()
        accumulation = trainer.accumulate_grad_batches
        if accumulation == 1 or loops.skips_backward(trainer) or self._is_beside_exact_loss:
            self._window = Window(float(self.ranks.count))
            return
        if prepared not in self._windows:
            later = accumulation - 1 - prepared.index % accumulation
            batches = [prepared, *self._pipeline.waiting.rest_of_step(prepared, later)]
            counts = [batch.counts for batch in batches if batch.counts is not None]
            window = Window.add_up(counts, len(self.tasks), accumulation, self.ranks)
            self._windows.update(dict.fromkeys(batches, window))
        self._window = self._windows.pop(prepared)

    def arrive(self, prepared: PreparedBatch, batch: Any) -> None:
        """`batch` is the prepared one, cast or moved by us and so with the same labels."""
        self.prepared = prepared
        if prepared.counts is not None:
            may_round = self.tasks.has_slices and self._pipeline.policy.casts
            rounding = Rounding(prepared.batch, batch) if may_round else None
            counts = prepared.counts.moved(batch)
            self.current = CurrentBatch(
                batch, counts, self._known_vectors, prepared.padding, rounding
            )

    def note_move(self, batch: Any, moved: Any) -> None:
        """We have moved `batch` from within a hook of the user's."""
        if self.current is not None:
            self.current.note_move(batch, moved)

    def recount_if_changed(self, batch: Any) -> None:
        """A hook of the user's has had the batch, and may have changed its labels."""
        if self.current is not None:
            self.current.recount_if_changed(batch)

    # Called by the step.

    def gather(self, outputs: Any, batch: Any, log: bool) -> Gathered:
        assert self.current and self.prepared and self.prepared.counts
        if self._window is not None and self._is_beside_exact_loss:
            raise RuntimeError(GATHERING_BESIDE_EXACT_LOSS)
        losses, window = self.current.losses(outputs, batch), self._window
        self._require_labels(losses, batch)
        if window is None:
            divisors, scale = losses.counts.divisors, 1.0
        else:
            divisors = window.divisors(self.prepared.counts, losses.counts, self.ranks)
            scale, trained = window.scale, divisors * losses.weights
            # A task's `count` says nothing of whether any rank has its labels.
            self._step_may_have_idle_task = not trained.all() or self._has_labels_beside_a_count
            self._may_have_forgotten_to_gather = False
        device = self._trainer.strategy.root_device
        loss = weigh(losses, divisors, scale, self.combine, device)
        if loss is None:
            # Not through the outputs: a zero gradient would still make the optimizer step.
            loss = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True).clone()
        if window is not None and self._idle.is_wrapped():
            loss = self._keep_ranks_in_step(loss, losses, trained)
        self._report.check_later(losses.counts)
        if log and self.scores is None:
            self.scores = score_batch(losses, window is None or self.module.train_metrics)
            if window is None:
                self.gathered = losses
            else:
                self._report.add_to_step(self.scores.sums, divisors)
        return Gathered(loss, losses, self.module.uid)

    @cached_property
    def combine(self) -> Combine | None:
        return self.module.combine_losses if is_users("combine_losses", self.module) else None

    @cached_property
    def _has_labels_beside_a_count(self) -> bool:
        return any(self.tasks.tasks[number]._has_labels for number in self.tasks.explicit_counts)

    @cached_property
    def _is_beside_exact_loss(self) -> bool:
        """Then the tasks are there only for their scores."""
        return any(settings.weighs_loss for settings in self._pipeline.members.values())

    def _require_labels(self, losses: TaskLosses, batch: Any) -> None:
        """A batch may lack every label, but a loader's first batch is then reported."""
        assert self.prepared and self.prepared.counts
        stage, paths = loops.stage_of(self._trainer), self._pipeline.paths
        counted = self.prepared.counts
        if losses.counts.has_label_path:
            self._stages_with_labels.add(stage)
            if losses.counts.divisors is not counted.divisors:  # labels were made on the device
                paths.look_again(batch)
        elif counted.has_label_path or (
            stage not in self._stages_with_labels and paths.has_seen_all_of(stage)
        ):
            raise ValueError(f"The batch {self.tasks.missing_labels(batch)}")
        elif (name := paths.first_batch_of) is not None:
            rank_zero_warn(
                f"The first batch of {stage} loader {name!r} {self.tasks.missing_labels(batch)}"
            )

    def _keep_ranks_in_step(self, loss: Tensor, losses: TaskLosses, trained: np.ndarray) -> Tensor:
        """`trained` is not 0 for each slot that some rank may back-propagate in this step."""
        if (losses.counts.found * losses.weights).all():
            return loss
        if not self.runs_every_head:
            return self._idle.reach_all(loss)
        outputs = []
        here, anywhere = (self.tasks.sum_by_task(n != 0) for n in (losses.counts.found, trained))
        for task, is_active, is_in_step in zip(self.tasks.tasks, here, anywhere):
            if is_in_step and isinstance(output := losses.outputs.get(task.output), Tensor):
                outputs.append(output)
                if not is_active and not task._has_labels:
                    keep_zero_gradient_zero(output, loss)
        return loss + zero_through(outputs) if outputs else loss

    # Called by the Trainer, through the mixin's callback.

    def before_backward(self) -> None:
        if self._ends_idle_step():
            self._idle.watch_backward()

    def after_backward(self) -> None:
        self._idle.drop_unused_gradients()
        if self._ends_idle_step():
            self._idle.add_stand_in()

    def before_optimizer_step(self, optimizer: Any) -> None:
        self._idle.remove_stand_in(optimizer)

    def end_batch(self, outputs: Any) -> None:
        trainer, stage = self._trainer, loops.stage_of(self._trainer)
        current, self.current = self.current, None
        if self.scores is not None and self.prepared is not None:
            self._report.add(stage, self.prepared.loader, self.scores)
        if stage != "train":
            return
        has_trained = bool(outputs) or not self.module.automatic_optimization
        if (
            self._may_have_forgotten_to_gather
            and has_trained
            and current
            and any(current.needed_tasks)
            and not self._is_beside_exact_loss
        ):
            self._may_have_forgotten_to_gather = False
            rank_zero_warn(
                "training_step did not call self.gather_losses, so its loss is Lightning's mean of "
                "each batch's mean: not exact under accumulation or on several ranks, and not "
                "scored. Return `self.gather_losses(outputs, batch).loss`, or delete the step to "
                "get the mixin's. To keep a loss of your own, add the ExactLoss callback."
            )
        if not loops.is_accumulating(trainer):
            self._report.end_step()

    def start_epoch(self) -> None:
        self._report.start_epoch(loops.stage_of(self._trainer))

    def end_epoch(self) -> None:
        self.prepared = self.current = self.scores = self.gathered = None
        self._report.end_epoch(loops.stage_of(self._trainer))

    def _ends_idle_step(self) -> bool:
        """Whether this backward is the last of a step in which some task has no label."""
        return self._step_may_have_idle_task and not loops.is_accumulating(self._trainer)
