"""Changes to other people's objects that last for one run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        attributes = vars(target)
        if name in attributes:
            previous = attributes[name]
            self.on_undo(lambda: attributes.update({name: previous}))
        else:
            self.on_undo(lambda: attributes.pop(name, None))
        attributes[name] = value

    def on_undo(self, action: Callable[[], Any]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
