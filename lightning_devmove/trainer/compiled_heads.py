"""Refusing a step in which torch.compile would have the optimizer move an idle head.

A compiled graph is one node to autograd. It takes zeros for an output that the loss does not use,
so it gives zeros to the parameters behind that output, where eager mode gives None. Nothing tells
which parameters those are, and their gradients look like any that are truly zero.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tasks.task import Task
from ..tasks.task_set import TaskSet
from .idle_heads import backward_nodes


class CompiledHeads:
    def __init__(self) -> None:
        self._noted: list[tuple[int, set[tuple[Any, int]]]] = []
        # Task numbers. A way back is long in eager mode, so there it is walked only once.
        self._known_eager: set[int] = set()

    def note_idle(self, outputs: Mapping[int, Tensor]) -> None:
        """By task number, the outputs that a gathered loss has left unused."""
        for number, output in outputs.items():
            if number in self._known_eager:
                continue
            compiled = _compiled_outputs_behind(output)
            if compiled and not _has_eager_head(output):
                self._noted.append((number, compiled))
            else:
                self._known_eager.add(number)

    @property
    def has_notes(self) -> bool:
        return bool(self._noted)

    def forget_notes(self) -> None:
        self._noted.clear()

    @torch.compiler.disable
    def require_left_alone(self, loss: Tensor, tasks: TaskSet, is_trained: np.ndarray) -> None:
        """Before the backward of `loss`. `is_trained` is by task, and of the whole step."""
        used = _compiled_outputs_behind(loss)
        entered = {node for node, _ in used}
        for number, compiled in self._noted:
            task = tasks.tasks[number]
            if is_trained[number] or not task._may_have_own_parameters:
                continue
            if task._is_summed and task.weight:  # `active` cannot tell that its step counts 0
                continue
            if any(node in entered for node, _ in compiled - used):
                raise task.error(_why_refused(task))


def _why_refused(task: Task) -> str:
    if np.any(task.weight):
        cause = "it has no labels in this optimizer step"
        cure = f"return that output only `if self.active[{task.name!r}]`"
    else:
        cause, cure = "its weight is 0", "detach that output for as long as this is so"
    return (
        f"{cause}, but code under torch.compile has computed its output. Its head would get a "
        "gradient of zero instead of none, and momentum or weight decay would move it. Within the "
        f"compiled code, {cure}. Or compile only the part before the heads."
    )


def _compiled_outputs_behind(tensor: Tensor) -> set[tuple[Any, int]]:
    """Those that backward from `tensor` reaches, each as its graph's node and its place there."""
    edges = [edge for node in backward_nodes(tensor) for edge in node.next_functions]
    edges.append((tensor.grad_fn, tensor.output_nr))
    return {(node, place) for node, place in edges if node is not None and _is_compiled(node)}


def _has_eager_head(output: Tensor) -> bool:
    """Whether a parameter comes after the compiled code, which is then only a trunk."""
    return any(hasattr(node, "variable") for node in backward_nodes(output, stops_at=_is_compiled))


def _is_compiled(node: Any) -> bool:
    return bool(node.name() == "CompiledFunctionBackward")
