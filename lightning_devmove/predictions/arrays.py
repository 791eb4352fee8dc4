"""Making and joining arrays without NumPy's rounding of integers and padding of strings."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def exact_array(values: Any) -> np.ndarray:
    """A copy of a number, a string, or nested lists of them. Strings stay objects."""
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OSU":
        return values.copy()
    objects = np.array(values, dtype=object)
    kinds = set(map(type, objects.flat))
    if any(issubclass(kind, (str, bytes)) for kind in kinds):
        if any(issubclass(kind, (list, tuple)) for kind in kinds):
            raise ValueError("it mixes strings and lists")
        return objects
    array = np.array(values)
    if array.dtype.kind == "f" and kinds and all(issubclass(k, (int, np.integer)) for k in kinds):
        return _integers(objects)
    return array


def concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    arrays = [array for array in arrays if len(array)] or arrays[:1]  # `[]` is of floats
    dtypes = {array.dtype for array in arrays}
    if {dtype.kind for dtype in dtypes} == {"i", "u"} and np.result_type(*dtypes).kind == "f":
        return _integers(np.concatenate([array.astype(object) for array in arrays]))
    return np.concatenate(arrays)


def bytes_in(array: np.ndarray) -> int:
    """With the strings that it points to."""
    return array.nbytes + (sum(map(_size_of, array.flat)) if array.dtype.hasobject else 0)


def _size_of(item: Any) -> int:
    if isinstance(item, dict):
        return sys.getsizeof(item) + sum(map(_size_of, item.values()))
    if isinstance(item, (list, tuple)):
        return sys.getsizeof(item) + sum(map(_size_of, item))
    return sys.getsizeof(item) + getattr(item, "nbytes", 0)


def _integers(objects: np.ndarray) -> np.ndarray:
    """Integers that NumPy would make floats of, since some are signed and some are not."""
    if objects.max() < 2**63:
        return objects.astype(np.int64)
    return objects.astype(np.uint64) if objects.min() >= 0 else objects
