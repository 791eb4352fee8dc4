"""How to take each type of container apart and put it together again.

A rebuilt container is allocated and filled without running its constructor or its setters, which
may take other arguments, validate, or refuse. Types are recognised by what they are made of, so
no library has to be imported to support its containers.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import inspect
from collections import ChainMap, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from .. import _private
from .paths import Key

_NATIVE = (OrderedDict, defaultdict, dict, list, tuple, deque, set, frozenset)
_OPAQUE = (Tensor, str, bytes, bytearray, memoryview, range, np.ndarray, np.generic, type)
_RECORD_MARKS = ("__attrs_attrs__", "__pydantic_fields__", "__pydantic_validator__")


class Container:
    """The children of one type's instances: their items, then their attributes."""

    def __init__(self, cls: type) -> None:
        self.cls: Any = cls
        self.native: Any = next((base for base in _NATIVE if issubclass(cls, base)), None)
        self.is_mapping = issubclass(cls, Mapping)
        self.slots = {
            name: member
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        }
        self.has_to = callable(getattr(cls, "to", None))
        self._to_can_defer = True
        # All its state is in its `__dict__`, and is reached by attribute.
        self.is_record = (
            type(self) is Container
            and cls.__dictoffset__ != 0
            and not (self.slots or self.has_to or issubclass(cls, (Mapping, Sequence, Set)))
        )
        # The nearest `__new__` that is not written in Python, and so takes no arguments.
        self._new: Any = next(b.__new__ for b in cls.__mro__ if inspect.isbuiltin(b.__new__))

    def call_to(self, node: Any, device: Any, may_defer: bool) -> Any:
        if may_defer and self._to_can_defer:
            try:
                return node.to(device, non_blocking=True)
            except TypeError:
                # Signatures cannot tell: `**kwargs` may be passed on to a part that refuses it.
                self._to_can_defer = False
        return node.to(device)

    def has_private_names(self, record: Any) -> bool:
        return " _" in " " + " ".join(record.__dict__)

    def with_attributes(self, attributes: dict[str, Any]) -> Any:
        record = self._new(self.cls)
        record.__dict__.update(attributes)
        return record

    def open(self, node: Any) -> tuple[Any, list[Any]]:
        """The object to pass to `keys` and `rebuild`, and its children."""
        if self.has_to and self.native is None and hasattr(self.cls, "__copy__"):
            node = copy.copy(node)  # its parts may point back at it, as a graph's stores do
        children = list(self._attributes(node).values())
        if self.native is not None:
            items = self.native.values(node) if self.is_mapping else self.native.__iter__(node)
            children[:0] = items
        return node, children

    def keys(self, node: Any) -> list[Any]:
        keys: list[Any] = []
        if self.native is not None and self.is_mapping:
            keys += self.native.keys(node)
        elif self.native is not None:
            keys += range(self.native.__len__(node))
            for index, name in enumerate(self._field_names()):
                keys[index] = Key((name, index))
        return keys + [self._key(*attribute) for attribute in self._attributes(node).items()]

    def rebuild(self, node: Any, children: list[Any], *, reuse: bool = False) -> Any:
        """A container like `node` that holds `children`. With `reuse`, `node` is ours to fill."""
        attributes = self._attributes(node)
        item_count = len(children) - len(attributes)
        twin = node if reuse else self._allocate(node, children[:item_count])
        for name, value in zip(attributes, children[item_count:]):
            if name in self.slots:
                self.slots[name].__set__(twin, value)
            else:
                vars(twin)[name] = value
        if self.native is not None and self.is_mapping and _own_dict(node) is node:
            object.__setattr__(twin, "__dict__", twin)
        return twin

    def _allocate(self, node: Any, items: list[Any]) -> Any:
        cls, native = self.cls, self.native
        if native is None:
            return self._new(cls)
        if hasattr(cls, "n_fields"):  # a struct sequence, such as torch.return_types.max
            return cls(items)
        if native in (tuple, frozenset):
            return native.__new__(cls, items)
        twin = native.__new__(cls)
        if native is deque:
            deque.__init__(twin, items, node.maxlen)
        elif native is OrderedDict:
            for key, value in zip(OrderedDict.keys(node), items):
                OrderedDict.__setitem__(twin, key, value)
        elif native is defaultdict:
            defaultdict.__init__(twin, node.default_factory, zip(dict.keys(node), items))
        else:
            native.__init__(twin, zip(dict.keys(node), items) if native is dict else items)
        return twin

    def _attributes(self, node: Any) -> dict[str, Any]:
        attributes = _own_dict(node)
        if attributes is node:  # the `self.__dict__ = self` idiom: these are its items
            attributes = {}
        if self.slots:
            attributes = dict(attributes)
            for name, slot in self.slots.items():
                try:
                    attributes[name] = slot.__get__(node)
                except AttributeError:
                    continue
        return attributes

    def _field_names(self) -> Sequence[str]:
        return getattr(self.cls, "_fields", None) or getattr(self.cls, "__match_args__", ())

    def _key(self, name: str, value: Any) -> Any:
        if self.native is None and isinstance(value, (Mapping, list, tuple)):
            wraps_items = issubclass(self.cls, (Mapping, Sequence))
            if isinstance(value, Mapping) and (wraps_items or name.startswith("_")):
                return Key((name, name.lstrip("_")), transparent=True)
            if wraps_items and not self.is_mapping:
                return Key((name,), transparent=True)
        return Key((name.lstrip("_"), name)) if name.startswith("_") else name


class _Chained(Container):
    def open(self, node: Any) -> tuple[Any, list[Any]]:
        node, attributes = super().open(node)
        return node, [*node.maps, *(value for value in attributes if value is not node.maps)]

    def keys(self, node: Any) -> list[Any]:
        others = [name for name in self._attributes(node) if name != "maps"]
        return [Key((), transparent=True)] * len(node.maps) + others

    def rebuild(self, node: Any, children: list[Any], *, reuse: bool = False) -> Any:
        maps, others = children[: len(node.maps)], iter(children[len(node.maps) :])
        values = [maps if name == "maps" else next(others) for name in self._attributes(node)]
        return super().rebuild(node, values, reuse=reuse)


class _ReadOnly(Container):
    def open(self, node: Any) -> tuple[Any, list[Any]]:
        return node, list(node.values())

    def keys(self, node: Any) -> list[Any]:
        return list(node)

    def rebuild(self, node: Any, children: list[Any], *, reuse: bool = False) -> Any:
        return MappingProxyType(dict(zip(node, children)))


class _Registered(Container):
    """A type that only torch's pytree knows how to open."""

    def open(self, node: Any) -> tuple[Any, list[Any]]:
        return node, _private.pytree_children(node)

    def keys(self, node: Any) -> list[Any]:
        unclaimed = dict(self._attributes(node))
        keys = []
        for index, child in enumerate(_private.pytree_children(node)):
            name = next((name for name, value in unclaimed.items() if value is child), None)
            if name is None:
                keys.append(Key((index,)))
            else:
                keys.append(Key((name.lstrip("_"), name, index)))
                del unclaimed[name]
        return keys

    def rebuild(self, node: Any, children: list[Any], *, reuse: bool = False) -> Any:
        return _private.pytree_rebuild(node, children)


def container_of(cls: type) -> Container | None:
    """None for a type that the walk does not enter."""
    return _classify(cls, False) or _classify(cls, _private.is_pytree_node(cls))


@functools.lru_cache(maxsize=1024)
def _classify(cls: type, registered: bool) -> Container | None:
    if issubclass(cls, _OPAQUE):
        return None
    if cls is MappingProxyType:
        return _ReadOnly(cls)
    if issubclass(cls, ChainMap):
        return _Chained(cls)
    if (
        issubclass(cls, (Mapping, Sequence, Set, SimpleNamespace, argparse.Namespace))
        or dataclasses.is_dataclass(cls)
        or any(hasattr(cls, mark) for mark in _RECORD_MARKS)
        or callable(getattr(cls, "to", None))
    ):
        return Container(cls)
    return _Registered(cls) if registered else None


def _own_dict(node: Any) -> Any:
    try:
        return object.__getattribute__(node, "__dict__")
    except AttributeError:
        return {}
