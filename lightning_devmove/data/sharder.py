"""Drawing a DataLoader's indices from its own samplers, and dealing them out to the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler

from ..patches import Patches
from .randomness import seed_of, seeded
from .sampler_padding import drop_padding, is_plain
from .source import (
    PassPart,
    Share,
    announce_epoch,
    length_of,
    loader_error,
    samplers_of,
    splits_by_rank,
)

# Drawing in chunks keeps memory flat, and spares swapping the generators for each batch.
_ROWS_AT_ONCE, _BATCHES_AT_ONCE = 1 << 14, 1 << 8


@dataclass
class _Pass:
    """A pass over a sampler, of which `position` batches have been drawn."""

    seed: int
    position: int = 0
    units: Iterator[Any] = iter(())  # noqa: RUF009 (it is empty)
    first_units: list[Any] = field(default_factory=list)
    generator_states: list[Any] = field(default_factory=list)


class Sharder:
    """All ranks draw one order, and each takes its part.

    With a plain batch size, they share the rows of what one process would take as a single large
    batch. With a custom batch sampler, they take whole batches in turn.

    Attributes:
        units: The sampler of what is dealt out: rows or batches.
        length: As in `Source`.
        ends_in_padding: As in `Source`.
    """

    def __init__(
        self, name: Any, loader: Any, cap: int | None, share: Share, is_split_by_user: bool
    ) -> None:
        self._name, self._loader, self._cap = name, loader, cap
        self._samplers = samplers_of(loader)
        self._pass: _Pass | None = None
        self.is_split_by_user = is_split_by_user or any(map(splits_by_rank, self._samplers))
        self._rank, self._ranks = (0, 1) if self.is_split_by_user else share
        batches = loader.batch_sampler
        self._deals_rows = not self.is_split_by_user and _is_plain(batches, loader)
        self.units = loader.sampler if batches is None else batches
        self._group = self._ranks  # the units that one step takes on all ranks together
        if self._deals_rows:
            self.units, self._group = batches.sampler, batches.batch_size * self._ranks

        count = length_of(self.units, name, cap)
        self.ends_in_padding = False
        if self.is_split_by_user and count is not None:
            patches = Patches()
            self.ends_in_padding = drop_padding(loader, patches)
            count = length_of(self.units, name, cap)
            patches.undo()
        self._unit_count = (cap or 0) * self._group if count is None else count
        self.length, left_over = divmod(self._unit_count, self._group)
        if left_over and not (self._deals_rows and batches.drop_last):
            self.length += 1
            self.ends_in_padding = left_over <= self._rank

    def draw(self, part: PassPart) -> Iterator[Any]:
        """This rank's indices for each of the part's batches."""
        drawn = self._pass_at(part)
        while drawn.position < part.stop:
            start = drawn.position
            yield from self._next_chunk(drawn, part.stop)[max(part.start - start, 0) :]

    def first_batch_of(self, part: PassPart) -> Any:
        """That of the whole pass."""
        drawn = self._pass_at(part)
        return self._dealt(drawn.first_units, drawn)

    def keep_pass_of(self, earlier: Sharder) -> None:
        """So that an epoch can go on with the last one's pass, and need not draw it again."""
        if (earlier._unit_count, earlier._group) == (self._unit_count, self._group):
            self._pass = earlier._pass

    def _pass_at(self, part: PassPart) -> _Pass:
        seed = seed_of(part.key, "pass", part.number)
        if self._pass is None or self._pass.seed != seed or self._pass.position > part.start:
            self._pass = drawn = _Pass(seed)
            with self._drawing(drawn):
                for sampler in self._samplers:
                    announce_epoch(sampler, part.sampler_epoch)
                # Some batch samplers yield one list again and again, with new contents.
                units = iter(self.units) if self._deals_rows else map(_kept, self.units)
                drawn.first_units = list(islice(units, self._group))
            drawn.units = chain(drawn.first_units, units)
        return self._pass

    def _next_chunk(self, drawn: _Pass, stop: int) -> list[Any]:
        group, before = self._group, drawn.position * self._group
        units_at_once = _ROWS_AT_ONCE if self._deals_rows else _BATCHES_AT_ONCE
        steps = min(stop - drawn.position, max(units_at_once // group, 1))
        wanted = min(self._unit_count - before, steps * group)
        checks_end = before + wanted == self._unit_count and self._cap is None
        with self._drawing(drawn):
            units = list(islice(drawn.units, wanted + checks_end))
        drawn.position += steps
        if len(units) != wanted:
            raise loader_error(
                self._name,
                f"its sampler must yield as many items as its length says, {self._unit_count}. "
                f"Found {before + len(units) if len(units) < wanted else 'more'}. If the number "
                "varies, set max_batches to the least that it can be.",
            )
        return [self._dealt(units[at : at + group], drawn) for at in range(0, wanted, group)]

    def _dealt(self, units: list[Any], drawn: _Pass) -> Any:
        """This rank's part of one step. If nothing is left for it, it still has to take one."""
        own = units[self._rank :: self._ranks] or drawn.first_units[:1]
        return own if self._deals_rows or not own else own[0]

    @contextmanager
    def _drawing(self, drawn: _Pass) -> Iterator[None]:
        patches = Patches()
        try:
            with seeded(drawn.seed, self._samplers, drawn.generator_states):
                if self.is_split_by_user:
                    drop_padding(self._loader, patches)
                yield
        finally:
            patches.undo()


def _is_plain(batches: Any, loader: Any) -> bool:
    """Whether the batch sampler only cuts its sampler's rows into equal parts."""
    is_loaders_own = loader.batch_size is not None
    return is_plain(batches) or (is_loaders_own and isinstance(batches, BatchSampler))


def _kept(batch: Any) -> Any:
    return batch.copy() if type(batch) is list else batch
