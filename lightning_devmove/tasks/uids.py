"""Reading the rows' ids from a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, nearest, show
from ..batches.walk import paths_in


def read_uids(batch: Any, path: Parts, rows: int) -> list[Any]:
    uids = lookup(batch, path)
    if uids is ABSENT:
        parent = lookup(batch, path[:-1])
        siblings = [(*path[:-1], key) for key in getattr(parent, "keys", tuple)()]
        raise ValueError(
            f"The batch has no uid at {show(path)}. {nearest(path, siblings or paths_in(batch))}"
        )
    if hasattr(uids, "to_numpy"):  # pandas
        uids = uids.to_numpy()
    if isinstance(uids, (Tensor, np.ndarray)):
        _require_unrounded(uids, path)
        uids = (uids[:, 0] if uids.shape[1:] == (1,) else uids).tolist()
    if isinstance(uids, str) or not isinstance(uids, Sequence) or len(uids) != rows:
        found = f"{len(uids)} ids" if isinstance(uids, (list, tuple)) else repr(uids)
        raise ValueError(
            f"The uid at {show(path)} must hold one id for each of the {rows} rows. Found {found}. "
            "A task whose rows are others, such as nodes or boxes, takes a uid= of its own."
        )
    uids = [uid.item() if getattr(uid, "ndim", None) == 0 else uid for uid in uids]
    if float not in set(map(type, uids)):
        return uids
    _require_unrounded(np.array([uid for uid in uids if type(uid) is float]), path)
    # Beside one float, NumPy would round the integers.
    return [int(uid) if type(uid) is float and uid.is_integer() else uid for uid in uids]


def _require_unrounded(uids: Tensor | np.ndarray, path: Parts) -> None:
    """Beyond some size, floats skip integers, so different ids may already have become one."""
    values: Any = uids
    is_tensor = isinstance(uids, Tensor)
    if not (values.is_floating_point() if is_tensor else values.dtype.kind == "f"):
        return
    limit = 2 / float((torch if is_tensor else np).finfo(values.dtype).eps)
    if (abs(values) >= limit).any():
        raise ValueError(
            f"The uid at {show(path)} must hold exact ids. Found {uids.dtype}, which rounds ids "
            f"from {limit:.0f} up. Give them as integers or strings."
        )
