"""Objects that can be made again from the arguments they were given."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

# True while a checkpoint's objects are made again. It must open, though one be of no more use.
IS_RESTORING = ContextVar("IS_RESTORING", default=False)


class RemembersArguments:
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        made._arguments = args, kwargs
        return made
