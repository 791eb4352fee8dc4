"""Tasks that choose one of several classes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .shapes import Shape, same_but_for_ones
from .task import CallLoss, Pick, Task, built_in, is_built_in
from .tensors import Constant, index_on, to_host_array, untied_sigmoid

_IGNORED_BY_TORCH = -100
# Past this many logits a task, copying them costs more than stacking saves.
_MOST_STACKED_LOGITS = 16384
_USUAL_MISSING_CLASSES = (255, 999, 9999, 65535)


class MulticlassTask(Task):
    """A task whose answer is one of several classes. The default loss is the cross-entropy.

    The output is logits `[..., C]`, and labels are classes `[...]` or probabilities `[..., C]`.
    The probabilities are the softmax of the logits, and the prediction is the likeliest class.

    Args:
        name: Any string. It names the task, and by default its label and its output.
        class_weight: One number for each class, as `weight` in `torch.nn.CrossEntropyLoss`.
        label_smoothing: From 0 to 1, as in `torch.nn.CrossEntropyLoss`.
        class_dim: -1, or 1 for logits `[N, C, ...]`, as in segmentation.
        shift: Position t of the output answers the label at t + shift, along dimension 1. A
            causal language model takes 1.
        classes: The classes' names, for per-class scores and collected predictions.
        **kwargs: The other arguments of `Task`.

    Example:
        >>> import torch
        >>> from lightning_devmove import MulticlassTask, gather_losses
        >>> logits, batch = torch.zeros(1, 4, 5), {"labels": torch.tensor([[3, 1, 2, -100]])}
        >>> gathered = gather_losses([MulticlassTask("labels", shift=1)], logits, batch)
        >>> gathered.loss, gathered.counts
        (tensor(1.6094), {'labels': 2})
    """

    def __init__(
        self,
        name: str,
        *,
        class_weight: Sequence[float] | Tensor | None = None,
        label_smoothing: float = 0.0,
        class_dim: int = -1,
        shift: int = 0,
        classes: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self.class_weight: Constant | None = None
        if class_weight is not None:
            self.class_weight = Constant(self._checked.numbers("class_weight", class_weight))
        self.label_smoothing = label_smoothing
        self.class_dim = class_dim
        self._shift = shift
        self.classes = None if classes is None else self._checked.names("classes", classes)
        if type(shift) is not int or shift < 0:
            raise self.error(f"shift must be a whole number from 0 up. Found {shift!r}.")
        if self.count is not None and self.count.path == self.label:
            self.count.shift = shift
        if class_dim not in (-1, 1):
            raise self.error(f"class_dim must be -1 or 1. Found {class_dim!r}.")
        if not isinstance(label_smoothing, Real) or not 0 <= label_smoothing <= 1:
            raise self.error(f"label_smoothing must be from 0 to 1. Found {label_smoothing!r}.")
        if self.loss is not None and label_smoothing:
            raise self.error("label_smoothing belongs to the built-in loss. Pass it or loss=.")
        if self.class_weight is not None:
            values = self.class_weight.host
            if values.ndim != 1 or not (values.isfinite() & (values >= 0)).all():
                raise self.error(
                    "class_weight must hold one finite, non-negative number for each class. "
                    f"Found {class_weight}."
                )

    @built_in
    def default_loss(self, output: Tensor, label: Tensor) -> Tensor:
        return self._cross_entropy(output, label, "none")

    @built_in
    def probabilities(self, output: Tensor) -> Tensor:
        return output.softmax(-1)

    @built_in
    def predictions(self, probabilities: Tensor) -> Tensor:
        return probabilities.argmax(-1)

    @built_in
    def check_labels(self, labels: np.ndarray) -> None:
        if labels.ndim == 2:
            if (bad := ~((labels >= 0) & (labels <= 1))).any():
                raise self.error(
                    "a soft label must hold probabilities from 0 to 1, or be missing as a whole. "
                    f"Found {labels[bad][0]:g}."
                )
            return
        if (
            labels.dtype.kind == "f"
            and (bad := np.isinf(labels) | (labels != labels.round())).any()
        ):
            raise self._not_a_label(labels[bad][0], "a whole number")
        if (low := labels.min()) < 0:
            raise self._not_a_label(low, "a class from 0 up")

    @built_in
    def align(self, output: Tensor, shape: Shape | None) -> Tensor | None:
        if output.ndim < 2:
            return None
        if self.class_dim == 1:
            output = output.movedim(1, -1)
        if shape is None or output.shape[:-1] == shape:
            return output
        fits = same_but_for_ones(output.shape[:-1], shape)
        return output.reshape(*shape, output.shape[-1]) if fits else None

    @property
    def _vector_dim(self) -> int:  # type: ignore[override]
        return self.class_dim

    def _may_be_vectors(self, label: Tensor) -> bool:
        has_room = label.ndim >= (2 if self.columns is None else 3)
        return has_room and label.is_floating_point() and label.shape[self.class_dim] > 1

    def _looks_like_vectors(self, label: Tensor) -> bool:
        """A guess, which only `self.active` goes by, and only until the first output."""
        values = to_host_array(label)
        present = (values == values) & (values != self.ignore_index)
        found = values[present]
        if found.size == 0 or found.min() < 0 or found.max() > 1:
            return False
        if (found != found.round()).any():
            return True
        return bool((values.sum(self.class_dim)[present.any(self.class_dim)] == 1).all())

    def _entry_weights(self, entries: np.ndarray) -> np.ndarray | None:
        # As in torch, class weights enter the divisor only when the labels are classes.
        if self.class_weight is None or entries.ndim > 1:
            return None
        self._check_classes(entries.max(), len(self.class_weight.host))
        return self.class_weight.host.numpy()[entries.astype(np.intp)]

    def _highest(self, entries: np.ndarray) -> float:
        return entries.max().item()

    def _is_counted_by_extremes(self, label: Tensor) -> bool:
        is_plain = self.class_weight is None and not label.is_floating_point()
        return is_plain and super()._is_counted_by_extremes(label)

    def _has_own_options(self) -> bool:
        options = self.label_smoothing, self._shift, self.classes
        return self.class_weight is not None or any(options)

    def _check_output(self, output: Tensor, labels: Tensor | float) -> None:
        classes = output.shape[-1]
        self._check_classes(0 if isinstance(labels, Tensor) else labels, classes)
        if isinstance(labels, Tensor) and labels.shape[-1] != classes:
            raise self.error(
                f"a soft label must have the output's {classes} classes. Found {labels.shape[-1]}."
            )

    def _check_classes(self, highest: float, classes: int) -> None:
        """On the host, since on a GPU a class out of range is an assert that kills the process."""
        if highest >= classes:
            hint = "The output must be logits, one for each class, and not hidden states."
            if highest in _USUAL_MISSING_CLASSES:
                hint += f" If {highest:g} means missing, pass ignore_index={highest:g}."
            requirement = f"one of {classes} classes, from 0 to {classes - 1}"
            raise self._not_a_label(highest, requirement, hint)
        if self.classes is not None and len(self.classes) != classes:
            raise self.error(
                f"classes must name each of the output's {classes} classes. "
                f"Found {len(self.classes)} names."
            )
        if classes < 2:
            raise self.error("the output must have 2 or more classes. Found 1; see BinaryTask.")
        if self.class_weight is not None and len(self.class_weight.host) != classes:
            raise self.error(
                f"class_weight must hold one number for each of the output's {classes} classes. "
                f"Found {len(self.class_weight.host)}."
            )

    def _cross_entropy(self, output: Tensor, label: Tensor, reduction: str) -> Tensor:
        weight = None if self.class_weight is None else self.class_weight.like(output)
        return cross_entropy(
            output, label, weight, reduction=reduction, label_smoothing=self.label_smoothing
        )

    def _losses(self, output: Tensor, label: Tensor, pick: Pick, call: CallLoss) -> Tensor:
        label = label.long() if label.ndim == 1 else label.to(output.dtype)
        losses = super()._losses(output, label, pick, call)
        if self.loss is None or self.class_weight is None or losses.shape != output.shape[:1]:
            return losses
        weight = self.class_weight.like(output)
        return losses * (weight[label] if label.ndim == 1 else (weight * label).sum(-1))

    def _masked_losses(
        self,
        output: Tensor,
        label: Tensor,
        mask: Tensor | None,
        spread: Pick,
        may_sum: bool,
        masks_rows: bool,
    ) -> Tensor:
        is_soft, shape = label.ndim == output.ndim, output.shape[:-1]
        holes_are_torchs = (
            self.ignore_index == _IGNORED_BY_TORCH and label.dtype is torch.int64 and not masks_rows
        )
        label = label.to(output.dtype) if is_soft else label.long()
        if mask is not None:
            output = _without_gradient_at_holes(output, mask)
            if is_soft:
                label = label.where(mask.unsqueeze(-1), 0)
            elif not holes_are_torchs:
                label = label.where(mask, _IGNORED_BY_TORCH)
        # Either way round, the classes get to dimension 1 without a copy.
        if output.stride(-1) == 1:
            output, label = output.flatten(0, -2), label.flatten(0, len(shape) - 1)
        else:
            output = output.movedim(-1, 1)
            label = label.movedim(-1, 1) if is_soft else label
        if may_sum and output.is_cpu and not is_soft:  # on CUDA, that sum is not deterministic
            return self._cross_entropy(output, label, "sum")
        losses = self.default_loss(output, label).view(shape)
        return losses.where(mask, 0) if is_soft and mask is not None else losses

    def _stack_outputs(
        self, outputs: list[Tensor | None], rows: int, highest: list[float]
    ) -> Tensor | None:
        """Heads of different widths are padded with classes of probability zero."""
        first = next(output for output in outputs if output is not None)
        dtype, device = first.dtype, first.device
        given, widths = [], []
        for output, label in zip(outputs, highest):
            output = first.new_zeros(rows, 2) if output is None else output
            shape = output.shape
            if len(shape) != 2 or shape[0] != rows or shape[1] <= label or shape[1] < 2:
                return None  # each task by itself will cope, or report what is wrong
            if output.dtype is not dtype or output.device != device:
                return None
            given.append(output)
            widths.append(shape[1])
        if max(widths) * rows > _MOST_STACKED_LOGITS:
            return None
        by_class = torch.cat([*given, first.new_full((rows, 1), -torch.inf)], 1).t()
        padded = by_class.index_select(0, _padded_classes(tuple(widths), device))
        return padded.view(len(widths), max(widths), rows).transpose(1, 2)

    @property
    def _has_logits(self) -> bool:
        return is_built_in(type(self).probabilities)

    def _untied_probabilities(self, logits: Tensor) -> Tensor:
        """Only the likeliest class can be so near to 1 that it ties."""
        logits = logits.double()
        best, place = logits.max(-1, keepdim=True)
        log_odds = best - logits.scatter(-1, place, -math.inf).logsumexp(-1, keepdim=True)
        return logits.softmax(-1).scatter(-1, place, untied_sigmoid(log_odds))

    def _golds_for_metrics(self, label: Tensor) -> Tensor:
        return label.long() if label.ndim == 1 else label.argmax(-1)

    def _expected_output(self, shape: Shape) -> str:
        dims: list[Any] = list(shape)
        dims.insert(1 if self.class_dim == 1 else len(dims), "classes")
        return f"shape [{', '.join(map(str, dims))}] (class_dim={self.class_dim})"


def _without_gradient_at_holes(logits: Tensor, mask: Tensor) -> Tensor:
    """NaN logits at a hole leave the loss alone, but would make their own gradient NaN.

    Clearing that in place takes less time and memory than a cleaned copy of the logits.
    """
    if not logits.requires_grad or (logits.is_cpu and _softmax_is_finite(logits.detach())):
        return logits
    if torch.is_anomaly_enabled():  # which would object to the NaN before it is cleared
        return logits.where(mask.unsqueeze(-1), 0)

    def clear(gradient: Tensor | None) -> None:
        if gradient is not None:
            gradient.masked_fill_(~mask.unsqueeze(-1), 0)

    own = logits.view_as(logits)  # so that only this loss's gradient meets the hook
    own.register_hook(clear)
    return own


def _softmax_is_finite(logits: Tensor) -> bool:
    """Sure to be false if some position has NaN, infinity, or only minus infinity."""
    return logits.sum().item() < math.inf and math.isfinite(logits.select(-1, 0).sum().item())


@functools.lru_cache(maxsize=16)
def _padded_classes(widths: tuple[int, ...], device: torch.device) -> Tensor:
    """By head and class, the place of its logit once the heads stand side by side."""
    sizes, classes = np.array(widths)[:, None], np.arange(max(widths))
    places = np.where(classes < sizes, sizes.cumsum(axis=0) - sizes + classes, sum(widths))
    return index_on(tuple(places.ravel().tolist()), device)
