"""The mixer's uses of private names of torch, torchdata and Lightning.

tests/test_mixer_contracts.py checks what each function assumes.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple

from torch.utils.data import DataLoader


def unstarted_copy(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A loader of the same class and settings, without the original's workers or saved state."""
    clone = copy.copy(loader)
    started = {"_iterator": None, "_initial_iter_for_state_dict": False, "next_iter_state": None}
    own = vars(clone)
    own.update({name: value for name, value in started.items() if name in own}, **attributes)
    return clone


class FitProgress(NamedTuple):
    """Where the fit loop that is asking for a batch takes itself to be.

    Attributes:
        done: The batches of this epoch that it has completed.
        limit: The batches in its epochs.
        unloaded_state: The loader's state in the checkpoint that it is resuming from, if it did
            not load it, as happens once `estimated_stepping_batches` has set up the loaders.
    """

    done: int
    limit: float
    unloaded_state: dict[str, Any] | None


def fit_progress(loader: Any) -> FitProgress | None:
    """None unless Lightning's fit loop is fetching from `loader` at this moment.

    Lightning tells a loader only the epoch's number. That is one higher than the saved one both
    when an epoch was finished and when `max_steps` broke it off and it is to go on. A plain
    module has no hook of ours, so the call stack is the only way to the loop.
    """
    frame = inspect.currentframe()
    while frame is not None:
        loop = frame.f_locals.get("self") if frame.f_code.co_name == "advance" else None
        if loop is not None and hasattr(loop, "batch_progress") and hasattr(loop, "val_loop"):
            return _progress_of(loop, loader)
        frame = frame.f_back
    return None


def _progress_of(epoch_loop: Any, loader: Any) -> FitProgress | None:
    trainer = epoch_loop.trainer
    fit_loop = trainer.fit_loop
    stateful = [
        one
        for one in fit_loop._combined_loader.flattened
        if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
    ]
    if not any(one is loader for one in stateful):
        return None
    is_resuming = fit_loop.restarting or getattr(fit_loop, "is_resuming", False)
    states = fit_loop._combined_loader_states_to_load if is_resuming else []
    state = next((state for one, state in zip(stateful, states) if one is loader), None)
    done = epoch_loop.batch_progress.current.completed
    return FitProgress(done, trainer.num_training_batches, state)
