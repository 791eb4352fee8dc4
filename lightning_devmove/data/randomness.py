"""Making what a loader draws at random depend on the mixer's seed, and on nothing before it."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_GLOBAL = (torch.default_generator, random, np.random)
_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_spares: list[np.random.MT19937] = []


def seed_of(*key: Any) -> int:
    """The same in every process, which `hash` is not."""
    return int.from_bytes(hashlib.blake2s(repr(key).encode(), digest_size=4).digest(), "big")


@contextmanager
def seeded(
    seed: int, owners: Iterable[Any] = (), kept_states: list[Any] | None = None
) -> Iterator[None]:
    """Seed the global generators and those that `owners` hold, and put them all back after.

    With a list in `kept_states`, a later call goes on drawing where this one has left off.
    """
    held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    generators = [*_GLOBAL, *(value for value in held if isinstance(value, _KINDS))]
    users_states = [_set_aside(generator) for generator in generators]
    try:
        if kept_states:
            for generator, state in kept_states:
                _restore(generator, state)
        else:
            for number, generator in enumerate(generators):
                _seed(generator, seed, number)
        yield
    finally:
        if kept_states is not None:
            kept_states[:] = [(generator, _set_aside(generator)) for generator in generators]
        for generator, state in zip(generators, users_states):
            _restore(generator, state)


class SeededIndices:
    """Unpickles as `indices`, and in doing so seeds the worker that is about to load them.

    A worker's generators would otherwise depend on all the batches that it loaded before. Wrapping
    the data set instead would hide it from a `worker_init_fn`.
    """

    def __init__(self, indices: Any, seed: int) -> None:
        self.indices, self.seed = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self.indices, self.seed)


def _seed_worker(indices: Any, seed: int) -> Any:
    if get_worker_info() is not None:
        for number, generator in enumerate(_GLOBAL):
            _seed(generator, seed, number)
    return indices


def _seed(generator: Any, seed: int, number: int) -> None:
    # All are Mersenne twisters, which would repeat each other's numbers if seeded alike.
    seed = (seed + number * 0x9E3779B9) % 2**32
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _set_aside(generator: Any) -> Any:
    """What `_restore` needs."""
    if generator is np.random:
        # Copying NumPy's state out and back takes 100 times as long as swapping what holds it.
        users = generator.get_bit_generator()
        generator.set_bit_generator(_spares.pop() if _spares else np.random.MT19937(0))
        return users
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if generator is np.random:
        _spares.append(generator.get_bit_generator())
        generator.set_bit_generator(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
