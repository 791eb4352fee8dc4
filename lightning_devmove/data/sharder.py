"""Drawing a DataLoader's indices from its own samplers, and dealing them out to the ranks."""

from __future__ import annotations

from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from ..patches import Patches
from .randomness import seed_of, seeded
from .sampler_padding import drop_padding, is_plain
from .source import (
    LoaderEpoch,
    Share,
    announce_epoch,
    length_of,
    loader_error,
    samplers_of,
    splits_by_rank,
)


class Sharder:
    """All ranks draw one order, and each takes its part.

    With a plain batch size, they share the rows of what one process would take as a single large
    batch. With a custom batch sampler, they take whole batches in turn.

    Attributes:
        units: The sampler of what is dealt out: rows or batches.
        length: As in `Source`.
        ends_in_padding: As in `Source`.
    """

    def __init__(
        self, name: Any, loader: Any, cap: int | None, share: Share, is_split_by_user: bool
    ) -> None:
        self._name, self._loader, self._cap = name, loader, cap
        self._samplers = samplers_of(loader)
        self.is_split_by_user = is_split_by_user or any(map(splits_by_rank, self._samplers))
        self._rank, self._ranks = (0, 1) if self.is_split_by_user else share
        batches = loader.batch_sampler
        self._deals_rows = not self.is_split_by_user and _is_plain(batches, loader)
        self.units = loader.sampler if batches is None else batches
        self._group = self._ranks  # the units that one step takes on all ranks together
        if self._deals_rows:
            self.units, self._group = batches.sampler, batches.batch_size * self._ranks

        count = length_of(self.units, name, cap)
        self.ends_in_padding = False
        if self.is_split_by_user and count is not None:
            patches = Patches()
            self.ends_in_padding = drop_padding(loader, patches)
            count = length_of(self.units, name, cap)
            patches.undo()
        self._unit_count = (cap or 0) * self._group if count is None else count
        self.length, left_over = divmod(self._unit_count, self._group)
        if left_over and not (self._deals_rows and batches.drop_last):
            self.length += 1
            self.ends_in_padding = left_over <= self._rank

    def draw(self, loader_epoch: LoaderEpoch, number: int) -> list[Any]:
        """This rank's indices for each batch that the epoch takes from a pass."""
        steps = min(self.length, loader_epoch.stop - number * self.length)
        wanted = min(self._unit_count, steps * self._group)
        checks_end = wanted == self._unit_count and self._cap is None
        patches = Patches()
        try:
            with seeded(seed_of(loader_epoch.key, "pass", number), self._samplers):
                for sampler in self._samplers:
                    announce_epoch(sampler, loader_epoch.first_pass + number)
                if self.is_split_by_user:
                    drop_padding(self._loader, patches)
                drawn = islice(self.units, wanted + checks_end)
                # Some batch samplers yield one list again and again, with new contents.
                units = list(drawn if self._deals_rows else map(_kept, drawn))
        finally:
            patches.undo()
        if len(units) != wanted:
            raise loader_error(
                self._name,
                f"its sampler must yield as many items as its length says, {self._unit_count}. "
                f"Found {len(units) if len(units) < wanted else 'more'}. If the number varies, "
                "set max_batches to the least that it can be.",
            )
        group, rank, ranks = self._group, self._rank, self._ranks
        # A rank for which nothing is left still has to take a step.
        dealt = [
            units[at + rank : at + group : ranks] or units[:1] for at in range(0, wanted, group)
        ]
        return dealt if self._deals_rows else [batch for (batch,) in dealt]


def _is_plain(batches: Any, loader: Any) -> bool:
    """Whether the batch sampler only cuts its sampler's rows into equal parts."""
    is_loaders_own = loader.batch_size is not None
    return is_plain(batches) or (is_loaders_own and isinstance(batches, BatchSampler))


def _kept(batch: Any) -> Any:
    return batch.copy() if type(batch) is list else batch
