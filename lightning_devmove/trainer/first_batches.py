"""Keeping track of which loaders have shown their first batch."""

from __future__ import annotations

from typing import Any

from .. import _private
from ..data.mixer import TaskMixer
from .lookahead import Item


def stage_of(trainer: Any) -> str:
    if trainer.training:
        return "train"
    return "predict" if trainer.predicting else "test" if trainer.testing else "val"


class FirstBatches:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # By stage, the loaders still to come: a number, and within a mixer a name.
        self._unseen: dict[str, set[tuple[int, str | None]]] = {}

    def is_first(self, stage: str, item: Item) -> bool:
        if self.is_finished(stage):
            return False
        combined = _private.active_fetcher(self._trainer).combined_loader
        loaders = combined.flattened
        if not _private.is_sequential(combined) and len(loaders) > 1:
            loaders = [combined]  # each of its batches is from all of them
        if stage not in self._unseen:
            self._unseen[stage] = {
                (number, name)
                for number, loader in enumerate(loaders)
                for name in (loader.loader_names if isinstance(loader, TaskMixer) else [None])
            }
        loader = loaders[item.loader]
        source = (
            item.loader,
            loader.loader_name(item.index) if isinstance(loader, TaskMixer) else None,
        )
        is_first = source in self._unseen[stage]
        self._unseen[stage].discard(source)
        return is_first

    def is_finished(self, stage: str) -> bool:
        return stage in self._unseen and not self._unseen[stage]

    def are_all_seen(self, *, run_is_over: bool = False) -> bool:
        """A run that is over may have had no validation, but a stage it began must be complete."""
        is_due = self._trainer.state.fn == "fit" and not run_is_over
        due = ["train", *["val"] * self._trainer.enable_validation] if is_due else []
        return bool(self._unseen) and all(map(self.is_finished, [*self._unseen, *due]))
