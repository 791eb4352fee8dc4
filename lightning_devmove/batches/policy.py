"""What to do with each tensor of a batch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from .lookup import lookup
from .paths import AnyCase, Parts, Place, is_below

OnOverflow = Literal["error", "clamp"]

HOST = "host"
EXACT = "exact"
LABEL_NAMES = ("label", "labels", "target", "targets", "y")


@dataclass(frozen=True)
class Policy:
    """`dtype` is for float32 tensors (fairseq's rule), `precision` for all floating ones.

    Attributes:
        guesses_labels: Whether the usual places of labels are kept, since none has been named.
    """

    dtype: torch.dtype | None = None
    precision: torch.dtype | None = None
    keep_on_host: tuple[Parts, ...] = ()
    keep_dtype: tuple[Parts, ...] = ()
    on_overflow: OnOverflow = "error"
    guesses_labels: bool = False

    def __post_init__(self) -> None:
        if self.on_overflow not in ("error", "clamp"):
            raise ValueError(f"on_overflow must be 'error' or 'clamp'. Found {self.on_overflow!r}.")

    @cached_property
    def casts(self) -> bool:
        return self.dtype is not None or self.precision is not None

    @cached_property
    def makes_half(self) -> bool:
        return any(dtype and dtype.itemsize == 2 for dtype in (self.dtype, self.precision))

    @cached_property
    def goes_by_path(self) -> bool:
        return bool(self.keep_on_host or (self.casts and self.keep_dtype))

    @cached_property
    def root(self) -> Place:
        on_host = [(HOST, parts) for parts in self.keep_on_host]
        return Place.root(on_host + [(EXACT, parts) for parts in self.keep_dtype])

    def for_batch(self, batch: Any, loader_parts: tuple[Parts, ...] = ((),)) -> Policy:
        """With the guess made. `loader_parts` are where single loaders' batches lie in `batch`."""
        if not (self.guesses_labels and self.casts):
            return self
        pairs = tuple([part for part in loader_parts if _is_pair(lookup(batch, part))])
        if pairs not in self._guessed:
            named = [("**", AnyCase(name)) for name in LABEL_NAMES]
            seconds = [(*pair, 1) for pair in pairs]
            # Where a task has found its label within a second item, the rest may be inputs.
            unnamed = [s for s in seconds if not any(is_below(p, [s]) for p in self.keep_dtype)]
            paths = (*self.keep_dtype, *named, *unnamed)
            self._guessed[pairs] = replace(self, keep_dtype=paths, guesses_labels=False)
        return self._guessed[pairs]

    @cached_property
    def _guessed(self) -> dict[tuple[Parts, ...], Policy]:
        return {}

    def dtype_for(self, current: torch.dtype, tags: frozenset[str]) -> torch.dtype:
        if not current.is_floating_point:
            return current
        is_double_to_narrow = current is torch.float64 and self.dtype is torch.float32
        takes_dtype = self.dtype is not None and (current is torch.float32 or is_double_to_narrow)
        wanted = self.dtype if takes_dtype else self.precision
        # Among the floating types, only a wider one holds every value of another.
        if wanted is None or (EXACT in tags and wanted.itemsize <= current.itemsize):
            return current
        return wanted


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) == 2


def floating_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """Check a user's `dtype`. Names such as "bfloat16" serve configuration files."""
    if dtype is None:
        return None
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if found not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"dtype must be float16, bfloat16, float32 or float64. Found {dtype!r}.")
    return found
