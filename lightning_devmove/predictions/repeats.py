"""Putting a table's rows in order, each once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .table import Ragged, Table, take_rows


def in_order(name: str, table: Table, order: str, streams: Sequence[int]) -> Table:
    """Sorted by loader, then by row or uid, and without repeats.

    Args:
        streams: The loaders that several processes read, where only a uid can show a repeat.
    """
    loaders, indices = table["loader"], table["row"]
    rows = _without_samplers_repeats(table)
    for loader in streams:
        rows = _without_replays(name, table, rows, loader)
    if order == "uid" or indices.min() < 0:
        # Loader by loader, since one's uids may be strings and another's integers.
        by_loader = np.split(rows, np.flatnonzero(np.diff(loaders[rows])) + 1)
        rows = np.concatenate([r[np.argsort(table["uid"][r], kind="stable")] for r in by_loader])
    return take_rows(table, rows)


def _without_samplers_repeats(table: Table) -> np.ndarray:
    """A repeat has the same uid too. Ranks that each load a shard number different rows alike."""
    loaders, indices = table["loader"], table["row"]
    rows = np.lexsort((indices, loaders))
    if (_is_new(rows, loaders, indices) | (indices[rows] < 0)).all():
        return rows
    uids = _first_places(table["uid"])
    rows = np.lexsort((np.where(indices < 0, 0, uids), indices, loaders))
    return rows[_is_new(rows, loaders, indices, uids) | (indices[rows] < 0)]


def _without_replays(name: str, table: Table, rows: np.ndarray, loader: int) -> np.ndarray:
    places = np.flatnonzero(table["loader"][rows] == loader)
    firsts = places[_first_places(table["uid"][rows[places]])]
    repeats, originals = places[firsts != places], firsts[firsts != places]
    for key in table.keys() - {"loader", "row", "uid"}:
        if key == "preds" and "probs" in table:
            continue  # at a tie, the last bit of a probability decides it
        one, other = (Ragged.of(table[key][rows[some]]) for some in (repeats, originals))
        if (differs := _differs(one, other)).any():
            uid = table["uid"][rows[repeats[differs]]].tolist()[0]
            raise ValueError(
                f"A stream that several ranks or workers read must give each row a uid of its own. "
                f"Found the uid {uid!r} twice in {name!r}, with different {key}. If it is one row, "
                "have each rank and worker read only its share of the stream."
            )
    return np.delete(rows, repeats)


def _differs(one: Ragged, other: Ragged) -> np.ndarray:
    """By row. Floats may differ by what another device or batch would make of the same row."""
    if (one.lengths != other.lengths).any():
        return one.lengths != other.lengths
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
