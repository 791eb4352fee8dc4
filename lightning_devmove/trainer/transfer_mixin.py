"""The mixin that moves and casts a module's batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..batches.devices import resolve_device
from ..batches.move import make_policy, send
from ..batches.paths import Paths
from . import hyperparameters
from .adapter.batch_hooks import TRANSFER, BatchHookDispatch
from .adapter.namespaces import is_lightning_class
from .mixin_callback import MixinCallback
from .pipeline import Pipeline

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule as _Module
else:
    _Module = object


class TransferMixin(BatchHookDispatch, _Module):
    """A mixin that gives a LightningModule what `BatchTransfer` does.

    List it before LightningModule. With the callback too, each batch is handled once. In a
    `transfer_batch_to_device` of your own, `super()` is this transfer. If you override
    `on_save_checkpoint`, call `super()`.

    Attributes:
        keep_on_host: Paths that are not moved, besides the callback's.
        keep_dtype: Paths that are never narrowed, besides the callback's. If both are None, the
            usual places of labels are kept, unless tasks name all the labels.

    Example:
        >>> import lightning as L, torch
        >>> from lightning_devmove import TransferMixin
        >>> class Echo(TransferMixin, L.LightningModule):
        ...     keep_dtype = ["boxes"]
        ...     def predict_step(self, batch):
        ...         return batch["image"].dtype, batch["boxes"].dtype
        >>> rows = [{"image": torch.rand(3, 8, 8), "boxes": torch.rand(2, 4)}]
        >>> trainer = L.Trainer(accelerator="cpu", precision="bf16-true", barebones=True)
        >>> trainer.predict(Echo(), torch.utils.data.DataLoader(rows))
        [(torch.bfloat16, torch.float32)]
    """

    keep_on_host: Paths = ()
    keep_dtype: Paths | None = None
    _devmove_pipeline = None  # not annotated, or TorchScript would take it for state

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
            MixinCallback.attach(trainer)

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
        return state

    def _devmove_join(self, pipeline: Pipeline) -> None:
        pipeline.patches.set(self, "_devmove_pipeline", pipeline)
