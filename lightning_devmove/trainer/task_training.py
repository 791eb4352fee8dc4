"""A multi-task module's training batch: its share of the step's loss, on any number of ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from ..patches import Patches
from ..tasks.current_batch import CurrentBatch
from ..tasks.gather import Combine, weigh, weighted_shares, zero_through
from ..tasks.label_counts import LabelCounts
from ..tasks.linearity import LinearityCheck
from ..tasks.losses import TaskLosses
from ..tasks.task_set import TaskSet
from .adapter import loops
from .adapter.steps import loss_in, with_loss
from .compiled_heads import CompiledHeads
from .idle_heads import keep_zero_gradient_zero, reach, zero_loss
from .lockstep import Lockstep
from .prepared_batch import PreparedBatch
from .ranks import Meeting
from .waiting_batches import WaitingBatches
from .window import SingleBatchWindow, Window

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


# From a batch's shares by slot, the window's scale and the slots with labels in it, to its loss.
Total = Callable[[Tensor, float, np.ndarray], Tensor]


class TaskTraining:
    """Weighs each batch by its step.

    Attributes:
        total: If set, it makes the loss of the call that is logged, in place of the sum.
        has_returned_none: Whether the latest training step has.
    """

    def __init__(
        self,
        trainer: Trainer,
        tasks: Callable[[], TaskSet],
        lockstep: Lockstep,
        waiting: WaitingBatches,
    ) -> None:
        self._trainer, self._tasks, self._waiting = trainer, tasks, waiting
        self._lockstep = lockstep
        self._ranks, self._heads = lockstep.ranks, lockstep.heads
        self._is_sharded = loops.is_sharded(trainer)
        self._windows: WeakKeyDictionary[PreparedBatch, Window] = WeakKeyDictionary()
        self._window: Window | SingleBatchWindow
        self.total: Total | None = None
        self._compiled = CompiledHeads()
        self._linearity = LinearityCheck(epoch=0)
        self.has_returned_none = self._is_in_divisors = False
        # For SyncBatchNorm, if the running step has gathered: what other ranks go back through.
        self._gathered_outputs: list[Tensor] | None = None

    def begin_batch(self, prepared: PreparedBatch, is_weighed_elsewhere: bool) -> None:
        """At a step's first, look ahead for the others' counts."""
        self.end_batch()  # the Tuner removes the callbacks, so no hook may have done this
        trainer, slots = self._trainer, len(self._tasks())
        accumulation = trainer.accumulate_grad_batches
        if accumulation == 1 or loops.skips_backward(trainer) or is_weighed_elsewhere:
            self._window, self._is_in_divisors = SingleBatchWindow(slots, self._ranks), False
            return
        if prepared not in self._windows:
            later = accumulation - 1 - prepared.index % accumulation
            batches = [prepared, *self._waiting.rest_of_step(prepared, later)]
            counts = [batch.counts for batch in batches if batch.counts is not None]
            window = Window(counts, slots, accumulation, self._ranks)
            self._windows.update(dict.fromkeys(batches, window))
        self._window = self._windows.pop(prepared)
        self._is_in_divisors = prepared.counts is not None and bool(prepared.counts.divisors.any())

    def begin_step(self, current: CurrentBatch | None) -> None:
        if self._lockstep.has_dummy:  # perhaps for a batch that a hook has dropped
            self._warn_if_in_divisors()
        if current is not None and self._heads.sync_batch_norms and not self._is_sharded:
            # Any head may hold one, so each rank must run the heads that any rank runs.
            current.need_also(self._ranks.sum(Meeting.ACTIVE_TASKS, current.counts.needed) > 0)

    def trained_in_step(self) -> np.ndarray:
        """By slot, whether any rank trains it. Call it after the training step."""
        return self._window.is_labelled & (self._tasks().weights() != 0)

    def loss(
        self, counted: LabelCounts, losses: TaskLosses, combine: Combine | None, is_logged: bool
    ) -> Tensor:
        """For a batch that was `counted` on the host."""
        divisors, scale = self._window.divisors(counted, losses.counts), self._window.scale
        losses = losses.with_step_totals(divisors)
        self._is_in_divisors |= self._ranks.count > 1 and bool(losses.counts.divisors.any())
        trained, device = divisors * losses.weights, self._trainer.strategy.root_device
        # Under sharding no head may be skipped, and only one that is wrapped alone is left alone.
        if np.count_nonzero(trained) < len(trained) and not self._is_sharded:
            is_idle = self._tasks().sum_by_task(trained != 0) == 0
            self._compiled.note_idle(self._outputs_of(losses, is_idle))
        if self.total is not None and is_logged:
            shares = self._in_step(weighted_shares(losses, divisors, device), losses, trained)
            self._gathered_outputs = None  # one backward would not match the other ranks' several
            return self.total(shares, scale, losses.has_loss)
        # Under sharding, a module that `combine` calls is gathered from all ranks.
        shown = trained if self._is_sharded else None
        loss = weigh(losses, divisors, scale, combine, device, shown)
        if combine is not None and scale != 1:
            self._require_linear(combine, losses, trained != 0)
        # Not through the outputs: a zero gradient would still make the optimizer step.
        return self._in_step(zero_loss(self._trainer) if loss is None else loss, losses, trained)

    def _in_step(self, loss: Tensor, losses: TaskLosses, trained: np.ndarray) -> Tensor:
        if not self._heads.is_wrapped():
            return loss
        if self._heads.sync_batch_norms:
            self._gathered_outputs = list(self._outputs_in_step(losses, trained).values())
        is_fully_active = (losses.has_loss * losses.weights).all()
        return loss if is_fully_active else self._through_idle_outputs(loss, losses, trained)

    def _require_linear(self, combine: Combine, losses: TaskLosses, in_step: np.ndarray) -> None:
        in_batch = in_step if self._is_sharded else in_step & (losses.counts.divisors != 0)
        if self._linearity.epoch != self._trainer.current_epoch:  # it may change after a warm-up
            self._linearity = LinearityCheck(self._trainer.current_epoch)
        if not self._linearity.is_due(in_step, in_batch):
            return
        module, muted = self._trainer.lightning_module, Patches()
        like = zero_loss(self._trainer) if losses.joined is None else losses.joined.losses
        muted.set(module, "log", lambda *_, **__: None)
        try:
            self._linearity.require(combine, self._tasks().names, in_step, in_batch, like)
        finally:
            muted.undo()

    def end_step(self, output: Any) -> Any:
        """What the loop gets for the step's `output`."""
        self._window.end_training_step()
        self.has_returned_none = output is None
        outputs, self._gathered_outputs = self._gathered_outputs, None
        if not self._trainer.lightning_module.automatic_optimization:
            return output
        loss = self._loss_for_none(outputs) if output is None else loss_in(output)
        return output if loss is None else with_loss(output, self._heads.reach_parameters(loss))

    def before_backward(self, loss: Tensor) -> None:
        if self._compiled.has_notes:
            tasks = self._tasks()
            is_trained = tasks.sum_by_task(self.trained_in_step()) != 0
            self._compiled.require_left_alone(loss, tasks, is_trained)

    def end_batch(self) -> None:
        self._compiled.forget_notes()  # they hold the batch's graph

    def _loss_for_none(self, gathered_outputs: list[Tensor] | None) -> Tensor | None:
        """It is cut off from the model where it can be, since the cause is often a NaN."""
        trainer = self._trainer
        self._warn_if_in_divisors()
        if not self._heads.is_wrapped():
            # Without a loss, a precision plugin with a scaler would pass over the whole step.
            ends_window = isinstance(self._window, Window) and not loops.is_accumulating(trainer)
            return zero_loss(trainer) if ends_window else None
        if gathered_outputs is None or self._is_sharded:
            self._heads.require_no_graph_is_needed("mark its labels missing")
        return reach(zero_loss(trainer), gathered_outputs or ())

    def _warn_if_in_divisors(self) -> None:
        if self._is_in_divisors:
            warnings.warn(
                "training_step or a hook gave None for a batch whose labels the optimizer step had "
                "counted already. It adds nothing, and the other batches keep their shares. For "
                "the mean over those alone, mark its labels missing, or return None from the "
                "collate function.",
                stacklevel=1,
            )

    def _through_idle_outputs(
        self, loss: Tensor, losses: TaskLosses, trained: np.ndarray
    ) -> Tensor:
        """Backward may hold collectives, so it goes wherever another rank's may."""
        tasks, outputs = self._tasks(), self._outputs_in_step(losses, trained)
        is_active = tasks.sum_by_task(losses.has_loss)
        for number, output in outputs.items():
            if not is_active[number] and not tasks.tasks[number]._has_labels:
                keep_zero_gradient_zero(output, loss)
        if self._is_sharded:  # FSDP needs a gradient for each parameter that another rank has used
            return loss + zero_through(outputs.values()) if outputs else loss
        return reach(loss, [output for number, output in outputs.items() if not is_active[number]])

    def _outputs_in_step(self, losses: TaskLosses, trained: np.ndarray) -> dict[int, Tensor]:
        """By task number. `trained` is not 0 for each slot that some rank may back-propagate."""
        return self._outputs_of(losses, self._tasks().sum_by_task(trained != 0))

    def _outputs_of(self, losses: TaskLosses, is_chosen: np.ndarray) -> dict[int, Tensor]:
        """By task number, those of the chosen tasks that backward could enter."""
        tasks, numbers = self._tasks(), np.flatnonzero(is_chosen).tolist()
        outputs = {number: losses.outputs.get(tasks.tasks[number].output) for number in numbers}
        return {
            n: one for n, one in outputs.items() if isinstance(one, Tensor) and one.requires_grad
        }
