"""What master-weight training cannot do correctly, found before any step."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..batches.overflow import LARGEST, overflowing_value
from ..batches.paths import nearest
from ..trainer.adapter.namespaces import is_a
from .narrowing import Narrowing


def check_trainer(trainer: Any) -> None:
    strategy = trainer.strategy
    is_replicated = is_a(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if not is_replicated or is_a(
        strategy, "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"
    ):
        raise ValueError(
            "MasterWeightsPrecision needs a single device or DDP. Found "
            f"{type(strategy).__name__}: use that strategy's own mixed precision."
        )
    if trainer.state.fn == "fit" and not trainer.lightning_module.automatic_optimization:
        raise ValueError(
            "MasterWeightsPrecision needs automatic optimization: within training_step the model "
            "holds half copies of its weights, which have no gradients to clip or apply. Found "
            "automatic_optimization=False. Use precision='16-mixed' or 'bf16-mixed'."
        )


def check_model(model: nn.Module, narrowing: Narrowing) -> None:
    _check_kept_names(model, narrowing.keep_float32)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                "MasterWeightsPrecision needs initialized weights. Found the lazy tensor "
                f"{name!r}: run the model on one batch first."
            )
    for name, parameter in model.named_parameters():
        is_trained = parameter.requires_grad and parameter.is_floating_point()
        if is_trained and parameter.dtype is not torch.float32:
            raise not_float32_error(name, parameter)
    if narrowing.dtype is torch.float16:
        for slot, tensor in narrowing.slots(model):
            if (value := overflowing_value(tensor)) is not None:
                raise ValueError(
                    f"float16 holds magnitudes up to {LARGEST:g}. Found {value:g} in the model's "
                    f"{slot.name!r}. Rescale it, list it in keep_float32, or use "
                    "bfloat16."
                )


def check_scaled_optimizers(optimizers: Iterable[Any]) -> None:
    for optimizer in optimizers:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise ValueError(
                "Loss scaling needs an optimizer that steps without a closure. Found "
                f"{type(optimizer).__name__}. Use bfloat16, which is not scaled."
            )


def not_float32_error(name: str, parameter: Tensor) -> ValueError:
    return ValueError(
        "MasterWeightsPrecision trains the model's own parameters as the master weights, so they "
        f"must be float32. Found {parameter.dtype} for {name!r}. Leave the model in float32."
    )


def _check_kept_names(model: nn.Module, kept: Iterable[str]) -> None:
    named = chain(model.named_modules(), model.named_buffers(remove_duplicate=False))
    named = chain(named, model.named_parameters(remove_duplicate=False))
    known = [name for name, _ in named if name]
    for name in kept:
        if name not in known:
            hint = nearest((name,), [(other,) for other in known]).replace("paths", "names")
            raise ValueError(
                "keep_float32 must name the model's modules, parameters or buffers. "
                f"Found {name!r}. {hint}"
            )
