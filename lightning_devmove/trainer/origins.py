"""Which host tensor each tensor of a step's batch was cast or moved from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _private
from ..batches.paths import Parts
from ..batches.walk import tensors_in


@contextmanager
def keeping_versions() -> Iterator[None]:
    """Inference tensors have no version counter, by which we notice edits to labels."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


class Origins:
    """The original is unrounded, and can be read without waiting for the device."""

    def __init__(self) -> None:
        # By a copy's id: the copy, which pins that id, its version when made, and the original.
        self._known: dict[int, tuple[Tensor, object, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def clear(self) -> None:
        self._known.clear()

    def of(self, tensor: Tensor) -> Tensor:
        """The original, or the tensor itself if it has none or has been edited since."""
        _, version, original = self._known.get(id(tensor), (None, None, tensor))
        return (
            original if version is not None and version == _private.version_of(tensor) else tensor
        )

    def follow(self, batch: Any, cast_or_move: Callable[[Any], Any]) -> Any:
        sources = _by_path(batch)  # first, since some containers move in place
        with keeping_versions():
            result = cast_or_move(batch)
        self._pair(sources, result)
        return result

    def note(self, batch: Any, result: Any) -> None:
        """`result` is `batch`, cast or moved and otherwise the same."""
        if result is not batch:
            self._pair(_by_path(batch), result)

    def _pair(self, sources: dict[Parts, Tensor | None], result: Any) -> None:
        for path, copy in _by_path(result).items():
            source = sources.get(path)
            if copy is not None and source is not None and copy is not source:
                self._known[id(copy)] = copy, _private.version_of(copy), self.of(source)


def _by_path(batch: Any) -> dict[Parts, Tensor | None]:
    """None at a path that several tensors share."""
    found: dict[Parts, Tensor | None] = {}
    for tensor, trail in tensors_in(batch):
        path = trail.parts
        found[path] = None if path in found else tensor
    return found
