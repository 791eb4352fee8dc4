"""Weighing each training batch, so that a step's last backward leaves the true gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _private
from ..trainer.adapter import loops, steps
from ..trainer.adapter.steps import loss_in, with_loss
from ..trainer.idle_heads import zero_loss
from ..trainer.lockstep import Lockstep
from ..trainer.pipeline import Pipeline
from .divisor import better_guess, first_guess
from .gradients import EmptyBatchGuard, custom_nodes_of, leaves_of, parameters_of, rescale
from .report import ExactLossReport
from .step_count import StepCount
from .totals import Number, Totals, divide, is_known_to_be


@dataclass
class _Step:
    """An optimizer step so far. Its gradients are those of `own.loss / divisor`."""

    batches: int = 0
    own: Totals = Totals()  # noqa: RUF009 (it is frozen)
    divisor: Number = 0.0


@dataclass
class _Batch:
    """The training batch in hand.

    Attributes:
        is_first: Whether Lightning clears the gradients before its backward.
        is_last: Whether the optimizer steps after it.
        calls: How often the optimizer has run its step.
        share: How much of it counts: half, if it holds its one real row twice.
        totals: Its loss and count, from the step's return until it is weighed.
        of_step: After the step's last batch, the totals over all batches and ranks.
    """

    optimizer: torch.optim.Optimizer
    is_first: bool
    is_last: bool
    calls: int = 0
    share: float = 1.0
    totals: Totals | None = None
    of_step: Totals | None = None
    guard: EmptyBatchGuard | None = None


class Training:
    """Weighs the losses of a fit. It works by patches, so the callbacks' order does not matter."""

    def __init__(
        self, pipeline: Pipeline, step_count: StepCount, report: ExactLossReport, lockstep: Lockstep
    ) -> None:
        self._pipeline, self._trainer = pipeline, pipeline.trainer
        self._step_count, self._report = step_count, report
        self._lockstep, self._ranks, self.heads = lockstep, lockstep.ranks, lockstep.heads
        trainer, patches = pipeline.trainer, pipeline.patches
        self._is_sharded = loops.is_sharded(trainer)
        self._step: _Step | None = None
        self._batch: _Batch | None = None
        steps.wrap_optimization(trainer, patches, self._run_batch)
        steps.wrap_step(trainer, patches, "training_step", self._run_step, self._weigh)
        patches.call_after(trainer.strategy, "post_backward", self._after_backward)

    def _run_batch(self, run: Callable[[], Any], optimizer: Any, index: int) -> Any:
        trainer = self._trainer
        if loops.skips_backward(trainer):
            return run()
        is_first = index % trainer.accumulate_grad_batches == 0
        self._batch = batch = _Batch(optimizer, is_first, not loops.is_accumulating(trainer))
        try:
            outputs = run()
        finally:
            self._batch = None
            if batch.guard is not None:
                batch.guard.stop()
        if batch.is_last:
            self._step = None
        if batch.of_step is not None:
            self._report.end_step(batch.of_step)
        return outputs

    def _run_step(self, step: Callable[[], Any], from_loop: Any, given: Any) -> Any:
        batch, pipeline = self._batch, self._pipeline
        if batch is None:
            return step()
        batch.calls += 1
        if batch.calls > 1 and not batch.is_first:
            raise RuntimeError(
                f"ExactLoss: {type(batch.optimizer).__name__} runs its closure several times a "
                "step, and Lightning repeats only the step's last batch for it. Set "
                "accumulate_grad_batches=1."
            )
        totals_of = self._step_count.watch(from_loop, given, pipeline.in_hand)
        loss = loss_in(output := self._lockstep.run_step(step))
        if output is not None and loss is None:
            return output  # Lightning says what is wrong with it
        batch.totals = Totals()
        if loss is not None:
            if loss.numel() != 1:
                raise ValueError(
                    "ExactLoss: training_step's loss must be one number. Found shape "
                    f"{list(loss.shape)}."
                )
            batch.share = 0.5 if pipeline.in_hand and pipeline.in_hand.real_rows else 1.0
            batch.totals = totals_of(loss, output).times(batch.share)
            self._report.note_dtype(loss.dtype)
        is_idle = is_known_to_be(batch.totals.count, 0)
        if is_idle and self.heads.is_wrapped():
            loss = self._idle_loss(loss)
        elif is_idle and loss is not None:
            loss = loss.detach().requires_grad_()  # on its own, it goes back through nothing
        return None if loss is None else with_loss(output, self.heads.reach_parameters(loss))

    def _idle_loss(self, loss: Tensor | None) -> Tensor:
        """One of several processes takes part in every collective, though it count nothing."""
        if loss is not None and loss.grad_fn is not None:
            return loss
        way_out = 'compute its loss and return {"loss": loss, "sample_size": 0}'
        self.heads.require_no_graph_is_needed(way_out)
        return zero_loss(self._trainer) if loss is None else loss.detach().requires_grad_()

    def _weigh(self, output: Any) -> Any:
        batch = self._batch
        if batch is None or batch.totals is None:
            return output
        totals, batch.totals = batch.totals, None
        loss = loss_in(output)
        if loss is not None:
            batch.guard = self._guard_if_it_may_be_empty(batch, loss, totals.count)
        divisor, of_step = self._add_to_step(batch, totals)
        if loss is None:
            # Without a loss, a precision plugin with a scaler would pass over the whole step.
            has_gradients = of_step is not None and not is_known_to_be(of_step.count, 0)
            return zero_loss(self._trainer) if has_gradients else None
        accumulation = self._trainer.accumulate_grad_batches  # Lightning divides by it
        # A sum is weighed by its share, or by 0 if it counts for nothing.
        is_mean = self._step_count.is_mean
        share = totals.count if is_mean else divide(batch.share * totals.count, totals.count)
        weight = divide(accumulation * share, divisor)
        if of_step is not None and isinstance(batch.optimizer, torch.optim.LBFGS):
            loss = loss.clone()  # a line search needs the value behind the gradient
            loss.detach().fill_(accumulation * divide(of_step.loss, of_step.count))
        elif loss.is_leaf:
            loss = loss.clone()  # it may be returned again, with the hook still on it
        # Only the gradient is weighed. Hooks and loggers get the value that the step returned.
        if loss.requires_grad and (batch.guard is not None or not is_known_to_be(weight, 1)):
            loss.register_hook(partial(_begin_backward, weight, batch.guard))
        return with_loss(output, loss)

    def _guard_if_it_may_be_empty(
        self, batch: _Batch, loss: Tensor, count: Number
    ) -> EmptyBatchGuard | None:
        # On the host, an empty batch of a process on its own has been cut off from the model.
        if not isinstance(count, Tensor) and (count or not self.heads.is_wrapped()):
            return None
        collectives = custom_nodes_of(loss) if self.heads.sync_batch_norms else []
        return EmptyBatchGuard(count, self._leaves(batch, loss), collectives)

    def _add_to_step(self, batch: _Batch, totals: Totals) -> tuple[Number, Totals | None]:
        """The gradients' new divisor, and a finished step's totals. Call it on every rank."""
        if batch.is_first or self._step is None:
            self._step = _Step()
        step, strategy = self._step, self._trainer.strategy
        step.batches += 1
        step.own += totals
        # Under DDP, each rank has gradients and a divisor of its own until they are averaged.
        ddp = strategy.model if isinstance(strategy.model, DistributedDataParallel) else None
        must_agree = batch.is_last or (ddp is not None and ddp.require_backward_grad_sync)
        count, of_step = step.own.count, None
        if must_agree or ddp is None:
            of_all_ranks = step.own.over_ranks(self._ranks, strategy.root_device)
            count = of_all_ranks.count / self._ranks.count  # the ranks' gradients are averaged
            if batch.is_last:
                of_step = of_all_ranks
                batch.of_step = batch.of_step or of_step  # a closure's later calls are only trials
        if not batch.is_last:
            count = count * self._trainer.accumulate_grad_batches / step.batches
        self._renew_divisor(step, count, must_agree, batch.optimizer)
        return step.divisor, of_step

    def _renew_divisor(
        self, step: _Step, expected: Number, must_agree: bool, optimizer: torch.optim.Optimizer
    ) -> None:
        """Take the `expected` count, or a guess near it, and put the held gradients over that."""
        held = step.divisor
        if not must_agree and not self._has_narrow_range:
            step.divisor = first_guess(held, expected)
            return
        step.divisor = expected if must_agree else better_guess(held, expected)
        factor = divide(held, step.divisor)
        if not is_known_to_be(held, 0) and not is_known_to_be(factor, 1):
            rescale(parameters_of(optimizer), factor)

    def _after_backward(self) -> None:
        batch = self._batch
        if batch is None:
            return
        if batch.guard is not None:
            batch.guard.stop()
            batch.guard = None
        if batch.is_last and self._step is not None and is_known_to_be(self._step.divisor, 0):
            # For a gradient of zeros, an optimizer would still apply decay and momentum.
            batch.optimizer.zero_grad(set_to_none=True)
            self.heads.add_stand_in()

    def _leaves(self, batch: _Batch, loss: Tensor) -> Callable[[], list[Tensor]]:
        """Lists where backward ends. It must not hold the loss, whose hook will hold it."""
        # Under sharding that is in gathered parameters, not in the optimizer's.
        gathered = (self._flat_parameters or leaves_of(loss)) if self._is_sharded else []
        optimizer = batch.optimizer
        return lambda: [*self.heads.trainable(), *parameters_of(optimizer), *gathered]

    @cached_property
    def _has_narrow_range(self) -> bool:
        """Whether gradients may pass through float16, which FSDP can choose by itself."""
        trainer = self._trainer
        return (
            self._is_sharded
            or trainer.precision not in ("64-true", "32-true", "bf16-true", "bf16-mixed")
            or any(parameter.dtype is torch.float16 for parameter in self.heads.trainable())
        )

    @cached_property
    def _flat_parameters(self) -> list[Tensor]:
        assert self._trainer.strategy.model is not None
        return _private.flat_parameters(self._trainer.strategy.model)


def _begin_backward(weight: Number, guard: EmptyBatchGuard | None, gradient: Tensor) -> Tensor:
    if guard is not None:
        guard.start()
    return (gradient * weight).to(gradient)
