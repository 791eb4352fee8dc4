"""Choosing, for each loader, how the row that its sampler repeats is kept from counting."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DataLoader

from ..data import sampler_padding
from ..data.last_row import keeps_row_order
from ..patches import Patches
from .adapter import loops
from .adapter.namespaces import is_users

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.utilities import CombinedLoader


class Repeat(NamedTuple):
    """A loader's last batch on this rank ends in a row that must not count.

    Attributes:
        real_rows: The rows before it. With none, the whole batch is padding.
    """

    real_rows: int


class Repeats:
    """Leaving the repeat out is always right for the counts, and is the last choice.

    It makes one rank's batch shorter, which fails an `all_gather`, and batch norm on a single row.

    Attributes:
        can_mask_row: Whether the labels of a batch's last row can be taken for missing.
        can_halve_batch: Whether a training batch can be made to count for half.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self.can_mask_row: Callable[[], bool] = lambda: False
        self.can_halve_batch = False
        self._are_for_training = False
        self._take_turns = False

    def expect(self, loaders: CombinedLoader, are_for_training: bool) -> None:
        """Call it before they are set up."""
        self._are_for_training = are_for_training
        self._take_turns = loops.is_sequential(loaders) or len(loaders.flattened) == 1

    def settle(self, loader: Any) -> tuple[Any, Repeat | None]:
        """The loader to use, and the repeat that it still has on this rank."""
        batch_sampler = loops.own_batch_sampler(loader)
        last = sampler_padding.settle_padding(loader, batch_sampler, self._patches)
        if last is None:
            return loader, None
        can_mask = self._take_turns and keeps_row_order(loader) and self.can_mask_row()
        if not last.shared_rows or can_mask:
            return loader, Repeat(last.shared_rows) if last.has_repeat else None
        if self._take_turns and not self._are_for_training and self._has_own_evaluation_step():
            apart = sampler_padding.with_last_row_apart(loader)
            return apart, Repeat(0) if last.has_repeat else None
        if not last.has_repeat:
            return loader, None
        may_double = self._take_turns and self._are_for_training and type(loader) is DataLoader
        if may_double and self.can_halve_batch and last.shared_rows == 1:
            return sampler_padding.with_real_row_twice(loader), Repeat(1)
        sampler_padding.leave_out_repeat(last.sampler, self._patches)
        return loader, None

    def _has_own_evaluation_step(self) -> bool:
        name = loops.evaluation_step_name(self._trainer)
        return is_users(name, self._trainer.lightning_module)
