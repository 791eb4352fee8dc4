"""The base of all tasks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from ..batches.paths import Parts, parse
from ..remembered import RemembersArguments

Shape = tuple[int, ...]
RowMarker = Callable[[Any], Any]
# Maps a tensor that broadcasts to the label onto the positions whose losses are computed.
Pick = Callable[[Tensor], Tensor]
Method = TypeVar("Method")

_BUILT_IN: set[Any] = set()


def built_in(method: Method) -> Method:
    """Marks a method that the engine may take short cuts with, as it may not with an override.

    A marked `default_loss` treats each entry apart, so holes can be masked after it. A marked
    `check_labels` accepts zero and needs only the labels' range. A marked `align` goes by shapes
    alone. The mark is on the function, so a subclass keeps the short cuts of all that it inherits.
    """
    _BUILT_IN.add(method)
    return method


def is_built_in(*methods: Any) -> bool:
    return _BUILT_IN.issuperset(methods)


class Task(RemembersArguments):
    """One thing to learn: where its label is, which output answers it, and how it is scored.

    Subclasses override `default_loss`, and where needed `probabilities`, `predictions`,
    `check_labels` and `align`.

    Args:
        name: Any string. It names the task in logs and results.
        label: The label's path in the batch. Defaults to the name, taken literally.
        output: The output's key in what `forward` returns. Defaults to the name.
        columns: One task for each entry of the label's last dimension, named `<name>/<column>`.
        weight: The task's factor in the loss: a number, or one for each column.
        ignore_index: A value that marks a missing label, as NaN always does.
        loss: `loss(output, label)` for `n` labelled entries, returning `n` losses.
        metrics: torchmetrics metrics by name. They are copied, never updated.
        sample_weight: The path of weights, one for each row or each label.
        average_over: Whether the summed loss is divided by "labels" or by active "rows".
        slices: Functions by name that mark rows of a host batch, to be scored apart.
        uid: The path of the rows' ids, if the rows are not the data set's, but nodes or boxes.
        where: A function that marks the only rows of a host batch on which the task is active.
    """

    def __init__(
        self,
        name: str,
        *,
        label: str | int | tuple[str | int, ...] | None = None,
        output: str | int | None = None,
        columns: Sequence[str] | None = None,
        weight: float | Sequence[float] = 1.0,
        ignore_index: float | None = -100,
        loss: nn.Module | Callable[[Tensor, Tensor], Tensor] | None = None,
        metrics: Mapping[str, Metric] | None = None,
        sample_weight: str | int | tuple[str | int, ...] | None = None,
        average_over: Literal["labels", "rows"] = "labels",
        slices: Mapping[str, RowMarker] | None = None,
        where: RowMarker | None = None,
        uid: str | int | tuple[str | int, ...] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A task's name must be a string. Found {name!r}.")
        self.name = name
        self.label: Parts = (name,) if label is None else parse(label)
        self.output = name if output is None else output
        self.columns = None if columns is None else self._checked_columns(columns)
        self.names = (name,) if self.columns is None else tuple(f"{name}/{c}" for c in self.columns)
        self.weight = weight
        self.ignore_index = ignore_index
        self.loss = loss
        self.metrics = self._checked_metrics({} if metrics is None else metrics)
        self.sample_weight = None if sample_weight is None else parse(sample_weight)
        self.average_over = average_over
        self.slices = dict(slices or {})
        self.where = where
        self.uid = None if uid is None else parse(uid)
        if isinstance(label, str) and {"*", "**"} & set(self.label):
            raise self.error(
                f"label must be the path of one tensor, without wildcards. Found {label!r}. Join "
                "such labels in the collate function or on_before_batch_transfer."
            )
        if average_over not in ("labels", "rows"):
            raise self.error(f"average_over must be 'labels' or 'rows'. Found {average_over!r}.")
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise self.error(f"loss must be a function or a loss object. Found {loss!r}.")
        if clash := self.slices.keys() & set(self.columns or ()):
            raise self.error(f"slices and columns need different names. Found {sorted(clash)}.")

    def default_loss(self, output: Tensor, label: Tensor) -> Tensor:
        """The `[n]` losses of `n` labelled entries. `output` is float32 or wider."""
        raise self.error("it has no loss. Pass loss=, or override default_loss.")

    def probabilities(self, output: Tensor) -> Tensor:
        """What metrics and collected predictions see in place of the raw output."""
        return output

    def predictions(self, probabilities: Tensor) -> Tensor:
        return probabilities

    @built_in
    def check_labels(self, labels: np.ndarray) -> None:
        """Raise `self.error(...)` for a bad value. `labels` holds at least one, none missing."""

    @built_in
    def align(self, output: Tensor, shape: Shape | None) -> Tensor | None:
        """`output` with `shape`, that of the labels, leading; None if it does not fit.

        `shape` is None in predict, where there are no labels.
        """
        return output if shape is None or output.shape[: len(shape)] == shape else None

    @property
    def weight(self) -> float | Sequence[float]:
        """It may be set during training, between optimizer steps."""
        return self._weight

    @weight.setter
    def weight(self, weight: float | Sequence[float]) -> None:
        values = np.asarray(weight, dtype=np.float64)
        if values.shape not in ((), (len(self.names),)):
            raise self.error(
                f"weight must be one number, or one for each of its {len(self.names)} columns. "
                f"Found shape {list(values.shape)}."
            )
        if not np.isfinite(values).all():
            raise self.error(f"weight must be finite. Found {weight!r}.")
        self._weight = tuple(values.tolist()) if values.ndim else float(values)

    def error(self, message: str) -> ValueError:
        return ValueError(f"Task {self.name!r}: {message}")

    def __repr__(self) -> str:
        columns = "" if self.columns is None else f", columns={len(self.columns)}"
        return f"{type(self).__name__}({self.name!r}{columns})"

    # The engine asks a task three things, and never its type. First: what do its labels count?

    _vector_dim = -1

    def _label_and_rows(
        self, source: Tensor, slice_masks: Mapping[RowMarker, np.ndarray]
    ) -> tuple[Tensor, np.ndarray | None]:
        """The label, given the tensor at its path, and the only rows on which it is active."""
        return source, None if self.where is None else slice_masks[self.where]

    def _may_be_vectors(self, label: Tensor) -> bool:
        """Whether only an output can tell if `_vector_dim` holds positions or one vector."""
        return False

    def _looks_like_vectors(self, label: Tensor) -> bool:
        return False

    def _entry_weights(self, entries: np.ndarray) -> np.ndarray | None:
        """What each entry counts for, before sample weights; None if all count 1."""
        return None

    def _highest(self, entries: np.ndarray) -> float:
        """What `_check_output` needs to know of the labels."""
        return 0

    def _is_counted_by_extremes(self, label: Tensor) -> bool:
        """Whether the mask and the range of the labels are all that counting needs."""
        return self.average_over == "labels" and is_built_in(type(self).check_labels)

    def _stack_key(self, label: Tensor) -> Hashable | None:
        """What tasks must share to be computed as one; None for a task that stays alone."""
        if self.loss or self.columns or self.sample_weight or self.where or self.slices:
            return None
        shape, kind = label.shape, type(self)
        methods = kind.default_loss, kind.check_labels, kind.align
        if not is_built_in(*methods) or self._has_own_options():
            return None
        if len(shape) == 1 or shape[1:] == (1,):
            return methods, self.ignore_index, shape, label.dtype, label.device
        return None

    def _has_own_options(self) -> bool:
        """Whether its loss differs from that of other tasks of its class."""
        return False

    # Second: what is its loss?

    @property
    def _has_elementwise_loss(self) -> bool:
        return self.loss is None and is_built_in(type(self).default_loss)

    def _check_output(self, output: Tensor, labels: Tensor | float) -> None:
        """Raise if an aligned output cannot answer vector labels, or a greatest label."""

    def _losses(self, output: Tensor, label: Tensor, pick: Pick) -> Tensor:
        """The unreduced losses, before sample weights."""
        if self.loss is None:
            return self.default_loss(output, label)
        if isinstance(self.loss, nn.Module):
            self._place_loss(self.loss, output)
        return self.loss(output, label)

    def _masked_losses(
        self, output: Tensor, label: Tensor, mask: Tensor | None, spread: Pick, may_sum: bool
    ) -> Tensor:
        """The loss at every position, with 0 and no gradient at a hole, whatever the output.

        With `may_sum`, their sum will do.
        """
        if mask is None:
            return self._losses(output, label, spread)
        label = label.to(output.dtype)
        if output.is_cpu and math.isfinite(output.detach().sum()):
            # There, multiplying is several times quicker than `where`.
            factor = mask.to(output.dtype)
            return self._losses(output * factor, label.nan_to_num() * factor, spread) * factor
        return self._losses(output.where(mask, 0), label.where(mask, 0), spread) * mask

    def _stack_outputs(
        self, outputs: list[Tensor | None], rows: int, highest: list[float]
    ) -> Tensor | None:
        """A stack's aligned output; None unless its parts are alike. An idle task gives None."""
        given = [output for output in outputs if output is not None]
        first = given[0]
        if len({(output.shape, output.dtype, output.device) for output in given}) > 1:
            return None
        if first.ndim == 0 or len(first) != rows:
            return None
        if len(given) < len(outputs):
            filler = torch.zeros_like(first)
            given = [filler if output is None else output for output in outputs]
        # Aligned as one task with all the rows, since that is what `align` is written for.
        joined = self.align(torch.cat(given), (len(given) * rows,))
        return None if joined is None else joined.unflatten(0, (len(given), rows))

    # Third: what do its metrics see?

    def _for_metrics(self, probabilities: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        return probabilities, label

    # Helpers for all of that, and for the constructor.

    def _expected_output(self, shape: Shape) -> str:
        return f"a shape that starts with {list(shape)}"

    def _not_a_label(self, value: Any, requirement: str) -> ValueError:
        hint = f" If that means missing, pass ignore_index={value:g}."
        return self.error(
            f"a label must be {requirement}, or missing (NaN or ignore_index="
            f"{self.ignore_index}). Found {value:g}." + (hint if math.isfinite(value) else "")
        )

    def _place_loss(self, loss: nn.Module, output: Tensor) -> None:
        """A task is no submodule, so a loss's class weights do not follow the model unaided."""
        wanted = output.device, output.dtype
        if any(b.is_floating_point() and (b.device, b.dtype) != wanted for b in loss.buffers()):
            with torch.inference_mode(False):
                for module in loss.modules():
                    for name, buffer in list(module.named_buffers(recurse=False)):
                        if buffer.is_floating_point():
                            setattr(module, name, buffer.to(*wanted))

    def _checked_columns(self, columns: Sequence[str]) -> tuple[str, ...]:
        if isinstance(columns, (str, int, set)) or len(columns) == 0:
            raise self.error(f"columns must be a list of names. Found {columns!r}.")
        names = tuple(map(str, columns))
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise self.error(f"column names must be unique. Found duplicate {repeated[0]!r}.")
        return names

    def _checked_metrics(self, metrics: Any) -> dict[str, Metric]:
        if not isinstance(metrics, (Mapping, MetricCollection)):
            raise self.error(f"metrics must be a dict of metrics by name. Found {metrics!r}.")
        for name, metric in metrics.items():
            if name == "loss":
                raise self.error("no metric may be named 'loss': that key holds the task's loss.")
            if not isinstance(metric, Metric):
                raise self.error(
                    f"metric {name!r} must be an instance of torchmetrics.Metric. Found {metric!r}."
                )
        return dict(metrics.items())


def same_up_to_trailing_one(first: Shape, second: Shape) -> bool:
    return first == second or first == (*second, 1) or (*first, 1) == second


class ElementwiseTask(Task):
    """A task with one output value for each label."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name, **kwargs)
        if isinstance(self.loss, nn.Module):
            for option in ("weight", "pos_weight"):
                if (
                    isinstance(value := getattr(self.loss, option, None), Tensor)
                    and value.numel() > 1
                ):
                    raise self.error(
                        f"loss= sees the labelled entries as one flat list, so its {option} cannot "
                        f"be by column or row. Use the task's own {option} or sample_weight."
                    )

    @built_in
    def align(self, output: Tensor, shape: Shape | None) -> Tensor | None:
        if shape is None:
            is_padded = self.columns is None and output.ndim > 1 and output.shape[-1] == 1
            return output.squeeze(-1) if is_padded else output
        if output.shape == shape:
            return output
        return output.reshape(shape) if same_up_to_trailing_one(output.shape, shape) else None

    def _losses(self, output: Tensor, label: Tensor, pick: Pick) -> Tensor:
        label = label if label.dtype is output.dtype else label.to(output.dtype)
        return super()._losses(output, label, pick)

    def _expected_output(self, shape: Shape) -> str:
        return f"the label's shape, {list(shape)}, since nothing is broadcast"
