"""The count of the batch that a step has just had, and the totals of its loss."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, is_below, nearest, show
from ..batches.walk import paths_in, walk
from ..tasks.count import Count
from ..tasks.tensors import widest_float
from ..trainer.loaders import WHOLE_BATCH
from ..trainer.origins import Origins
from ..trainer.prepared_batch import PreparedBatch
from . import doubts
from .totals import Number, Totals

_STALE = (
    "the labels were edited in a way that leaves no trace, such as through `.data`, so their count "
    'was wrong. Edit the tensor itself, or return the count as "sample_size".'
)
_INVALID = "a count must be one finite number from 0 up. Found another on the device."
_LOST_SUM = (
    "a batch had a summed loss but a count of 0, as a detector has on images without boxes, and "
    "that loss would be lost. Add the batch's rows to the count, or use a LossTask with "
    "reduction='sum', which keeps it. To leave the batch out, return 0 * loss."
)


class StepCount:
    """Reads counts from the host's tensors, for as long as those are what the step had."""

    def __init__(self, count: Count, module: nn.Module, origins: Origins, is_mean: bool) -> None:
        self.is_mean = is_mean  # or else a step's loss is a sum
        self._count = count
        self._module, self._origins = module, origins
        self._has_seen_sample_size = self._has_counted_rows = self._has_looked_at_labels = False
        self._faults: dict[str, Tensor] = {}
        self._said: set[str] = set()

    def watch(
        self, from_loop: Any, batch: Any, prepared: PreparedBatch | None
    ) -> Callable[[Number, Any], Totals]:
        """Call it before the step gets `batch`, and the result with the step's loss and output."""
        self._origins.note(from_loop, batch)  # FSDP casts it once more
        path, padding = self._count.path, () if prepared is None else prepared.padding
        before = ABSENT if path is None else lookup(batch, path)  # the step may pop its labels

        def count(output: Any) -> Number:
            if isinstance(output, Mapping) and "sample_size" in output:
                self._has_seen_sample_size = True
                return self._number(output["sample_size"], '"sample_size"')
            if path is not None:
                return self._at_path(batch, path, before)
            if self._count.function is not None:
                found = self._count.function(self._as_on_host(batch))
                return self._number(found, "what the count function returns")
            return self._rows(batch)

        def totals(loss: Number, output: Any) -> Totals:
            if padding and self._is_padding(padding):
                return Totals()
            found = count(output)
            if not self.is_mean and (isinstance(found, Tensor) or found == 0):
                self._require_nothing_summed(loss, found)
            return Totals.of_batch(loss, found, self.is_mean)

        return totals

    def verify(self) -> None:
        """Raise for what only the device could see. This waits for it."""
        faults, self._faults = self._faults, {}
        for message, is_wrong in faults.items():
            if is_wrong:
                raise RuntimeError(f"ExactLoss: {message}")

    def _require_nothing_summed(self, loss: Any, count: Number) -> None:
        """A batch whose count is 0 is left out, which must lose nothing. NaN is nothing here."""
        is_lost = (count == 0) & (abs(loss) > 0)
        is_on_host = not isinstance(is_lost, Tensor) or is_lost.is_cpu
        self._note_fault(_LOST_SUM, bool(is_lost) if is_on_host else is_lost)

    def _is_padding(self, padding: tuple[Parts, ...]) -> bool:
        if is_below(self._count.path or WHOLE_BATCH, padding):
            return True
        self._warn(
            f"{show(padding[0])} of a combined batch repeats rows, and cannot be taken out of the "
            "step's one loss. Give that loader drop_last=True, or if it is cycled in evaluation, "
            "pass the loaders one after the other."
        )
        return False

    def _at_path(self, batch: Any, path: Parts, before: Any) -> Number:
        found = lookup(batch, path)
        found = before if found is ABSENT else found
        if found is ABSENT or found is None:
            raise ValueError(
                f"ExactLoss: the step returned a loss, so its batch must have a count at "
                f'{show(path)}, or its dict a "sample_size". {nearest(path, paths_in(batch))}'
            )
        if not isinstance(found, Tensor):
            return self._read(found)
        if not found.ndim and not self._count.shift:
            return self._number(found, f"the count at {show(path)}")
        if not self._has_looked_at_labels:
            self._has_looked_at_labels = True
            self._warn(doubts.doubt_of_labels(self._module, path, found, self._count.shift))
        original = self._origins.of(found)
        count = self._read(original)
        if original is not found:
            is_cast = original.dtype is not found.dtype
            expected = self._read(original.to(found.dtype)) if is_cast else count
            self._note_fault(_STALE, self._read(found) != expected)
        return count

    def _read(self, value: Any) -> Number:
        return _widened(self._count.of_value(value))

    def _number(self, value: Any, role: str) -> Number:
        if isinstance(value, Tensor):
            value = self._origins.of(value)
            if value.is_floating_point() and value.itemsize < 4:
                raise ValueError(
                    f"ExactLoss: {role} must not be in half precision, which rounds counts. Found "
                    f"{value.dtype}. Make it an integer, as `mask.bool().sum()` is."
                )
        count = _widened(self._count.number(value, role))
        if isinstance(count, Tensor):
            self._note_fault(_INVALID, count != count.abs().nan_to_num())
        return count

    def _rows(self, batch: Any) -> Number:
        count = self._count.read(batch)
        assert count is not None
        if not self._has_counted_rows:
            self._has_counted_rows = True
            self._warn(doubts.doubt_of_rows(self._module, batch))
        if self._has_seen_sample_size:
            self._warn(
                'some steps return a "sample_size" and others only a loss, which is then taken to '
                "be over the batch's rows. Return it from every step, or pass count."
            )
        return count

    def _as_on_host(self, batch: Any) -> Any:
        """The batch with its tensors' originals, unless one on a device has none."""
        if not self._origins:
            return batch
        are_on_host = []

        def original(tensor: Tensor) -> Tensor:
            tensor = self._origins.of(tensor)
            are_on_host.append(tensor.is_cpu)
            return tensor

        on_host = walk(batch, original)
        if all(are_on_host):
            return on_host
        # A host tensor without dimensions may still be mixed with the device's.
        return walk(batch, lambda tensor: tensor if tensor.ndim else self._origins.of(tensor))

    def _note_fault(self, message: str, is_wrong: bool | Tensor) -> None:
        if isinstance(is_wrong, Tensor):
            earlier = self._faults.get(message)
            self._faults[message] = is_wrong if earlier is None else is_wrong | earlier
        elif is_wrong:
            raise RuntimeError(f"ExactLoss: {message}")

    def _warn(self, message: str | None) -> None:
        if message is not None and message not in self._said:
            self._said.add(message)
            # On any rank, since a repeated row is never the first's.
            warnings.warn(f"ExactLoss: {message}", stacklevel=2)


def _widened(count: Number) -> Number:
    return count.to(widest_float(count.device)) if isinstance(count, Tensor) else count
