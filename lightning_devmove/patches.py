"""Changes to other people's objects that last for one run."""

from __future__ import annotations

import weakref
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

    def set_weakly(self, target: Any, name: str, value: Any) -> None:
        """For an attribute that `target` has already. This does not keep it alive."""
        previous = getattr(target, name)
        self.on_undo_if_alive(target, lambda alive: setattr(alive, name, previous))
        setattr(target, name, value)

    def call_before(self, target: Any, name: str, action: Callable[[], Any]) -> None:
        stock = getattr(target, name)

        def preceded(*args: Any, **kwargs: Any) -> Any:
            action()
            return stock(*args, **kwargs)

        self.set(target, name, preceded)

    def call_after(self, target: Any, name: str, action: Callable[[], Any]) -> None:
        stock = getattr(target, name)

        def followed(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            action()
            return result

        self.set(target, name, followed)

    def on_undo_if_alive(self, target: Any, action: Callable[[Any], Any]) -> None:
        """For loaders and their parts, which a Trainer may replace in each epoch."""
        held = weakref.ref(target)
        self.on_undo(lambda: None if (alive := held()) is None else action(alive))

    def on_undo(self, action: Callable[[], Any]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
