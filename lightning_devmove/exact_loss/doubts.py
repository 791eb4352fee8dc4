"""Counts that can be read, but are probably not what the loss is a mean over."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..batches.lookup import lookup
from ..batches.paths import Parts

_CAUSAL = ("ForCausalLM", "LMHeadModel")
_BY_TOKEN = (*_CAUSAL, "ForMaskedLM", "ForTokenClassification", "ForConditionalGeneration")


def doubt_of_labels(module: nn.Module, path: Parts, labels: Tensor, shift: int) -> str | None:
    if path[-1] != "labels" or labels.ndim != 2 or not (model := _token_model(module)):
        return None
    name = type(model).__name__
    if _shifts(model) and not shift:
        return f"{name}'s own loss leaves out each row's first label. If you use it, pass shift=1."
    if shift and not _shifts(model):
        return f"{name}'s own loss takes in each row's first label. If you use it, leave out shift."
    return None


def doubt_of_rows(module: nn.Module, batch: Any) -> str | None:
    labels = lookup(batch, ("labels",))
    if getattr(labels, "ndim", 0) == 2 and (model := _token_model(module)):
        shift = ", shift=1" if _shifts(model) else ""
        return (
            f"without count, the loss is taken for a mean over rows, but {type(model).__name__}'s "
            f'own is a mean over labels. If you use it, write ExactLoss("labels"{shift}).'
        )
    return None


def _token_model(module: nn.Module) -> nn.Module | None:
    """The outermost Hugging Face model whose loss is by token."""
    return next((part for part in module.modules() if _is_named(part, _BY_TOKEN)), None)


def _shifts(model: Any) -> bool:
    """A decoder cut from an encoder-decoder, such as BART's, expects inputs that are shifted."""
    if _is_named(model, ("ForConditionalGeneration",)):  # T5 does not; a vision language model does
        return not model.config.is_encoder_decoder
    return _is_named(model, _CAUSAL) and not hasattr(model.config, "decoder_layers")


def _is_named(model: nn.Module, endings: tuple[str, ...]) -> bool:
    classes = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    return any(cls.__name__.endswith(endings) for cls in classes)
