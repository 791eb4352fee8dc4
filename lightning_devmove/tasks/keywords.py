"""Which keywords a user's loss, `decode` or metric asks for."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

from torch import nn
from torchmetrics import Metric


def keywords_of(reader: Any, positional: int = 2) -> set[str]:
    """The parameters, after the `positional` ones, of a function, a `forward` or an `update`."""
    if isinstance(reader, Metric):  # a wrapper passes its keywords on
        functions: list[Any] = [
            part.update for part in reader.modules() if isinstance(part, Metric)
        ]
    else:
        functions = [reader.forward if isinstance(reader, nn.Module) else reader]
    names: set[str] = set()
    for function in filter(callable, functions):
        with suppress(ValueError):  # a function written in C has no signature
            parameters = list(inspect.signature(function).parameters.values())
            names.update(p.name for p in parameters[positional:])
            names.update(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    return names
