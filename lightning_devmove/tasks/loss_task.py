"""Tasks whose loss `forward` computes."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from .count import Count, CountLike
from .task import Task


class LossTask(Task):
    """A task whose loss `forward` returns under the output key, such as a Hugging Face model's.

    It is weighed by its count over the whole optimizer step, and logged like any task's.

    Args:
        name: Any string. It names the task in logs.
        count: What the loss is over: the path of labels or of one number, a function of the host
            batch, or None for its rows. The task is idle in a batch that lacks the count. So is a
            mean whose count is 0, while a sum is kept if the rest of the step has a count.
        reduction: Whether the output is the "mean" over the count, or a "sum". For a sum, a tensor
            of any shape is added up.
        shift: How many leading positions of the labels' dimension 1 are not counted.
        output: The output's key in what `forward` returns. Defaults to the name.
        weight: The task's factor in the loss. With 0, it is only logged.
        ignore_index: A value that marks a missing label, as NaN always does.

    Example:
        >>> import torch
        >>> from lightning_devmove import LossTask, gather_losses
        >>> task = LossTask("lm", "labels", shift=1, output="loss")
        >>> batch = {"labels": torch.tensor([[7, 4, 9, -100]])}
        >>> gather_losses([task], {"loss": torch.tensor(2.5)}, batch).counts
        {'lm': 2}
    """

    _has_labels = False

    def __init__(
        self,
        name: str,
        count: CountLike | None = None,
        *,
        reduction: Literal["mean", "sum"] = "mean",
        shift: int = 0,
        output: str | int | None = None,
        weight: float = 1.0,
        ignore_index: float | None = -100,
    ) -> None:
        super().__init__(name, output=output, weight=weight, ignore_index=ignore_index)
        if reduction not in ("mean", "sum"):
            raise self.error(f"reduction must be 'mean' or 'sum'. Found {reduction!r}.")
        self.reduction, self._is_summed = reduction, reduction == "sum"
        self.count = Count(f"Task {name!r}", count, shift, ignore_index)
        # What is counted is kept from casts, padded and watched for edits, as any label is.
        self.label = self.count.path

    def _summed_loss(self, output: Tensor, count: float) -> Tensor:
        if self._is_summed:
            return output.sum()
        if output.numel() != 1:
            raise self.error(
                f"the output must be one number, the mean loss. Found shape {list(output.shape)}. "
                "To have it summed and divided by the count, pass reduction='sum'."
            )
        return output.reshape(()) * count
