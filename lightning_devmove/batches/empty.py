"""Telling a batch that holds no row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

_DEEPEST_EMPTY = 8


def is_empty(batch: Any, depth: int = 0) -> bool:
    """Whether it is None, or holds only containers and arrays without rows."""
    if isinstance(batch, (Tensor, np.ndarray)):
        return not getattr(batch, "is_nested", False) and batch.shape[:1] == (0,)
    if isinstance(batch, (Mapping, list, tuple)) and depth < _DEEPEST_EMPTY:
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            if not is_empty(part, depth + 1):
                return False
        return True
    return batch is None
