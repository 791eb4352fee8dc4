"""The mixin that moves and casts a module's batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .. import _private
from ..batches.devices import resolve_device
from ..batches.move import make_policy, send
from ..batches.paths import Paths
from ..patches import Patches
from . import hyperparameters
from .namespaces import Callback, is_lightning_class, is_users
from .pipeline import TRANSFER, Pipeline, Settings

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule as _Module
else:
    _Module = object


class MixinCallback(Callback):
    """Joins a Trainer's callbacks on a mixin's behalf, for one run."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._patches = Patches()

    def attach(self, trainer: Any) -> None:
        _private.check_lightning(trainer)
        others = [
            callback
            for callback in trainer.callbacks
            if not (isinstance(callback, MixinCallback) and callback.module is self.module)
        ]
        # First, so that every other callback sees the scores that it publishes.
        trainer.callbacks = [self, *others]
        has_no_validation = trainer.state.fn == "fit" and not _private.has_validation_data(trainer)
        if has_no_validation and not is_users("validation_step", self.module):
            # Our default step would make Lightning warn of, and the Tuner ask for, a loader.
            self._patches.set(self.module, "validation_step", None)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if pl_module is not self.module:  # it is only a part of the module being run
            self._leave(trainer)
            return
        pipeline = Pipeline.of(trainer)
        pipeline.from_mixin = vars(pl_module).setdefault("_devmove_settings", Settings())
        pipeline.patches.set(pl_module, "_devmove_pipeline", pipeline)
        pipeline.patches.on_undo(self._patches.undo)
        self.join(pipeline)

    def join(self, pipeline: Pipeline) -> None:
        pass

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave(trainer)
        Pipeline.finish(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        self._patches.undo()
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]


class TransferMixin(_private.SkipsPreparedBatches, _Module):
    """Gives a LightningModule what `BatchTransfer` does. List it before LightningModule.

    Attributes:
        keep_on_host: Paths that are not moved, besides the callback's.
        keep_dtype: Paths that are never narrowed, besides the callback's.
    """

    keep_on_host: Paths = ()
    keep_dtype: Paths = ()
    _devmove_pipeline: Pipeline | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        mixin = next(base for base in cls.__mro__ if base.__module__.startswith(__package__ or ""))
        ahead = cls.__mro__[: cls.__mro__.index(mixin)]
        if any(is_lightning_class(base) and TRANSFER in vars(base) for base in ahead):
            raise TypeError(
                f"{mixin.__name__} must come before LightningModule among the bases of "
                f"{cls.__name__}, or it does nothing. Write "
                f"`class {cls.__name__}({mixin.__name__}, LightningModule)`."
            )

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return super().on_before_batch_transfer(batch, dataloader_idx)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int = 0
    ) -> Any:
        """Move and cast `batch`. If a later base class has this hook too, it moves what is left."""
        if self._devmove_pipeline is not None:
            batch = self._devmove_pipeline.move(batch, resolve_device(device))
        else:
            policy = make_policy(None, self.keep_on_host, (), "error")
            batch = send(batch, resolve_device(device), policy)[0]
        inherited = super().transfer_batch_to_device
        if inherited.__module__.endswith("core.hooks"):
            return batch
        return inherited(batch, device, dataloader_idx)

    @property
    def trainer(self) -> Any:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        # Not `setup` or `configure_callbacks`, which users override without calling super().
        super(TransferMixin, type(self)).trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None and trainer.state.status == "running":
            self._devmove_callback().attach(trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store any tasks and callbacks among the hyperparameters as plain data."""
        super().on_save_checkpoint(checkpoint)
        if (key := self.CHECKPOINT_HYPER_PARAMS_KEY) in checkpoint:
            checkpoint[key] = hyperparameters.store(checkpoint[key])

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if stored := {k: v for k, v in kwargs.items() if hyperparameters.holds_stored(v)}:
                raise hyperparameters.FoundStored(stored)
            return super().__new__(cls)

        @classmethod
        def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
            # Lightning has no hook between reading the hyperparameters and using them.
            start = checkpoint_path.tell() if hasattr(checkpoint_path, "tell") else None
            try:
                return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
            except hyperparameters.FoundStored as found:
                (stored,) = found.args
            if start is not None:
                checkpoint_path.seek(start)
            revived = hyperparameters.revive(stored, kwargs.get("weights_only") is not False)
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs | revived)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_devmove_pipeline", None)
        if state.get("validation_step", True) is None:
            del state["validation_step"]
        return state

    def _devmove_callback(self) -> MixinCallback:
        return MixinCallback(self)
