"""Sorting some batches' entries into a task's slices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..tasks.labels import columns_of
from ..tasks.tensors import to_host_array
from .batch_scores import Entries


class SliceEntries(NamedTuple):
    """One slice's part of some batches.

    Attributes:
        places: Its entries' places among those of all the batches.
        tallies: Each column's summed loss, divisor, labels and positions, as four rows.
    """

    name: str
    places: np.ndarray
    tallies: np.ndarray


def split_into_slices(batches: Sequence[Entries], width: int) -> Iterator[SliceEntries]:
    """The time is linear in the entries, however many values `slice_by` has."""
    sliced = [entries.slices for entries in batches if entries.slices is not None]
    row_counts = [entries.shape[0] for entries in batches]
    row_lengths = [math.prod(entries.shape[1:]) for entries in batches]
    places = [entries.places() for entries in batches]
    first_rows = np.cumsum([0, *row_counts])
    rows = np.concatenate(
        [p // max(n, 1) + first for p, n, first in zip(places, row_lengths, first_rows)]
    )
    positions = np.repeat(row_lengths, row_counts) // width
    columns = columns_of(np.concatenate(places), width)
    found = [entries.losses for entries in batches if entries.losses is not None]
    losses = to_host_array(torch.cat(found)) if found else np.zeros(0)
    divisors = np.concatenate(
        [
            np.ones(len(p)) if one.divisors is None else one.divisors
            for one, p in zip(sliced, places)
        ]
    )

    def part(name: str, index: np.ndarray, position_count: float) -> SliceEntries:
        own = columns[index]
        sums = [
            np.bincount(own, weights, width) for weights in (losses[index], divisors[index], None)
        ]
        return SliceEntries(name, index, np.array([*sums, np.full(width, position_count)]))

    for name in sliced[0].masks:
        is_in = np.concatenate([one.masks[name] for one in sliced])
        yield part(name, np.flatnonzero(is_in[rows]), positions[is_in].sum())
    if sliced[0].values is not None:
        numbers: dict[str | None, int] = {}
        texts = (text for one in sliced if one.values is not None for text in one.values)
        by_row = np.array([numbers.setdefault(text, len(numbers)) for text in texts], dtype=np.intp)
        ends = np.bincount(by_row[rows], minlength=len(numbers)).cumsum()
        indices = np.split(np.argsort(by_row[rows], kind="stable"), ends[:-1])
        for text, index, count in zip(numbers, indices, np.bincount(by_row, positions)):
            if text is not None:
                yield part(text, index, count)
