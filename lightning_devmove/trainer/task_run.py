"""One run of a multi-task module: the order in which its parts are called."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from .. import _private
from ..tasks.gather import Gathered, loss_factors, step_loss, zero_through
from ..tasks.measure import Measurement, outputs_by_key, settle_softness
from ..tasks.shipped import Shipped
from ..tasks.survey import Survey
from .first_batches import stage_of
from .idle_heads import IdleHeads
from .loaders import Loaders
from .lookahead import Item
from .namespaces import is_a
from .pipeline import Pipeline
from .ranks import Ranks
from .report import Report
from .spawn_results import by_file
from .task_state import TaskState
from .transfer_mixin import MixinCallback
from .window import Window

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class TaskRun(MixinCallback):
    """Surveys each batch, weights its losses by its whole step, and reports the scores.

    Attributes:
        item: The batch in hand, or the latest one, as its step gathered it.
        measurement: What its step gathered, until the next batch.
    """

    def join(self, pipeline: Pipeline) -> None:
        trainer, patches = pipeline.trainer, pipeline.patches
        _refuse_unsupported(trainer, self.module)
        self._trainer, self._pipeline = trainer, pipeline
        self.state = TaskState(self.module)
        # Each rank must run each shard's collectives, so under sharding no head may be skipped.
        self.state.runs_every_head = is_a(trainer.strategy, "FSDPStrategy", "ModelParallelStrategy")
        self.ranks = Ranks(trainer, patches)
        self.loaders = Loaders(trainer, patches)
        self.item: Item | None = None
        self.measurement: Measurement | None = None
        self._window: Window | None = None
        self._idle = IdleHeads(self.module, self.ranks)
        self._report = Report(trainer, self.state, self.ranks, patches)
        self._stages_with_labels: set[str] = set()
        self._is_predicting = trainer.state.fn == "predict"
        patches.set(self.module, "_devmove_tasks", self.state)
        pipeline.tasks = self
        if _private.spawns_processes(trainer):
            _private.wrap_spawn_results(trainer, by_file)

    # Called by the pipeline, in this order.

    def expect_batch(self) -> None:
        self.state.expects_batch = not self._is_predicting

    def prepare(self, item: Item) -> None:
        """Survey a batch, unless the mixin's hook has and nothing has changed since."""
        if self._is_predicting or item.batch is None:
            return
        survey, repeats = self.state.survey, self.loaders.repeats_in(item)
        is_fresh = survey is not None and self.state.batch is item.batch and not repeats
        # Slice functions read the inputs too, which a hook may have changed unnoticed.
        if survey is not None and is_fresh and not self.state.tasks.has_markers:
            item.survey = survey.follow(item.batch)
        else:
            item.survey = Survey(self.state.tasks, item.batch, repeats).watch()
        self.state.hold(None, None)
        self._send_factors_along(item, item.survey.counts, 1.0)

    def begin(self, item: Item) -> None:
        self.measurement = self._window = self.item = None
        if not self._trainer.training or item.survey is None:
            return
        self._idle.list_parameters()
        accumulation = self._trainer.accumulate_grad_batches
        if item.window is None:
            later = accumulation - 1 - item.index % accumulation
            items = [item, *self._pipeline.upcoming(item, later)] if later else [item]
            window = Window(items, accumulation, self.ranks)
            for member in items:
                member.window = window
            if accumulation > 1 and self.ranks.count == 1:
                self._send_factors_along(item, window.local_totals(), window.scale)
        self._window = item.window
        if accumulation > 1 and item.staged is None and item.survey.was_overwritten(item.batch):
            raise RuntimeError(
                "With accumulate_grad_batches > 1, a step's batches are fetched ahead to count "
                "their labels, so the loader must yield new tensors each time. Found a batch "
                "that was overwritten while it waited: clone it in the loader."
            )

    def arrived(self, item: Item, batch: Any) -> None:
        self.item = Item(None, item.index, item.loader, item.survey)
        self.state.expects_batch = False
        self.state.hold(batch, item.survey)
        self.state.gather_in_step = None if item.survey is None else self._gather

    def _send_factors_along(self, item: Item, totals: Any, scale: float) -> None:
        """Put the factors that the loss will most likely need in the batch's own copy."""
        tasks = self.state.tasks
        if len(tasks) > 1 and item.survey is not None and item.staged is None:
            scale = scale if self.state.combine is None else 1.0
            item.survey.factors = Shipped(loss_factors(tasks, totals, scale))

    # Called by the step.

    def _gather(self, outputs: Any, batch: Any, log: bool) -> Gathered:
        state, window = self.state, self._window
        assert state.survey is not None and self.item is not None
        survey = state.survey.follow(batch)
        self._require_labels(survey, batch)
        by_key = outputs_by_key(state.tasks, outputs)
        survey = settle_softness(survey, by_key, batch)
        state.hold(batch, survey)
        measurement = Measurement(survey, by_key)
        if window is None:
            loss = step_loss(measurement, survey.counts, 1.0, state.combine)
        else:
            totals = window.totals_with(self.item.index, survey)
            survey.factors = window.factors or survey.factors
            loss = step_loss(measurement, totals, window.scale, state.combine)
            window.factors = survey.factors
        if loss is None:
            # Not through the outputs: a zero gradient would still make the optimizer step.
            device = self._trainer.strategy.root_device
            loss = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True).clone()
        if window is not None and self._is_wrapped() and not survey.counts.all():
            loss = self._keep_ranks_in_step(loss, measurement, totals)
        if log and self.measurement is None:
            self.measurement, self.item.batch = measurement, batch
            if window is not None:
                window.logged_totals = totals
        return Gathered(loss, measurement, batch, self.module.uid)

    def _require_labels(self, survey: Survey, batch: Any) -> None:
        """A batch may lack every label, but not the first batches of all of a stage's loaders."""
        stage, paths = stage_of(self._trainer), self._pipeline.paths
        arrived = self.item and self.item.survey
        if any(survey.paths_found()):
            self._stages_with_labels.add(stage)
            if survey is not arrived:
                paths.look_again(batch)
        elif (arrived and any(arrived.paths_found())) or (
            stage not in self._stages_with_labels and paths.has_seen_all_of(stage)
        ):
            raise self.state.tasks.no_label_error(batch)

    def _keep_ranks_in_step(self, loss: Tensor, measurement: Measurement, totals: Any) -> Tensor:
        if not self.state.runs_every_head:
            return self._idle.reach_all(loss)
        tasks = self.state.tasks
        in_step = [t for number, t in enumerate(tasks.tasks) if totals[tasks.slots(number)].any()]
        outputs = [measurement.outputs.get(task.output) for task in in_step]
        return loss + zero_through(outputs) if outputs else loss

    # Called by the Trainer.

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._is_wrapped() and not self.state.runs_every_head and self._ends_idle_step():
            self._idle.watch_backward()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._idle.drop_unused_gradients()
        uses_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        if uses_scaler and pl_module.automatic_optimization and self._ends_idle_step():
            self._idle.add_stand_in(trainer.optimizers[0])

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._idle.remove_stand_in()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._end_batch("train")
        if self._window is not None and not _private.is_accumulating(trainer):
            self._report.end_step(self._window)

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._end_batch(stage_of(trainer))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._report.start_epoch(stage_of(trainer))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.measurement = self.item = None
        self._report.end_epoch(stage_of(trainer))

    on_test_batch_end = on_validation_batch_end
    on_validation_epoch_start = on_test_epoch_start = on_train_epoch_start
    on_validation_epoch_end = on_test_epoch_end = on_train_epoch_end

    def _end_batch(self, stage: str) -> None:
        self.state.hold(None, None)
        self.state.gather_in_step = None
        if self.measurement is not None and self.item is not None:
            self._report.add(stage, self.item.loader, self.measurement)

    def _is_wrapped(self) -> bool:
        """DDP and FSDP wait for every parameter, even on a single rank."""
        return self.ranks.count > 1 or self._trainer.strategy.model is not self.module

    def _ends_idle_step(self) -> bool:
        """Whether this backward is the last of a step in which some task has no label."""
        totals = None if self._window is None else self._window.totals
        return (
            totals is not None and not totals.all() and not _private.is_accumulating(self._trainer)
        )


def _refuse_unsupported(trainer: Any, module: Any) -> None:
    strategy, reason = trainer.strategy, None
    steps = filter(None, (getattr(module, name) for name in _STEPS))
    if any("dataloader_iter" in inspect.signature(step).parameters for step in steps):
        reason = "a step that takes dataloader_iter fetches batches whose labels we cannot count"
    elif strategy.handles_gradient_accumulation:
        reason = f"{type(strategy).__name__} accumulates and scales gradients in its own way"
    elif _private.has_static_graph(strategy):
        reason = "with static_graph=True, DDP stops averaging a head that is idle in the first step"
    elif trainer.world_size > 1 and not torch.distributed.is_initialized():
        reason = f"{type(strategy).__name__} does not use torch.distributed, which adds up counts"
    elif trainer.world_size > 1:
        shares = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
        if shares != trainer.world_size:
            reason = "under tensor parallelism several ranks see the same rows"
    if reason is not None:
        raise ValueError(f"MultiTaskMixin cannot give exact results in this setup: {reason}.")
