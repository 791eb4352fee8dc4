"""Tasks whose labels are real numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import mse_loss

from .task import ElementwiseTask, built_in
from .tensors import widest_float


class RegressionTask(ElementwiseTask):
    """Values and labels of one shape. The default loss is the squared error.

    Args:
        ignore_index: Unset by default, since any number may be a measurement.
        **kwargs: See `Task`.
    """

    def __init__(self, name: str, *, ignore_index: float | None = None, **kwargs: Any) -> None:
        super().__init__(name, ignore_index=ignore_index, **kwargs)

    @built_in
    def default_loss(self, output: Tensor, label: Tensor) -> Tensor:
        return mse_loss(output, label, reduction="none")

    @built_in
    def check_labels(self, labels: np.ndarray) -> None:
        if labels.dtype.kind == "f" and (infinite := np.isinf(labels)).any():
            raise self._not_a_label(labels[infinite][0], "finite, not infinite")

    def _for_metrics(self, probabilities: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        # R2 and its kin subtract large sums of squares, which float32 gets wrong.
        dtype = widest_float(label.device)
        return probabilities.to(dtype), label.to(dtype)
