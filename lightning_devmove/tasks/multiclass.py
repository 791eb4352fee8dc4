"""Tasks that choose one of several classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from .shipped import Constant
from .task import Pick, Shape, Task, same_bar_trailing_one


class MulticlassTask(Task):
    """Logits `[..., C]`, and labels that are classes `[...]` or probabilities `[..., C]`.

    Args:
        class_weight: As `weight` in `torch.nn.CrossEntropyLoss`.
        label_smoothing: As in `torch.nn.CrossEntropyLoss`.
        class_dim: -1, or 1 for logits `[N, C, ...]`, as in segmentation.
        **kwargs: See `Task`.
    """

    def __init__(
        self,
        name: str,
        *,
        class_weight: Sequence[float] | Tensor | None = None,
        label_smoothing: float = 0.0,
        class_dim: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self.class_weight = None if class_weight is None else Constant(class_weight)
        self.label_smoothing = label_smoothing
        self.class_dim = class_dim
        if class_dim not in (-1, 1):
            raise self.error(f"class_dim must be -1 or 1. Found {class_dim!r}.")
        if not 0 <= label_smoothing <= 1:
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

    def default_loss(self, output: Tensor, label: Tensor) -> Tensor:
        weight = None if self.class_weight is None else self.class_weight.like(output)
        return cross_entropy(
            output, label, weight, reduction="none", label_smoothing=self.label_smoothing
        )

    def probabilities(self, output: Tensor) -> Tensor:
        return output.softmax(-1)

    def predictions(self, probabilities: Tensor) -> Tensor:
        return probabilities.argmax(-1)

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

    def align(self, output: Tensor, shape: Shape | None) -> Tensor | None:
        if output.ndim < 2:
            return None
        if self.class_dim == 1:
            output = output.movedim(1, -1)
        if shape is None or output.shape[:-1] == shape:
            return output
        fits = same_bar_trailing_one(output.shape[:-1], shape)
        return output.reshape(*shape, output.shape[-1]) if fits else None

    def check_classes(self, highest: int, classes: int) -> None:
        """On the host, since on a GPU a class out of range is an assert that kills the process."""
        if highest >= classes:
            raise self._not_a_label(highest, f"one of {classes} classes, from 0 to {classes - 1}")
        if classes < 2:
            raise self.error("the output must have 2 or more classes. Found 1; see BinaryTask.")
        if self.class_weight is not None and len(self.class_weight.host) != classes:
            raise self.error(
                f"class_weight must hold one number for each of the output's {classes} classes. "
                f"Found {len(self.class_weight.host)}."
            )

    def looks_soft(self, values: np.ndarray, present: np.ndarray) -> bool:
        """Tell `[B, C]` probabilities from `[B, T]` classes stored as floats, without an output.

        This only has to serve until the first output is seen, which settles it.
        """
        if values.ndim < (2 if self.columns is None else 3) or values.shape[self.class_dim] < 2:
            return False
        found = values[present]
        if found.size == 0 or found.min() < 0 or found.max() > 1:
            return False
        if (found != found.round()).any():
            return True
        return bool((values.sum(self.class_dim)[present.any(self.class_dim)] == 1).all())

    def _losses(self, output: Tensor, label: Tensor, pick: Pick) -> Tensor:
        losses = super()._losses(output, label, pick)
        if self.loss is None or self.class_weight is None or losses.shape != output.shape[:1]:
            return losses
        weight = self.class_weight.like(output)
        return losses * (weight[label] if label.ndim == 1 else (weight * label).sum(-1))

    def _label_for_loss(self, label: Tensor, output: Tensor) -> Tensor:
        return label.long() if label.ndim == 1 else label.to(output.dtype)

    def _for_metrics(self, probabilities: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        return probabilities, label.long() if label.ndim == 1 else label.argmax(-1)

    def _expected_output(self, shape: Shape) -> str:
        dims: list[Any] = list(shape)
        dims.insert(1 if self.class_dim == 1 else len(dims), "classes")
        return f"shape [{', '.join(map(str, dims))}] (class_dim={self.class_dim})"
