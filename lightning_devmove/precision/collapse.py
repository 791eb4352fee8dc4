"""The error for a loss scale that has collapsed."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..trainer.task_run import TaskRun

# One backward pass: its loss, and in a multi-task model each task's summed loss.
Losses = tuple[Tensor, Tensor | None]

_MOST_NAMED = 10


def losses_of_backward(trainer: Any, loss: Tensor) -> Losses:
    run = TaskRun.find(trainer)
    return loss.detach(), None if run is None or run.scores is None else run.scores.sums


def collapse_error(
    trainer: Any, scale: float, min_scale: float, skipped: Collection[Losses]
) -> FloatingPointError:
    """Call this on every rank: a loss may have been non-finite on one of them only."""
    loss_was_bad, bad_tasks = _non_finite(trainer, skipped)
    if bad_tasks or loss_was_bad:
        listed = ", ".join(map(repr, bad_tasks[:_MOST_NAMED]))
        more = f" and {len(bad_tasks) - _MOST_NAMED} more" if len(bad_tasks) > _MOST_NAMED else ""
        cause = (
            f"The loss was not finite{f' for these tasks: {listed}{more}' if bad_tasks else ''}. "
            "No scale can mend that. Look for NaN, infinite or very large inputs and labels, and "
            "for activations that overflow float16."
        )
    elif not skipped:
        cause = "It was already this low when the run began: start from an earlier checkpoint."
    else:
        cause = (
            "Every loss was finite, but its gradients were not. Look for a square root, logarithm "
            "or division near zero, and for exploding gradients."
        )
    return FloatingPointError(
        f"The loss scale fell to {scale:.3g}, under the minimum of {min_scale:.3g}, at step "
        f"{trainer.global_step}: steps keep overflowing and are skipped. {cause} Try a lower "
        "learning rate, gradient clipping, normalised inputs and labels, or bfloat16."
    )


def _non_finite(trainer: Any, skipped: Collection[Losses]) -> tuple[bool, list[str]]:
    run = TaskRun.find(trainer)
    names = [] if run is None else run.tasks.names
    counts = torch.zeros(1 + len(names), dtype=torch.float32, device=trainer.strategy.root_device)
    for loss, sums in skipped:
        counts[0] += ~loss.isfinite().all().to(counts.device)
        if sums is not None:
            counts[1:] += ~sums.isfinite()
    in_loss, *by_task = trainer.strategy.reduce(counts, reduce_op="sum").tolist()
    return in_loss > 0, [name for name, count in zip(names, by_task) if count]
