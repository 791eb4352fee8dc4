"""Putting a table's rows in order, each once."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from .table import Ragged, Table, take_rows


def in_order(
    name: str, table: Table, order: str, streams: Sequence[int], ranks_own: Sequence[int]
) -> Table:
    """Sorted by loader, then by row or uid, and without repeats.

    Args:
        streams: The loaders that several processes read, where only a uid can show a repeat.
        ranks_own: The loaders in which an index may be another row on each rank.
    """
    loaders, indices = table["loader"], table["row"]
    rows = _without_samplers_repeats(table, ranks_own)
    for loader in streams:
        rows = _without_replays(name, table, rows, loader)
    if order == "uid" or indices.min() < 0:
        # Loader by loader, since one's uids may be strings and another's integers.
        by_loader = np.split(rows, np.flatnonzero(np.diff(loaders[rows])) + 1)
        rows = np.concatenate([r[np.argsort(table["uid"][r], kind="stable")] for r in by_loader])
    return take_rows(table, rows)


def _without_samplers_repeats(table: Table, ranks_own: Sequence[int]) -> np.ndarray:
    """A repeat has the same uid too. Ranks that each load a shard number different rows alike."""
    loaders, indices = table["loader"], table["row"]
    rows = np.lexsort((indices, loaders))
    if (_is_new(rows, loaders, indices) | (indices[rows] < 0)).all():
        return rows
    uids = _first_places(table["uid"])
    rows = np.lexsort((np.where(indices < 0, 0, uids), indices, loaders))
    is_new = _is_new(rows, loaders, indices, uids) | (indices[rows] < 0)
    originals = rows[is_new][is_new.cumsum() - 1]
    in_doubt = ~is_new & np.isin(loaders[rows], ranks_own)
    is_new[in_doubt] = _differ(table, rows[in_doubt], originals[in_doubt])
    return rows[is_new]


def _without_replays(name: str, table: Table, rows: np.ndarray, loader: int) -> np.ndarray:
    places = np.flatnonzero(table["loader"][rows] == loader)
    firsts = places[_first_places(table["uid"][rows[places]])]
    repeats, originals = places[firsts != places], firsts[firsts != places]
    differs = _differ(table, rows[repeats], rows[originals])
    if differs.any():
        warnings.warn(
            f"{name!r} has the uid {table['uid'][rows[repeats[differs]]].tolist()[0]!r} several "
            "times with different values, and keeps them all. If it is one row, have each rank and "
            "worker read only its share of the stream.",
            stacklevel=2,
        )
    return np.delete(rows, repeats[~differs])


def _differ(table: Table, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each pair of rows, whether their labels or predictions differ."""
    keys = table.keys() - {"loader", "row", "uid"}
    if "probs" in table:
        keys.discard("preds")  # at a tie, the last bit of a probability decides it
    differs = np.zeros(len(rows), dtype=bool)
    for key in keys if len(rows) else ():
        one, other = Ragged.of(table[key][rows]), Ragged.of(table[key][others])
        differs |= one.lengths != other.lengths
        as_long = np.flatnonzero(one.lengths == other.lengths)
        differs[as_long] |= _values_differ(one[as_long], other[as_long])
    return differs


def _values_differ(one: Ragged, other: Ragged) -> np.ndarray:
    """By row. Floats may differ by what another device or batch would make of the same row."""
    if one.values.dtype.kind == "f":
        differs = ~np.isclose(one.values, other.values, rtol=1e-4, atol=1e-6, equal_nan=True)
    else:
        differs = one.values != other.values
    return one.where(differs.any(axis=tuple(range(1, differs.ndim)))).lengths > 0


def _first_places(uids: np.ndarray) -> np.ndarray:
    """For each uid, where it first occurs."""
    if uids.dtype.hasobject:
        firsts: dict[object, int] = {}
        return np.array([firsts.setdefault(uid, n) for n, uid in enumerate(uids)], dtype=np.intp)
    _, places, codes = np.unique(uids, return_index=True, return_inverse=True)
    return places[codes]


def _is_new(rows: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Whether each of `rows` differs from the one before in some key."""
    differs = np.any([np.diff(key[rows]) != 0 for key in keys], axis=0)
    return np.concatenate([[True], differs])
