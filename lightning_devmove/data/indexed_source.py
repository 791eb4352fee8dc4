"""A DataLoader whose rows have indices, so that the mixer can split and skip them unloaded."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .._private import unstarted_copy
from .packed_collate import packing
from .randomness import SeededIndices, seed_of, seeded
from .sharder import Sharder
from .source import END, LoaderEpoch, Share, Source, loader_error


def has_indices(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


@dataclass
class _Indices:
    """An epoch's passes as one stream, so that workers need not start anew for each."""

    sharder: Sharder
    loader_epoch: LoaderEpoch
    skipped: int
    seed_for_workers: int | None
    was_read: bool = False

    def __iter__(self) -> Iterator[Any]:
        self.was_read = True
        seed = self.seed_for_workers
        parts = self.loader_epoch.parts(self.sharder.length, self.skipped)
        drawn = chain.from_iterable(map(self.sharder.draw, parts))
        for position, indices in enumerate(drawn, self.skipped):
            yield indices if seed is None else SeededIndices(indices, seed + position)


class _Feed:
    """The copy's sampler. Persistent workers keep theirs, so it stays and its contents change."""

    indices: _Indices

    def __len__(self) -> int:
        return self.indices.loader_epoch.stop - self.indices.skipped

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)


class IndexedSource(Source):
    """The user's samplers choose the rows, and a copy of the user's loader loads them."""

    def __init__(
        self, name: Any, loader: Any, cap: int | None, share: Share, is_split_by_user: bool
    ) -> None:
        super().__init__(name, loader, cap, share, is_split_by_user)
        if loader.num_workers > 1 and not getattr(loader, "in_order", True):
            raise loader_error(name, "it must keep its order to be resumed. Found in_order=False.")
        self._order_mark: int | None = None
        self._sharder: Sharder
        self._feed = _Feed()
        role = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._copy: Any = unstarted_copy(loader, generator=torch.Generator(), **{role: self._feed})

    def measure(self) -> None:
        sharder = Sharder(self.name, self.loader, self.cap, self.share, self.is_split_by_user)
        if self.length:
            sharder.keep_pass_of(self._sharder)
        self._sharder, self.is_split_by_user = sharder, sharder.is_split_by_user
        self.length, self.ends_in_padding = sharder.length, sharder.ends_in_padding

    def batches(self, loader_epoch: LoaderEpoch) -> Iterator[Any]:
        seed = seed_of(loader_epoch.key, self.share.rank)
        first_part = next(loader_epoch.parts(self.length))
        self._check_order(self._sharder.first_batch_of(first_part), loader_epoch)
        skipped = loader_epoch.start
        if "loader" in loader_epoch.saved:
            self._copy.load_state_dict(loader_epoch.saved["loader"])
            skipped = loader_epoch.saved["skipped"]  # the loader skips the rest itself
        seed_for_workers = seed if self.loader.num_workers else None
        indices = _Indices(self._sharder, loader_epoch, skipped, seed_for_workers)
        self._feed.indices = indices
        self._copy.generator.manual_seed(seed)  # from which torch draws the workers' first seeds
        # Only a subclass can draw from other generators on starting.
        seeding = nullcontext() if type(self._copy) is DataLoader else seeded(seed_of(seed))
        with seeding, packing(self._copy):
            batches = iter(self._copy)
        for position in range(loader_epoch.start, loader_epoch.stop):
            with nullcontext() if self.loader.num_workers else seeded(seed + position):
                batch = next(batches, END)
            if batch is END:
                raise self._too_short(position % self.length)
            is_last = position + 1 == loader_epoch.stop
            # Reaching the end also lets the workers go before the next loader starts its own.
            if not indices.was_read or (is_last and next(batches, END) is not END):
                raise loader_error(
                    self.name,
                    "it must load one batch for each that its sampler gives. Found a "
                    f"{type(self.loader).__name__} that does not.",
                )
            yield batch

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"order": self._order_mark}
        if self._saves_own_state(self.loader.dataset):
            state |= {"loader": self._copy.state_dict(), "skipped": self._feed.indices.skipped}
        return state

    def _check_order(self, first: Any, loader_epoch: LoaderEpoch) -> None:
        indices = first if isinstance(first, (list, tuple)) else [first]
        numbers = [int(index) for index in indices[:32] if isinstance(index, Integral)]
        self._order_mark = zlib.crc32(repr(numbers).encode())
        if self.share.rank == 0 and loader_epoch.saved.get("order") not in (None, self._order_mark):
            raise loader_error(
                self.name,
                "to resume in mid-epoch, its sampler must give the order that it gave before. "
                f"Found a {type(self._sharder.units).__name__} that does not: it may depend only "
                "on set_epoch and on random generators, not on earlier epochs. A checkpoint from "
                "the end of an epoch can still be resumed.",
            )
