"""One batch's predictions as table columns, on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.walk import apply_to_sample
from ..tasks.extras import whole_extras
from ..tasks.labels import any_below
from ..tasks.losses import TaskLosses
from ..tasks.task import Task
from ..tasks.tensors import is_present
from .arrays import concatenate, exact_array
from .table import Column, Ragged, Table


def labelled_rows(
    losses: TaskLosses, number: int, with_probs: bool
) -> tuple[np.ndarray, Table] | None:
    """Which of the batch's rows have a label of a task, and their columns."""
    labels = losses.counts.of(number)
    if labels is None or not labels.entry_count:
        return None
    task, aligned = labels.task, losses.align(labels).detached()
    is_active = any_below(labels.host_mask(), 1)
    mask = labels.host_mask()[is_active]
    if task._is_by_row:
        preds, golds = losses.decoded(labels)
        if task.gold is None:
            golds = _without_padding(task, golds)
        return is_active, _by_row(task, preds=preds, golds=golds)
    if task.columns is None:
        # The entries alone: padding differs from batch to batch, and may be most of the output.
        output, golds = aligned.entries()
        table = _scored(task, task._reported(output, labels.pick_weights), with_probs, golds)
    else:
        output, golds = aligned.on_active_rows()
        table = _scored(task, task._reported(output), with_probs, golds) | {"mask": mask}
        if task._takes_several_outputs and table["preds"].shape != mask.shape:
            raise _several_outputs(task, output)
        if mask.ndim == 1:
            return is_active, {name: column[:, None] for name, column in table.items()}
        if mask.ndim == 2:
            return is_active, table
        mask = any_below(mask, mask.ndim - 1)
        table = {name: column[mask] for name, column in table.items()}
    if mask.ndim == 1:
        return is_active, table
    grid = mask.reshape(len(mask), -1)
    table["positions"] = grid.nonzero()[1] + task._shift * math.prod(mask.shape[2:])
    return is_active, {name: Ragged(column, grid.sum(1)) for name, column in table.items()}


def all_rows(task: Task, output: Any, batch: Any, with_probs: bool) -> Table:
    aligned = task._aligned_without_labels(output).detach()
    if task._is_by_row:
        extras = whole_extras(task, batch, task._decode_keywords)
        return _by_row(task, preds=task._decoded(aligned, extras))
    table = _scored(task, task._reported(aligned), with_probs)
    if task.columns is not None:
        if table["preds"].ndim == 1:
            table = {name: column[:, None] for name, column in table.items()}
        shape, width = table["preds"].shape, len(task.columns)
        has_all_outputs = table["preds"].shape == aligned.shape and task._takes_several_outputs
        if has_all_outputs and len(shape) > 2 and shape[-2] == width:
            raise _several_outputs(task, output)
        if shape[-1] != width:
            raise task.error(f"the output must have {width} columns. Found {list(output.shape)}.")
    return table


def extra_column(key: str, output: Any) -> Column:
    """An output that belongs to no task: a tensor, or a list with an item for each row."""
    if isinstance(output, Tensor) and output.ndim:
        return to_array(output)
    required = f"The output {key!r} must be a tensor or a list, with one entry for each row."
    if not isinstance(output, (Sequence, np.ndarray)) or isinstance(output, (str, bytes)):
        raise ValueError(f"{required} Found {output!r}.")
    try:
        rows = [
            to_array(item) if isinstance(item, Tensor) else exact_array(_on_host(item))
            for item in output
        ]
        if all(row.ndim == 0 for row in rows):
            return concatenate([row[None] for row in rows])
        return Ragged(concatenate(rows), np.array([len(row) for row in rows]))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{required} The entries must be all single values or all lists, and may differ in "
            f"their first dimension only. Found {output!r:.200}."
        ) from error


def _on_host(item: Any) -> Any:
    """With copies of the tensors within it, such as a detector's dict of boxes has."""
    return apply_to_sample(lambda tensor: torch.from_numpy(to_array(tensor)), item)


def to_array(tensor: Tensor) -> np.ndarray:
    """A copy, since the model or the loader may use the memory again."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    dtype = wide if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def _scored(task: Task, probs: Tensor, with_probs: bool, golds: Tensor | None = None) -> Table:
    table = {"probs": to_array(probs)} if with_probs else {}
    table["preds"] = to_array(task.predictions(probs))
    if golds is not None:
        table["golds"] = to_array(golds)
    if task.classes is not None:
        table["preds"] = _named(task, table["preds"])
        if golds is not None:
            hard = table["golds"]
            if hard.ndim == probs.ndim:  # soft labels
                hard = np.where(np.isnan(hard).any(-1), -1, hard.argmax(-1))
            table["golds"] = _named(task, hard)
    return table


def _named(task: Task, classes: np.ndarray) -> np.ndarray:
    """Each class's name, and None for a missing one."""
    names = np.array([*(task.classes or ()), None], dtype=object)
    is_class = (classes >= 0) & (classes < len(names) - 1)
    return names[np.where(is_class, classes, -1).astype(np.intp)]


def _by_row(task: Task, **fields: Any) -> Table:
    return {name: extra_column(f"{task.name}, {name}", rows) for name, rows in fields.items()}


def _without_padding(task: Task, label: Tensor) -> Tensor | list[np.ndarray]:
    """A sequence ends at its last label, since padding differs from batch to batch."""
    if label.ndim != 2:
        return label
    values = to_array(label)
    lengths = values.shape[1] - is_present(values, task.ignore_index)[:, ::-1].argmax(1)
    return [row[:length] for row, length in zip(values, lengths)]


def _several_outputs(task: Task, output: Tensor) -> ValueError:
    return task.error(
        f"to be collected by column, each label needs one prediction. Found an output of shape "
        f"{list(output.shape)}: override `predictions` to pick one of its values."
    )
