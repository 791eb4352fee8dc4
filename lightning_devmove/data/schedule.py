"""Which loader gives each batch of an epoch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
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

    def turns(self, quotas: Sequence[Fraction], seed: int) -> np.ndarray:
        """For each batch of an epoch, the number of its loader."""
        generator = np.random.default_rng(seed)
        # One random offset rounds every quota up or down, without bias and keeping the total.
        offset = Fraction(generator.random())
        counts = np.diff([0, *(math.floor(edge + offset) for edge in accumulate(quotas))])
        turns = np.repeat(np.arange(len(counts)), counts)
        if self.kind == "proportional":
            generator.shuffle(turns)
        elif self.kind == "round_robin":
            rounds = np.concatenate([np.arange(count) for count in counts])
            turns = turns[np.argsort(rounds, kind="stable")]
        return turns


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
