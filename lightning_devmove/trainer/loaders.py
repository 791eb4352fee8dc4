"""A run's loaders: setting each up, and what they can tell of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ..batches.paths import Parts
from ..data.cursor import FitProgress
from ..data.mixer import TaskMixer
from ..data.packed_collate import PackedLoaders, has_workers
from ..data.sampler_padding import drop_padding
from ..patches import Patches
from .adapter import loops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.utilities import CombinedLoader

WHOLE_BATCH: Parts = ()


class Loaders:
    """Sees each loader as the Trainer sets it up.

    Attributes:
        drops_padding: Whether distributed samplers are to leave out the row that they repeat.
        for_evaluation: Gives the loader to use in place of one for validate, test or predict.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self.drops_padding = False
        self.for_evaluation: Callable[[Any], Any] | None = None
        self._packed = PackedLoaders()
        patches.on_undo(self._packed.release)
        self._ends_in_padding: dict[int, bool] = {}
        self._lengths: dict[int, int] = {}
        self._latest: tuple[Any, int, int] = (None, 0, 0)

    def process(self, loader: Any) -> Any:
        trainer = self._trainer
        if isinstance(loader, TaskMixer) and trainer.training:
            loader._join_fit(
                partial(_fit_progress, trainer, loader), loops.injects_samplers(trainer)
            )
            self._patches.on_undo(loader._leave_fit)
        ends_in_padding = self.drops_padding and drop_padding(loader, self._patches)
        if self.for_evaluation is not None and not trainer.training:
            loader = self.for_evaluation(loader)
        self._packed.add(loader)
        self._ends_in_padding[id(loader)] = ends_in_padding
        return loader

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
        if not self.drops_padding and self._trainer.training:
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

    def _ended_before(self, index: int, combined: CombinedLoader) -> set[int]:
        """The ids of the loaders that have started over. Call it for each batch, in order."""
        if index == 0:
            self._lengths = {}
        for loader, length in loops.lengths_of_ended_loaders(combined):
            self._lengths.setdefault(id(loader), length)
        return {key for key, length in self._lengths.items() if index >= length}

    def _is_padding(self, loader: Any, index: int, cycles: bool) -> bool:
        is_mixer = isinstance(loader, TaskMixer)
        if not self.drops_padding or (not is_mixer and not self._ends_in_padding.get(id(loader))):
            return False
        index = index % len(loader) if cycles else index
        return loader.is_repeat(index) if is_mixer else index == len(loader) - 1


def loader_names(trainer: Trainer) -> list[str]:
    """The names of the running loop's loaders: their keys in a dict, or else their numbers."""
    combined = loops.active_loaders(trainer)
    count = len(combined.flattened) if loops.is_sequential(combined) else 1
    if isinstance(combined.iterables, Mapping) and len(combined.iterables) == count:
        return [str(key) for key in combined.iterables]
    return [str(number) for number in range(count)]


def _fit_progress(trainer: Trainer, mixer: TaskMixer) -> FitProgress:
    done, limit = loops.completed_train_batches(trainer), trainer.num_training_batches
    return FitProgress(done, limit, loops.unloaded_state(trainer, mixer))


def _by_path(node: Any, loader_ids: set[int], path: Parts = ()) -> Iterator[tuple[Parts, Any]]:
    """The loaders of a CombinedLoader, each with the path of its part of a combined batch."""
    if id(node) in loader_ids:
        yield path, node
        return
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        yield from _by_path(child, loader_ids, (*path, key))
