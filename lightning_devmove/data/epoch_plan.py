"""A mixer's loaders as one rank sees them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from .indexed_source import IndexedSource, has_indices
from .randomness import seed_of
from .schedule import Schedule, require_count
from .source import LoaderEpoch, Share, Source, StreamSource, loader_error


class Epoch(NamedTuple):
    """For each batch, the number of its loader; and the batches that are repeats."""

    number: int
    turns: list[int]
    repeats: set[int]


class EpochPlan:
    """Attributes:
    length: The batches in an epoch.
    description: All that decides the epochs, as text for checkpoints and messages.
    used: By loader, the batches handed out since the start of the epoch.
    """

    def __init__(
        self,
        loaders: Mapping[str, Any],
        schedule: Schedule,
        seed: int,
        sharded: Collection[str],
        share: Share,
    ) -> None:
        self.share, self._schedule, self._seed = share, schedule, seed
        self._sources: list[Source] = [
            (IndexedSource if has_indices(loader) else StreamSource)(
                name, loader, cap, share, name in sharded
            )
            for (name, loader), cap in zip(loaders.items(), schedule.caps)
        ]
        self.used = [0] * len(loaders)
        self._loader_epochs: list[LoaderEpoch] = []
        self._epoch: Epoch | None = None
        self._is_compared = False
        self._lengths: dict[Any, int] = {}
        self.measure()

    def measure(self) -> None:
        """Data sets may grow or shrink between epochs."""
        self._epoch = None
        for source in self._sources:
            source.measure()
            if not source.length:
                raise loader_error(
                    source.name,
                    "it must have at least one batch. Found none; with drop_last, it needs a "
                    "full batch for each rank.",
                )
        lengths = {source.name: source.length for source in self._sources}
        if lengths == self._lengths:
            return
        self._lengths = lengths
        self._quotas = self._schedule.quotas(list(lengths.values()))
        self.length = int(sum(self._quotas))
        self.description = (
            f"lengths {lengths}, seed {self._seed}, {self.share.ranks} ranks, {self._schedule}"
        )

    def epoch(self, number: int) -> Epoch:
        if self._epoch is None or self._epoch.number != number:
            turns = self._schedule.turns(self._quotas, seed_of(self._seed, number))
            repeats: set[int] = set()
            for turn, source in enumerate(self._sources):
                if source.ends_in_padding:
                    ends = np.flatnonzero(turns == turn)[source.length - 1 :: source.length]
                    repeats.update(ends.tolist())
            self._epoch = Epoch(number, turns.tolist(), repeats)
        return self._epoch

    def open(
        self, epoch: int, lap: int, position: int, saved: Mapping[int, Any]
    ) -> list[Iterator[Any]]:
        """Each loader's batches from `position` in the epoch on. A loader starts at its turn."""
        turns = np.array(self.epoch(epoch).turns)
        self.used = np.bincount(turns[:position], minlength=len(self._sources)).tolist()
        stops = np.bincount(turns, minlength=len(self._sources)).tolist()
        self._loader_epochs = [
            LoaderEpoch(
                key=(self._seed, epoch, lap, str(source.name)),
                start=self.used[turn],
                stop=stops[turn],
                first_pass=(epoch + lap) * math.ceil(self._quotas[turn] / source.length),
                saved=saved.get(turn, {}),
            )
            for turn, source in enumerate(self._sources)
        ]
        return [
            source.batches(loader_epoch)
            for source, loader_epoch in zip(self._sources, self._loader_epochs)
        ]

    def states(self) -> dict[int, Any]:
        """Of the loaders that are part of the way through the epoch."""
        return {
            turn: loader_epoch.saved if used == loader_epoch.start else source.state(used)
            for turn, (source, loader_epoch, used) in enumerate(
                zip(self._sources, self._loader_epochs, self.used)
            )
            if 0 < used < loader_epoch.stop
        }

    def is_split_by_user(self) -> bool:
        return any(source.is_split_by_user for source in self._sources)

    def require_split_by_user(self) -> None:
        """Splitting rows that the user has already split would silently drop most of them."""
        for source in self._sources:
            if self.share.ranks > 1 and not source.is_split_by_user:
                raise loader_error(
                    source.name,
                    "with use_distributed_sampler=False, say who splits its rows: name it in "
                    "already_sharded, or pass num_replicas and rank for the mixer to do it.",
                )

    def compare_with_other_ranks(self) -> None:
        """Ranks whose schedules differ would train on overlapping rows, or wait for ever."""
        if self.share.ranks == 1 or self._is_compared:
            return
        descriptions: list[Any] = [None] * self.share.ranks
        dist.all_gather_object(descriptions, self.description)
        for rank, description in enumerate(descriptions):
            if description != descriptions[0]:
                raise ValueError(
                    "A TaskMixer must have the same seed, settings and loader lengths on all "
                    f"ranks. Found {descriptions[0]} on rank 0, and {description} on rank {rank}."
                )
        self._is_compared = True


def own_share(num_replicas: int | None, rank: int | None) -> Share:
    if num_replicas is None and rank is None:
        is_distributed = dist.is_available() and dist.is_initialized()
        return Share(dist.get_rank(), dist.get_world_size()) if is_distributed else Share(0, 1)
    require_count("num_replicas", num_replicas)
    if num_replicas == 1 and rank is None:
        return Share(0, 1)
    if num_replicas is None or rank is None or rank not in range(num_replicas):
        raise ValueError(f"rank must be from 0 to below num_replicas. Found {rank!r}.")
    return Share(rank, num_replicas)


def check_loaders(loaders: Any) -> None:
    if not isinstance(loaders, Mapping) or not loaders:
        raise ValueError(f"loaders must be a dict of one or more loaders. Found {loaders!r}.")
    for name, loader in loaders.items():
        is_data_set = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
        is_one_shot = isinstance(loader, Iterator) and not isinstance(loader, IterableDataset)
        is_data = isinstance(loader, (str, bytes, Mapping, Tensor))
        if is_data_set or is_one_shot or is_data or not isinstance(loader, Iterable):
            raise loader_error(
                name,
                "it must be a DataLoader, or another iterable of batches that starts afresh each "
                f"time. Found a {type(loader).__name__}.",
            )
