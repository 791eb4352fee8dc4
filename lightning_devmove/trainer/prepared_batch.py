"""A host batch that is ready to be moved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..batches.paths import Parts
from ..tasks.label_counts import LabelCounts
from .adapter.batch_hooks import AlreadyHooked
from .hook_effects import Kept


@dataclass(frozen=True, eq=False)
class PreparedBatch(AlreadyHooked):
    """A batch after the user's `on_before_batch_transfer`.

    Attributes:
        index: Its place among its loader's batches.
        loader: Its loader's number.
        kept: Under accumulation, what that hook kept on `self` for it.
        padding: The paths of the parts that only keep this rank in step with the others.
        real_rows: How many of its rows are real, if a sampler's repeat follows them.
        has_lost_repeat: Whether such a repeat was cut off after collation.
        counts: Its labels' counts, if the module has tasks and is not predicting.
    """

    batch: Any
    index: int
    loader: int
    kept: Kept | None = None
    padding: tuple[Parts, ...] = ()
    real_rows: int | None = None
    has_lost_repeat: bool = False
    counts: LabelCounts | None = None
