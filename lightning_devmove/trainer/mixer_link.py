"""Telling a TaskMixer where its Trainer is, whatever the module and the callbacks."""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from ..data.cursor import FitProgress
from ..data.mixer import TaskMixer
from .adapter import loops
from .adapter.any_trainer import resume_at_start_of_step, show_every_loader_to

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _link(trainer: Trainer, loader: Any, is_for_training: bool) -> None:
    if not isinstance(loader, TaskMixer):
        return
    if is_for_training:
        # Weakly, or a mixer would keep its Trainer alive, and itself.
        progress = partial(_fit_progress, weakref.ref(trainer), weakref.ref(loader))
        loader._join_fit(progress, loops.injects_samplers(trainer))
        resume_at_start_of_step(trainer)
    loader._join_trainer(is_new_run=trainer.global_step == 0 and trainer.ckpt_path is None)


def _fit_progress(
    held_trainer: weakref.ref[Trainer], held_mixer: weakref.ref[TaskMixer]
) -> FitProgress | None:
    trainer = held_trainer()
    if trainer is None or trainer.state.status != "running" or trainer.state.fn != "fit":
        return None
    done, limit = loops.completed_train_batches(trainer), trainer.num_training_batches
    return FitProgress(done, limit, loops.unloaded_state(trainer, held_mixer()))


TaskMixer._on_new = staticmethod(partial(show_every_loader_to, _link))
