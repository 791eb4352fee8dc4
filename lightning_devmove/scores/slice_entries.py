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
    rows = _row_of_each_entry(places, row_counts, row_lengths)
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
        values = [value for one in sliced if one.values is not None for value in one.values]
        number_of = {value: number for number, value in enumerate(dict.fromkeys(values))}
        by_row = np.array([number_of[value] for value in values], dtype=np.intp)
        by_entry = by_row[rows]
        ends = np.bincount(by_entry, minlength=len(number_of)).cumsum()
        indices = np.split(np.argsort(by_entry, kind="stable"), ends[:-1])
        for text, index, count in zip(number_of, indices, np.bincount(by_row, positions)):
            if text is not None:
                yield part(text, index, count)


def _row_of_each_entry(
    places: list[np.ndarray], row_counts: list[int], row_lengths: list[int]
) -> np.ndarray:
    """Each argument has an item for each batch. Rows are numbered on from batch to batch."""
    rows, first_row = [], 0
    for own_places, row_count, row_length in zip(places, row_counts, row_lengths):
        rows.append(first_row + own_places // max(row_length, 1))
        first_row += row_count
    return np.concatenate(rows)
