"""A run's loaders: setting each up, and what they can tell of a batch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ..batches.paths import Parts
from ..batches.policy import Policy
from ..data.mixer import TaskMixer
from ..data.packed_collate import PackedLoaders, has_workers
from ..data.source import is_stateful
from ..patches import Patches
from .adapter import loops, passes
from .even_pass import EvenPass
from .repeats import Repeat, Repeats

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.utilities import CombinedLoader

WHOLE_BATCH: Parts = ()


class Loaders:
    """Sees each loader as the Trainer sets it up.

    Attributes:
        repeats: If set, it sees to it that the rows which samplers repeat do not count.
        for_evaluation: Gives the loader to use in place of one for validate, test or predict.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self.repeats: Repeats | None = None
        self.for_evaluation: Callable[[Any], Any] | None = None
        self._packed = PackedLoaders()
        patches.on_undo(self._packed.release)
        self._repeat_of: weakref.WeakKeyDictionary[Any, Repeat] = weakref.WeakKeyDictionary()
        self._lengths: dict[int, int] = {}
        self._latest: tuple[Any, int, int] = (None, 0, 0)

    def process(self, loader: Any) -> Any:
        trainer = self._trainer
        loader, repeat = (loader, None) if self.repeats is None else self.repeats.settle(loader)
        if self.for_evaluation is not None and not trainer.training:
            loader = self.for_evaluation(loader)
        self._packed.add(loader)
        if repeat is not None:
            self._repeat_of[loader] = repeat
        return loader

    def even_pass(self) -> EvenPass | None:
        """The running loop's, if it has one."""
        return passes.pass_over(loops.active_loaders(self._trainer))

    def is_dummy(self, index: int, loader: int) -> bool:
        return (even_pass := self.even_pass()) is not None and even_pass.is_dummy(index, loader)

    def next_index(self, loader: int) -> int:
        """The index within its loader of the batch that the loop has just fetched."""
        if self._trainer.training:
            return loops.next_train_batch_index(self._trainer)
        fetcher = loops.active_fetcher(self._trainer)
        latest_fetcher, latest_loader, index = self._latest
        index = index + 1 if latest_fetcher is fetcher and latest_loader == loader else 0
        self._latest = fetcher, loader, index
        return index

    def all_have_workers(self) -> bool:
        """Then they run ahead anyway, and asking for a batch early changes nothing."""
        return all(
            all(map(has_workers, loader.loaders.values()))
            if isinstance(loader, TaskMixer)
            else has_workers(loader)
            for loader in loops.active_loaders(self._trainer).flattened
        )

    def padding_in(self, index: int, loader: int) -> tuple[Parts, ...]:
        """The paths of a batch's parts that only keep this rank or loader in step with others."""
        if self.is_dummy(index, loader):
            return (WHOLE_BATCH,)
        if self.repeats is None and self._trainer.training:
            return ()
        combined = loops.active_loaders(self._trainer)
        if loops.is_sequential(combined):
            is_padding = self._is_padding(combined.flattened[loader], index, cycles=False)
            return (WHOLE_BATCH,) if is_padding else ()
        parts = list(_by_path(combined.iterables, set(map(id, combined.flattened))))
        cycles = loops.is_cycling(combined)
        # In training, cycling is how a small data set is given more weight.
        ended = self._ended_before(index, combined) if cycles and not self._trainer.training else ()
        padding = tuple(
            path
            for path, part in parts
            if id(part) in ended or self._is_padding(part, index, cycles)
        )
        return (WHOLE_BATCH,) if len(padding) == len(parts) else padding

    def real_rows_in(self, index: int, loader: int) -> int | None:
        """How many of a batch's rows are real, if it has some and then a repeat."""
        if not self._repeat_of or self.is_dummy(index, loader):
            return None
        repeat = self._repeat_in(loops.active_loaders(self._trainer).flattened[loader], index)
        return None if repeat is None else repeat.real_rows or None

    def _ended_before(self, index: int, combined: CombinedLoader) -> set[int]:
        """The ids of the loaders that have started over. Call it for each batch, in order."""
        if index == 0:
            self._lengths = {}
        for loader, length in loops.lengths_of_ended_loaders(combined):
            self._lengths.setdefault(id(loader), length)
        return {key for key, length in self._lengths.items() if index >= length}

    def _is_padding(self, loader: Any, index: int, cycles: bool) -> bool:
        if self.repeats is not None and isinstance(loader, TaskMixer):
            return loader.is_repeat(index % len(loader) if cycles else index)
        repeat = self._repeat_in(loader, index, cycles)
        return repeat is not None and not repeat.real_rows

    def _repeat_in(self, loader: Any, index: int, cycles: bool = False) -> Repeat | None:
        if not isinstance(loader, DataLoader) or (repeat := self._repeat_of.get(loader)) is None:
            return None
        trainer, even_pass = self._trainer, self.even_pass()
        if even_pass is not None and even_pass.resumed_after:
            # Lightning counts on, though a loader that has no state begins anew.
            goes_on = is_stateful(loader) and loops.unloaded_state(trainer, loader) is None
            index -= 0 if goes_on else even_pass.resumed_after
        return repeat if (index % len(loader) if cycles else index) == len(loader) - 1 else None


def policy_for(batch: Any, policy: Policy, trainer: Trainer | None) -> Policy:
    """With its guess made. A batch that merges several loaders' may hold a pair from each."""
    if trainer is None or not (policy.guesses_labels and policy.casts):
        return policy
    combined = loops.running_loaders(trainer)
    if combined is None or loops.is_sequential(combined):
        return policy.for_batch(batch)
    parts = _by_path(combined.iterables, set(map(id, combined.flattened)))
    return policy.for_batch(batch, tuple(path for path, _ in parts))


def loader_names(trainer: Trainer) -> list[str]:
    """The names of the running loop's loaders: their keys in a dict, or else their numbers."""
    combined = loops.active_loaders(trainer)
    count = len(combined.flattened) if loops.is_sequential(combined) else 1
    if isinstance(combined.iterables, Mapping) and len(combined.iterables) == count:
        return [str(key) for key in combined.iterables]
    return [str(number) for number in range(count)]


def _by_path(node: Any, loader_ids: set[int], path: Parts = ()) -> Iterator[tuple[Parts, Any]]:
    """The loaders of a CombinedLoader, each with the path of its part of a combined batch."""
    if id(node) in loader_ids:
        yield path, node
        return
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        yield from _by_path(child, loader_ids, (*path, key))
