"""The cast that a Trainer would give every floating tensor, and that we take over."""

from __future__ import annotations

from typing import Any

import torch

from .namespaces import is_a, is_users, stock_method


def stock_cast(trainer: Any) -> tuple[torch.dtype | None, bool]:
    """The dtype that inputs must get, and whether the plugin's `convert_input` casts at all."""
    plugin = trainer.precision_plugin
    convert = stock_method("convert_input", plugin)
    single, double = (
        convert(plugin, torch.zeros(1, dtype=dtype, device="cpu")).dtype
        for dtype in (torch.float32, torch.float64)
    )
    plugin_casts = single is double
    if plugin_casts and is_users("convert_input", plugin):
        raise ValueError(
            f"Labels cannot be kept from {type(plugin).__name__}'s cast, since it overrides "
            "convert_input. Move that code to on_before_batch_transfer."
        )
    if is_a(trainer.strategy, "FSDPStrategy"):
        # FSDP would cast the batch itself, even under a mixed precision, and from float64 too.
        config = trainer.strategy.mixed_precision_config
        if config is not None and config.cast_root_forward_inputs and config.param_dtype:
            return config.param_dtype, plugin_casts
    return None if single is torch.float32 else single, plugin_casts
