"""Counts that can be read, but are probably not what the loss is a mean over."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from ..batches.lookup import lookup
from ..batches.paths import Parts, show

_TOTALS = re.compile(r"(n|n_|num_)(tokens|items\w*)|sample_size")
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_BY_TOKEN = (*_CAUSAL, "ForMaskedLM", "ForTokenClassification", "ForConditionalGeneration")


def doubt_of_labels(
    module: nn.Module, path: Parts, labels: Tensor, shift: int, ignore_index: float | None
) -> str | None:
    name = str(path[-1]) if path else ""
    if name.endswith("mask") and labels.dtype is not torch.bool and ignore_index != 0:
        return (
            f"{show(path)} is {labels.dtype}, so it is taken for labels and its zeros count too. "
            "If it is a mask, make it bool or pass ignore_index=0."
        )
    if _TOTALS.fullmatch(name):
        return (
            f"{show(path)} has shape {list(labels.shape)}, so its entries are counted and not "
            "added up. To add them, pass a function of the batch as count."
        )
    is_unshifted = name == "labels" and labels.ndim == 2 and not shift
    if is_unshifted and (model := _transformers_model(module, _CAUSAL)):
        return f"{model}'s own loss leaves out each row's first label. If you use it, pass shift=1."
    return None


def doubt_of_rows(module: nn.Module, batch: Any) -> str | None:
    labels = lookup(batch, ("labels",))
    if getattr(labels, "ndim", 0) == 2 and (model := _transformers_model(module, _BY_TOKEN)):
        shift = ", shift=1" if model.endswith(_CAUSAL) else ""
        return (
            f"without count, the loss is taken for a mean over rows, but {model}'s own is a mean "
            f'over labels. If you use it, write ExactLoss("labels"{shift}).'
        )
    return None


def _transformers_model(module: nn.Module, endings: tuple[str, ...]) -> str | None:
    classes = (cls for part in module.modules() for cls in type(part).__mro__)
    names = (cls.__name__ for cls in classes if cls.__module__.startswith("transformers."))
    return next((name for name in names if name.endswith(endings)), None)
