"""Standing between a loop and its CombinedLoader, where Lightning reads the number of batches."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from lightning.fabric.utilities.data import sized_len

from ...patches import Patches
from .namespaces import is_a

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.utilities import CombinedLoader

_HAS_RUN_OUT = "devmove_rank_0_has_run_out"
_CANNOT_RESUME = (
    "This checkpoint cannot be resumed: one rank's training loader had run out by then, and "
    "Lightning gives every rank the loader state of rank 0. Resume from an earlier checkpoint, or "
    "one from the end of an epoch."
)

# A batch, its index and its loader's number.
Entry = tuple[Any, int, int]


class Pass(Protocol):
    """What the loop iterates in place of its loaders. A `length` of infinity is not known."""

    length: float

    def __next__(self) -> Entry: ...


# Gets the loaders, their entries, and how many there are of each loader that takes its own turn.
MakePass = Callable[["CombinedLoader", Iterator[Entry], list[float]], Pass]


def watch_loaders(loop: Any, patches: Patches, see: Callable[[CombinedLoader], None]) -> None:
    """Call `see` with the loop's loaders, each time that it asks the user for them."""
    source, stock = loop._data_source, loop._data_source.dataloader
    mode = "max_size_cycle" if is_a(loop, "_FitLoop") else "sequential"

    def dataloader() -> CombinedLoader:
        loaders = stock()
        if is_a(loaders, "CombinedLoader"):
            _give_back_parts(loaders)
            loaders.devmove_parts = list(loaders.flattened)
            patches.on_undo_if_alive(loaders, _give_back_parts)
        else:
            loaders = sys.modules[type(loop).__module__].CombinedLoader(loaders, mode)
        see(loaders)
        return loaders

    patches.set(source, "dataloader", dataloader)


def reroute(loaders: Any, patches: Patches, make_pass: MakePass) -> None:
    """Have each iteration of `loaders`, and their length, be those of a new `Pass`."""
    if "devmove_make_pass" in vars(loaders):
        return
    stock: Any = type(loaders)
    loaders.__class__, loaders.devmove_make_pass = _rerouted(stock), make_pass

    def undo(alive: Any) -> None:
        alive.__class__ = stock
        del alive.devmove_make_pass
        vars(alive).pop("devmove_pass", None)

    patches.on_undo_if_alive(loaders, undo)


def pass_over(loaders: CombinedLoader) -> Any:
    """The latest `Pass`, if they are rerouted."""
    return vars(loaders).get("devmove_pass")


def forget_training_loaders(trainer: Trainer) -> None:
    """`estimated_stepping_batches`, in a `setup` before ours, has set them up unwatched."""
    trainer.fit_loop._combined_loader = None


def before_training_batches(
    trainer: Trainer, patches: Patches, action: Callable[[CombinedLoader, int], None]
) -> None:
    """`action` gets the loaders, and how many of the epoch's batches came before a resume."""
    loop = trainer.fit_loop.epoch_loop
    stock = loop.on_run_start

    def on_run_start(fetcher: Any) -> None:
        stock(fetcher)
        action(fetcher.combined_loader, loop.batch_progress.current.ready)

    patches.set(loop, "on_run_start", on_run_start)


def end_training_epoch_after(trainer: Trainer, batches: int) -> None:
    """Have the loop take that batch for the epoch's last, and so step after it."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.length = batches


def refuse_states_of_other_ranks(
    trainer: Trainer, patches: Patches, has_run_out: Callable[[], bool]
) -> None:
    """Every rank resumes from rank 0's loader state, which stands still once that has run out."""
    loop = trainer.fit_loop
    save, load = loop.on_save_checkpoint, loop.on_load_checkpoint

    def on_save_checkpoint() -> dict[str, Any]:
        state = save()
        is_within_epoch = not loop.epoch_loop.batch_progress.is_last_batch
        if "combined_loader" in state and is_within_epoch and has_run_out():
            state[_HAS_RUN_OUT] = True
        return state

    def on_load_checkpoint(state: dict[str, Any]) -> None:
        if state.get(_HAS_RUN_OUT):
            raise ValueError(_CANNOT_RESUME)
        load(state)

    patches.set(loop, "on_save_checkpoint", on_save_checkpoint)
    patches.set(loop, "on_load_checkpoint", on_load_checkpoint)


def _give_back_parts(loaders: Any) -> None:
    """Lightning writes the loaders that it has set up, our copies too, into the user's object."""
    if (parts := vars(loaders).pop("devmove_parts", None)) is not None:
        loaders.flattened = parts


@functools.cache
def _rerouted(stock: Any) -> type:
    """Python looks for special methods on the class, so they cannot be patched on the instance."""

    class Rerouted(stock):
        def __iter__(self) -> Any:
            try:
                super().__iter__()
            except StopIteration as error:  # a loader cannot get as far as its state says
                raise ValueError(_CANNOT_RESUME) from error
            # Held weakly, or loaders that were replaced would live until the next collection.
            entries = iter(functools.partial(stock.__next__, weakref.proxy(self)), None)
            self.devmove_pass = self.devmove_make_pass(self, entries, _own_lengths(self))
            return self

        def __next__(self) -> Entry:
            return next(self.devmove_pass)

        def __len__(self) -> int:
            if self._iterator is None:
                return super().__len__()  # which raises
            if self.devmove_pass.length == math.inf:
                raise TypeError("The number of batches is not known.")
            return int(self.devmove_pass.length)

    Rerouted.__name__ = stock.__name__
    return Rerouted


def _own_lengths(loaders: Any) -> list[float]:
    if loaders._mode == "sequential":
        return list(loaders.limits or [math.inf] * len(loaders.flattened))
    length = sized_len(loaders._iterator)
    return [math.inf if length is None else length]
