"""The base of all tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ..batches.paths import Parts
from ..remembered import RemembersArguments
from .arguments import Checked
from .count import Count, CountLike
from .keywords import keywords_of
from .loss_objects import as_wide_as
from .shapes import Shape
from .tensors import at_least_float32, plain

PathLike = str | int | tuple[str | int, ...]
RowMarker = Callable[[Any], Any]
# Maps a tensor that broadcasts to the label onto the positions whose losses are computed.
Pick = Callable[[Tensor], Tensor]
# Calls a loss function on tensors of entries, with its extras, and by column where it must be.
CallLoss = Callable[..., Tensor]
Method = TypeVar("Method")

_BUILT_IN: set[Any] = set()


def built_in(method: Method) -> Method:
    """Marks a method that the engine may take short cuts with, as it may not with an override.

    A marked `default_loss` treats each entry apart, so holes can be masked after it. A marked
    `check_labels` accepts zero and needs only the labels' range. A marked `align` goes by shapes
    alone, and marked `probabilities` and `predictions` are the usual ones of their kind. The mark
    is on the function, so a subclass keeps the short cuts of all that it inherits.
    """
    _BUILT_IN.add(method)
    return method


def is_built_in(*methods: Any) -> bool:
    return _BUILT_IN.issuperset(methods)


class Task(RemembersArguments):
    """One thing to learn: where its label is, which output answers it, and how it is scored.

    This is the base of all tasks. For a kind of your own, override `default_loss`, and where needed
    `probabilities`, `predictions`, `check_labels` and `align`. The output has the label's
    dimensions first, and may have further ones.

    Args:
        name: Any string. It names the task in logs and results.
        label: The label's path in the batch. Defaults to the name, taken literally.
        output: The output's key in what `forward` returns. Defaults to the name.
        columns: Names for the entries of the label's last dimension. Each is then a task, named
            `<name>/<column>`.
        weight: The task's factor in the loss: a number, or one for each column.
        ignore_index: A value that marks a missing label, as NaN always does.
        mask: The path of a mask, in which False or 0 marks a missing label. It has the label's
            shape, or its leading dimensions.
        loss: `loss(output, label)` for `n` labelled entries of one column, returning `n` losses.
            It takes the place of `default_loss`.
        extras: By keyword, the paths of further fields. They are picked as the labels are, and
            passed to the loss and to each metric that has a parameter of that name.
        metrics: By name, torchmetrics metrics, which are copied and never updated, or functions in
            scikit-learn's order, `fn(golds, probs)`.
        sample_weight: The path of weights, one for each row or each label. 0 marks a missing label.
        average_over: Whether the summed loss is divided by "labels" or by active "rows", which are
            those with any label.
        count: The divisor, in place of `average_over`: the path of labels or of one number, or a
            function of the host batch. The labels may then be made or changed anywhere.
        slices: Functions by name that mark rows of a host batch, to be scored apart. Each returns
            one boolean for each row.
        slice_by: The path of a string or an integer for each row. Each value is scored apart.
        where: A function that marks the only rows of a host batch on which the task is active.
        uid: The path of the rows' ids, if the rows are not the data set's, but nodes or boxes.

    Example:
        >>> import torch
        >>> from lightning_devmove import Task, gather_losses
        >>> class PoissonTask(Task):
        ...     def default_loss(self, output, label):
        ...         return output.exp() - label * output
        ...     def probabilities(self, output):
        ...         return output.exp()
        >>> batch = {"visits": torch.tensor([2, -100, 5])}
        >>> gathered = gather_losses([PoissonTask("visits")], torch.zeros(3), batch)
        >>> gathered.loss, gathered.probs
        (tensor(1.), {'visits': tensor([1., 1.])})
    """

    def __init__(
        self,
        name: str,
        *,
        label: PathLike | None = None,
        output: str | int | None = None,
        columns: Sequence[str] | None = None,
        weight: float | Sequence[float] = 1.0,
        ignore_index: float | None = -100,
        mask: PathLike | None = None,
        loss: nn.Module | Callable[..., Any] | None = None,
        extras: Mapping[str, PathLike] | None = None,
        metrics: Mapping[str, Metric | Callable[..., Any]] | None = None,
        sample_weight: PathLike | None = None,
        average_over: Literal["labels", "rows"] = "labels",
        count: CountLike | None = None,
        slices: Mapping[str, RowMarker] | None = None,
        slice_by: PathLike | None = None,
        where: RowMarker | None = None,
        uid: PathLike | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A task's name must be a string. Found {name!r}.")
        self.name = name
        self.label: Parts | None = self._checked.path("label", label) or (name,)
        self.output = name if output is None else output
        self.columns = None if columns is None else self._checked.names("columns", columns)
        self.names = (name,) if self.columns is None else tuple(f"{name}/{c}" for c in self.columns)
        self.weight = weight
        self._given_weight = self.weight
        self.ignore_index = ignore_index
        self.mask = self._checked.path("mask", mask)
        self.loss = loss
        self.metrics: dict[str, Any] = {} if metrics is None else self._checked.metrics(metrics)
        self.sample_weight = self._checked.path("sample_weight", sample_weight)
        self.average_over = average_over
        self.count = None if count is None else Count(f"Task {name!r}", count, 0, ignore_index)
        self.slices = {} if slices is None else self._checked.slices(slices, self.columns)
        self.slice_by = self._checked.path("slice_by", slice_by)
        self.where = where
        self.uid = self._checked.path("uid", uid)
        if ignore_index is not None and not isinstance(ignore_index, (int, Real)):
            raise self.error(
                f"ignore_index must be one number or None. Found {ignore_index!r}. To leave out "
                "several values, put a mask in the batch and pass its path as mask=."
            )
        if average_over not in ("labels", "rows"):
            raise self.error(f"average_over must be 'labels' or 'rows'. Found {average_over!r}.")
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise self.error(f"loss must be a function or a loss object. Found {loss!r}.")
        if where is not None and not callable(where):
            raise self.error(
                f"where must be a function of the batch. Found {where!r}. For a path, use mask=."
            )
        self.extras: dict[str, Parts] = {}
        if extras is not None:
            named = self._loss_keywords | self._decode_keywords | self._metric_keywords
            self.extras = self._checked.extras(extras, named)

    def default_loss(self, output: Tensor, label: Tensor) -> Tensor:
        """Compute the loss of each labelled entry, for a task that was given no `loss`.

        Args:
            output: The outputs of `n` labelled entries, `[n, ...]`, in float32 or wider.
            label: Their labels, `[n]`, or `[n, width]` if each is a vector.

        Returns:
            The `[n]` losses, unreduced.
        """
        raise self.error("it has no loss. Pass loss=, or override default_loss.")

    @built_in
    def probabilities(self, output: Tensor) -> Tensor:
        """Turn raw outputs into probabilities, or into estimates of the label before any `scale`.

        Override it for a kind of your own. To convert a model's outputs, call `postprocess`.

        Args:
            output: Raw outputs, in the order of dimensions that `align` gives.

        Returns:
            By default, `output` itself.
        """
        return output

    @built_in
    def predictions(self, probabilities: Tensor) -> Tensor:
        """Turn probabilities into predicted labels, as by a threshold of your own.

        Args:
            probabilities: What `probabilities` returned, with any columns side by side.

        Returns:
            By default, `probabilities` itself.
        """
        return probabilities

    @built_in
    def check_labels(self, labels: np.ndarray) -> None:
        """Raise `self.error(...)` if a label has a bad value. By default, all values pass.

        Args:
            labels: A batch's labels on the host, `[n]`, or `[n, width]` if each is a vector. There
                is at least one, and none is missing.
        """

    @built_in
    def align(self, output: Tensor, shape: Shape | None) -> Tensor | None:
        """Bring an output into line with the labels.

        Args:
            output: What `forward` returned for this task.
            shape: The labels' shape. It is None in predict, where there are no labels.

        Returns:
            `output` with `shape` as its leading dimensions, or None if it does not fit.
        """
        return output if shape is None or output.shape[: len(shape)] == shape else None

    def postprocess(self, output: Tensor) -> Tensor:
        """Turn what `forward` returned into probabilities, or into values in the label's units.

        This is for serving: it needs no label and no Trainer, and can be compiled and exported.

        Args:
            output: This task's raw output, with its rows first.

        Returns:
            What `PredictionCollector` keeps as `probs` in predict, in float32 or wider, and with
            `scale` in float64. Classes and the components of vectors come last.

        Example:
            >>> import torch
            >>> from lightning_devmove import RegressionTask
            >>> RegressionTask("year", scale=(2000, 10)).postprocess(torch.tensor([[1.0], [2.5]]))
            tensor([2010., 2025.], dtype=torch.float64)
        """
        if self._is_by_row or not self._has_labels:
            use = "Use its output as it is, or decode it" if self._has_labels else "Leave it out"
            raise self.error(f"a {type(self).__name__} has no probabilities. {use}.")
        return self._reported(self._aligned_without_labels(output))

    @property
    def weight(self) -> float | Sequence[float]:
        """The task's factor in the loss. It may be set in training, between optimizer steps."""
        return self._weight

    @weight.setter
    def weight(self, weight: float | Sequence[float]) -> None:
        values = np.asarray(
            weight if type(weight) is float else self._checked.numbers("weight", weight)
        )
        if values.shape not in ((), (len(self.names),)):
            raise self.error(
                f"weight must be one number, or one for each of its {len(self.names)} columns. "
                f"Found shape {list(values.shape)}."
            )
        if not np.isfinite(values).all():
            raise self.error(f"weight must be finite. Found {weight!r}.")
        self._weight = tuple(values.tolist()) if values.ndim else float(values)

    def error(self, message: str) -> ValueError:
        """Make an error that names this task, for the caller to raise.

        Args:
            message: What is required, and what was found.
        """
        return ValueError(f"Task {self.name!r}: {message}")

    def __repr__(self) -> str:
        columns = "" if self.columns is None else f", columns={len(self.columns)}"
        return f"{type(self).__name__}({self.name!r}{columns})"

    # The engine asks a task three things, and never its type. First: what do its labels count?

    # False if `forward` computes the loss, and the labels, if any, are only counted.
    _has_labels = True
    # True if what `forward` computes is a sum, which has a meaning whatever its count.
    _is_summed = False
    # False if another task trains every parameter behind its output.
    _may_have_own_parameters = True
    # True if a whole row is one entry, whatever its shape.
    _is_by_row = False
    _is_always_vectors = False
    _vector_dim = -1
    _shift = 0

    def _exact_paths(self) -> list[Parts]:
        """What it reads from the batch, which no cast may narrow."""
        paths = self.label, self.mask, self.sample_weight, self.slice_by, self.uid
        return [path for path in (*paths, *self.extras.values()) if path is not None]

    def _label_and_rows(
        self, source: Tensor, slice_masks: Mapping[Any, np.ndarray]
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
        is_plain = self.average_over == "labels" and not self._is_sliced
        return is_plain and is_built_in(type(self).check_labels)

    def _stack_key(self, label: Tensor) -> Hashable | None:
        """What tasks must share to be computed as one; None for a task that stays alone."""
        if self.loss is not None or self.columns or self.where or self._is_sliced:
            return None
        if self.sample_weight or self.mask or self.count:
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

    # Set once its own loss has been seen to look across entries, and so needs a call a column.
    _loss_pools_entries = False

    @property
    def _has_built_in_loss(self) -> bool:
        return self.loss is None and is_built_in(type(self).default_loss)

    @property
    def _can_mask_after_loss(self) -> bool:
        return self._has_built_in_loss

    @property
    def _takes_several_outputs(self) -> bool:
        """Whether its loss may want several values for each label, which are no classes."""
        return False

    @property
    def _loss_function(self) -> Callable[..., Tensor]:
        return self.default_loss if self.loss is None else self.loss

    @cached_property
    def _loss_keywords(self) -> set[str]:
        return keywords_of(self._loss_function, positional=3 if self._is_by_row else 2)

    def _check_output(self, output: Tensor, labels: Tensor | float) -> None:
        """Raise if an aligned output cannot answer vector labels, or a greatest label."""

    def _losses(self, output: Tensor, label: Tensor, pick: Pick, call: CallLoss) -> Tensor:
        """The unreduced losses, before sample weights."""
        if isinstance(self.loss, nn.Module):
            return call(as_wide_as(self.loss, output), output, label)
        return call(self._loss_function, output, label)

    def _summed_loss(self, output: Tensor, count: float) -> Tensor:
        """Of a task without labels, in a batch with that count."""
        raise NotImplementedError

    def _masked_losses(
        self,
        output: Tensor,
        label: Tensor,
        mask: Tensor | None,
        spread: Pick,
        may_sum: bool,
        masks_rows: bool,
    ) -> Tensor:
        """The loss at every position, with 0 and no gradient at a hole, whatever the output.

        With `may_sum`, their sum will do. With `masks_rows`, a hole may have a label.
        """
        if mask is None:
            return self._losses(output, label, spread, _call)
        label = label.to(output.dtype)
        if output.is_cpu and math.isfinite(output.detach().sum()):
            # There, multiplying is several times quicker than `where`.
            factor = mask.to(output.dtype)
            cleaned = output * factor, label.nan_to_num() * factor
            return self._losses(*cleaned, spread, _call) * factor
        return self._losses(output.where(mask, 0), label.where(mask, 0), spread, _call) * mask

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

    # The names of its classes, if it has any.
    classes: tuple[str, ...] | None = None
    # The path of what metrics take for the truth, if that is not the label.
    gold: Parts | None = None
    decode: Callable[..., Any] | None = None

    _is_binary = False

    @property
    def _has_logits(self) -> bool:
        """Whether its probabilities are the sigmoid or the softmax of its output."""
        return False

    @property
    def _is_sliced(self) -> bool:
        return bool(self.slices) or self.slice_by is not None

    @cached_property
    def _metric_keywords(self) -> set[str]:
        return set().union(*map(keywords_of, self.metrics.values()))

    @cached_property
    def _decode_keywords(self) -> set[str]:
        return keywords_of(self.decode, positional=1)

    def _aligned_without_labels(self, output: Any) -> Tensor:
        is_tensor = isinstance(output, Tensor)
        aligned = self.align(torch.atleast_1d(plain(output)), None) if is_tensor else None
        if aligned is None:
            found = f"shape {list(output.shape)}" if is_tensor else repr(output)
            raise self.error(
                f"the output must be a tensor with one entry for each row. Found {found}."
            )
        return at_least_float32(aligned)

    def _reported(self, output: Tensor, pick: Pick | None = None) -> Tensor:
        """The probabilities of entries, given with their `pick`, or else of whole rows."""
        return self.probabilities(output)

    def _decoded(self, output: Tensor, extras: Mapping[str, Any]) -> Any:
        """Of a task by row, each row's prediction."""
        raise NotImplementedError

    def _untied_probabilities(self, logits: Tensor) -> Tensor:
        """Of a task that has logits, probabilities in float64 that differ wherever those do."""
        raise NotImplementedError

    def _values_for_metrics(
        self, probabilities: Tensor, predict: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """What a metric gets by default. `predict` applies `predictions`."""
        return probabilities

    def _golds_for_metrics(self, label: Tensor) -> Tensor:
        return label

    # Helpers for all of that, and for the constructor.

    @property
    def _checked(self) -> Checked:
        return Checked(self.error)

    def _expected_output(self, shape: Shape) -> str:
        return f"a shape that starts with {list(shape)}"

    def _not_a_label(self, value: Any, requirement: str, hint: str | None = None) -> ValueError:
        if hint is None and math.isfinite(value):
            hint = f"If that means missing, pass ignore_index={value:g}."
        return self.error(
            f"a label must be {requirement}, or missing (NaN or ignore_index="
            f"{self.ignore_index}). Found {value:g}. {hint or ''}".rstrip()
        )


def _call(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return function(*tensors)
