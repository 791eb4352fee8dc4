"""Hiding a batch from DDP and FSDP, whose `forward` would move, cast and rebuild it again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn


class _Hidden:
    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = args


def hiding_the_batch(redirect: Callable[..., Any]) -> Callable[..., Any]:
    def with_hidden_batch(
        wrapper: nn.Module, module: nn.Module, step: str, *args: Any, **kwargs: Any
    ) -> Any:
        def reveal(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
            handle.remove()  # the step's own calls of the module must not meet this hook
            return given[0].args

        with module.register_forward_pre_hook(reveal, prepend=True) as handle:
            return redirect(wrapper, module, step, _Hidden(args), **kwargs)

    return with_hidden_batch
