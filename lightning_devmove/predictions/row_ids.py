"""Giving each collected row its id, and its place in the order of the results."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ..batches.paths import Parts
from ..batches.walk import tensors_in
from ..tasks.uids import read_uids
from ..trainer.ranks import Ranks
from .arrays import exact_array
from .row_indices import drawn_indices, shares_rows_with_other_ranks
from .row_moves import needs_uid
from .table import Table

_MOST_ROWS_IN_A_BATCH = 2**32


class RowIds:
    """The "loader", "row" and "uid" columns of one loader's batches."""

    def __init__(self, loader: Any, number: int, ranks: Ranks, order: str) -> None:
        self._loader, self._number, self._ranks, self._order = loader, number, ranks, order
        is_torchs = isinstance(loader, DataLoader)
        self._is_stream = not is_torchs or isinstance(loader.dataset, IterableDataset)
        self._workers = loader.num_workers if is_torchs else 0
        size = loader.batch_size if is_torchs and self._is_stream else None
        self._batch_size = None if size == 1 else size  # one item may be a ready batch
        self._is_shared = ranks.count > 1 and shares_rows_with_other_ranks(loader)
        self._batch: Any = None
        self._batch_index = 0
        self._drawn: np.ndarray | None = None
        self._rows_before = 0
        self._rows_in_batch: int | None = 0
        self._lost_count = False

    @property
    def may_replay_rows(self) -> bool:
        """Whether several processes read a stream, each of which may be reading all of it."""
        return self._is_stream and (self._ranks.count > 1 or self._workers > 1)

    def begin_batch(self, batch: Any, index: int) -> None:
        self._drawn = drawn_indices(self._loader, index)
        self._batch, self._batch_index, self._rows_in_batch = batch, index, None

    def end_batch(self, rows_of_labels: int | None) -> None:
        """A batch of which nothing was collected has taken up numbers too."""
        count = self._rows_in_batch or rows_of_labels or self._batch_size
        if count is None and (self._drawn is None or not self._drawn.ndim):
            lengths = {len(t) for t, _ in tensors_in(self._batch) if t.ndim and not t.is_nested}
            count = lengths.pop() if len(lengths) == 1 else None
            self._lost_count |= count is None
        self._rows_before += count or 0
        self._batch = None

    def of_batch(self, name: str, uid: Parts | None, count: int) -> Table:
        """For the batch's own rows, of which the output `name` has `count`."""
        self._rows_in_batch = count
        drawn = self._drawn
        has_indices = drawn is not None and drawn.ndim == 1
        if drawn is not None and has_indices and len(drawn) != count:
            if self._order != "uid":
                raise other_rows(name, len(drawn), count)
            return self._table(np.full(count, -1), self._read(uid or (), count))
        arrivals = self._rows_before + np.arange(count)
        if uid is None:
            indices = drawn if drawn is not None and has_indices else self._as_indices(arrivals)
            # Of ranks' own shards, rows of the same index differ, and no uid would show that.
            return self._table(indices if self._is_shared else self._in_turn(indices), indices)
        if drawn is None:
            rows = self._in_turn(arrivals)
        else:
            rows = drawn if has_indices else drawn * _MOST_ROWS_IN_A_BATCH + np.arange(count)
        return self._table(rows, self._read(uid, count))

    def of_parts(self, uid: Parts, count: int) -> Table:
        """For a task whose rows are not the data set's, such as nodes."""
        return self._table(np.full(count, -1), self._read(uid, count))

    def _as_indices(self, arrivals: np.ndarray) -> np.ndarray:
        """The numbers in which rows came, if those are surely their places in the data set."""
        if self.may_replay_rows:
            raise needs_uid("a stream is read by several ranks or workers")
        if not self._is_stream and self._drawn is None:
            raise needs_uid("the sampler gives no integers, or the loader has in_order=False")
        if self._is_shared or (self._drawn is not None and self._drawn != self._batch_index):
            raise needs_uid("its items are whole batches, which are shuffled or shared by ranks")
        if size := self._batch_size:
            if len(arrivals) > size or self._rows_before != self._batch_index * size:
                raise needs_uid(f"the stream's batches of {size} have lost or gained rows")
        elif self._lost_count:
            raise needs_uid("an earlier batch had no labels, and tensors of different lengths")
        return arrivals

    def _in_turn(self, numbers: np.ndarray) -> np.ndarray:
        return numbers * self._ranks.count + self._ranks.own

    def _read(self, uid: Parts, count: int) -> np.ndarray:
        uids = read_uids(self._batch, uid, count)
        if all(isinstance(one, str) for one in uids):
            return np.array(uids, dtype=object)
        if not all(isinstance(one, (int, float)) and one == one for one in uids):
            raise ValueError(f"Uids must be all strings or all integers. Found {uids[:5]}.")
        return exact_array(uids)

    def _table(self, rows: np.ndarray, uids: np.ndarray) -> Table:
        return {"loader": np.full(len(rows), self._number, np.int32), "row": rows, "uid": uids}


def other_rows(name: str, expected: int, found: int) -> ValueError:
    return ValueError(
        f"{name!r} must have one entry for each of the batch's {expected} rows. Found {found}. A "
        "task whose rows are nodes or boxes takes a uid= of its own. If the collate function "
        "drops or adds rows, set the module's `uid` and pass order='uid'."
    )
