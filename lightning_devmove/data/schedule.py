"""Which loader gives each batch of an epoch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

KINDS = ("proportional", "round_robin", "sequential")


@dataclass(frozen=True)
class Schedule:
    """`weights` and `caps` have one entry for each loader."""

    kind: str
    refill: bool
    weights: tuple[float, ...] | None
    temperature: float | None
    caps: tuple[int | None, ...]
    batches_per_epoch: int | None

    @classmethod
    def checked(
        cls,
        names: Sequence[Any],
        kind: str,
        refill: bool,
        weights: Mapping[Any, float] | None,
        temperature: float | None,
        max_batches: int | Mapping[Any, int] | None,
        batches_per_epoch: int | None,
    ) -> Schedule:
        if kind not in KINDS:
            raise ValueError(f"schedule must be one of {KINDS}. Found {kind!r}.")
        is_sampled = weights is not None or temperature is not None
        if weights is not None and temperature is not None:
            raise ValueError("Pass weights or a temperature. Found both.")
        if is_sampled and kind != "proportional":
            raise ValueError(
                f"weights and temperature need schedule='proportional'. Found {kind!r}."
            )
        if batches_per_epoch is not None:
            require_count("batches_per_epoch", batches_per_epoch)
            if not is_sampled:
                raise ValueError(
                    "batches_per_epoch needs weights or a temperature. Found neither; "
                    "temperature=1 samples in proportion to the loaders' lengths."
                )
        if temperature is not None and not (isinstance(temperature, Real) and temperature > 0):
            raise ValueError(f"temperature must be a number above 0. Found {temperature!r}.")
        return cls(
            kind,
            bool(refill),
            None if weights is None else _checked_weights(names, weights),
            None if temperature is None else float(temperature),
            _checked_caps(names, max_batches),
            None if batches_per_epoch is None else int(batches_per_epoch),
        )

    def quotas(self, lengths: Sequence[int]) -> list[Fraction]:
        """Each loader's batches in an average epoch. Their sum is a whole number."""
        sizes = [min(length, cap or length) for length, cap in zip(lengths, self.caps)]
        weights: Sequence[float] | None = self.weights
        if self.temperature is not None:
            weights = [(size / max(sizes)) ** (1 / self.temperature) for size in sizes]
        if weights is None:
            quotas = [Fraction(max(sizes) if self.refill else size) for size in sizes]
        else:
            # Fractions, so that a quota that is whole on paper never comes out a batch short.
            shares = [Fraction(w / max(weights)).limit_denominator(10**9) for w in weights]
            scale = (self.batches_per_epoch or sum(sizes)) / sum(shares, Fraction())
            quotas = [share * scale for share in shares]
        quotas = [min(q, Fraction(cap)) if cap else q for q, cap in zip(quotas, self.caps)]
        total = sum(quotas, Fraction())
        return [quota * math.floor(total) / total for quota in quotas]

    @property
    def breaks_off_passes(self) -> bool:
        """Whether it, and not the user's cap, decides where in a loader an epoch ends."""
        return self.refill or self.weights is not None or self.temperature is not None

    def counts(self, quotas: Sequence[Fraction], seed: int) -> list[int]:
        """Each loader's batches in one epoch."""
        return _rounded(quotas, np.random.default_rng(seed))

    def turns(self, quotas: Sequence[Fraction], seed: int) -> np.ndarray:
        """For each batch of an epoch, the number of its loader, mostly in one byte."""
        generator = np.random.default_rng(seed)
        counts = np.array(_rounded(quotas, generator))
        loaders = np.arange(len(counts), dtype=np.min_scalar_type(len(counts)))
        if self.kind == "round_robin":
            # Each time that a loader runs out, the rounds go on without it.
            ends = pairwise(np.unique([0, *counts]))
            return np.concatenate([np.tile(loaders[counts > a], b - a) for a, b in ends])
        turns = np.repeat(loaders, counts)
        if self.kind == "proportional":
            generator.shuffle(turns)
        return turns


def _rounded(quotas: Sequence[Fraction], generator: np.random.Generator) -> list[int]:
    """One random offset rounds every quota up or down, without bias and keeping the total."""
    offset = Fraction(generator.random())
    return np.diff([0, *(math.floor(edge + offset) for edge in accumulate(quotas))]).tolist()


def require_count(what: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number from {least} up. Found {value!r}.")


def require_known(what: str, found: Any, names: Sequence[Any]) -> None:
    if unknown := [name for name in found if name not in names]:
        raise ValueError(f"{what} must name loaders of {list(names)}. Found {unknown}.")


def _checked_weights(names: Sequence[Any], weights: Any) -> tuple[float, ...]:
    if not isinstance(weights, Mapping) or weights.keys() != set(names):
        raise ValueError(f"weights must be a dict with the keys {list(names)}. Found {weights!r}.")
    for name, weight in weights.items():
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise ValueError(
                f"Loader {name!r}: its weight must be finite and not negative. Found {weight!r}."
            )
    if not any(weights.values()):
        raise ValueError(f"At least one weight must be above 0. Found {weights!r}.")
    return tuple(float(weights[name]) for name in names)


def _checked_caps(names: Sequence[Any], max_batches: Any) -> tuple[int | None, ...]:
    caps = max_batches if isinstance(max_batches, Mapping) else dict.fromkeys(names, max_batches)
    require_known("max_batches", caps, names)
    for name, cap in caps.items():
        if cap is not None:
            require_count(f"Loader {name!r}: max_batches", cap)
    return tuple(None if caps.get(name) is None else int(caps[name]) for name in names)
