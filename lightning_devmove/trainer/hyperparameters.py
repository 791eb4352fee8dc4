"""Tasks and callbacks among a module's hyperparameters, in checkpoints that load weights-only.

Each is stored as its class's name and its arguments. Those may hold metrics and loss objects, so
they are saved apart, and read by a weights-only load that admits just such classes.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from pathlib import PosixPath, WindowsPath
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities import data as reductions

from ..remembered import IS_RESTORING, RemembersArguments

FORMAT_VERSION = 1
_VERSION_KEY = "lightning_devmove_format"
_REDUCTIONS = ("dim_zero_sum", "dim_zero_mean", "dim_zero_max", "dim_zero_min", "dim_zero_cat")


class FoundStored(Exception):
    """Carries a constructor's stored arguments back out of Lightning's `load_from_checkpoint`."""


def store(value: Any) -> Any:
    return _replace(value, lambda item: isinstance(item, RemembersArguments), _stored)


def holds_stored(value: Any) -> bool:
    return _replace(value, _is_stored, lambda _: None) is not value


def revive(value: Any, weights_only: bool) -> Any:
    return _replace(value, _is_stored, lambda item: _revived(item, weights_only))


def _stored(item: RemembersArguments) -> dict[str, Any]:
    arguments = io.BytesIO()
    torch.save(_replace(item._arguments, _is_array, lambda array: array.tolist()), arguments)
    return {
        _VERSION_KEY: FORMAT_VERSION,
        "class": _name(type(item)),
        "arguments": arguments.getvalue(),
    }


def _is_array(item: Any) -> bool:
    """NumPy's and pandas's, which a weights-only load refuses."""
    return hasattr(item, "tolist") and not isinstance(item, torch.Tensor)


def _is_stored(item: Any) -> bool:
    return isinstance(item, dict) and _VERSION_KEY in item


def _revived(item: dict[str, Any], weights_only: bool) -> Any:
    name = item.get("class")
    if item[_VERSION_KEY] != FORMAT_VERSION:
        raise ValueError(
            f"This release reads stored hyperparameters of format version {FORMAT_VERSION}. "
            f"Found {item[_VERSION_KEY]!r}: upgrade lightning_devmove."
        )
    classes = {_name(cls): cls for cls in _subclasses(RemembersArguments)}
    if name not in classes:
        raise ValueError(
            f"The checkpoint's hyperparameters hold a {name}. Import that class first."
        )
    admitted = [*_subclasses(Metric), MetricCollection, jit_distributed_available, range]
    admitted += [getattr(reductions, name) for name in _REDUCTIONS] + [PosixPath, WindowsPath]
    admitted += [cls for key, cls in vars(nn).items() if key.endswith("Loss")]
    # On leaving, the context would also take back what the user had admitted.
    already = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([one for one in admitted if one not in already]):
            args, kwargs = torch.load(
                io.BytesIO(item["arguments"]), "cpu", weights_only=weights_only
            )
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(
            f"A {name} in the checkpoint's hyperparameters holds a function or object that a "
            "weights-only load refuses. Pass that hyperparameter to load_from_checkpoint, or, if "
            "you trust the file, weights_only=False."
        ) from error
    token = IS_RESTORING.set(True)
    try:
        return classes[name](*args, **kwargs)
    finally:
        IS_RESTORING.reset(token)


def _replace(value: Any, is_target: Callable[[Any], bool], new: Callable[[Any], Any]) -> Any:
    """`value` itself if it holds no target."""
    if is_target(value):
        return new(value)
    if not isinstance(value, dict) and type(value) not in (list, tuple):
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    after = [_replace(item, is_target, new) for item in before]
    if all(old is item for old, item in zip(before, after)):
        return value
    return dict(zip(value, after)) if isinstance(value, dict) else type(value)(after)


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _name(cls: type) -> str:
    """Ours go by their public names, which outlast the layout of our modules."""
    package = cls.__module__.partition(".")[0]
    return f"{package if package == 'lightning_devmove' else cls.__module__}.{cls.__qualname__}"
