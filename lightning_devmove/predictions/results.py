"""Collected predictions, as users see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .table import Column, Ragged, Table, in_order, join, take_rows

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = {
    "probs": "prob",
    "preds": "pred",
    "golds": "gold",
    "positions": "position",
    "values": "value",
}


@dataclass(eq=False)
class Predictions:
    """One task's rows. A field is a tensor by row, or a list of tensors if rows differ in length.

    Attributes:
        uids: Each row's id.
        loaders: The name of each row's loader.
        probs: Probabilities, or values for regression.
        preds: Predicted labels.
        golds: True labels; None in predict.
        positions: For several labels a row, the places within the row that are labelled, and so
            are kept. None otherwise, and in predict, which keeps every place.
        values: For a kept output that is no task's, its values.
    """

    uids: list[Any] = field(repr=False)
    loaders: list[str] = field(repr=False)
    probs: Any = None
    preds: Any = None
    golds: Any = None
    positions: Any = None
    values: Any = None

    def __len__(self) -> int:
        return len(self.uids)

    def to_pandas(self) -> pd.DataFrame:
        """One line for each row. Cells with several numbers hold arrays."""
        import pandas as pd

        columns = {"loader": self.loaders, "uid": self.uids}
        for name, heading in _HEADINGS.items():
            if (values := getattr(self, name)) is not None:
                columns[heading] = _cells(values)
        return pd.DataFrame(columns)


class Results(Mapping[str, Predictions]):
    """`Predictions` by task, by column (`"tox/NR-AR"`) and by kept output, read on demand."""

    def __init__(
        self,
        columns: Mapping[str, Sequence[str] | None],
        read: Callable[[str], list[Table]],
        loader_names: Sequence[str],
        order: str,
    ) -> None:
        self._columns, self._read, self._order = columns, read, order
        self._loader_names = np.array(loader_names, dtype=object)
        self._tables: dict[str, Table] = {}
        self._names: dict[str, tuple[str, int | None]] = {}
        for task, names in columns.items():
            self._names[task] = task, None
            self._names |= {f"{task}/{name}": (task, n) for n, name in enumerate(names or ())}

    def __getitem__(self, name: str) -> Predictions:
        task, column = self._names[name]
        if task not in self._tables:
            self._tables[task] = in_order(join(task, self._read(task)), self._order)
        table = self._tables[task] if column is None else _one_column(self._tables[task], column)
        fields = {name: _for_users(table[name]) for name in _HEADINGS if name in table}
        if "positions" in table and _has_one_place(table["positions"]):
            fields = {n: _for_users(table[n].values) for n in fields if n != "positions"}
        return Predictions(
            table["uid"].tolist(), self._loader_names[table["loader"]].tolist(), **fields
        )

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Results({list(self._columns)})"

    def to_pandas(self) -> pd.DataFrame:
        """One line for each row of each task, with each column as a task."""
        import pandas as pd

        names = [
            n
            for n, (task, column) in self._names.items()
            if column is not None or not self._columns[task]
        ]
        tables = {name: self[name].to_pandas() for name in names}
        if not tables:
            return pd.DataFrame(columns=["task", "loader", "uid"])
        return pd.concat(tables, names=["task"]).reset_index("task").reset_index(drop=True)


def _one_column(table: Table, column: int) -> Table:
    """The column is the last dimension of the predicted labels, before any classes."""
    table = dict(table)
    ragged = {
        name: Ragged.of(table[name])
        for name in ("probs", "preds", "golds", "mask")
        if name in table
    }
    axis = ragged["preds"].values.ndim - 1
    for name, rows in ragged.items():
        if axis == 0:
            table[name] = rows.values[column :: rows.lengths[0]]
        else:
            table[name] = Ragged(rows.values.take(column, axis), rows.lengths)
    mask = table.pop("mask", None)
    if isinstance(mask, Ragged):
        table = {n: c.where(mask.values) if isinstance(c, Ragged) else c for n, c in table.items()}
        mask = table["preds"].lengths > 0
    return table if mask is None else take_rows(table, np.flatnonzero(mask))


def _has_one_place(positions: Ragged) -> bool:
    """Whether the label was `[rows, 1]`, which means no more than `[rows]`."""
    return len(positions) > 0 and not positions.values.any()


def _for_users(column: Column) -> Any:
    column = column.squared() if isinstance(column, Ragged) else column
    values = column.values if isinstance(column, Ragged) else column
    if values.dtype.kind in "OU":
        if isinstance(column, Ragged):
            return [row.tolist() for row in np.split(values, column.lengths.cumsum()[:-1])]
        return values.tolist()
    tensor = torch.from_numpy(values.copy())
    return list(tensor.split(column.lengths.tolist())) if isinstance(column, Ragged) else tensor


def _cells(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return values.numpy() if values.ndim == 1 else list(values.numpy())
    return [row.numpy() if isinstance(row, torch.Tensor) else row for row in values]
