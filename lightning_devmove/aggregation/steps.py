"""Giving each optimizer step the update that the method makes of one big batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import _private
from ..data.randomness import seed_of
from ..tasks.tensors import index_on, widest_float
from ..trainer.adapter import logs, loops, steps
from ..trainer.pipeline import Pipeline
from ..trainer.ranks import Meeting
from ..trainer.task_run import TaskRun
from .jacobian import MOST_VALUES, Jacobian, has_reentrant_checkpoint, norms_and_mean_cosine
from .method import Method


@dataclass
class _Step:
    """An optimizer step so far.

    Attributes:
        slots: Those that are trained in it, on any rank.
        losses: This rank's shares of their weighted losses, until they are summed over the ranks.
        weights: By slot, the derivative of the scalarizer, by which backward then goes. Without
            them the update is made of the `jacobian`; with them that serves only the log.
    """

    slots: list[int]
    losses: Tensor
    is_logged: bool
    jacobian: Jacobian | None
    weights: Tensor | None = None
    is_summed: bool = False


class _Total(torch.autograd.Function):
    """The sum of the tasks' shares, whose backward is `spread(gradient)`."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, spread: Callable[[Tensor], Tensor | None]) -> Tensor:
        ctx.spread = spread
        return shares.sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None]:
        return ctx.spread(gradients[0]), None


class AggregatedSteps:
    """It works by patches, so it goes on while the Tuner has the callbacks away."""

    def __init__(
        self, pipeline: Pipeline, run: TaskRun, method: Method, seed: Callable[[], int]
    ) -> None:
        self._trainer, self._run, self._method, self._seed = pipeline.trainer, run, method, seed
        self._ranks, self._heads = run.ranks, pipeline.keep_in_step().heads
        self._step: _Step | None = None
        self._is_in_backward = self._awaits_backward = False
        self._batch_losses: Tensor | None = None
        self._idle_entries: list[tuple[Tensor, Tensor, Tensor]] = []
        run.training.total = self._total
        steps.wrap_optimization(self._trainer, pipeline.patches, self._run_batch)
        steps.wrap_backward(self._trainer, pipeline.patches, self._run_backward)

    def _run_batch(self, run: Callable[[], Any], *_: Any) -> Any:
        try:
            with _private.repeatable_compiled_backward():
                return run()
        finally:
            self._batch_losses = None
            self._is_in_backward = self._awaits_backward = False
            while self._idle_entries:  # the optimizer has applied its momentum and decay to them
                tensor, is_idle, before = self._idle_entries.pop()
                tensor.copy_(before.where(is_idle, tensor))

    def _total(self, shares: Tensor, scale: float, has_labels: np.ndarray) -> Tensor:
        """What a batch's `gathered.loss` is. Lightning and DDP will divide it by `scale`."""
        self._batch_losses = shares.detach()
        self._awaits_backward = shares.requires_grad and bool(has_labels.any())
        # With several ranks, each pass may hold a collective, in which all must take part.
        skipped = ~has_labels if self._ranks.count == 1 else np.zeros_like(has_labels)
        return _Total.apply(shares, partial(self._spread, shares, skipped)) * scale

    def _spread(self, shares: Tensor, skipped: np.ndarray, gradient: Tensor) -> Tensor | None:
        step = self._step
        if step is None or not self._is_in_backward:  # the user's step has asked for a gradient
            return gradient.expand_as(shares)
        self._awaits_backward = False
        if step.jacobian is not None:
            if not has_reentrant_checkpoint(shares):
                step.jacobian.add(shares, gradient, skipped)
            elif step.weights is not None:
                step.is_logged = False
            else:
                raise ValueError(
                    f"GradientAggregation: {self._method.name} needs each task's gradient, which "
                    "reentrant activation checkpointing hides. Pass use_reentrant=False."
                )
        return None if step.weights is None else gradient * step.weights.to(shares)

    def _run_backward(self, backward: Callable[[], None], loss: Tensor) -> None:
        step = self._step = self._step or self._begin_step()
        if self._batch_losses is not None and not self._run.training.has_returned_none:
            step.losses += self._batch_losses.to(step.losses)
        if step.weights is None and not self._needs_jacobian():
            step.weights = self._weights(step)
        self._is_in_backward = True
        backward()
        self._is_in_backward = False
        if self._awaits_backward and not self._run.training.has_returned_none:
            raise ValueError(
                "GradientAggregation needs the `.loss` of gather_losses in what training_step "
                f"returns. Found a loss without it, which would pass {self._method.name} by."
            )
        if not loops.is_accumulating(self._trainer):
            self._step = None
            self._finish(step)

    def _needs_jacobian(self) -> bool:
        """A weight that depends on the step's losses is known only after its last forward."""
        weighs_at_once = self._method.is_linear or self._trainer.accumulate_grad_batches == 1
        return not (self._method.is_scalarizer and weighs_at_once)

    def _begin_step(self) -> _Step:
        trainer, method = self._trainer, self._method
        slots = np.flatnonzero(self._run.training.trained_in_step()).tolist()
        device, own = trainer.strategy.root_device, set(map(id, method.module.parameters()))
        parameters = [one for one in self._heads.trainable() if id(one) not in own]
        values = len(self._run.tasks) * sum(parameter.numel() for parameter in parameters)
        if self._needs_jacobian() and values > MOST_VALUES:
            raise ValueError(
                f"GradientAggregation: {method.name} needs each task's gradient here, and those "
                f"may hold {MOST_VALUES:,} values. Found {len(self._run.tasks)} tasks, with "
                f"{values:,} in all. Freeze parameters, or use a scalarizer such as DWA or UW."
            )
        is_logged = (
            bool(trainer.loggers) and logs.is_logging_step(trainer) and values <= MOST_VALUES
        )
        if self._ranks.count > 1:  # a logger may be on one rank alone
            is_logged = bool(self._ranks.sum(Meeting.AGGREGATION, [is_logged]).item())
        jacobian = Jacobian(parameters, slots) if self._needs_jacobian() or is_logged else None
        losses = torch.zeros(len(self._run.tasks), dtype=widest_float(device), device=device)
        return _Step(slots, losses, is_logged, jacobian)

    def _weights(self, step: _Step) -> Tensor:
        weights = torch.zeros_like(step.losses)
        if not step.slots:
            return weights
        if self._method.is_linear:  # its derivative is the same at any losses
            losses = weights.new_ones(len(step.slots))
        else:
            losses = self._summed_losses(step)
        (derivative,) = self._derivatives(step, losses, [])
        return weights.index_copy_(0, index_on(tuple(step.slots), weights.device), derivative)

    def _finish(self, step: _Step) -> None:
        if not step.slots:
            return
        scale, has_scaler = self._loss_scale(step.losses.device), self._trainer.scaler is not None
        if self._method.learns_from_losses:
            self._teach_method(step, scale)
        if step.jacobian is None:
            return
        matrix = step.jacobian.sum_over(self._ranks)
        if self._ranks.count > 1 or has_scaler:
            matrix /= scale * self._ranks.count
        if step.weights is None:
            vector = self._combine(step, matrix)
            step.jacobian.add_to_gradients(vector * scale if has_scaler else vector)
        if step.is_logged:
            self._log(step, matrix)

    def _combine(self, step: _Step, matrix: Tensor) -> Tensor:
        # NaN is passed on, so that a scaler skips the step, and is kept out of the method's state.
        if not matrix.sum().isfinite():
            return matrix.sum(0) + torch.nan
        if self._method.is_scalarizer:
            (derivative,) = self._derivatives(step, self._summed_losses(step), [])
            return derivative.to(matrix) @ matrix
        return self._method.aggregate(matrix, step.slots, self._seed_of_step())

    def _summed_losses(self, step: _Step) -> Tensor:
        if self._ranks.count > 1 and not step.is_summed:
            dist.all_reduce(step.losses)
        step.is_summed = True
        return step.losses[index_on(tuple(step.slots), step.losses.device)]

    @torch.enable_grad()
    def _derivatives(
        self, step: _Step, losses: Tensor, parameters: list[Any]
    ) -> tuple[Tensor, ...]:
        """The scalarizer's, by the losses and then by each of `parameters`."""
        losses = losses.detach().requires_grad_()
        total = self._method.scalarize(losses, step.slots, self._seed_of_step())
        return torch.autograd.grad(total, [losses, *parameters])

    def _teach_method(self, step: _Step, scale: Tensor) -> None:
        losses = self._summed_losses(step)
        self._method.note_losses(losses, step.slots)
        parameters = [one for one in self._method.module.parameters() if one.requires_grad]
        if not parameters:
            return
        _, *gradients = self._derivatives(step, losses, parameters)
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = (gradient * scale).to(parameter)
            if len(step.slots) < len(parameter):
                self._hold_idle_entries(parameter, step.slots)

    def _hold_idle_entries(self, parameter: Tensor, slots: list[int]) -> None:
        """Note them, in the parameter and its optimizer's state, for `_run_batch` to put back."""
        is_idle = torch.ones_like(parameter, dtype=torch.bool)
        is_idle[slots] = False
        tensors = [parameter.detach()]
        for optimizer in self._trainer.optimizers:
            tensors += optimizer.state.get(parameter, {}).values()
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.shape == parameter.shape:
                self._idle_entries.append((tensor, is_idle, tensor.clone()))

    def _loss_scale(self, device: torch.device) -> Tensor:
        one, scaler = torch.ones((), dtype=torch.float32, device=device), self._trainer.scaler
        return one if scaler is None else scaler.scale(one)

    def _seed_of_step(self) -> int:
        return seed_of(self._seed(), self._trainer.global_step)

    def _log(self, step: _Step, matrix: Tensor) -> None:
        norms, cosine = norms_and_mean_cosine(matrix)
        names = self._run.tasks.names
        figures = {f"train/{names[slot]}/grad_norm": n for slot, n in zip(step.slots, norms)}
        figures |= {} if cosine is None else {"train/grad_cosine": cosine}
        metrics = {key: torch.tensor(value, dtype=torch.float32) for key, value in figures.items()}
        logs.callback_metrics(self._trainer).update(metrics)
        if self._trainer.loggers:
            logs.add_to_next_log(self._trainer, metrics)
