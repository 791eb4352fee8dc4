"""What to do with each tensor of a batch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from .paths import Parts, Place

OnOverflow = Literal["error", "clamp"]

HOST = "host"
EXACT = "exact"


@dataclass(frozen=True)
class Policy:
    """`dtype` is for float32 tensors (fairseq's rule), `precision` for all floating ones."""

    dtype: torch.dtype | None = None
    precision: torch.dtype | None = None
    keep_on_host: tuple[Parts, ...] = ()
    keep_dtype: tuple[Parts, ...] = ()
    on_overflow: OnOverflow = "error"

    def __post_init__(self) -> None:
        if self.on_overflow not in ("error", "clamp"):
            raise ValueError(f"on_overflow must be 'error' or 'clamp'. Found {self.on_overflow!r}.")

    @cached_property
    def casts(self) -> bool:
        return self.dtype is not None or self.precision is not None

    @cached_property
    def goes_by_path(self) -> bool:
        return bool(self.keep_on_host or (self.casts and self.keep_dtype))

    @cached_property
    def root(self) -> Place:
        on_host = [(HOST, parts) for parts in self.keep_on_host]
        return Place.root(on_host + [(EXACT, parts) for parts in self.keep_dtype])

    def dtype_for(self, current: torch.dtype, tags: frozenset[str]) -> torch.dtype:
        if not current.is_floating_point:
            return current
        wanted = self.dtype if current is torch.float32 and self.dtype else self.precision
        # Among the floating types, only a wider one holds every value of another.
        if wanted is None or (EXACT in tags and wanted.itemsize <= current.itemsize):
            return current
        return wanted


def floating_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """Check a user's `dtype`. Names such as "bfloat16" serve configuration files."""
    if dtype is None:
        return None
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if found not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"dtype must be float16, bfloat16, float32 or float64. Found {dtype!r}.")
    return found
