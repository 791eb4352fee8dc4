"""The row that a distributed sampler repeats to give every rank as many as the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from .._private import unstarted_copy
from ..patches import Patches

_PADDING_AT_THE_END = (
    "DistributedSampler.__iter__",
    "DistributedSamplerWrapper.__iter__",
    "StatefulDistributedSampler.__iter__",
)
_PLAIN_BATCH_SAMPLERS = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")


@dataclass(frozen=True)
class LastBatch:
    """A loader's last batch, where some rank's ends in a repeat. No rank gets more than one.

    Attributes:
        shared_rows: How many of its rows are real on every rank. One more follows them.
        has_repeat: Whether that one is a repeat on this rank.
    """

    sampler: DistributedSampler[Any]
    shared_rows: int
    has_repeat: bool


def settle_padding(loader: Any, batch_sampler: Any, patches: Patches) -> LastBatch | None:
    """Leave the repeat out where that is the only way. Otherwise return the batch that has it."""
    if not isinstance(loader, DataLoader):
        return None
    sampler = _padding_sampler(loader.sampler if batch_sampler is None else batch_sampler)
    if sampler is None:
        return None
    rows, ranks = len(sampler.dataset), sampler.num_replicas  # type: ignore[arg-type]
    if sampler.total_size <= rows:
        return None
    if batch_sampler is not None and not is_plain(batch_sampler):
        # It may put the repeat in any batch. Ranks may now differ in their number of batches.
        leave_out_repeat(sampler, patches)
        return None
    if batch_sampler is not None and batch_sampler.drop_last:
        # A step that only a repeat would fill is incomplete, so every rank drops it.
        patches.set_weakly(sampler, "drop_last", True)
        patches.set_weakly(sampler, "num_samples", rows // ranks)
        patches.set_weakly(sampler, "total_size", rows // ranks * ranks)
        return None
    batch_size = 1 if batch_sampler is None else batch_sampler.batch_size
    return LastBatch(sampler, rows // ranks % batch_size, sampler.rank >= rows % ranks)


def leave_out_repeat(sampler: DistributedSampler[Any], patches: Patches) -> None:
    rows = len(sampler.dataset)  # type: ignore[arg-type]
    patches.set_weakly(sampler, "num_samples", len(range(sampler.rank, rows, sampler.num_replicas)))
    patches.set_weakly(sampler, "total_size", rows)


def drop_padding(loader: Any, patches: Patches) -> bool:
    """Have the sampler leave out its repeat. True if that is a batch of its own, and so stays."""
    last = settle_padding(loader, getattr(loader, "batch_sampler", None), patches)
    if last is None or not last.has_repeat:
        return False
    if last.shared_rows:
        leave_out_repeat(last.sampler, patches)
    return not last.shared_rows


def with_last_row_apart(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy whose last row is a batch of its own."""
    return unstarted_copy(loader, batch_sampler=_LastBatchEdited(loader.batch_sampler, _split, 1))


def with_real_row_twice(loader: DataLoader[Any]) -> DataLoader[Any]:
    """For a last batch of one row and the repeat: a copy in which it holds that row twice."""
    return unstarted_copy(loader, batch_sampler=_LastBatchEdited(loader.batch_sampler, _twice, 0))


def is_plain(batch_sampler: Any) -> bool:
    """Whether it only cuts its sampler's rows into equal parts."""
    return (
        isinstance(batch_sampler, BatchSampler)
        and type(batch_sampler).__iter__.__module__ in _PLAIN_BATCH_SAMPLERS
    )


def _padding_sampler(outer: Any) -> DistributedSampler[Any] | None:
    """`outer`, or what it holds under any name, if that is known to put its repeat last."""
    held = [outer, getattr(outer, "sampler", None)]
    if not is_plain(outer):
        held += getattr(outer, "__dict__", {}).values()
    sampler = next((one for one in held if isinstance(one, DistributedSampler)), None)
    if sampler is None or type(sampler).__iter__.__qualname__ not in _PADDING_AT_THE_END:
        return None
    return sampler


class _LastBatchEdited:
    """A plain batch sampler, with `edit(indices)` in place of its last batch."""

    def __init__(self, plain: Any, edit: Callable[[list[int]], list[list[int]]], more: int) -> None:
        self._plain, self._edit, self._more = plain, edit, more
        self.sampler, self.batch_size, self.drop_last = plain.sampler, plain.batch_size, False

    def __len__(self) -> int:
        return len(self._plain) + self._more

    def __iter__(self) -> Iterator[list[int]]:
        count = len(self._plain)
        for number, indices in enumerate(self._plain, 1):
            yield from self._edit(indices) if number == count else [indices]


def _split(indices: list[int]) -> list[list[int]]:
    return [indices[:-1], indices[-1:]]


def _twice(indices: list[int]) -> list[list[int]]:
    return [indices[:1] * 2]
