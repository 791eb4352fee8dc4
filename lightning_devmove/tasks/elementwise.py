"""The base of tasks with one output value for each label."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .shapes import Shape, same_but_for_ones
from .task import CallLoss, Pick, Task, built_in


class ElementwiseTask(Task):
    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name, **kwargs)
        for option in ("weight", "pos_weight") if isinstance(self.loss, nn.Module) else ():
            value = getattr(self.loss, option, None)
            if type(value) is Tensor and value.numel() > 1:  # a Parameter is the loss's own affair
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
        return output.reshape(shape) if same_but_for_ones(output.shape, shape) else None

    def _losses(self, output: Tensor, label: Tensor, pick: Pick, call: CallLoss) -> Tensor:
        label = label if label.dtype is output.dtype else label.to(output.dtype)
        return super()._losses(output, label, pick, call)

    def _expected_output(self, shape: Shape) -> str:
        return f"the label's shape, {list(shape)}, since nothing is broadcast"
