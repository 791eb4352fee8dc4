"""Objects that can be made again from the arguments they were given."""

from __future__ import annotations

from typing import Any


class RemembersArguments:
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        made._arguments = args, kwargs
        return made
