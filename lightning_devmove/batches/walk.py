"""The one walk over a batch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from .containers import Container, container_of
from .paths import Parts, Place, Trail, show

Batch = TypeVar("Batch")

MAX_DEPTH = 100
_ATOMS = frozenset(
    {str, bytes, int, float, bool, complex, type(None), range, np.ndarray, *np.sctypeDict.values()}
)
_ROWS = frozenset({list, tuple})
_SCAN_FROM = 4

# Called with an object that has `.to`, its Container, its place and its depth.
OnMover = Callable[[Any, Container, Any, int], Any]


class NotOnHost(Exception):
    pass


class Visited(dict[Any, Any]):
    """What a walk has seen, if it only looks and rebuilds nothing."""

    skims = False


class _TooDeep(Exception):
    def __init__(self) -> None:
        self.stack: list[tuple[int, Any]] = []


def apply_to_sample(fn: Callable[[Tensor], Any], batch: Batch) -> Batch:
    """Call a function once on each distinct tensor of a nested batch.

    Args:
        fn: Takes a tensor, and returns what stands in its place.
        batch: Any nesting of containers. It is not changed.

    Returns:
        The same structure. Containers that hold tensors are new objects of the same type, with the
        same attributes. Everything else is shared with `batch`.

    Example:
        >>> import torch
        >>> from lightning_devmove import apply_to_sample
        >>> apply_to_sample(torch.neg, {"x": [torch.tensor([1, 2])], "text": "kept"})
        {'x': [tensor([-1, -2])], 'text': 'kept'}
    """
    return walk(batch, fn)


def walk(
    batch: Any,
    fn: Any,
    place: Any = None,
    on_mover: OnMover | None = None,
    done: dict[Any, Any] | None = None,
) -> Any:
    """Rebuild `batch` around `fn(tensor)`, or around `fn(tensor, place)` if given a place.

    Without `fn`, tensors are left as they are, and must be on the host. `done` may hold results
    that are already known, by the tensor's id.
    """
    if done is None:
        done = {}
    try:
        kind = type(batch)
        if kind is dict or kind is tuple or kind is list:
            return _plain(batch, fn, place, on_mover, done, 1)
        return _other(batch, fn, place, on_mover, done, 1)
    except _TooDeep:
        raise _explain_depth(batch) from None


def visit(batch: Any, fn: Any, place: Any = None, on_mover: OnMover | None = None) -> None:
    """`walk` for the sake of the calls alone."""
    try:
        _plain([batch], fn, None if place is None else [place], on_mover, Visited(), 0)
    except _TooDeep:
        raise _explain_depth(batch) from None


def skim(batch: Any, fn: Any, place: Any = None, on_mover: OnMover | None = None) -> None:
    """A quicker `visit`, which may miss a tensor amid a list of strings or numbers."""
    done, kind = Visited(), type(batch)
    done.skims = True
    step = _plain if kind is dict or kind is tuple or kind is list else _other
    try:
        step(batch, fn, place, on_mover, done, 1)
    except _TooDeep:
        raise _explain_depth(batch) from None


def enter(
    node: Any,
    container: Container,
    fn: Any,
    place: Any,
    on_mover: OnMover | None,
    done: dict[Any, Any],
    depth: int,
) -> Any:
    """Walk the children of `node`. An object with `.to` always comes back as a copy."""
    if container.is_record and (place is None or not container.has_private_names(node)):
        attributes = node.__dict__  # a short cut for dataclasses and their like
        walked = _plain(attributes, fn, place, on_mover, done, depth)
        return node if walked is attributes else container.with_attributes(walked)
    opened, children = container.open(node)
    done[id(children)] = children  # some containers make children on demand: pin their ids
    places = None if place is None else [place[key] for key in container.keys(opened)]
    try:
        walked = _plain(children, fn, places, on_mover, done, depth)
    except _TooDeep as error:
        error.stack[-1] = (id(node), place)
        raise
    if walked is children and (type(done) is Visited or not container.has_to):
        return node
    return container.rebuild(opened, walked, reuse=opened is not node)


def tensors_in(batch: Any, place: Place | None = None) -> list[tuple[Tensor, Trail]]:
    found: list[tuple[Tensor, Trail]] = []
    visit(batch, lambda *entry: found.append(entry), Trail(place))
    return found


def children_of(node: Any) -> list[tuple[Any, Any]]:
    """One level of the walk, as keys and children."""
    container = container_of(type(node))
    if container is None:
        return []
    opened, children = container.open(node)
    return list(zip(container.keys(opened), children))


def paths_in(batch: Any) -> list[Parts]:
    return [trail.parts for _, trail in tensors_in(batch)]


def _plain(
    node: Any,
    fn: Any,
    place: Any,
    on_mover: OnMover | None,
    done: dict[Any, Any],
    depth: int,
) -> Any:
    """Walk a dict, list or tuple. It comes back as it is if it holds no tensor."""
    is_dict = type(node) is dict
    rebuilt = None
    try:
        if depth > MAX_DEPTH:
            raise _TooDeep
        for key, value in node.items() if is_dict else enumerate(node):
            kind = type(value)
            if kind is Tensor:
                if fn is None:
                    if not value.is_cpu:
                        raise NotOnHost
                    if rebuilt is not None:
                        continue
                    new = value
                elif place is not None:
                    new = fn(value, place[key])
                elif (identity := id(value)) in done:
                    new = done[identity]
                else:
                    new = done[identity] = fn(value)
            elif kind in _ATOMS or (
                kind in _ROWS and len(value) >= _SCAN_FROM and _holds_no_tensor(value, done)
            ):
                continue
            else:
                below = None if place is None else place[key]
                seen = id(value) if place is None else (id(value), below)
                if seen in done:
                    new = done[seen]
                else:
                    step = _plain if kind is dict or kind in _ROWS else _other
                    new = done[seen] = step(value, fn, below, on_mover, done, depth + 1)
                if new is value and not issubclass(kind, Tensor):
                    continue
            if rebuilt is None:
                if type(done) is Visited:
                    continue
                rebuilt = node.copy() if is_dict else list(node)
            rebuilt[key] = new
    except _TooDeep as error:
        error.stack.append((id(node), place))
        raise
    if rebuilt is None:
        return node
    return tuple(rebuilt) if type(node) is tuple else rebuilt


def _other(
    node: Any,
    fn: Any,
    place: Any,
    on_mover: OnMover | None,
    done: dict[Any, Any],
    depth: int,
) -> Any:
    container = container_of(type(node))
    if container is None:
        if not isinstance(node, Tensor):
            return node
        if fn is None:
            raise NotOnHost
        return fn(node) if place is None else fn(node, place)
    if container.has_to and on_mover is not None:
        return on_mover(node, container, place, depth)
    return enter(node, container, fn, place, on_mover, done, depth)


def _holds_no_tensor(rows: Any, done: dict[Any, Any]) -> bool:
    """Whether a list is plainly free of tensors, found without a Python step for each item."""
    if type(done) is Visited and done.skims:
        return _leads_to_atom(rows, 0) and _leads_to_atom(rows, -1)
    if type(rows[0]) not in _ROWS:
        return _ATOMS.issuperset(map(type, rows))
    if not _ROWS.issuperset(map(type, rows)):
        return False
    if _ATOMS.issuperset(map(type, chain.from_iterable(rows))):
        return True
    return _ROWS.issuperset(map(type, chain.from_iterable(rows))) and _ATOMS.issuperset(
        map(type, chain.from_iterable(chain.from_iterable(rows)))
    )


def _leads_to_atom(rows: Any, end: int) -> bool:
    for _ in range(3):  # as deep as a full scan goes
        if type(rows) in _ROWS and rows:
            rows = rows[end]
    return type(rows) in _ATOMS


def _explain_depth(batch: Any) -> ValueError:
    """Walk again, this time keeping track of the way, to say where the trouble is."""
    stack = []
    try:
        _plain([batch], lambda tensor, _: tensor, [Trail()], None, Visited(), 0)
    except _TooDeep as error:
        stack = [entry for entry in reversed(error.stack) if isinstance(entry[1], Trail)]
    first_seen: dict[int, Trail] = {}
    for identity, trail in stack:
        if first_seen.setdefault(identity, trail) is not trail:
            return ValueError(
                f"A batch must not contain itself. The container at {show(trail.parts)} is the "
                f"one at {show(first_seen[identity].parts)}."
            )
    start = show(stack[-1][1].parts[:5]) if stack else show(())
    return ValueError(
        f"A batch may nest at most {MAX_DEPTH} containers deep. Found deeper ones below {start}."
    )
