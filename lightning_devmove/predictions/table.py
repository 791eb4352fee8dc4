"""Predictions as flat NumPy columns, which are cheap to join, reorder, send and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import bytes_in, concatenate


@dataclass
class Ragged:
    """Rows with differing numbers of values, laid end to end."""

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, column: Column) -> Ragged:
        if isinstance(column, Ragged):
            return column
        rows, length, *rest = column.shape if column.ndim > 1 else (len(column), 1)
        return cls(column.reshape(rows * length, *rest), np.full(rows, length))

    def squared(self) -> Column:
        """One array if all rows are equally long."""
        if not len(self) or (self.lengths != self.lengths[0]).any():
            return self
        return self.values.reshape(len(self), self.lengths[0], *self.values.shape[1:])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> Ragged:
        lengths = self.lengths[rows]
        shifts = (self.lengths.cumsum() - self.lengths)[rows] - (lengths.cumsum() - lengths)
        return Ragged(self.values[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], lengths)

    def where(self, keep: np.ndarray) -> Ragged:
        """Only the values marked in `keep`. Rows may become empty."""
        rows = np.repeat(np.arange(len(self)), self.lengths)
        return Ragged(self.values[keep], np.bincount(rows[keep], minlength=len(self)))


Column = np.ndarray | Ragged
# Columns of one length. Each has "loader", "uid" and "row": its place in the order, or -1.
Table = dict[str, Any]


def take_rows(table: Table, rows: np.ndarray) -> Table:
    return {name: column[rows] for name, column in table.items()}


def join(name: str, tables: Sequence[Table]) -> Table:
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError(f"{name!r} must have one layout in every batch. Found several.")
    return {key: _join_columns(name, [table[key] for table in tables]) for key in tables[0]}


def bytes_of(table: Table) -> int:
    return sum(
        bytes_in(column.values) + column.lengths.nbytes
        if isinstance(column, Ragged)
        else bytes_in(column)
        for column in table.values()
    )


def _join_columns(name: str, columns: list[Any]) -> Column:
    shape = columns[0].shape[1:] if isinstance(columns[0], np.ndarray) else None
    if all(isinstance(column, np.ndarray) and column.shape[1:] == shape for column in columns):
        return concatenate(columns)
    ragged = [Ragged.of(column) for column in columns]
    shapes = {column.values.shape[1:] for column in ragged if len(column.values)}
    if len(shapes) > 1:
        raise ValueError(
            f"The rows of {name!r} may differ in their first dimension only. "
            f"Found shapes that end in {sorted(shapes)[:2]}."
        )
    values = concatenate([column.values for column in ragged])
    return Ragged(values, np.concatenate([column.lengths for column in ragged]))
