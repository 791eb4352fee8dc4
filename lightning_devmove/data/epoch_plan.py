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
from .source import LoaderEpoch, PassPart, Share, Source, StreamSource, loader_error


class Epoch(NamedTuple):
    """For each batch, the number of its loader; and the batches that are repeats."""

    number: int
    turns: np.ndarray
    repeats: set[int]


class EpochPlan:
    """Attributes:
    length: The batches in an epoch.
    description: All that decides the epochs, as text for checkpoints and messages.
    first_epoch: The one in which every loader begins at its start.
    used: By loader, the batches handed out since the start of the epoch.
    """

    def __init__(
        self,
        loaders: Mapping[str, Any],
        schedule: Schedule,
        seed: int,
        sharded: Collection[str],
        share: Share,
        first_epoch: int,
    ) -> None:
        self.share, self._schedule, self.seed = share, schedule, seed
        self.first_epoch = first_epoch
        self._sources: list[Source] = [
            (IndexedSource if has_indices(loader) else StreamSource)(
                name, loader, cap, share, name in sharded
            )
            for (name, loader), cap in zip(loaders.items(), schedule.caps)
        ]
        for source in self._sources:
            source.spans_epochs = schedule.breaks_off_passes
        self._limit = math.inf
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
        # An epoch, and what those before it leave of each loader's pass.
        self._carried: tuple[int, list[PassPart | None]] | None = None
        self._quotas = self._schedule.quotas(list(lengths.values()))
        self.length = int(sum(self._quotas))
        self.description = (
            f"lengths {lengths}, seed {self.seed}, {self.share.ranks} ranks, {self._schedule}"
        )

    def limit_to(self, batches: float) -> None:
        """Say how many of an epoch's batches are used, so that the next goes on after those."""
        if batches != self._limit:
            self._limit, self._carried, self._epoch = batches, None, None

    def epoch(self, number: int) -> Epoch:
        if self._epoch is None or self._epoch.number != number:
            turns = self._schedule.turns(self._quotas, seed_of(self.seed, number))
            repeats: set[int] = set()
            for turn, (source, part) in enumerate(zip(self._sources, self._carried_into(number))):
                if source.ends_in_padding:
                    first = source.length - 1 - (part.start if part else 0)
                    repeats.update(np.flatnonzero(turns == turn)[first :: source.length].tolist())
            self._epoch = Epoch(number, turns, repeats)
        return self._epoch

    def open(
        self, epoch: int, lap: int, position: int, saved: Mapping[int, Any]
    ) -> list[Iterator[Any]]:
        """Each loader's batches from `position` in the epoch on. A loader starts at its turn."""
        self.used = self._counts_in(self.epoch(epoch).turns[:position])
        whole = self._loader_epochs_of(epoch, lap, self._carried_into(epoch))
        self._loader_epochs = [
            one._replace(start=self.used[turn], saved=saved.get(turn, {}))
            for turn, one in enumerate(whole)
        ]
        return [
            source.batches(loader_epoch)
            for source, loader_epoch in zip(self._sources, self._loader_epochs)
        ]

    def states(self) -> dict[int, Any]:
        """Of the loaders that are part of the way through the epoch."""
        return {
            turn: loader_epoch.saved if used == loader_epoch.start else source.state()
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

    def _loader_epochs_of(
        self, epoch: int, lap: int, carried: list[PassPart | None]
    ) -> list[LoaderEpoch]:
        seed = seed_of(self.seed, epoch)
        if self._limit < self.length:
            counts = self._counts_in(self._schedule.turns(self._quotas, seed)[: int(self._limit)])
        else:
            counts = self._schedule.counts(self._quotas, seed)
        return [
            LoaderEpoch(
                key=(self.seed, epoch, lap, str(source.name)),
                start=0,
                stop=counts[turn],
                first_pass=(epoch + lap) * math.ceil(self._quotas[turn] / source.length),
                carried=carried[turn],
                saved={},
            )
            for turn, source in enumerate(self._sources)
        ]

    def _counts_in(self, turns: np.ndarray) -> list[int]:
        return [int(np.count_nonzero(turns == turn)) for turn in range(len(self._sources))]

    def _carried_into(self, epoch: int) -> list[PassPart | None]:
        """It follows from the seed, so any epoch can be chosen and no checkpoint need hold it."""
        nothing: list[PassPart | None] = [None] * len(self._sources)
        if not self._schedule.breaks_off_passes or epoch < self.first_epoch:
            return nothing
        if self._carried is None or self._carried[0] > epoch:
            self._carried = self.first_epoch, nothing
        known, carried = self._carried
        for earlier in range(known, epoch):
            each = zip(self._sources, self._loader_epochs_of(earlier, 0, carried))
            carried = [loader_epoch.left_over(source.length) for source, loader_epoch in each]
        self._carried = epoch, carried
        return carried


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
