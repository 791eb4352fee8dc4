"""Keeping track of which loaders have shown their first batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..data.mixer import TaskMixer
from .adapter import loops
from .loaders import loader_names
from .prepared_batch import PreparedBatch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class FirstBatches:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # By stage, the loaders still to come: a number, and within a mixer a name.
        self._unseen: dict[str, set[tuple[int, str | None]]] = {}

    def name_if_first(self, stage: str, prepared: PreparedBatch) -> str | None:
        """The name of the batch's loader, if this is the first that it has given."""
        if self.is_finished(stage):
            return None
        combined = loops.active_loaders(self._trainer)
        loaders = combined.flattened
        if not loops.is_sequential(combined) and len(loaders) > 1:
            loaders = [combined]  # each of its batches is from all of them
        if stage not in self._unseen:
            self._unseen[stage] = {
                (number, name)
                for number, loader in enumerate(loaders)
                for name in (loader.loader_names if isinstance(loader, TaskMixer) else [None])
            }
        loader = loaders[prepared.loader]
        in_mixer = loader.loader_name(prepared.index) if isinstance(loader, TaskMixer) else None
        if (prepared.loader, in_mixer) not in self._unseen[stage]:
            return None
        self._unseen[stage].remove((prepared.loader, in_mixer))
        return loader_names(self._trainer)[prepared.loader] if in_mixer is None else in_mixer

    def is_finished(self, stage: str) -> bool:
        return stage in self._unseen and not self._unseen[stage]

    def are_all_seen(self, *, run_is_over: bool = False) -> bool:
        """A run that is over may have had no validation, but a stage it began must be complete."""
        due = []
        if self._trainer.state.fn == "fit" and not run_is_over:
            due = ["train", "val"] if self._trainer.enable_validation else ["train"]
        return bool(self._unseen) and all(map(self.is_finished, [*self._unseen, *due]))
