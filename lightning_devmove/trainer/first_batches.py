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
        self._seen: set[tuple[str, int]] = set()
        self.finished_stages: set[str] = set()

    def is_first(self, stage: str, item: Item) -> bool:
        if stage in self.finished_stages or (stage, item.loader) in self._seen:
            return False
        loaders = _private.active_fetcher(self._trainer).combined_loader
        if stage == "train" and any(isinstance(one, TaskMixer) for one in loaders.flattened):
            # Any batch of a mixer's epoch may be the first from one of its loaders.
            if item.index + 1 >= self._trainer.num_training_batches:
                self.finished_stages.add(stage)
            return True
        self._seen.add((stage, item.loader))
        if not _private.is_sequential(loaders) or item.loader + 1 == len(loaders.flattened):
            self.finished_stages.add(stage)
        return True

    def are_all_seen(self) -> bool:
        if self._trainer.state.fn != "fit":
            return bool(self.finished_stages)
        return self.finished_stages >= (
            {"train", "val"} if self._trainer.enable_validation else {"train"}
        )
