"""Comparing shapes, and saying which kind of task would fit two that do not match."""

from __future__ import annotations

from torch import Tensor

Shape = tuple[int, ...]


def same_but_for_ones(first: Shape, second: Shape) -> bool:
    """As `[B, H, W]` and `[B, 1, H, W]` are: a reshape pairs their values in the one right way."""
    if first[:1] != second[:1]:
        return False
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def kind_that_fits(output: Shape, label: Tensor) -> str:
    """A sentence of advice on an output and a label, both as the user gave them."""
    shape, is_float = tuple(label.shape), label.is_floating_point()
    if output in ((), (1,)):
        return "For a loss that forward has computed, use LossTask."
    if same_but_for_ones(output, shape):
        return "For one value for each label, use BinaryTask or RegressionTask."
    if same_but_for_ones(output[:-1], shape):
        own_loss = ", or for several values for each label, RegressionTask with a loss of your own"
        return (
            f"For classes in the last dimension, use MulticlassTask{own_loss if is_float else ''}."
        )
    if same_but_for_ones(output[:1] + output[2:], shape):
        return "For classes in dimension 1, use MulticlassTask(class_dim=1)."
    if output[:1] == shape[:1]:
        return "For a loss on whole rows, such as CTC or Dice, use RowTask."
    return "Both must have their rows first."
