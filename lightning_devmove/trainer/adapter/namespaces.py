"""Serving `pytorch_lightning` as well as `lightning.pytorch`, without importing it."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import lightning.pytorch as pl

from ...remembered import RemembersArguments

_LIGHTNING_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_NOT_USERS = (*_LIGHTNING_PACKAGES, "lightning_devmove.")


def adopt_twin_base(cls: type, module_name: str, class_name: str) -> None:
    """Make `cls` inherit from the other package's class too, if the user has imported that."""
    twin = getattr(sys.modules.get(module_name), class_name, None)
    if twin is not None and not issubclass(cls, twin):
        cls.__bases__ = (*cls.__bases__, twin)


class Callback(RemembersArguments, pl.Callback):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        adopt_twin_base(Callback, "pytorch_lightning", "Callback")
        return super().__new__(cls, *args, **kwargs)


def is_lightning_class(cls: type) -> bool:
    return cls.__module__.startswith(_LIGHTNING_PACKAGES)


def is_a(instance: Any, *class_names: str) -> bool:
    """`isinstance` for Lightning's classes of these names, from either package."""
    return any(c.__name__ in class_names and is_lightning_class(c) for c in type(instance).__mro__)


def is_users(name: str, instance: Any) -> bool:
    """Whether anyone but Lightning and this package defines the method `name`."""
    if instance is None:
        return False
    owners = [cls for cls in type(instance).__mro__ if name in vars(cls)]
    if name in vars(instance):
        owners.append(inspect.unwrap(vars(instance)[name]))  # torch.compile wraps the steps
    return not all(str(getattr(o, "__module__", "")).startswith(_NOT_USERS) for o in owners)


def stock_method(name: str, instance: Any) -> Any:
    """The function behind a method, were it not overridden by the user."""
    stock = (cls for cls in type(instance).__mro__ if cls.__module__.startswith(_NOT_USERS))
    return next(vars(cls)[name] for cls in stock if name in vars(cls))
