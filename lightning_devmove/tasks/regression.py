"""Tasks whose labels are real numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from .elementwise import ElementwiseTask
from .loss_objects import is_one_of
from .shapes import Shape, same_but_for_ones
from .task import CallLoss, Pick, built_in, is_built_in
from .tensors import Constant, widest_float

# Given several outputs for each label, these would broadcast the label against them.
_ONE_OUTPUT_LOSSES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss),
)


class RegressionTask(ElementwiseTask):
    """A task whose labels are real numbers. The default loss is the squared error.

    The output has the label's shape. With a loss of your own, it may have one more dimension, last,
    with several values for each label: a mean and a variance, or quantiles. Override `predictions`,
    or with `scale` override `probabilities`, to give the one value that metrics should see.

    Args:
        name: Any string. It names the task, and by default its label and its output.
        ignore_index: A value that marks a missing label, as NaN always does. There is none by
            default, since any number may be a measurement.
        vector_dim: The labels are vectors along this dimension, as surface normals are. Each counts
            once, and a loss gets `[n, width]`. The default loss is then the squared distance.
        scale: `(mean, std)`, as numbers, or one for each column or for each of a vector's
            components. The model learns standardised values, and so the loss is of those. Metrics
            and predictions are in the label's units.
        **kwargs: The other arguments of `Task`.

    Example:
        >>> import torch
        >>> from lightning_devmove import RegressionTask, gather_losses
        >>> task = RegressionTask("year", scale=(2000, 10))
        >>> gathered = gather_losses([task], torch.tensor([1.0]), {"year": torch.tensor([2030.0])})
        >>> gathered.loss.item(), gathered.probs["year"].tolist()
        (4.0, [2010.0])
    """

    def __init__(
        self,
        name: str,
        *,
        ignore_index: float | None = None,
        vector_dim: int | None = None,
        scale: tuple[float | Sequence[float], float | Sequence[float]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, ignore_index=ignore_index, **kwargs)
        if vector_dim is not None:
            if type(vector_dim) is not int or vector_dim == 0:
                raise self.error(
                    f"vector_dim must be a dimension other than the rows', 0. Found {vector_dim!r}."
                )
            self._vector_dim, self._is_always_vectors = vector_dim, True
            if self.columns is not None:
                raise self.error("vector labels have no columns. Make a task of each vector.")
        self._scale = None if scale is None else self._checked_scale(scale)
        # Worked out here, since older versions of torch.compile cannot trace `is_built_in`.
        is_unchanged = is_built_in(type(self).probabilities)
        self._is_scaled_by_column = scale is not None and len(self.names) > 1 and is_unchanged
        self._may_have_dim_after_columns = self._takes_several_outputs

    @built_in
    def default_loss(self, output: Tensor, label: Tensor) -> Tensor:
        return F.mse_loss(output, label, reduction="none")

    @built_in
    def check_labels(self, labels: np.ndarray) -> None:
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            if (infinite := np.isinf(labels)).any():
                raise self._not_a_label(labels[infinite][0], "finite, not infinite")
            raise self.error(
                "a vector must be missing as a whole or not at all. Found "
                f"{labels[np.isnan(labels).any(1)][0].tolist()}. For values that are missing one "
                "by one, use columns in place of vector_dim."
            )

    @built_in
    def align(self, output: Tensor, shape: Shape | None) -> Tensor | None:
        if self._is_always_vectors:
            if output.ndim < 2:
                return None
            is_selected = output.ndim == 2  # `select` leaves [n, width]
            if not is_selected and abs(self._vector_dim) < output.ndim:
                output = output.movedim(self._vector_dim, -1)
            return _with_last_dim_apart(output, shape)
        aligned = super().align(output, shape)
        if aligned is None and self._takes_several_outputs:
            return _with_last_dim_apart(output, shape)
        return aligned

    @property
    def _takes_several_outputs(self) -> bool:
        return not self._has_built_in_loss and not is_one_of(self.loss, *_ONE_OUTPUT_LOSSES)

    @property
    def _can_mask_after_loss(self) -> bool:
        return self._has_built_in_loss and not self._has_own_options()

    def _has_own_options(self) -> bool:
        return self._is_always_vectors or self._scale is not None

    def _check_output(self, output: Tensor, labels: Tensor | float) -> None:
        if not isinstance(labels, Tensor):
            return
        width = labels.shape[-1]
        if output.shape[-1] != width and not self._takes_several_outputs:
            raise self.error(
                f"the output's vectors must have the label's {width} components. "
                f"Found {output.shape[-1]}."
            )
        if self._scale is not None and self._scale[0].host.numel() not in (1, width):
            raise self.error(
                f"scale must be numbers, or have one for each of the {width} components. "
                f"Found {self._scale[0].host.numel()}."
            )

    def _losses(self, output: Tensor, label: Tensor, pick: Pick, call: CallLoss) -> Tensor:
        if self._scale is not None:
            if output.shape != label.shape and is_built_in(type(self).probabilities):
                raise self._cannot_scale(output)
            label = label.to(widest_float(label.device))
            mean, std = self._mean_and_std(label, pick)
            label = (label - mean) / std
        return super()._losses(output, label, pick, call)

    def _aligned_without_labels(self, output: Any) -> Tensor:
        """No label's shape shows here which dimension holds the columns that `scale` goes by."""
        aligned, columns = super()._aligned_without_labels(output), len(self.names)
        if not self._is_scaled_by_column:
            return aligned
        fits_twice = aligned.ndim > 2 and aligned.shape[-2] == columns
        if aligned.shape[-1] != columns or (fits_twice and self._may_have_dim_after_columns):
            raise self.error(
                f"scale needs one output for each of the {columns} columns, which must come last. "
                f"Found shape {list(aligned.shape)}. If each label has several, override "
                "`probabilities` to return the one estimate."
            )
        return aligned

    def _reported(self, output: Tensor, pick: Pick | None = None) -> Tensor:
        values = self.probabilities(output)
        if self._scale is None:
            return values
        if pick is not None and values.ndim != 1 + self._is_always_vectors:
            raise self._cannot_scale(values)
        values = values.to(widest_float(values.device))
        mean, std = self._mean_and_std(values, pick)
        return values * std + mean

    def _values_for_metrics(
        self, probabilities: Tensor, predict: Callable[[Tensor], Tensor]
    ) -> Tensor:
        # R2 and its kin subtract large sums of squares, which float32 gets wrong.
        return predict(probabilities).double()

    def _golds_for_metrics(self, label: Tensor) -> Tensor:
        return label.double()

    def _expected_output(self, shape: Shape) -> str:
        if self._is_always_vectors:
            return f"the label's shape, with vectors along dimension {self._vector_dim}"
        return super()._expected_output(shape)

    def _mean_and_std(self, values: Tensor, pick: Pick | None) -> tuple[Tensor, Tensor]:
        assert self._scale is not None
        mean, std = (constant.like(values) for constant in self._scale)
        if pick is not None and mean.ndim and not self._is_always_vectors:
            return pick(mean), pick(std)
        return mean, std

    def _cannot_scale(self, values: Tensor) -> ValueError:
        return self.error(
            f"scale cannot bring {values.shape[-1]} outputs for each label back to its units, "
            "since a variance scales otherwise than a mean. Override `probabilities` to return "
            "the one estimate. For quantiles, make a task of each on the same label."
        )

    def _checked_scale(self, scale: Any) -> tuple[Constant, Constant]:
        if not isinstance(scale, (tuple, list)) or len(scale) != 2:
            raise self.error(f"scale must be a pair, (mean, std). Found {scale!r:.80}.")
        mean, std = (self._checked.numbers("scale", values).squeeze() for values in scale)
        shapes = {mean.shape, std.shape} - {()}
        if self._is_always_vectors:
            fits = len(shapes) <= 1 and max(mean.ndim, std.ndim) <= 1
        else:
            fits = shapes <= {(len(self.names),)}
        if not fits:
            raise self.error(
                "scale must be numbers, or have one for each column or for each component of a "
                f"vector. Found shapes {list(mean.shape)} and {list(std.shape)}."
            )
        if not (np.isfinite(mean).all() and np.isfinite(std).all() and (std > 0).all()):
            raise self.error(
                f"scale must be finite, with a positive std. Found {scale!r:.80}. Compute it "
                "without the missing labels, as numpy.nanmean and numpy.nanstd do."
            )
        mean, std = np.broadcast_arrays(mean, std)
        return Constant(mean.copy()), Constant(std.copy())


def _with_last_dim_apart(output: Tensor, shape: Shape | None) -> Tensor | None:
    if shape is None:
        return output
    fits = same_but_for_ones(output.shape[:-1], shape)
    return output.reshape(*shape, output.shape[-1]) if fits else None
