"""Reaching a Trainer that has none of our callbacks, from one of its loaders."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...patches import Patches
from .namespaces import is_a

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Gets the Trainer, a loader that it is setting up, and whether that is for training.
SeeLoader = Callable[["Trainer", Any, bool], None]


def show_every_loader_to(see: SeeLoader) -> None:
    """From now on, in every Trainer. Lightning gives a loader no way to find its Trainer."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if module := sys.modules.get(f"{package}.trainer.connectors.data_connector"):
            _patch_once(module._DataConnector, see)


def resume_at_start_of_step(trainer: Trainer) -> None:
    """For training loaders that can go on from any batch. Call it as they are set up."""
    loop: Any = trainer.fit_loop
    if not trainer._checkpoint_connector._loaded_checkpoint:
        _rewind(loop)
    elif "run" not in vars(loop):  # `estimated_stepping_batches` is ahead of the loop's state

        def run() -> None:
            del loop.run
            _rewind(loop)
            loop.run()

        loop.run = run


@functools.cache
def _patch_once(connector_class: Any, see: SeeLoader) -> None:
    stock = connector_class._prepare_dataloader

    @functools.wraps(stock)
    def prepare(connector: Any, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        see(connector.trainer, dataloader, mode == "train")
        return stock(connector, dataloader, shuffle, mode)

    connector_class._prepare_dataloader = prepare


def _rewind(loop: Any) -> None:
    """Lightning would skip the rest of an epoch that was broken off, and part of an open step.

    A checkpoint holds no gradients, so that step's batches must be run again.
    """
    batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress
    is_between_epochs = epochs.total.started < epochs.total.ready or not batches.current.ready
    is_mid_batch = batches.current.processed < batches.current.ready
    is_epoch_done = batches.is_last_batch and not is_mid_batch
    if not loop._loaded_from_state_dict or is_between_epochs or is_epoch_done:
        return
    is_broken_off = epochs.total.processed == epochs.total.started
    if is_broken_off:
        for tracker in (epochs.current, epochs.total):
            tracker.processed -= 1
            tracker.completed = tracker.processed
    in_open_step = batches.current.processed % _resume_accumulation(loop)
    if is_broken_off or in_open_step or is_mid_batch:
        for tracker in (batches.current, batches.total):
            tracker.processed -= in_open_step
            tracker.ready = tracker.started = tracker.completed = tracker.processed
        batches.is_last_batch = False
        loop.restarting = True


def _resume_accumulation(loop: Any) -> int:
    """A scheduler sets it at an epoch's start, which Lightning skips in a resumed epoch."""
    trainer, once = loop.trainer, Patches()
    schedulers = [one for one in trainer.callbacks if is_a(one, "GradientAccumulationScheduler")]
    if not schedulers:
        return trainer.accumulate_grad_batches
    accumulation = schedulers[0].get_accumulate_grad_batches(trainer.current_epoch)

    def set_accumulation() -> None:
        once.undo()
        trainer.accumulate_grad_batches = accumulation

    once.call_after(loop, "on_run_start", set_accumulation)  # there it refuses any but 1
    return accumulation
