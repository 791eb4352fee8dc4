"""What the running loop's loaders can tell of a batch: its rows, and whether they are repeats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .. import _private
from ..batches.paths import Parts
from ..data.mixer import TaskMixer
from ..data.packed_collate import has_workers
from ..data.repeats import drop_repeat
from ..patches import Patches
from .lookahead import Item
from .row_indices import recording_copy


class Loaders:
    """Sees each loader as the Trainer sets it up.

    Attributes:
        records_indices: Whether evaluation loaders are to note the indices that they draw.
    """

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer = trainer
        self.records_indices = False
        self._ends_in_repeat: dict[int, bool] = {}
        process = trainer.strategy.process_dataloader

        def process_dataloader(loader: Any) -> Any:
            ends_in_repeat = trainer.world_size > 1 and drop_repeat(loader, patches)
            if self.records_indices and not trainer.training:
                loader = recording_copy(loader)
            loader = process(loader)
            self._ends_in_repeat[id(loader)] = ends_in_repeat
            return loader

        patches.set(trainer.strategy, "process_dataloader", process_dataloader)
        if trainer.world_size > 1:
            _private.never_skip_evaluation(trainer, patches)

    def repeats_in(self, item: Item) -> list[Parts]:
        """The paths of the batch's parts that only keep this rank in step with the others."""
        if self._trainer.world_size == 1:
            return []
        combined = _private.active_fetcher(self._trainer).combined_loader
        if _private.is_sequential(combined):
            return [()] * self._is_repeat(combined.flattened[item.loader], item.index, False)
        parts = list(_by_path(combined.iterables, set(map(id, combined.flattened))))
        cycles = _private.is_cycling(combined)
        repeats = [path for path, loader in parts if self._is_repeat(loader, item.index, cycles)]
        return [()] if len(repeats) == len(parts) else repeats

    def _is_repeat(self, loader: Any, index: int, cycles: bool) -> bool:
        is_mixer = isinstance(loader, TaskMixer)
        if not is_mixer and not self._ends_in_repeat.get(id(loader)):
            return False
        index = index % len(loader) if cycles else index
        return loader.is_repeat(index) if is_mixer else index == len(loader) - 1


def runs_ahead(loader: Any) -> bool:
    """Whether workers make all its batches, so that asking for one early changes nothing."""
    if isinstance(loader, TaskMixer):
        return all(map(has_workers, loader.loaders.values()))
    return has_workers(loader)


def loader_names(trainer: Any) -> list[str]:
    """The names of the running loop's loaders: their keys in a dict, or else their numbers."""
    combined = _private.active_fetcher(trainer).combined_loader
    count = len(combined.flattened) if _private.is_sequential(combined) else 1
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
