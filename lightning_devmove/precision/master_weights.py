"""The precision plugin: a half-precision model with float32 master weights."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision
from torch import Tensor

from .. import _private
from ..batches.policy import Policy, floating_dtype
from ..batches.transfer import Transfer
from ..trainer.adapter import loops
from ..trainer.adapter.namespaces import adopt_twin_base
from ..trainer.hazard_watch import HazardWatch
from ..trainer.loaders import policy_for
from ..trainer.pipeline import Pipeline
from . import refusals
from .half_model import HalfModel
from .narrowing import Narrowing
from .scale_watch import DEFAULT_MIN_SCALE, ScaleWatch, positive_number
from .update_watch import UpdateWatch

_TWIN_PLUGINS = "pytorch_lightning.plugins"


class _EitherPrecision(Precision):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        adopt_twin_base(_EitherPrecision, _TWIN_PLUGINS, "Precision")
        return super().__new__(cls)


class MasterWeightsPrecision(_EitherPrecision):
    """A precision plugin that runs every step in half precision, with float32 master weights.

    The model's own parameters are the master weights. Within a step, half copies take their
    place, and buffers keep their digits. float16 has a dynamic loss scale: a step that overflows
    is skipped, and a scale that collapses raises FloatingPointError. bfloat16 is not scaled. Leave
    the model in float32, and give the Trainer no `precision`.

    Args:
        dtype: `torch.float16`, `torch.bfloat16`, or the name of either.
        init_scale: The first loss scale.
        growth_interval: After this many steps in a row without an overflow, the scale doubles.
        min_scale: The run stops when the scale falls under this.
        keep_float32: Dotted names of modules, parameters and buffers that are never narrowed.

    Attributes:
        scaler: torch's GradScaler, or None for bfloat16.

    Example:
        >>> import lightning as L
        >>> from lightning.pytorch.demos import BoringModel
        >>> from lightning_devmove import MasterWeightsPrecision
        >>> class Net(BoringModel):
        ...     def training_step(self, batch, batch_idx):
        ...         print(batch.dtype, self.layer.weight.dtype)
        ...         return self(batch).float().square().mean()
        >>> model, options = Net(), {"accelerator": "cpu", "max_steps": 1, "barebones": True}
        >>> L.Trainer(plugins=[MasterWeightsPrecision("bfloat16")], **options).fit(model)
        torch.bfloat16 torch.bfloat16
        >>> model.layer.weight.dtype
        torch.float32
    """

    def __init__(
        self,
        dtype: torch.dtype | str = "float16",
        init_scale: float = 128.0,
        growth_interval: int = 256,
        min_scale: float = DEFAULT_MIN_SCALE,
        keep_float32: str | Sequence[str] = (),
    ) -> None:
        self.dtype = _half_dtype(dtype)
        self.precision = "16-true" if self.dtype is torch.float16 else "bf16-true"
        self._init_scale = positive_number("init_scale", init_scale)
        self._min_scale = positive_number("min_scale", min_scale)
        if init_scale < min_scale:
            raise ValueError(
                f"init_scale must be at least min_scale, {min_scale!r}. Found {init_scale!r}."
            )
        if type(growth_interval) is not int or growth_interval < 1:
            raise ValueError(
                f"growth_interval must be a whole number from 1 up. Found {growth_interval!r}."
            )
        self._narrowing = Narrowing(self.dtype, _names(keep_float32))
        self._policy = Policy(precision=self.dtype, guesses_labels=True)
        self.watch = ScaleWatch(self._min_scale)
        self.scaler: torch.amp.GradScaler | None = None
        if self.dtype is torch.float16:
            self.scaler = torch.amp.GradScaler("cpu", init_scale, growth_interval=growth_interval)
            self.watch.reset_to(self.scaler)
        self._module: Any = None
        self._fitted_module: Any = None
        self._is_narrowed = False
        self._updates = UpdateWatch()
        self._hazards = HazardWatch(set(), reports_stuck_tensors=False, guesses_labels=True)
        self._for_backward: HalfModel | None = None

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps have overflowed. During a CUDA run it is one step behind."""
        return self.watch.skipped_steps

    # Setting up.

    def convert_module(self, module: Any) -> Any:
        trainer = module.trainer
        refusals.check_trainer(trainer)
        refusals.check_model(module, self._narrowing)
        self._module = module
        if trainer.state.fn == "fit":
            self._updates = UpdateWatch()
            self._fitted_module = module
        self._renew_scaler(trainer.strategy.root_device.type)
        return module

    def connect(self, model: Any, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        if self.scaler is not None:
            refusals.check_scaled_optimizers(optimizers)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        fitted = self._fitted_module
        if fitted is not None and self._module is not None and fitted.trainer.state.fn != "fit":
            self._module = fitted  # a callback of the fit has run a test, and the fit goes on
            return
        self._module = self._fitted_module = self._for_backward = None
        self._renew_scaler("cpu")
        if self.scaler is not None and self.watch.has_collapsed:
            # At so small a scale, the gradients of the next run would all underflow.
            self.scaler.load_state_dict({**self.scaler.state_dict(), "scale": self._init_scale})
            self.watch.reset_to(self.scaler)
        self.watch.min_scale = self._min_scale

    def _renew_scaler(self, device_type: str) -> None:
        """A GradScaler stays on its first device, and is unusable after an error in mid-step."""
        if self.scaler is not None:
            state, self.scaler = self.scaler.state_dict(), torch.amp.GradScaler(device_type)
            self.scaler.load_state_dict(state)
            self.watch.reset_to(self.scaler)

    # The forward pass.

    def convert_input(self, data: Any) -> Any:
        trainer = None if self._module is None else self._module.trainer
        policy = policy_for(data, self._policy, trainer).for_batch(data)
        if trainer is not None and self._hazards.is_due(is_loaders_first=False):
            self._hazards.look_at(data, policy, needs_labels=not trainer.predicting)
        return Transfer(None, policy).run(data)[0]

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        self._for_backward = None
        with self._half_model() as half, self._updates.watching(half):
            yield
        self._updates.note_step(half)
        self._for_backward = half

    def val_step_context(self) -> Any:
        return self._half_model()

    test_step_context = predict_step_context = val_step_context

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Run the half model outside a step, as in a hook. Its arguments are cast for it."""
        if self._module is None:
            yield
            return
        pipeline = Pipeline.find(self._module.trainer)
        policy = self._policy if pipeline is None else pipeline.policy

        def cast(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # One at a time, so that the paths of a batch start at the batch.
            *cast_args, cast_kwargs = (Transfer(None, policy).run(x)[0] for x in (*args, kwargs))
            return tuple(cast_args), cast_kwargs

        with self._module.register_forward_pre_hook(cast, with_kwargs=True), self._half_model():
            yield

    @contextmanager
    def _half_model(self) -> Iterator[HalfModel | None]:
        if self._is_narrowed or self._module is None:
            yield None
            return
        half = HalfModel(self._module, self._narrowing)
        with self._narrowed(half.in_forward()):
            yield half

    @contextmanager
    def _narrowed(self, context: AbstractContextManager[None]) -> Iterator[None]:
        self._is_narrowed = True
        try:
            with context:
                yield
        finally:
            self._is_narrowed = False

    # The backward pass and the update.

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        if self.scaler is not None:
            self.watch.note_backward(module.trainer, tensor)
            tensor = self.scaler.scale(tensor)
        return super().pre_backward(tensor, module)

    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Activation checkpointing runs parts of the forward pass again.
        half, self._for_backward = self._for_backward, None
        with nullcontext() if half is None else self._narrowed(half.in_place()):
            super().backward(tensor, model, optimizer, *args, **kwargs)
        self._updates.refuse_lost_updates()

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        plain = _plain_precision(model)
        if self.scaler is None:
            return plain.optimizer_step(optimizer, model=model, closure=closure, **kwargs)
        loss = closure()
        if all(parameter.grad is None for parameter in self.main_params(optimizer)):
            # GradScaler refuses a step that has nothing to check.
            return plain.optimizer_step(optimizer, model=model, closure=lambda: loss, **kwargs)
        self.scaler.unscale_(optimizer)
        if model.trainer.world_size > 1:
            # Gradients that DDP ignores, or that a hook has changed, differ between ranks.
            for flag in _private.overflow_flags(self.scaler, optimizer):
                dist.all_reduce(flag, dist.ReduceOp.MAX)
        loops.call_hooks_and_clip(plain, model, optimizer)
        self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        self.watch.note_step(model.trainer, self.scaler)
        return loss

    # Checkpoints. The master weights are the model's own state_dict.

    def state_dict(self) -> dict[str, Any]:
        if self.scaler is None:
            return {}
        return {**self.watch.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None:
            self.watch.load_state_dict(state_dict)
            self.scaler.load_state_dict(state_dict["scaler"])
            self.watch.reset_to(self.scaler)


def _plain_precision(module: Any) -> Any:
    """Each package's plugin silently skips clipping for the other package's modules."""
    if isinstance(module, pl.LightningModule):
        return Precision()
    return sys.modules[_TWIN_PLUGINS].Precision()


def _half_dtype(dtype: torch.dtype | str) -> torch.dtype:
    try:
        found = floating_dtype(dtype)
    except ValueError:
        found = None
    if found is None or found.itemsize != 2:
        raise ValueError(f"dtype must be float16 or bfloat16. Found {dtype!r}.")
    return found


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    found = (names,) if isinstance(names, str) else names
    if not isinstance(found, (tuple, list)) or not all(isinstance(name, str) for name in found):
        raise ValueError(f"keep_float32 must be a name or a list of names. Found {names!r}.")
    return tuple(found)
