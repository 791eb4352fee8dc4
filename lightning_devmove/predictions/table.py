"""Predictions as flat NumPy columns, which are cheap to join, reorder, send and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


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

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.lengths.nbytes

    def where(self, keep: np.ndarray) -> Ragged:
        """Only the values marked in `keep`. Rows may become empty."""
        rows = np.repeat(np.arange(len(self)), self.lengths)
        return Ragged(self.values[keep], np.bincount(rows[keep], minlength=len(self)))


Column = np.ndarray | Ragged
# Columns of one length. Each has "loader", "uid" and "row": the data set's index, or -1.
Table = dict[str, Any]


def take_rows(table: Table, rows: np.ndarray) -> Table:
    return {name: column[rows] for name, column in table.items()}


def join(name: str, tables: Sequence[Table]) -> Table:
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError(f"{name!r} must have one layout in every batch. Found several.")
    return {key: _join_columns(name, [table[key] for table in tables]) for key in tables[0]}


def in_order(table: Table, order: str) -> Table:
    """Sorted by loader, then by row or uid, and without the rows that a sampler repeated.

    A repeat has the same uid too. Ranks that each load a shard number different rows alike.
    """
    loaders, indices = table["loader"], table["row"]
    rows = np.lexsort((indices, loaders))
    is_new = _is_new(rows, loaders, indices) | (indices[rows] < 0)
    if not is_new.all():
        uids = np.unique(table["uid"], return_inverse=True)[1]
        rows = np.lexsort((np.where(indices < 0, 0, uids), indices, loaders))
        rows = rows[_is_new(rows, loaders, indices, uids) | (indices[rows] < 0)]
    if order == "uid" or indices.min() < 0:
        rows = rows[np.argsort(table["uid"][rows], kind="stable")]
        rows = rows[np.argsort(loaders[rows], kind="stable")]
    return take_rows(table, rows)


def _is_new(rows: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Whether each of `rows` differs from the one before in some key."""
    differs = np.any([np.diff(key[rows]) != 0 for key in keys], axis=0)
    return np.concatenate([[True], differs])


def _join_columns(name: str, columns: list[Any]) -> Column:
    if all(isinstance(c, np.ndarray) and c.shape[1:] == columns[0].shape[1:] for c in columns):
        return np.concatenate(columns)
    ragged = [Ragged.of(column) for column in columns]
    shapes = {column.values.shape[1:] for column in ragged}
    if len(shapes) > 1:
        raise ValueError(
            f"The rows of {name!r} may differ in their first dimension only. "
            f"Found shapes that end in {sorted(shapes)[:2]}."
        )
    values = np.concatenate([column.values for column in ragged])
    return Ragged(values, np.concatenate([column.lengths for column in ragged]))
