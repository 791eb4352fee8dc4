"""Collating rows that carry different labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batches.paths import Path, nearest, parse, show
from ..tasks.task import Task
from ..tasks.task_set import TaskSet
from . import arrays
from .arrays import Column
from .beside_labels import CollatedLabel, field_with_gaps, sample_weights
from .label_rule import LabelRule
from .rows import Padded, Rows, Where

# How the inputs that a tokenizer's attention mask is for are named.
_TOKENIZERS_ENDINGS = ("_ids", "offset_mapping")


class _Input(NamedTuple):
    """An input that was padded along `dims`, to `shape`."""

    column: Column
    dims: Sequence[int]
    shape: Sequence[int]


class TaskCollator:
    """A `collate_fn` for rows in which labels are absent, None or of different lengths.

    Holes and padding in labels get the task's missing value. Token ids and the inputs in `pad` get
    a boolean mask, True at real values, under `<key>_mask`, unless the rows bring a tokenizer's
    `attention_mask`. Strings and other objects stay lists.

    Args:
        tasks: The tasks, as `configure_tasks` returns them.
        pad: By path, the value that pads an input. Rows may lack an input that is named here.
            Any other is padded with 0.
        pad_dims: By path, the dimensions of a row's input that are padded; by default the first.
        align: By task name, the path of the input that has one position for each of the task's
            labels, or None if there is none. By default it is the input whose lengths match.

    Example:
        >>> from lightning_devmove import MulticlassTask, TaskCollator
        >>> collate = TaskCollator([MulticlassTask("tags")])
        >>> batch = collate([{"tokens": [7, 3], "tags": [0, 2]}, {"tokens": [5, 7, 3]}])
        >>> batch["tokens"].tolist(), batch["tokens_mask"].tolist()
        ([[7, 3, 0], [5, 7, 3]], [[True, True, False], [True, True, True]])
        >>> batch["tags"].tolist()
        [[0, 2, -100], [-100, -100, -100]]
    """

    def __init__(
        self,
        tasks: Iterable[Task] | Task,
        *,
        pad: Mapping[Any, float] | None = None,
        pad_dims: Mapping[Any, Sequence[int]] | None = None,
        align: Mapping[str, Path | None] | None = None,
    ) -> None:
        task_set = TaskSet(tasks)
        by_label: dict[Where, list[Task]] = {}
        self._weighted: dict[Where, list[Where]] = {}
        self._beside: dict[Where, list[Where]] = {}
        for label, task in task_set.label_paths():
            by_label.setdefault(_where(label), []).append(task)
            if task.sample_weight is not None:
                self._weighted.setdefault(_where(task.sample_weight), []).append(_where(label))
            for field in filter(None, (task.mask, task.gold, *task.extras.values())):
                self._beside.setdefault(_where(field), []).append(_where(label))
        self._sliced_by = {_where(t.slice_by) for t in task_set.tasks if t.slice_by is not None}
        self._rules = {where: LabelRule.of(sharing) for where, sharing in by_label.items()}
        self._align: dict[Where, Where | None] = {}
        for name, path in _checked("align", align).items():
            aligned = task_set.tasks[task_set.find(name)[0]].label or (name,)
            self._align[_where(aligned)] = None if path is None else _where(path)
        self._dims = {_where(path): dims for path, dims in _checked("pad_dims", pad_dims).items()}
        self._pad: dict[Where, float] = dict.fromkeys(
            [*self._dims, *filter(None, self._align.values())], 0
        )
        self._pad |= {_where(path): value for path, value in _checked("pad", pad).items()}
        if clash := self._pad.keys() & self._rules.keys():
            raise ValueError(
                "pad, pad_dims and align must name inputs, since labels are padded as missing. "
                f"Found the label {show(clash.pop())}."
            )

    def __call__(self, rows: Sequence[Any]) -> Any:
        if not len(rows):
            raise ValueError("A batch must have at least one row. Found none.")
        split = self._split(rows)
        batch: dict[Where, Any] = {}
        inputs: dict[Where, _Input] = {}
        labels: dict[Where, Column] = {}
        with_gaps = []
        for where, values in split.leaves.items():
            if where in self._rules or where in self._weighted:
                continue
            has_gaps = where not in self._pad and any(value is None for value in values)
            if has_gaps and where in self._sliced_by:
                batch[where] = [v.item() if isinstance(v, Tensor) else v for v in values]
            elif has_gaps and where in self._beside:
                with_gaps.append(where)
            else:
                with _errors_about(f"Input {show(where)}"):
                    batch[where] = self._input(where, split, inputs)
        for where, rule in self._rules.items():
            if where in split.leaves:
                with _errors_about(f"Task {rule.task!r}, label {show(where)}"):
                    labels[where] = [rule.read(value) for value in split.leaves[where]]
                    batch[where] = self._label(where, labels[where], inputs)

        def collated(paths: list[Where]) -> list[CollatedLabel]:
            return [
                CollatedLabel(self._rules[p], labels[p], batch[p]) for p in paths if p in labels
            ]

        for where, label_paths in self._weighted.items():
            if where in split.leaves and where not in self._rules:
                with _errors_about(f"sample_weight {show(where)}"):
                    batch[where] = sample_weights(split.leaves[where], collated(label_paths))
        for where in with_gaps:
            with _errors_about(f"Field {show(where)}"):
                batch[where] = field_with_gaps(split.leaves[where], collated(self._beside[where]))
        return split.build(batch.__getitem__)

    def _split(self, rows: Sequence[Any]) -> Rows:
        """With the named keys that no row has, so that batches agree in their keys."""
        of_labels = [*self._rules, *self._weighted, *self._beside]
        split = Rows(list(rows), {*of_labels, *self._pad})
        has_labels = not self._rules.keys().isdisjoint(split.leaves)  # or else they are to predict
        for where in (*self._pad, *(of_labels if has_labels else ())):
            split.add_absent(where)
        return split

    def _input(self, where: Where, split: Rows, inputs: dict[Where, _Input]) -> Any:
        values, is_keyed = split.leaves[where], where in split.in_mappings
        is_named = where in self._pad
        is_tokenizers = split.has_attention_mask_beside(where) and (
            not is_named or where[-1].endswith(_TOKENIZERS_ENDINGS)
        )
        python_float = torch.float64 if where in self._beside else torch.get_default_dtype()
        column = [arrays.as_tensor(value, python_float) for value in values]
        if all(value is None for value in values):
            return Padded(None, None) if is_named and is_keyed and not is_tokenizers else None
        if any(tensor is None and value is not None for tensor, value in zip(column, values)):
            return values
        shape, dtype = arrays.largest_shape(column), arrays.common_dtype(column)
        # A Hugging Face model would train on 0s among its labels.
        fill = self._pad.get(where, -100 if is_tokenizers and where[-1] == "labels" else 0)
        advice = f"pass pad={{{show(where)}: 0}} to have it padded and masked"
        if not is_named and (gaps := [row for row, t in enumerate(column) if t is None]):
            raise ValueError(
                f"every row must have it. Found none in row {gaps[0]}. If it is a label, give the "
                f"collator its task; if it is optional, {advice}."
            )
        is_ragged = any(tensor is not None and list(tensor.shape) != shape for tensor in column)
        # Token ids get their mask even when one batch's rows happen to be equally long.
        is_tokens = is_keyed and len(shape) == 1 and dtype in (torch.int32, torch.int64)
        if not (is_named or is_ragged or is_tokens):
            return arrays.stack(column, shape, dtype, 0)
        if not is_named and not is_keyed:
            raise ValueError(f"its length differs between rows, so {advice}.")
        if not arrays.can_hold(dtype, fill):
            raise ValueError(f"its pad value must fit in {dtype}. Found {fill!r}.")
        dims = self._padded_dims(where, column, shape)
        inputs[where] = _Input(column, dims, shape)
        padded = arrays.stack(column, shape, dtype, fill)
        # Whether rows differ in length is a chance of the batch, so that decides on no mask.
        if is_tokenizers or not (is_named or is_tokens):
            return padded
        return Padded(padded, arrays.mask_of(column, shape, dims))

    def _padded_dims(self, where: Where, column: Column, shape: list[int]) -> list[int]:
        wanted = self._dims.get(where, [0] if shape else [])
        if not all(-len(shape) <= dim < len(shape) for dim in wanted):
            raise ValueError(f"pad_dims must be dimensions of shape {shape}. Found {wanted}.")
        dims = sorted({dim % len(shape) for dim in wanted})
        for tensor in column:
            if tensor is None or not tensor.numel():
                continue
            if any(size != shape[d] for d, size in enumerate(tensor.shape) if d not in dims):
                raise ValueError(
                    f"rows may differ only in dimensions {dims}; name others in pad_dims. "
                    f"Found shape {list(tensor.shape)} where the largest is {shape}."
                )
        return dims

    def _label(self, where: Where, column: Column, inputs: dict[Where, _Input]) -> Tensor | None:
        if all(label is None or not label.numel() for label in column):
            return None
        rule = self._rules[where]
        shape = rule.shape_of(column)
        # The longest row may have no label, yet the output is as long as that row's input.
        axes = rule.position_axes(column, len(shape)) if inputs or where in self._align else []
        for axis, size in zip(axes, self._aligned_sizes(where, column, axes, inputs)):
            shape[axis] = size
        return rule.stack(column, shape)

    def _aligned_sizes(
        self, where: Where, column: Column, axes: list[int], inputs: dict[Where, _Input]
    ) -> tuple[int, ...]:
        sizes = {path: tuple(one.shape[d] for d in one.dims) for path, one in inputs.items()}
        if where in self._align:
            if (path := self._align[where]) is None:
                return ()
            if path not in inputs:
                raise ValueError(f"align names {show(path)}, not found. {nearest(path, inputs)}")
            if mismatch := _mismatch(column, axes, inputs[path]):
                raise ValueError(f"it must be as long as {show(path)}. Found {mismatch}.")
            return sizes[path]
        if not axes:
            return ()
        fits = {sizes[p]: p for p, one in inputs.items() if not _mismatch(column, axes, one)}
        if len(fits) > 1:
            raise ValueError(
                f"its lengths match those of {' and '.join(map(show, fits.values()))}, which are "
                "padded differently. Name the one it belongs to in align=."
            )
        return next(iter(fits), ())


def _mismatch(labels: Column, axes: list[int], padded: _Input) -> str | None:
    for row, (label, tensor) in enumerate(zip(labels, padded.column)):
        if label is None or not label.numel():
            continue
        found = [label.shape[axis] for axis in axes[: len(padded.dims)]]
        is_empty = tensor is None or not tensor.numel()
        wanted = [0] if tensor is None or is_empty else [tensor.shape[d] for d in padded.dims]
        if found != wanted or not wanted:
            return f"{found} labels for {wanted} positions in row {row}"
    return None


@contextmanager
def _errors_about(subject: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def _where(path: Any) -> Where:
    return tuple(map(str, parse(path)))


def _checked(name: str, setting: Any) -> Mapping[Any, Any]:
    if setting is not None and not isinstance(setting, Mapping):
        raise TypeError(f"{name} must be a dict. Found {setting!r}.")
    return setting or {}
