"""One of a mixer's loaders: what all kinds share, and the kind that can only be iterated."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from itertools import chain, count
from typing import Any, NamedTuple

from .packed_collate import packing
from .randomness import seed_of, seeded

END: Any = object()


class Share(NamedTuple):
    rank: int
    ranks: int


class PassPart(NamedTuple):
    """The batches from `start` to `stop` of a *pass*, which is once through a loader.

    Attributes:
        key: That of the epoch in which the pass began.
        number: Its place among the passes that began then.
        sampler_epoch: What samplers are given as their epoch.
    """

    key: tuple[Any, ...]
    number: int
    sampler_epoch: int
    start: int
    stop: int


class LoaderEpoch(NamedTuple):
    """A loader's part of one epoch.

    Attributes:
        key: Decides all that is random.
        start: The batches that were used before the run was resumed.
        stop: The batches in all, which may take several passes.
        first_pass: The `sampler_epoch` of the first pass that begins in it.
        carried: What earlier epochs have left of a pass. It comes first.
        saved: What `Source.state` returned after batch `start`.
    """

    key: tuple[Any, ...]
    start: int
    stop: int
    first_pass: int
    carried: PassPart | None
    saved: dict[str, Any]

    def parts(self, length: int, skipped: int = 0) -> Iterator[PassPart]:
        """Those of passes of that `length`, less the epoch's first `skipped` batches."""
        passes = (PassPart(self.key, n, self.first_pass + n, 0, length) for n in count())
        position = 0
        for part in chain([self.carried] if self.carried else [], passes):
            size = min(part.stop - part.start, self.stop - position)
            if not size:
                return
            if position + size > skipped:
                start = part.start + max(skipped - position, 0)
                yield part._replace(start=start, stop=part.start + size)
            position += size

    def left_over(self, length: int) -> PassPart | None:
        """What it leaves of its last pass."""
        last = next(self.parts(length, skipped=self.stop - 1), None)
        if last is None:
            return self.carried
        return last._replace(start=last.stop, stop=length) if last.stop < length else None


class Source:
    """Attributes:
    length: This rank's batches in one pass.
    ends_in_padding: Whether a pass's last batch only keeps the ranks in step.
    spans_epochs: Whether an epoch goes on with the last one's pass.
    is_split_by_user: Whether the loader comes with this rank's rows alone.
    """

    def __init__(
        self, name: Any, loader: Any, cap: int | None, share: Share, is_split_by_user: bool
    ) -> None:
        self.name, self.loader, self.cap, self.share = name, loader, cap, share
        self.is_split_by_user = is_split_by_user
        self.length, self.ends_in_padding, self.spans_epochs = 0, False, False

    def measure(self) -> None:
        raise NotImplementedError

    def batches(self, loader_epoch: LoaderEpoch) -> Iterator[Any]:
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """What is needed to go on after the latest batch, beyond its place in the epoch."""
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

    # The pass in hand stays open, so that the next epoch can go on with it.
    _open: Iterator[Any] = iter(())
    _place = (0, 0)  # its seed, and the batches that it has given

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
        saved = loader_epoch.saved.get("loader")
        for part in loader_epoch.parts(self.length, skipped=loader_epoch.start):
            # Without the rank: a stream that splits itself may rely on all ranks shuffling alike.
            seed = seed_of(part.key, part.number)
            if not part.start or self._place != (seed, part.start):
                self._begin_pass(part, seed, saved if part.start else None)
            for position in range(self._place[1], part.stop):
                with seeded(seed + position):
                    batch = next(self._open, END)
                if batch is END:
                    raise self._too_short(position)
                self._place = seed, position + 1
                if position + 1 == self.length:
                    self._finish()
                elif position + 1 == part.stop and not self.spans_epochs:
                    self._open = iter(())  # which lets its workers go
                if position >= part.start:
                    yield batch

    def state(self) -> dict[str, Any]:
        is_needed = self._place[1] % self.length and self._saves_own_state(self.loader)
        return {"loader": self.loader.state_dict()} if is_needed else {}

    def _begin_pass(self, part: PassPart, seed: int, saved: Any) -> None:
        samplers = samplers_of(self.loader)
        for owner in (self.loader, getattr(self.loader, "dataset", None), *samplers):
            announce_epoch(owner, part.sampler_epoch)
        if saved is not None:
            self.loader.load_state_dict(saved)
        with seeded(seed_of(seed), [self.loader, *samplers]), packing(self.loader):
            self._open = iter(self.loader)
        self._place = seed, 0 if saved is None else part.start

    def _finish(self) -> None:
        with seeded(0):
            has_more = self.cap is None and next(self._open, END) is not END
        self._open = iter(())
        if has_more:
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
