"""A metric's value as numbers that can be logged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

_MOST_LOGGED_VALUES = 1024


class Diverged:
    """The value of a metric whose column had NaN for an output at a labelled position."""


def flatten_value(
    name: str, value: Any, classes: Sequence[str] = (), class_dims: int = 0
) -> dict[str, float]:
    """By key. Curves and large tables give none.

    Those of its first `class_dims` dimensions that are as long as `classes` go by their names.
    """
    if isinstance(value, (int, float, np.number)):
        return {name: float(value)}
    if isinstance(value, (tuple, list)) and all(map(_is_one_number, value)):
        class_dims = class_dims if isinstance(value, list) else 0  # a tuple's items differ in kind
        value = np.array([float(item) for item in value])
    if isinstance(value, dict):
        parts = [
            flatten_value(f"{name}/{k}", item, classes, class_dims) for k, item in value.items()
        ]
        return {key: number for part in parts for key, number in part.items()}
    if not isinstance(value, (Tensor, np.ndarray)) or math.prod(value.shape) > _MOST_LOGGED_VALUES:
        return {}
    numbers = value.reshape(-1).tolist()
    if len(numbers) == 1:
        return {name: float(numbers[0])}
    keys = [name]
    for dim, size in enumerate(value.shape):
        indices = classes if dim < class_dims and size == len(classes) else range(size)
        keys = [f"{key}/{index}" for key in keys for index in indices]
    return dict(zip(keys, numbers))


def is_nan(value: Any) -> bool:
    return any(map(math.isnan, flatten_value("", value).values()))


def _is_one_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number)) or getattr(value, "ndim", None) == 0
