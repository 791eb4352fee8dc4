"""Which rows of a loop's batch are a distributed sampler's repeats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .. import _private
from ..batches.paths import Parts
from ..data.mixer import TaskMixer
from ..data.repeats import set_aside_repeats
from ..patches import Patches
from ..tasks.survey import Padding
from .lookahead import Item


class PaddingFinder:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer = trainer
        self._repeats: dict[int, int] = {}
        process = trainer.strategy.process_dataloader

        def process_dataloader(loader: Any) -> Any:
            processed = process(loader)
            self._repeats[id(processed)] = set_aside_repeats(loader, patches)
            return processed

        if trainer.world_size > 1:
            patches.set(trainer.strategy, "process_dataloader", process_dataloader)
            _private.never_skip_evaluation(trainer, patches)

    def of(self, item: Item) -> Padding:
        if not self._repeats:
            return ()
        combined = _private.active_fetcher(self._trainer).combined_loader
        if _private.is_sequential(combined):
            loaders = [((), combined.flattened[item.loader])]
        else:
            loaders = list(_by_path(combined.iterables, set(map(id, combined.flattened))))
        padding = []
        for path, loader in loaders:
            repeats = self._repeats.get(id(loader), 0)
            if not repeats and not isinstance(loader, TaskMixer):
                continue
            index = item.index % len(loader) if _private.is_cycling(combined) else item.index
            if isinstance(loader, TaskMixer):
                repeats = loader.repeated_rows(index)
            elif index != len(loader) - 1:
                continue
            if repeats:
                padding.append((path, repeats))
        return padding


def _by_path(node: Any, loader_ids: set[int], path: Parts = ()) -> Iterator[tuple[Parts, Any]]:
    """The loaders of a CombinedLoader, each with the path of its part of a combined batch."""
    if id(node) in loader_ids:
        yield path, node
        return
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        yield from _by_path(child, loader_ids, (*path, key))


def loader_names(trainer: Any) -> list[str]:
    """The names of the running loop's loaders: their keys in a dict, or else their numbers."""
    combined = _private.active_fetcher(trainer).combined_loader
    count = len(combined.flattened) if _private.is_sequential(combined) else 1
    if isinstance(combined.iterables, Mapping) and len(combined.iterables) == count:
        return [str(key) for key in combined.iterables]
    return [str(number) for number in range(count)]
