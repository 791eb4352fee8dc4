"""Collected predictions, as users see them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from .arrays import exact_array
from .frames import array_cell, long_frame, wide_frame
from .repeats import in_order
from .table import Column, Ragged, Table, join, take_rows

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
    """The collected rows of one task, column or kept output, as `results[name]` gives them.

    Its length is the number of rows. A field of numbers is one tensor on the host with the rows
    first, or a list of tensors if rows differ in shape. Ids and strings come as lists. A field that
    does not apply is None.

    Attributes:
        uids: Each row's id. By default it is the row's index in the data set.
        loaders: The name of each row's loader.
        probs: Probabilities, or values for regression. None for a RowTask, or with `probs=False`.
        preds: Predicted labels, or a RowTask's decoded rows.
        golds: True labels. None in predict.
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
        """Return a table with one line for each row. Cells with several numbers hold arrays."""
        import pandas as pd

        columns = {"loader": self.loaders, "uid": exact_array(self.uids)}
        for name, heading in _HEADINGS.items():
            if (values := getattr(self, name)) is not None:
                columns[heading] = _cells(values)
        return pd.DataFrame(columns)


class Results(Mapping[str, Predictions]):
    """A mapping from names to `Predictions`, as a `PredictionCollector` gives it.

    The names are those of the tasks that had rows, of their columns (`"tox/NR-AR"`) and of the kept
    outputs. Each is read on demand. The tables need pandas.
    """

    def __init__(self, manifest: Mapping[str, Any], read: Callable[[str], list[Table]]) -> None:
        """`manifest` is as in docs/predictions.md, and `read` gives one output's tables."""
        self._outputs, self._order, self._read = manifest["outputs"], manifest["order"], read
        self._loader_names = np.array(manifest["loaders"], dtype=object)
        self._streams = manifest.get("streams", ())
        # Version 1 does not say which, so a repeat is dropped there only if it is a copy.
        self._ranks_own = manifest.get("ranks_own", list(range(len(self._loader_names))))
        self._tables: dict[str, Table] = {}
        self._names: dict[str, tuple[str, int | None]] = {}
        for task, output in self._outputs.items():
            self._names[task] = task, None
            for number, column in enumerate(output["columns"] or ()):
                self._names[f"{task}/{column}"] = task, number

    def __getitem__(self, name: str) -> Predictions:
        table = self._table(name)
        fields = {field: _for_users(table[field]) for field in _HEADINGS if field in table}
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
        return f"Results({list(self._outputs)})"

    def to_pandas(self) -> pd.DataFrame:
        """Return a long table, with one line for each row of each task. Each column is a task."""
        return long_frame({name: self[name].to_pandas() for name in self._singles(self._outputs)})

    def to_wide_pandas(
        self,
        field: Literal["probs", "preds", "golds"] | None = None,
        names: str | Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """Return a wide table, with a column for each task, task's column and kept output.

        Args:
            field: What a task's cells hold. By default its `preds`, but a binary task's `probs`.
            names: The tasks, columns and kept outputs to show. By default, all.

        Returns:
            One line for each uid. The index is the uid, or with several loaders the loader and uid.
        """
        if field not in (None, "probs", "preds", "golds"):
            raise ValueError(f"field must be 'probs', 'preds', 'golds' or None. Found {field!r}.")
        names = [names] if isinstance(names, str) else names
        if unknown := [name for name in names or () if name not in self]:
            raise ValueError(f"names must be among {list(self._outputs)}. Found {unknown[0]!r}.")
        chosen = self._singles(self._outputs if names is None else names)
        by_path = {self._outputs[self._names[name][0]].get("uid"): name for name in chosen}
        if len(by_path) > 1:
            raise ValueError(
                f"A wide table needs tasks whose rows are the same things. Found "
                f"{list(by_path.values())}, which have different uids: choose some with names=."
            )
        tables = ((name, self._table(name)) for name in chosen)
        return wide_frame(tables, field, self._loader_names.tolist(), self._order == "uid")

    def _singles(self, names: Iterable[str]) -> list[str]:
        """`names`, with its columns in place of each task that has some."""
        singles = []
        for name in names:
            columns = self._outputs[name]["columns"] if name in self._outputs else None
            singles += [f"{name}/{column}" for column in columns] if columns else [name]
        return singles

    def _table(self, name: str) -> Table:
        task, column = self._names[name]
        if task not in self._tables:
            joined = join(task, self._read(task))
            self._tables[task] = in_order(task, joined, self._order, self._streams, self._ranks_own)
        table = self._tables[task] if column is None else _one_column(self._tables[task], column)
        if "positions" in table and _has_one_place(table["positions"]):
            kept = {key: rows for key, rows in table.items() if key != "positions"}
            return {
                k: rows.values if isinstance(rows, Ragged) else rows for k, rows in kept.items()
            }
        return table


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
        return values.numpy() if values.ndim == 1 else [array_cell(row) for row in values.numpy()]
    cells = (array_cell(row.numpy()) if isinstance(row, torch.Tensor) else row for row in values)
    return np.fromiter(cells, object, len(values))  # or integers beside a None would be floats
