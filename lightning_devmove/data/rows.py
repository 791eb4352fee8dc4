"""Taking rows apart into their values by path, and putting a batch together in their shape."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batches.paths import show

# A path with every part as text, since keys, indices and attributes read alike.
Where = tuple[str, ...]
_DEEPEST = 100


class Padded(NamedTuple):
    """A padded input of a tuple or dataclass, where there is no room for a key beside it."""

    values: Tensor | None
    mask: Tensor | None


class Rows:
    """The rows' common structure.

    Attributes:
        leaves: By path, each row's value, or None where it has none.
        in_mappings: The paths that are keys of a mapping.
    """

    def __init__(self, rows: list[Any], named: Collection[Where]) -> None:
        """`named` paths are leaves whatever they hold, and whatever is above one is a container."""
        self.leaves: dict[Where, list[Any]] = {}
        self.in_mappings: set[Where] = set()
        self._named, self._count = named, len(rows)
        self._above = {where[:end] for where in named for end in range(len(where))}
        self._containers: dict[Where, tuple[Any, list[Any]]] = {}
        self._split(rows, ())

    def add_absent(self, where: Where) -> None:
        """Give a mapping the key that no row has, with None in each."""
        model, keys = self._containers.get(where[:-1], (None, []))
        if isinstance(model, Mapping) and where not in self.leaves:
            keys.append(where[-1])
            self.leaves[where] = [None] * self._count
            self.in_mappings.add(where)

    def has_attention_mask_beside(self, where: Where) -> bool:
        masks = self.leaves.get((*where[:-1], "attention_mask"), ())
        return where in self.in_mappings and any(mask is not None for mask in masks)

    def build(self, value_at: Callable[[Where], Any], where: Where = ()) -> Any:
        if where in self.leaves:
            return value_at(where)
        model, keys = self._containers[where]
        children = {key: self.build(value_at, (*where, str(key))) for key in keys}
        if isinstance(model, Mapping):
            return _mapping_like(model, _with_masks_beside(children))
        if isinstance(model, (tuple, list)):
            is_named = hasattr(model, "_fields")
            return type(model)(*children.values()) if is_named else type(model)(children.values())
        built = copy.copy(model)
        for name, child in children.items():
            object.__setattr__(built, name, child)  # the dataclass may be frozen
        return built

    def _split(self, values: list[Any], where: Where) -> None:
        if len(where) > _DEEPEST:
            raise ValueError(f"A row must nest at most {_DEEPEST} deep. Found {show(where[:5])}...")
        model = next((value for value in values if value is not None), None)
        if model is None or where in self._named or not self._is_container(model, where):
            self.leaves[where] = values
            return
        children = [{} if value is None else self._named_children(value, where) for value in values]
        for row, (value, found) in enumerate(zip(values, children)):
            is_ragged = isinstance(model, (tuple, list)) and len(found or ()) != len(model)
            if value is not None and (found is None or is_ragged):
                raise ValueError(
                    f"Every row must have the same kind of value at {show(where)}, with None for "
                    f"what is missing. Found {_describe(model)}, and {_describe(value)} in row "
                    f"{row}."
                )
        keys = list(dict.fromkeys(key for found in children for key in found or ()))
        self._containers[where] = model, keys
        for key in keys:
            if isinstance(model, Mapping):
                self.in_mappings.add((*where, str(key)))
            self._split([(found or {}).get(key) for found in children], (*where, str(key)))

    def _named_children(self, value: Any, where: Where) -> Mapping[Any, Any] | None:
        if not (isinstance(value, tuple) and hasattr(value, "_fields")):
            return _children(value)
        # A path may give a named tuple's field by name or by number.
        used = {*self._named, *self._above}
        return {
            number if (*where, str(number)) in used else name: child
            for number, (name, child) in enumerate(zip(value._fields, value))
        }

    def _is_container(self, value: Any, where: Where) -> bool:
        if isinstance(value, (tuple, list)):
            if not where or where in self._above or hasattr(value, "_fields"):
                return True
            is_flat = all(isinstance(item, (int, float, str, np.generic)) for item in value)
            return isinstance(value, tuple) and not is_flat
        is_container = _children(value) is not None
        if where in self._above and not is_container:
            raise ValueError(
                f"The value at {show(where)} has labels or inputs below it, so it must be a "
                f"mapping, tuple, list or dataclass. Found {_describe(value)}."
            )
        return is_container


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _with_masks_beside(children: dict[Any, Any]) -> dict[Any, Any]:
    result = {}
    for key, child in children.items():
        if isinstance(child, Padded):
            # A mask that the rows bring is padded like any input, and needs no mask of its own.
            result[key] = child.values
            if f"{key}_mask" not in children and not str(key).endswith("mask"):
                result[f"{key}_mask"] = child.mask
        else:
            result[key] = child
    return result


def _mapping_like(model: Mapping[Any, Any], children: dict[Any, Any]) -> Any:
    try:
        return type(model)(children)  # type: ignore[call-arg]
    except TypeError:
        return children


def _describe(value: Any) -> str:
    size = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
    return f"a {type(value).__name__}{size}"
