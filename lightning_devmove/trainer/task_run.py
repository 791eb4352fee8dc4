"""One run of a multi-task module: the order in which its parts are called."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from ..batches.lookup import ABSENT
from ..batches.paths import Parts, literal, parse, show
from ..data.last_row import without_last_row
from ..scores.batch_scores import BatchScores, score_batch
from ..tasks.current_batch import CurrentBatch
from ..tasks.gather import Combine, Gathered, weigh
from ..tasks.label_counts import LabelCounts, count_labels
from ..tasks.losses import TaskLosses
from ..tasks.task_set import TaskSet
from ..tasks.task_weights import TaskWeights
from ..tasks.unrounded import Rounding
from ..tasks.weighting import UncertaintyWeighting
from .adapter import loops, steps
from .adapter.batch_hooks import AFTER, BEFORE
from .adapter.namespaces import is_users
from .adapter.patched_trainer import send_spawn_results_by_file
from .idle_heads import zero_loss
from .pipeline import Pipeline
from .prepared_batch import PreparedBatch
from .report import Report
from .task_training import TaskTraining
from .unsupported import refuse_unsupported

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
        self._lockstep = lockstep = pipeline.keep_in_step()
        self.ranks = lockstep.ranks
        self.runs_every_head = loops.is_sharded(trainer)
        self.prepared: PreparedBatch | None = None
        self.current: CurrentBatch | None = None
        self.scores: BatchScores | None = None
        self.gathered: TaskLosses | None = None
        self._report = Report(trainer, lambda: self.tasks, lockstep, pipeline.patches)
        self.training = TaskTraining(trainer, lambda: self.tasks, lockstep, pipeline.waiting)
        self._known_vectors: dict[tuple[int, int], bool] = {}
        self._stages_with_labels: set[str] = set()
        self._said_awaited: set[tuple[str, int]] = set()
        # By stage, whether a step or hook has replaced a label. Absent before its first batch.
        self._replaces_labels: dict[str, bool] = {}
        self._may_have_forgotten_to_gather = True
        lockstep.repeats.can_mask_row = self._can_mask_row
        if trainer.training:
            steps.wrap_step(trainer, pipeline.patches, "training_step", self._run_training_step)
        if self.runs_every_head:
            self._make_weighting_shardable()  # FSDP2 shards in configure_model, and FSDP after it
            pipeline.patches.call_before(trainer.strategy, "setup", self._make_weighting_shardable)
        pipeline.patches.on_undo(self._let_go_of_batch)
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
        if self._trainer.state.fn == "fit":  # for checkpoints, also those after the run
            vars(self.module)["_devmove_weights"] = TaskWeights(tasks)
        return tasks

    # Called by the pipeline.

    def label_paths(self) -> dict[Parts, str]:
        """Without the labels of a task that has a `count`, which may be made after the transfer."""
        return {
            literal(path): f"the {'label' if task._has_labels else 'count'} of task {task.name!r}"
            for path, task in self.tasks.label_paths()
            if task.count is None or not task._has_labels
        }

    def names_all_labels(self) -> bool:
        """A `forward` that computes a loss reads labels of which no task knows."""
        return all(task._has_labels for task in self.tasks.tasks)

    def counts_by_users_functions(self) -> bool:
        """Whether counting a batch calls a function for `where`, `slices` or `count`."""
        marks_rows = any(task.where or task.slices for task in self.tasks.tasks)
        return marks_rows or any(count.function for count in self.tasks.explicit_counts.values())

    def exact_paths(self) -> tuple[Parts, ...]:
        uid = self.module.uid
        return self.tasks.exact_paths() + (() if uid is None else (literal(parse(uid)),))

    def count(self, prepared: PreparedBatch) -> PreparedBatch:
        if self._trainer.predicting or prepared.batch is None:
            return prepared
        if prepared.real_rows is not None and self._may_move_rows():
            loader = loops.active_loaders(self._trainer).flattened[prepared.loader]
            batch = without_last_row(prepared.batch, loader)
            prepared = replace(prepared, batch=batch, real_rows=None, has_lost_repeat=True)
        counts = count_labels(
            self.tasks,
            prepared.batch,
            self._known_vectors,
            prepared.padding,
            real_rows=prepared.real_rows,
        )
        return replace(prepared, counts=counts)

    def begin_batch(self, prepared: PreparedBatch) -> None:
        self._let_go_of_batch()
        if self._trainer.training:
            self.training.begin_batch(prepared, self._is_beside_exact_loss)

    def _let_go_of_batch(self) -> None:
        self.prepared = self.current = self.scores = self.gathered = None

    def arrive(self, prepared: PreparedBatch, batch: Any) -> None:
        """`batch` is the prepared one, cast or moved by us and so with the same labels."""
        self.prepared = prepared
        if prepared.counts is not None:
            policy = self._pipeline.policy
            may_round = self.tasks.has_slices and policy.casts
            rounding = Rounding(prepared.batch, batch) if may_round else None
            counts = prepared.counts.moved(batch)
            self.current = CurrentBatch(
                batch, counts, self._known_vectors, prepared.padding, rounding, policy.makes_half
            )

    def note_move(self, batch: Any, moved: Any) -> None:
        """We have moved `batch` from within a hook of the user's."""
        if self.current is not None:
            self.current.note_move(batch, moved)

    def recount_if_changed(self, batch: Any) -> None:
        """A hook of the user's has had the batch, and may have changed its labels."""
        if self.current is not None and batch is not None:
            self.current.recount_if_changed(batch)

    # Called by the step.

    def gather(self, outputs: Any, batch: Any, log: bool) -> Gathered:
        assert self.current and self.prepared and self.prepared.counts
        is_training = self._trainer.training
        if is_training and self._is_beside_exact_loss:
            raise RuntimeError(GATHERING_BESIDE_EXACT_LOSS)
        losses = self.current.losses(outputs, batch)
        self._require_labels(losses, batch)
        if losses.counts.explicit:
            self._warn_of_awaited(losses.counts)
        is_logged = log and self.scores is None
        if is_training:
            loss = self.training.loss(self.prepared.counts, losses, self.combine, is_logged)
            self._may_have_forgotten_to_gather = False
        else:
            loss = self._evaluation_loss(losses)
        self._report.check_later(losses.counts)
        if is_logged:
            self.scores = score_batch(losses, not is_training or self.module.train_metrics)
            if is_training:
                self._report.add_to_step(self.scores.sums, losses.counts.divisors)
            else:
                self.gathered = losses
        return Gathered(loss, losses, self.module.uid)

    @cached_property
    def combine(self) -> Combine | None:
        return self.module.combine_losses if is_users("combine_losses", self.module) else None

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

    def _warn_of_awaited(self, counts: LabelCounts) -> None:
        stage = loops.stage_of(self._trainer)
        for number in counts.awaited:
            task = self.tasks.tasks[number]
            if counts.sources[number] is ABSENT and (stage, number) not in self._said_awaited:
                self._said_awaited.add((stage, number))
                rank_zero_warn(
                    f"Task {task.name!r}: a {stage} batch has its count but nothing at "
                    f"{show(task.label or ())}, so it adds to the divisor and not to the loss. If "
                    "a step makes those labels, have this stage's step make them too. If the batch "
                    "is not for this task, have its count return None."
                )

    def _evaluation_loss(self, losses: TaskLosses) -> Tensor:
        divisors, device = losses.counts.divisors, self._trainer.strategy.root_device
        # Under sharding, a module that `combine_losses` calls is gathered from all ranks.
        shown = np.ones(len(divisors)) * losses.weights if self.runs_every_head else None
        loss = weigh(losses, divisors, 1.0, self.combine, device, shown)
        return zero_loss(self._trainer) if loss is None else loss

    def _run_training_step(self, step: Callable[[], Any], *_: Any) -> Any:
        if self._is_beside_exact_loss:
            return step()
        self.training.begin_step(self.current)
        output = self._lockstep.run_step(step)
        if output is None and self.module.automatic_optimization and self.scores is not None:
            self.scores = None
            self._report.take_back_from_step()
        return self.training.end_step(output)

    def _can_mask_row(self) -> bool:
        """A `count` and ExactLoss's mean are of the whole batch, and that hook may move rows."""
        return not (
            self._trainer.predicting
            or self._is_beside_exact_loss
            or self.tasks.explicit_counts
            or self._pipeline.has_users_hook(BEFORE)
        )

    def _may_move_rows(self) -> bool:
        """Whether a mask by position might miss its row, to go by the stage's batches so far."""
        has_hook = self._pipeline.has_users_hook(AFTER) or not self._pipeline.moves_batches
        is_seen_to = self._replaces_labels.get(loops.stage_of(self._trainer), has_hook)
        return is_seen_to and self._can_mask_row()

    def _make_weighting_shardable(self) -> None:
        for part in self.module.modules():
            if isinstance(part, UncertaintyWeighting):
                part._make_shardable()

    # Called by the Trainer, through the mixin's callback.

    def after_backward(self) -> None:
        if not loops.is_accumulating(self._trainer) and not self._is_beside_exact_loss:
            self._lockstep.heads.add_stand_in()

    def before_optimizer_step(self, optimizer: Any) -> None:
        self._lockstep.heads.remove_stand_in(optimizer)

    def end_batch(self, outputs: Any) -> None:
        trainer, stage = self._trainer, loops.stage_of(self._trainer)
        current, self.current = self.current, None
        if current is not None and not self._replaces_labels.get(stage):
            self._replaces_labels[stage] = current.has_had_other_labels
        if self.scores is not None and self.prepared is not None:
            self._report.add(stage, self.prepared.loader, self.scores)
        if stage != "train":
            return
        self.training.end_batch()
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
        self._let_go_of_batch()
        self._report.end_epoch(loops.stage_of(self._trainer))
