"""Finding the value at one path."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .paths import Key, Parts, text_of
from .walk import children_of

ABSENT: Any = object()


def lookup(batch: Any, parts: Parts) -> Any:
    """The value at a path without wildcards, or `ABSENT`."""
    for part in parts:
        batch = batch[part] if type(batch) is dict and part in batch else _child(batch, part)
        if batch is ABSENT:
            break
    return batch


def visible_children(node: Any) -> dict[Any, tuple[list[Any], Any]]:
    """A node's children by the name that a path gives them, with the keys that lead there.

    The items in a wrapper's own storage stand in its place. Of two with one name, the one stored
    less deeply is the user's, and the other is the wrapper's book-keeping.
    """
    found: dict[Any, tuple[list[Any], Any]] = {}
    holders: deque[tuple[list[Any], Any]] = deque([([], node)])
    while holders:
        way, holder = holders.popleft()
        for key, child in children_of(holder):
            if type(key) is Key and key.transparent:
                holders.append(([*way, key], child))
            else:
                found.setdefault(key.names[0] if type(key) is Key else key, ([*way, key], child))
    return found


def _child(node: Any, part: Any) -> Any:
    if node is None or isinstance(node, (Tensor, str, bytes)):
        return ABSENT
    text = text_of(part)
    if isinstance(node, Mapping):
        if type(node) is dict and not text.isdecimal() and isinstance(part, str):
            return ABSENT
        for key in list(node.keys()):  # some mappings raise when asked for a key of another type
            if key == part or text_of(key) == text:
                return node[key]
    elif isinstance(node, Sequence) and text.isdecimal():
        return node[int(text)] if int(text) < len(node) else ABSENT
    value = getattr(node, text, ABSENT)
    if value is ABSENT and not isinstance(node, (Mapping, Sequence)):
        value = visible_children(node).get(part, ((), ABSENT))[1]
    return ABSENT if callable(value) and not isinstance(value, Mapping) else value
