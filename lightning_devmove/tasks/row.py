"""Tasks whose loss and metrics take whole rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..batches.paths import Parts
from .shapes import Shape
from .task import CallLoss, PathLike, Pick, Task
from .tensors import is_present


class RowTask(Task):
    """A task on whole rows, such as CTC, a CRF, Dice or a ranking. Unlabelled rows are left out.

    The output and the label have their rows first, and may differ in every other dimension.

    Args:
        name: Any string. It names the task, and by default its label and its output.
        loss: `loss(output, label, mask)` for the `n` rows that have a label, returning `n` losses.
            `label` has 0 where it is missing, and `mask` is False there. With None, the task is
            only scored, and its weight is 0.
        decode: `decode(output)` gives one prediction for each row, as a tensor or a list. Metrics
            and the collector get those, or without `decode` the output's rows.
        gold: The path of what they are compared with, such as transcripts. By default it is the
            label, with its missing values as they came.
        average_over: Whether the summed loss is divided by active "rows" or by "labels".
        **kwargs: The other arguments of `Task`, except `columns`. Extras and sample weights have
            one entry for each row, and extras keep their shapes.

    Example:
        >>> import torch
        >>> from lightning_devmove import RowTask, gather_losses
        >>> def largest_error(output, label, mask):
        ...     return ((output - label).abs() * mask).amax(1)
        >>> batch = {"y": torch.tensor([[1.0, 3.0], [torch.nan, torch.nan], [5.0, torch.nan]])}
        >>> gather_losses([RowTask("y", loss=largest_error)], torch.zeros(3, 2), batch).loss
        tensor(4.)
    """

    _is_by_row = _is_always_vectors = True

    def __init__(
        self,
        name: str,
        *,
        loss: nn.Module | Callable[..., Any] | None,
        decode: Callable[..., Any] | None = None,
        gold: PathLike | None = None,
        average_over: Literal["labels", "rows"] = "rows",
        **kwargs: Any,
    ) -> None:
        self.decode = decode
        is_only_scored = loss is None
        if is_only_scored:
            loss, kwargs = _no_loss, {"weight": 0, **kwargs}
        super().__init__(name, loss=loss, average_over=average_over, **kwargs)
        self.gold = self._checked.path("gold", gold)
        if is_only_scored and self.weight != 0:
            raise self.error(f"a RowTask needs loss= for a weight of {self.weight}. Found None.")
        if decode is not None and not callable(decode):
            raise self.error(f"decode must be a function of the output. Found {decode!r}.")
        if self.columns is not None:
            raise self.error(
                "a RowTask sees whole rows, so it has no columns. Make a task of each."
            )

    def _exact_paths(self) -> list[Parts]:
        return super()._exact_paths() + ([] if self.gold is None else [self.gold])

    def _entry_weights(self, entries: np.ndarray) -> np.ndarray | None:
        if self.average_over == "rows":
            return None
        return is_present(entries, self.ignore_index).sum(1, dtype=np.float64)

    def _stack_key(self, label: Tensor) -> None:
        return None

    def _losses(self, output: Tensor, label: Tensor, pick: Pick, call: CallLoss) -> Tensor:
        mask = is_present(label, self.ignore_index)
        label = label.masked_fill(~mask, 0)
        if label.is_floating_point():
            label = label.to(output.dtype)
        return super()._losses(output, label, pick, lambda *arguments: call(*arguments, mask))

    def _decoded(self, output: Tensor, extras: Mapping[str, Any]) -> Any:
        if self.decode is None:
            return self.predictions(self.probabilities(output))
        with torch.no_grad():
            rows = self.decode(output, **extras)
        has_rows = rows.ndim > 0 if hasattr(rows, "ndim") else isinstance(rows, (list, tuple))
        if not has_rows or len(rows) != len(output):
            found = f"{len(rows)} items" if has_rows else f"a {type(rows).__name__}"
            raise self.error(
                f"decode must return a tensor or a list with one prediction for each of the "
                f"{len(output)} rows. Found {found}."
            )
        return rows if isinstance(rows, Tensor) else list(rows)

    def _expected_output(self, shape: Shape) -> str:
        return f"its {shape[0]} rows first"


def _no_loss(output: Tensor, label: Tensor, mask: Tensor) -> Tensor:
    """0 for each row, or NaN where the output has one, so that metrics learn of it."""
    has_nan = output.isnan().reshape(len(output), -1).any(1)
    return output.new_zeros(len(output)).masked_fill(has_nan, torch.nan)
