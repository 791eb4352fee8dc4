"""Noticing a parameter that a step updates by hand, as an EMA teacher's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _private
from .half_copy import HalfCopy
from .half_model import HalfModel

# A parameter that is not frozen may only be in a head that has had no label yet.
_MOST_UNTRAINED_WRITES = 8


class UpdateWatch:
    """Such an update goes to the half copy, where a small one is rounded away.

    A write through `.data` leaves only a trace that some kernels which read leave too. So a
    parameter with that trace is watched in the next steps, until it shows which it was.
    """

    def __init__(self) -> None:
        self._suspects: set[str] = set()
        self._cleared: set[str] = set()
        self._written: dict[str, Tensor] = {}
        self._untrained_writes: Counter[str] = Counter()
        self._aliases = _DataAliases([])

    def watching(self, half: HalfModel | None) -> AbstractContextManager[Any]:
        if half is None or not self._suspects:
            return nullcontext()
        copies = half.parameter_copies()
        self._aliases = _DataAliases(
            [c.tensor for slot, c in copies if slot.name in self._suspects]
        )
        return self._aliases

    def note_step(self, half: HalfModel | None) -> None:
        if half is None:
            return
        for slot, copy in half.parameter_copies():
            if not copy.may_have_changed or (name := slot.name) in self._cleared:
                continue
            is_renormed = vars(slot.module).get("max_norm") is not None  # an embedding's own doing
            if not is_renormed and (copy.has_surely_changed() or self._aliases.wrote(copy.tensor)):
                if not _is_set_to_another(copy, half):
                    self._written[name] = copy.master
            elif name in self._suspects:
                self._clear(name)
            else:
                self._suspects.add(name)
        self._aliases = _DataAliases([])

    def refuse_lost_updates(self) -> None:
        """After backward. A parameter that is trained may also be clamped, which loses nothing."""
        written, self._written = self._written, {}
        for name, master in written.items():
            if master.grad is not None:
                self._clear(name)
                continue
            self._untrained_writes[name] += 1
            if not master.requires_grad or self._untrained_writes[name] >= _MOST_UNTRAINED_WRITES:
                raise RuntimeError(
                    f"training_step writes to the parameter {name!r}, which it does not train. "
                    "Under MasterWeightsPrecision that goes to a half-precision copy, where a "
                    "small update is lost. Update it in on_train_batch_end, which sees the float32 "
                    "weights, or list it in keep_float32."
                )

    def _clear(self, name: str) -> None:
        self._suspects.discard(name)
        self._cleared.add(name)


def _is_set_to_another(copy: HalfCopy, half: HalfModel) -> bool:
    """As a target network is, which then computes just what its source does."""
    if copy.master.grad is not None:  # it is trained, so spare the wait for the device
        return False
    others = (other.tensor for _, other in half.parameter_copies() if other is not copy)
    return any(one.device == copy.tensor.device and one.equal(copy.tensor) for one in others)


class _DataAliases(TorchFunctionMode):
    """Keeps what `.data` gives for some tensors, since each such alias counts its own edits."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._by_tensor: dict[int, list[Tensor]] = {id(tensor): [] for tensor in tensors}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func == Tensor.data.__get__ and id(args[0]) in self._by_tensor:  # type: ignore[attr-defined]
            self._by_tensor[id(args[0])].append(result)
        return result

    def wrote(self, tensor: Tensor) -> bool:
        return any(map(_private.version_of, self._by_tensor.get(id(tensor), ())))
