"""One of a mixer's loaders: what all kinds share, and the kind that can only be iterated."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from .packed_collate import packing
from .randomness import BatchSeeder, seed_of, seeded

END: Any = object()


class Share(NamedTuple):
    rank: int
    ranks: int


class LoaderEpoch(NamedTuple):
    """A loader's part of one epoch. A *pass* is once through the loader.

    Attributes:
        key: Decides all that is random.
        start: The batches that were used before the run was resumed.
        stop: The batches in all, which may take several passes.
        first_pass: The number that samplers are given as their epoch in the first pass.
        saved: What `Source.state` returned after batch `start`.
    """

    key: tuple[Any, ...]
    start: int
    stop: int
    first_pass: int
    saved: dict[str, Any]


class Source:
    """Attributes:
    length: This rank's batches in one pass.
    ends_in_padding: Whether a pass's last batch only keeps the ranks in step.
    is_split_by_user: Whether the loader comes with this rank's rows alone.
    """

    def __init__(
        self, name: Any, loader: Any, cap: int | None, share: Share, is_split_by_user: bool
    ) -> None:
        self.name, self.loader, self.cap, self.share = name, loader, cap, share
        self.is_split_by_user = is_split_by_user
        self.length, self.ends_in_padding = 0, False
        self._seeder = BatchSeeder()

    def measure(self) -> None:
        raise NotImplementedError

    def batches(self, loader_epoch: LoaderEpoch) -> Iterator[Any]:
        raise NotImplementedError

    def state(self, used: int) -> dict[str, Any]:
        """What is needed to go on after `used` batches of the running epoch, beyond that number."""
        raise NotImplementedError

    def _too_short(self, found: int) -> ValueError:
        return loader_error(
            self.name,
            f"it must give as many batches as its length or max_batches says, {self.length}. "
            f"It ended after {found}.",
        )

    def _saves_own_state(self, owner: Any) -> bool:
        """Not under several ranks, which would all be given the state of rank 0."""
        return self.share.ranks == 1 and is_stateful(self.loader) and is_stateful(owner)


class StreamSource(Source):
    """Any iterable. It is resumed from its own state if it has one, or else read again."""

    def measure(self) -> None:
        if self.share.ranks > 1 and not self.is_split_by_user:
            raise loader_error(
                self.name,
                f"to be split between {self.share.ranks} ranks it must be a DataLoader of a data "
                f"set with indices. Found a {type(self.loader).__name__} that can only be "
                "iterated. If each rank has its own rows already, name it in already_sharded.",
            )
        length = length_of(self.loader, self.name, self.cap)
        self.length = (self.cap or 0) if length is None else length

    def batches(self, loader_epoch: LoaderEpoch) -> Iterator[Any]:
        for number in range(
            loader_epoch.start // self.length, -(-loader_epoch.stop // self.length)
        ):
            before = number * self.length
            yield from self._one_pass(
                loader_epoch,
                number,
                max(loader_epoch.start - before, 0),
                min(loader_epoch.stop - before, self.length),
            )

    def state(self, used: int) -> dict[str, Any]:
        is_needed = used % self.length and self._saves_own_state(self.loader)
        return {"loader": self.loader.state_dict()} if is_needed else {}

    def _one_pass(
        self, loader_epoch: LoaderEpoch, number: int, start: int, stop: int
    ) -> Iterator[Any]:
        # Without the rank: a stream that splits itself may rely on all ranks shuffling alike.
        seed = seed_of(loader_epoch.key, number)
        samplers = samplers_of(self.loader)
        for owner in (self.loader, getattr(self.loader, "dataset", None), *samplers):
            announce_epoch(owner, loader_epoch.first_pass + number)
        is_restored = start > 0 and "loader" in loader_epoch.saved
        if is_restored:
            self.loader.load_state_dict(loader_epoch.saved["loader"])
        with seeded(seed_of(seed), [self.loader, *samplers]), packing(self.loader):
            batches = iter(self.loader)
        self._seeder.look_next()  # a stream may draw at its start alone, to shuffle
        for position in range(start if is_restored else 0, stop):
            if (batch := self._seeder.next(batches, seed + position, END)) is END:
                raise self._too_short(position)
            if position + 1 == self.length and self.cap is None:
                self._finish(batches)
            if position >= start:
                yield batch

    def _finish(self, batches: Iterator[Any]) -> None:
        if self._seeder.next(batches, 0, END) is not END:
            warnings.warn(
                f"Loader {self.name!r} has more batches than its length, {self.length}, and the "
                "rest are never used. Correct its length, or set max_batches if this is meant.",
                stacklevel=2,
            )


def loader_error(name: Any, message: str) -> ValueError:
    return ValueError(f"Loader {name!r}: {message}")


def length_of(sized: Any, name: Any, cap: int | None) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        if cap is not None:
            return None
    raise loader_error(
        name,
        "it must have a length, or max_batches to say how much of it an epoch takes. "
        f"Found a {type(sized).__name__} with neither.",
    )


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def samplers_of(loader: Any) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found: list[Any] = []
    pending = [loader]
    while pending:
        owner = pending.pop()
        for name in ("batch_sampler", "sampler"):
            sampler = getattr(owner, name, None)
            if sampler is not None and not any(sampler is known for known in (loader, *found)):
                found.append(sampler)
                pending.append(sampler)
    return found


def splits_by_rank(sampler: Any) -> bool:
    """True of DistributedSampler, and of the many samplers that are modelled on it."""
    return hasattr(sampler, "rank") and (
        hasattr(sampler, "num_replicas") or hasattr(sampler, "world_size")
    )


def announce_epoch(owner: Any, epoch: int) -> None:
    if callable(set_epoch := getattr(owner, "set_epoch", None)):
        set_epoch(epoch)
