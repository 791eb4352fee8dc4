"""Giving each collected row its id, and its place in the order of the results."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ..batches.paths import Parts
from ..batches.walk import tensors_in
from ..tasks.uids import read_uids
from ..trainer.ranks import Meeting, Ranks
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
        self._is_wrapper = not is_torchs and any(
            isinstance(value, DataLoader) for value in getattr(loader, "__dict__", {}).values()
        )
        is_sampled_by_ranks = (
            self._is_shared and not self._is_stream and hasattr(loader.dataset, "__len__")
        )
        self._was_drawn = np.zeros(len(loader.dataset) if is_sampled_by_ranks else 0, bool)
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

    @property
    def is_ranks_own(self) -> bool:
        """Whether each rank has a data set of its own, which may be a shard or all of the rows."""
        return self._ranks.count > 1 and not self._is_stream and not self._is_shared

    def require_every_row(self, name: str) -> None:
        """Ranks whose samplers shuffle differently draw some rows twice, and others never."""
        if not self._was_drawn.size:
            return
        by_rank = self._ranks.gather(Meeting.PREDICTIONS, np.packbits(self._was_drawn))

        def count() -> tuple[int, int]:
            each = sum(int(np.unpackbits(bits).sum()) for bits in by_rank or ())
            return each, int(np.unpackbits(np.bitwise_or.reduce(by_rank or ())).sum())

        drawn, different = self._ranks.from_rank(Meeting.PREDICTIONS, 0, count)
        if drawn - different >= self._ranks.count and different < len(self._was_drawn):
            raise RuntimeError(
                f"The ranks drew only {different} different rows of loader {name!r}, and "
                f"{drawn - different} twice, so its predictions and scores lack rows. Their "
                "samplers shuffle differently: call seed_everything, or do not shuffle."
            )

    def begin_batch(self, batch: Any, index: int, has_lost_last_row: bool) -> None:
        drawn = drawn_indices(self._loader, index)
        self._drawn = drawn = drawn[:-1] if has_lost_last_row and drawn is not None else drawn
        if drawn is not None and self._was_drawn.size:
            self._was_drawn[drawn[(drawn >= 0) & (drawn < len(self._was_drawn))]] = True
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
        drawn, arrivals = self._drawn, self._rows_before + np.arange(count)
        indices = drawn if drawn is not None and drawn.ndim == 1 else None
        if indices is not None and len(indices) != count:
            if uid is None or self._order != "uid":
                raise other_rows(name, len(indices), count)
            return self.of_own_rows(uid, count)
        if uid is None:
            indices = self._as_indices(arrivals) if indices is None else indices
            # Of ranks' own shards, rows of the same index differ, and no uid would show that.
            return self._table(indices if self._is_shared else self._in_turn(indices), indices)
        if indices is not None:
            rows = indices
        elif drawn is not None:  # the index of a ready batch
            rows = drawn * _MOST_ROWS_IN_A_BATCH + np.arange(count)
        else:
            rows = self._in_turn(arrivals)
        return self._table(rows, self._read(uid, count))

    def of_own_rows(self, uid: Parts, count: int) -> Table:
        """For a task whose rows are not the data set's, such as nodes."""
        return self._table(np.full(count, -1), self._read(uid, count))

    def _as_indices(self, arrivals: np.ndarray) -> np.ndarray:
        """The numbers in which rows came, if those are surely their places in the data set."""
        if self.may_replay_rows:
            raise needs_uid("a stream is read by several ranks or workers")
        if self._is_wrapper:
            raise needs_uid("a loader wraps a DataLoader, and so hides its sampler")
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
        "drops or adds rows, set the module's `uid` and pass order='uid'. If the data set's "
        "items are whole batches, pass batch_size=None."
    )
