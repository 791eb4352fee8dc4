"""Paths into a batch: parsing, showing, and matching many while walking."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple

Parts = tuple[Any, ...]
Path = str | int | Parts
Paths = str | Iterable[Path]

_MOST_CACHED_KEYS = 4096


class Key(NamedTuple):
    """A child that answers to several names, the first of which is shown in messages.

    A `transparent` child is only where its parent stores things, such as a UserDict's `data`,
    so a path may leave it out.
    """

    names: Parts
    transparent: bool = False


class Exactly(str):
    """A part of a pattern that is never a wildcard."""


class AnyCase(str):
    """A part of a pattern, in lower case, that matches a name in any letter case."""


def parse(path: Path) -> Parts:
    if isinstance(path, str):
        parts: Parts = tuple(path.split("."))
    elif isinstance(path, int):
        parts = (path,)
    elif isinstance(path, (tuple, list)):
        parts = tuple(path)
    else:
        raise TypeError(f"A path must be a string or a tuple of parts. Found {path!r}.")
    if not parts or (isinstance(path, str) and "" in parts):
        raise ValueError(f"A path must look like 'targets.0.boxes'. Found {path!r}.")
    return parts


def parse_all(paths: Paths) -> tuple[Parts, ...]:
    return (parse(paths),) if isinstance(paths, str) else tuple(map(parse, paths))


def literal(parts: Parts) -> Parts:
    return tuple(Exactly(part) if part in ("*", "**") else part for part in parts)


def has_wildcards(path: Any) -> bool:
    """Of a path as the user gave it. Only a string's are refused where one place is meant."""
    return isinstance(path, str) and not {"*", "**"}.isdisjoint(parse(path))


def is_below(path: Parts, prefixes: Iterable[Parts]) -> bool:
    texts = tuple(map(text_of, path))
    return any(texts[: len(prefix)] == tuple(map(text_of, prefix)) for prefix in prefixes)


def show(parts: Parts) -> str:
    if any("." in str(part) for part in parts):
        return repr(parts)
    return repr(".".join(map(text_of, parts))) if parts else "the top of the batch"


def nearest(wanted: Parts, found: Iterable[Parts]) -> str:
    """A sentence that lists the paths in `found` most like `wanted`."""
    by_text = {".".join(map(text_of, parts)): parts for parts in found}
    best = difflib.get_close_matches(".".join(map(str, wanted)), by_text, n=5, cutoff=0)
    if not best:
        return "The batch holds no tensors."
    return f"Nearest paths: {', '.join(show(by_text[text]) for text in best)}."


def text_of(part: Any) -> str:
    """A member of a `(str, Enum)` reads as its value."""
    return str.__str__(part) if isinstance(part, str) else str(part)


class Place(dict[Any, "Place"]):
    """How far a set of tagged patterns has matched. `place[key]` is the place of a child.

    This is an automaton built on demand, so that matching costs one dictionary look-up a node
    however many patterns there are. `tags` holds the tags of the patterns that select this place.
    """

    __slots__ = ("_any_case", "_known", "_named", "_pending", "_wild", "tags")
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, pending: frozenset[tuple[Any, Parts]], known: dict[Any, Place]) -> None:
        self._known = known
        self._pending = pending
        self._named: dict[str, list[tuple[Any, Parts]]] = {}
        self._any_case: dict[str, list[tuple[Any, Parts]]] = {}
        self._wild: list[tuple[Any, Parts]] = []
        tags = set()
        for tag, rest in pending:
            while rest and _is_wildcard(rest[0], "**"):
                self._wild.append((tag, rest))
                rest = rest[1:]
            if not rest:
                tags.add(tag)
                self._wild.append((tag, ()))
            elif _is_wildcard(rest[0], "*"):
                self._wild.append((tag, rest[1:]))
            else:
                table = self._any_case if type(rest[0]) is AnyCase else self._named
                table.setdefault(text_of(rest[0]), []).append((tag, rest[1:]))
        self.tags = frozenset(tags)

    @classmethod
    def root(cls, patterns: Iterable[tuple[Any, Parts]]) -> Place:
        return cls(frozenset(patterns), {})

    def __missing__(self, key: Any) -> Place:
        names, transparent = key if type(key) is Key else ((key,), False)
        pending = list(self._pending if transparent else self._wild)
        for name in names:
            pending += self._named.get(text_of(name), ())
            pending += self._any_case.get(text_of(name).lower(), ())
        state = frozenset(pending)
        if state not in self._known:
            self._known[state] = Place(state, self._known)
        child = self._known[state]
        if len(self) < _MOST_CACHED_KEYS:  # batches keyed by sample ids must not grow the cache
            self[key] = child
        return child


class Trail:
    """A `Place` that also remembers the way to it. Slower, so kept for messages."""

    __slots__ = ("parts", "place")

    def __init__(self, place: Place | None = None, parts: Parts = ()) -> None:
        self.place = Place.root(()) if place is None else place
        self.parts = parts

    def __getitem__(self, key: Any) -> Trail:
        names, transparent = key if type(key) is Key else ((key,), False)
        return Trail(self.place[key], self.parts if transparent else (*self.parts, names[0]))

    @property
    def tags(self) -> frozenset[Any]:
        return self.place.tags


def _is_wildcard(part: Any, wildcard: str) -> bool:
    return type(part) is str and part == wildcard
