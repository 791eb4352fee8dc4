"""One batch's predictions as table columns, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tasks.labels import any_below
from ..tasks.losses import TaskLosses
from ..tasks.task import Task
from ..tasks.tensors import at_least_float32
from .table import Column, Ragged, Table


def labelled_rows(losses: TaskLosses, number: int) -> tuple[np.ndarray, Table] | None:
    """Which of the batch's rows have a label of a task, and their columns."""
    labels = losses.counts.of(number)
    if labels is None or not labels.entry_count:
        return None
    task, aligned = labels.task, losses.align(labels)
    is_active = any_below(labels.host_mask(), 1)
    mask = labels.host_mask()[is_active]
    if task.columns is None:
        # The entries alone: padding differs from batch to batch, and may be most of the output.
        output, golds = aligned.entries()
        table = _scored(task, output.detach()) | {"golds": to_array(golds)}
    else:
        output, golds = aligned.on_active_rows()
        table = _scored(task, output) | {"golds": to_array(golds), "mask": mask}
        if mask.ndim == 1:
            return is_active, {name: column[:, None] for name, column in table.items()}
        if mask.ndim == 2:
            return is_active, table
        mask = any_below(mask, mask.ndim - 1)
        table = {name: column[mask] for name, column in table.items()}
    if mask.ndim == 1:
        return is_active, table
    grid = mask.reshape(len(mask), -1)
    table["positions"] = grid.nonzero()[1]
    return is_active, {name: Ragged(column, grid.sum(1)) for name, column in table.items()}


def all_rows(task: Task, output: Any) -> Table:
    aligned = task.align(torch.atleast_1d(output), None) if isinstance(output, Tensor) else None
    if aligned is None:
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else repr(output)
        raise task.error(f"the output must be a tensor with one entry for each row. Found {found}.")
    table = _scored(task, at_least_float32(aligned.detach()))
    if task.columns is not None:
        if table["preds"].ndim == 1:
            table = {name: column[:, None] for name, column in table.items()}
        if table["preds"].shape[-1] != len(task.columns):
            raise task.error(
                f"the output must have {len(task.columns)} columns. Found {list(output.shape)}."
            )
    return table


def extra_column(key: str, output: Any) -> Column:
    """An output that belongs to no task: a tensor, or a list with an item for each row."""
    if isinstance(output, Tensor) and output.ndim:
        return to_array(output)
    if isinstance(output, (Sequence, np.ndarray)) and not isinstance(output, str):
        if all(isinstance(item, str) for item in output):
            return np.array(output, dtype=object)
        rows = [to_array(item) if isinstance(item, Tensor) else np.asarray(item) for item in output]
        if all(row.ndim == 0 for row in rows):
            return np.stack(rows)
        filled = [row for row in rows if row.size] or rows  # an empty list would make ints floats
        return Ragged(np.concatenate(filled), np.array([len(row) for row in rows]))
    raise ValueError(
        f"The output {key!r} must be a tensor or a list, with one entry for each row. "
        f"Found {output!r}."
    )


def to_array(tensor: Tensor) -> np.ndarray:
    """A copy, since the model or the loader may use the memory again."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    dtype = wide if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def _scored(task: Task, output: Tensor) -> Table:
    probs = task.probabilities(output)
    return {"probs": to_array(probs), "preds": to_array(task.predictions(probs))}
