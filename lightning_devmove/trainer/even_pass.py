"""A pass over a loop's loaders that gives every rank equally many batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ..batches.empty import is_empty
from ..data.mixer import TaskMixer
from ..data.sampler_padding import is_plain
from .adapter.passes import Entry, end_training_epoch_after
from .dummy_batches import DummyBatches
from .ranks import Meeting, Ranks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SAMPLERS_OF_TRUE_LENGTH = ("torch.", "lightning.", "pytorch_lightning.", "lightning_fabric.")


class EvenPass(Iterator[Entry]):
    """A dummy batch stands in wherever this rank has no batch, or an empty one, and another has.

    Where all loaders' lengths can be trusted, the ranks compare those once. Otherwise they ask each
    other before each batch whether any has one left.

    Args:
        entries: This rank's own.
        own_lengths: How many of them each loader that takes its own turn claims to have.
        before_asking: Called on every rank before they ask each other.

    Attributes:
        length: The number of batches on every rank, or infinity.
        resumed_after: How many of a training epoch's batches came before this pass.
        own_end: The first index at which this rank has had no batch left, or infinity.
    """

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        dummies: DummyBatches,
        entries: Iterator[Entry],
        own_lengths: list[float],
        *,
        is_training: bool,
        are_lengths_true: bool = False,
        before_asking: Callable[[], None] = lambda: None,
    ) -> None:
        self._trainer, self._ranks, self._dummies = trainer, ranks, dummies
        self._entries, self._before_asking = entries, before_asking
        self._is_training = is_training
        by_rank = ranks.exchange(Meeting.LOADERS, (own_lengths, are_lengths_true))
        self.length = sum(map(max, zip(*(lengths for lengths, _ in by_rank))))
        self.resumed_after, self.own_end = 0, math.inf
        self._asks = not all(are_true for _, are_true in by_rank)
        self._own_length = sum(own_lengths)
        self._loader = 0
        self._next_own: Entry | None = None
        self._wait_for_counts: Callable[[], Any] = lambda: None
        self._failure: tuple[tuple[int, int], Exception] | None = None
        self._given = [0] * len(own_lengths)
        self._dummy_places: set[tuple[int, int]] = set()

    def __next__(self) -> Entry:
        loader = self._ask_for_loader() if self._asks else self._go_by_lengths()
        if loader is None:
            loader = self._finish_open_step()
        batch, self._loader = None, loader
        if self._next_own is None:
            self.own_end = min(self.own_end, self._position)
        if self._next_own is not None and self._next_own[2] == loader:
            batch, self._next_own = self._next_own[0], None
        index = self._given[loader]
        self._given[loader] += 1
        if not self.needs_dummies:
            return batch, index, loader
        if not (lacks_batch := is_empty(batch)):
            self._dummies.keep(loader, batch)
        if not self._dummies.is_kept_everywhere(loader):
            self._dummies.lend(loader)
        if lacks_batch:
            dummy = self.dummy_for(self.resumed_after + index, loader)
            # Until there is one, all ranks must skip alike. One on its own may keep what it has.
            batch = batch if dummy is None and self._ranks.count == 1 else dummy
        return batch, index, loader

    @property
    def needs_dummies(self) -> bool:
        """Without a batch, Lightning neither clears the gradients nor steps when that is due."""
        return self._ranks.count > 1 or self._trainer.accumulate_grad_batches > 1

    def dummy_for(self, index: int, loader: int) -> Any:
        self._dummy_places.add((index - self.resumed_after, loader))
        return self._dummies.make(loader)

    def is_dummy(self, index: int, loader: int) -> bool:
        return (index - self.resumed_after, loader) in self._dummy_places

    def take_turn(self, index: int, loader: int) -> bool:
        """Whether the batch is a dummy. Raises the loader's error, if it stands in for that."""
        if self._failure is not None and self._failure[0] == (index - self.resumed_after, loader):
            raise self._failure[1]
        return self.is_dummy(index, loader)

    @property
    def _position(self) -> int:
        return self.resumed_after + sum(self._given)

    @property
    def _is_past_own_length(self) -> bool:
        return self._own_length <= self._position < self.length

    def _fetch_own(self) -> None:
        # The loop stops at the longest rank's length, so a shorter rank must heed its own limit.
        is_over = self._is_past_own_length and self._is_training
        if self._next_own is not None or is_over or self._failure is not None:
            return
        try:
            self._next_own = next(self._entries, None)
        except Exception as error:
            if self._ranks.count == 1 or not self._dummies.is_kept_everywhere(self._loader):
                raise
            # The look-ahead would hold it back and fetch no more, while the other ranks fetch on.
            self._failure = (self._given[self._loader], self._loader), error
            self._next_own = None, 0, self._loader

    def _go_by_lengths(self) -> int | None:
        self._fetch_own()
        return 0 if self._next_own is not None or self._is_past_own_length else None

    def _ask_for_loader(self) -> int | None:
        """The first loader of which any rank has a batch left."""
        self._before_asking()
        self._fetch_own()
        counts = np.zeros(len(self._given))
        if self._next_own is not None:
            counts[self._next_own[2]] = 1
        self._wait_for_counts()  # the last ones, in case the ranks were out of step
        self._wait_for_counts = self._ranks.begin_sum(Meeting.NEXT_BATCH, counts)
        if not counts[self._loader]:  # or else this rank knows the answer, and need not wait
            counts = self._wait_for_counts()
        return next(iter(np.flatnonzero(counts).tolist()), None)

    def _finish_open_step(self) -> int:
        """Loaders that end before their length says would leave a step's gradients unused."""
        is_early = self._is_training and self._position < self.length < math.inf
        is_open = self._position % self._trainer.accumulate_grad_batches and any(self._given)
        if not (is_early and is_open):
            raise StopIteration
        self.length = self._position + 1
        end_training_epoch_after(self._trainer, self._position + 1)
        return 0


def has_true_length(loader: Any) -> bool:
    """A stream or a sampler of the user's may give fewer batches than it claims."""
    if type(loader) is not DataLoader:
        return type(loader) in (list, tuple, TaskMixer)
    batches: Any = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset) or not (batches is None or is_plain(batches)):
        return False
    sampler = loader.sampler if batches is None else batches.sampler
    return type(sampler).__module__.startswith(_SAMPLERS_OF_TRUE_LENGTH)
