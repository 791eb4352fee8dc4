"""Yes-or-no tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

from ..remembered import IS_RESTORING
from .elementwise import ElementwiseTask
from .loss_objects import is_one_of
from .task import CallLoss, Pick, built_in, is_built_in
from .tensors import Constant, untied_sigmoid


class BinaryTask(ElementwiseTask):
    """A task whose answer is yes or no. The default loss is the binary cross-entropy.

    The output is logits of the label's shape. Labels are 0 or 1, or probabilities in between.
    Metrics see the sigmoid of the logits, and the prediction is 1 where that is over 0.5.

    Args:
        name: Any string. It names the task, and by default its label and its output.
        pos_weight: As in `torch.nn.BCEWithLogitsLoss`: a number, or one for each column.
        **kwargs: The other arguments of `Task`.

    Example:
        >>> import torch
        >>> from lightning_devmove import BinaryTask, gather_losses
        >>> task = BinaryTask("tox", columns=["AR", "ER"])
        >>> batch = {"tox": torch.tensor([[1.0, torch.nan], [0.0, 1.0]])}
        >>> gathered = gather_losses([task], torch.zeros(2, 2), batch)
        >>> gathered.losses
        {'tox/AR': tensor(0.6931), 'tox/ER': tensor(0.6931)}
        >>> gathered.counts
        {'tox/AR': 2, 'tox/ER': 1}
    """

    def __init__(
        self,
        name: str,
        *,
        pos_weight: float | Sequence[float] | Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        if not IS_RESTORING.get():
            self._require_a_loss_on_logits()
        self.pos_weight: Constant | None = None
        if pos_weight is None:
            return
        self.pos_weight = Constant(self._checked.numbers("pos_weight", pos_weight))
        if self.loss is not None:
            raise self.error("pos_weight belongs to the built-in loss. Pass it or loss=, not both.")
        values = self.pos_weight.host
        if not (values.isfinite() & (values >= 0)).all():
            raise self.error(f"pos_weight must be finite and not negative. Found {pos_weight}.")

    @built_in
    def default_loss(self, output: Tensor, label: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(output, label, reduction="none")

    @built_in
    def probabilities(self, output: Tensor) -> Tensor:
        return output.sigmoid()

    @built_in
    def predictions(self, probabilities: Tensor) -> Tensor:
        return (probabilities > 0.5).long()

    @built_in
    def check_labels(self, labels: np.ndarray) -> None:
        low, high = labels.item(labels.argmin()), labels.item(labels.argmax())  # quicker than min
        if low < 0 or high > 1:
            raise self._not_a_label(low if low < 0 else high, "0 or 1 (or a probability)")

    def _require_a_loss_on_logits(self) -> None:
        if self._has_logits and is_one_of(self.loss, nn.BCELoss, binary_cross_entropy):
            raise self.error(
                "its output is logits, but BCELoss takes probabilities. Remove the sigmoid from "
                "forward, and leave out loss= or pass BCEWithLogitsLoss(reduction='none')."
            )

    def _has_own_options(self) -> bool:
        return self.pos_weight is not None

    def _losses(self, output: Tensor, label: Tensor, pick: Pick, call: CallLoss) -> Tensor:
        if self.loss is not None:
            self._require_a_loss_on_logits()
        if self.pos_weight is None:
            return super()._losses(output, label, pick, call)
        weight = self.pos_weight.like(output)
        weight = weight.reshape(()) if weight.numel() == 1 else pick(weight)
        label = label.to(output.dtype)
        return binary_cross_entropy_with_logits(output, label, reduction="none", pos_weight=weight)

    _is_binary = True

    @property
    def _has_logits(self) -> bool:
        return is_built_in(type(self).probabilities)

    def _untied_probabilities(self, logits: Tensor) -> Tensor:
        return untied_sigmoid(logits)

    def _golds_for_metrics(self, label: Tensor) -> Tensor:
        return (label > 0.5).to(torch.long)
