"""Results as pandas tables, in which no integer is rounded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import exact_array
from .table import Column, Ragged, Table

if TYPE_CHECKING:
    import pandas as pd

_MOST_EXACT_IN_A_FLOAT = 2**53


class _LongArray(np.ndarray):
    """`to_csv` writes a cell's `str`, in which NumPy puts "..." for a long array's middle."""

    def __str__(self) -> str:
        return str(self.tolist())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # what is computed from it is a plain array or number


def array_cell(array: np.ndarray) -> np.ndarray:
    """`array`, as a cell that a CSV holds whole."""
    return array.view(_LongArray) if array.size > np.get_printoptions()["threshold"] else array


def long_frame(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One below the other, with their names in a "task" column."""
    import pandas as pd

    if not frames:
        return pd.DataFrame(columns=["task", "loader", "uid"])
    # Joining makes floats of integers that meet floats, gaps or integers of the other sign.
    large = {key for frame in frames.values() for key in frame if _has_large_integers(frame[key])}
    frames = {
        name: frame.astype(dict.fromkeys(large & set(frame), object))
        for name, frame in frames.items()
    }
    joined = pd.concat(frames, names=["task"]).reset_index("task").reset_index(drop=True)
    if "uid" in large:
        joined["uid"] = exact_array(joined["uid"].tolist())
    return joined


def wide_frame(
    tables: Iterable[tuple[str, Table]], field: str | None, loaders: Sequence[str], by_uid: bool
) -> pd.DataFrame:
    """Side by side, with one line for each uid of each loader."""
    import pandas as pd

    lines = _Lines()
    columns = {name: (lines.of(name, table), _shown(name, table, field)) for name, table in tables}
    keys, order = list(lines.by_key), lines.order(by_uid)
    uids = exact_array([keys[line][1] for line in order])
    index = pd.Index(uids, name="uid")
    if len(loaders) > 1:
        names = [loaders[keys[line][0]] for line in order]
        index = pd.MultiIndex.from_arrays([names, index], names=["loader", "uid"])
    places = np.argsort(order)
    cells = {name: _spread(column, places[at], len(keys)) for name, (at, column) in columns.items()}
    return pd.DataFrame(cells, copy=False).set_axis(index)


class _Lines:
    """Numbers each pair of loader and uid, as tables bring them."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[int, Any], int] = {}
        self._rows = np.empty(0, np.int64)
        self._latest: tuple[Table, np.ndarray] | None = None

    def of(self, name: str, table: Table) -> np.ndarray:
        if self._latest is not None:  # in predict, all tables have the same rows
            latest, lines = self._latest
            if all(_same(table[key], latest[key]) for key in ("loader", "row", "uid")):
                return lines
        by_key, keys = self.by_key, zip(table["loader"].tolist(), table["uid"].tolist())
        lines = np.array([by_key.setdefault(key, len(by_key)) for key in keys], dtype=np.intp)
        is_new = lines >= len(self._rows)
        self._rows = np.concatenate([self._rows, np.empty(len(by_key) - len(self._rows), np.int64)])
        self._rows[lines[is_new]] = table["row"][is_new]
        is_shared = (np.bincount(lines)[lines] > 1) | (self._rows[lines] != table["row"])
        if is_shared.any():
            raise ValueError(
                "A wide table needs a different uid for each row. Found several rows with the uid "
                f"{table['uid'][is_shared].tolist()[0]!r}, one of them in {name!r}. Set the "
                "module's `uid` to ids that differ, or use to_pandas(), which keeps every row."
            )
        self._latest = table, lines
        return lines

    def order(self, by_uid: bool) -> list[int]:
        keys = list(self.by_key)
        if not by_uid and not (self._rows < 0).any():
            keys = [(loader, row) for (loader, _), row in zip(keys, self._rows.tolist())]
        return sorted(range(len(keys)), key=keys.__getitem__)


def _shown(name: str, table: Table, field: str | None) -> Column:
    if "values" in table:
        return table["values"]
    if field is None:
        # A probability says more than the label that is made of it, if it is one number too.
        preds = _values(table["preds"])
        is_one_each = "probs" in table and _values(table["probs"]).shape == preds.shape
        field = "probs" if is_one_each and preds.dtype.kind != "f" else "preds"
    if field not in table:
        raise ValueError(
            f"{name!r} has no {field}. Predict keeps no golds, and a RowTask or probs=False no "
            "probs. Ask for another field, or choose other tasks with names=."
        )
    return table[field]


def _spread(column: Column, lines: np.ndarray, count: int) -> Any:
    """`count` cells, which are empty but at `lines`."""
    import pandas as pd

    if isinstance(column, Ragged) or column.ndim > 1:
        # Lists, since a CSV would show a long array with "..." for its middle.
        ragged = Ragged.of(column)
        rows = np.split(ragged.values, ragged.lengths.cumsum()[:-1]) if len(ragged) else []
        column = np.fromiter((row.tolist() for row in rows), object, len(ragged))
    kind = column.dtype.kind
    cells = np.full(count, {"f": np.nan, "O": None}.get(kind, 0), column.dtype)
    cells[lines] = column
    if kind not in "biu":
        return cells
    is_empty = np.ones(count, bool)
    is_empty[lines] = False
    return (pd.arrays.BooleanArray if kind == "b" else pd.arrays.IntegerArray)(cells, is_empty)


def _values(column: Column) -> np.ndarray:
    return column.values if isinstance(column, Ragged) else column


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.dtype == other.dtype and np.array_equal(one, other)


def _has_large_integers(column: pd.Series) -> bool:
    if column.dtype.kind not in "iu" or column.empty:
        return False
    return max(int(column.max()), -int(column.min())) > _MOST_EXACT_IN_A_FLOAT
