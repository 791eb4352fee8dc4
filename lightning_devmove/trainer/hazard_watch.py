"""Reporting inputs that the transfer would harm or leave behind."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor

from ..batches.hazards import leaves_in, merged_whole_number, stuck_tensors
from ..batches.paths import Parts, Trail, show
from ..batches.policy import EXACT, HOST, Policy
from ..batches.walk import tensors_in


class HazardWatch:
    """Looks at a few of each loader's batches, on the host.

    Args:
        reported: The paths of which it has warned. It outlives the run.
        reports_stuck_tensors: False if a hook of the user's may move them.
        guesses_labels: Whether nothing but the usual places says where the labels are.
    """

    def __init__(
        self, reported: set[Parts], reports_stuck_tensors: bool, guesses_labels: bool
    ) -> None:
        self._guesses_labels = guesses_labels
        self._reported, self._reports_stuck_tensors = reported, reports_stuck_tensors
        self._batches = 0

    def is_due(self, is_loaders_first: bool) -> bool:
        """Call it for each batch. Numbers may grow in a run, so it looks ever more rarely."""
        self._batches += 1
        return is_loaders_first or self._batches.bit_count() == 1

    def look_at(self, batch: Any, policy: Policy, needs_labels: bool) -> None:
        tensors = tensors_in(batch, policy.root)
        for tensor, trail in tensors:
            self._look_at_tensor(tensor, trail, policy)
        if self._guesses_labels and needs_labels and policy.makes_half:
            self._look_for_label(tensors, policy)
        if not self._reports_stuck_tensors:
            return
        for leaf, trail in leaves_in(batch, Trail(policy.root)):
            if HOST not in trail.tags and (stuck := stuck_tensors(leaf)):
                self._report(
                    trail,
                    f"The {type(leaf).__name__} at {show(trail.parts)} holds tensors that are "
                    f"neither moved nor cast, as at {stuck[0]}. Make it a dataclass, or give it a "
                    "`to` method. If they are to stay, list it in keep_on_host.",
                )

    def _look_at_tensor(self, tensor: Tensor, trail: Trail, policy: Policy) -> None:
        dtype = policy.dtype_for(tensor.dtype, trail.tags)
        if tensor.is_cpu and (value := merged_whole_number(tensor, dtype)) is not None:
            self._report(
                trail,
                f"The input at {show(trail.parts)} holds whole numbers, such as {value:.0f}, that "
                f"{dtype} cannot tell from their neighbours. If they are ids, years or timesteps, "
                "make them integers, or list the path in keep_dtype.",
            )

    def _look_for_label(self, tensors: list[tuple[Tensor, Trail]], policy: Policy) -> None:
        """One float tensor alone, or one list of them, is taken for the input."""
        cast = {
            _without_indices(trail.parts): show(trail.parts)
            for tensor, trail in tensors
            if policy.dtype_for(tensor.dtype, trail.tags).itemsize < tensor.itemsize
        }
        if len(cast) > 1 and not any(EXACT in trail.tags for _, trail in tensors):
            places = ", ".join(list(cast.values())[:5])
            self._report(
                Trail(None),
                "The batch has no label in any of the usual places, so all of its floats are cast "
                f"to half precision, as at {places}. List any labels in keep_dtype, or pass "
                "keep_dtype=[] if none is a float.",
            )

    def _report(self, trail: Trail, message: str) -> None:
        path = _without_indices(trail.parts)
        if path not in self._reported:
            self._reported.add(path)
            warnings.warn(message, stacklevel=1)


def _without_indices(parts: Parts) -> Parts:
    """The items of a list are one path, bar those of the batch itself."""
    return (*parts[:1], *(part for part in parts[1:] if not isinstance(part, int)))
