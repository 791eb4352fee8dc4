"""The one transfer pipeline: cast, pack and copy the tensors of a batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .containers import Container
from .devices import kind_of
from .overflow import LARGEST, overflowing_value, saturate
from .pack import FEWEST_PACKED, SMALL_BYTES, TINY_BYTES, send_packed
from .paths import Parts, Place, Trail, show
from .pinning import send_pinned, should_pin
from .policy import HOST, Policy
from .walk import Visited, enter, skim, tensors_in, walk

# The moved batch, and the number of copies from the host that we made.
Sent = tuple[Any, int]

_NOWHERE = Place.root(())
# A deferred copy to one of these could be read before it has landed.
_BLOCKING = ("cpu", "mps")
_NOTHING_TO_COPY = ("cpu", "meta")
_ONLY_TENSORS = frozenset({Tensor})
_OVERFLOW = (
    f"would overflow: float16 holds magnitudes up to {LARGEST:g}. Found {{:g}}. Rescale it, list "
    "it in keep_dtype, use bfloat16, or pass on_overflow='clamp'."
)


class _Refused(Exception):
    """A tensor cannot be sent. Its path is worked out afterwards, off the fast path."""


class Transfer:
    """One batch on its way to `device`. Without a device, it is only cast.

    A few small tensors are copied one by one, many are packed into one copy, and a large one in
    pageable memory is pinned first where that is quicker.

    Args:
        ahead: Whether the copies are on a side stream, where the host must not wait for them.
    """

    __slots__ = ("ahead", "casts", "copies", "device", "keep_alive", "kind", "moved", "policy")

    def __init__(self, device: torch.device | None, policy: Policy, ahead: bool = False) -> None:
        self.device, self.kind = device, None if device is None else kind_of(device)
        self.policy, self.ahead, self.copies = policy, ahead, 0
        # Results by the id of their source. `keep_alive` holds the sources, so no id can be reused.
        self.casts: dict[tuple[int, torch.dtype, bool], Tensor] = {}
        self.moved: dict[int, Tensor] = {}
        self.keep_alive: list[Tensor] = []

    def run(self, batch: Any) -> Sent:
        policy, kind = self.policy.for_batch(batch), self.kind
        root = policy.root if policy.goes_by_path else None
        try:
            if kind is None:
                return walk(batch, self._cast, root), 0
            is_plain = root is None and not policy.casts and kind != "mps"
            if kind not in _NOTHING_TO_COPY and not _is_a_few_tensors(batch):
                self._pack(batch, root, is_plain)
            if is_plain:
                moved = walk(batch, self._move, on_mover=self._send_mover, done=self.moved.copy())
            else:
                moved = walk(batch, self._send, root, self._send_mover)
            return moved, self.copies
        except _Refused as refusal:
            culprit, tags, reason = refusal.args
            trails = (trail for tensor, trail in tensors_in(batch, root) if tensor is culprit)
            parts = next((trail.parts for trail in trails if trail.tags == tags), ())
            raise ValueError(f"The tensor at {show(parts)} {reason}") from None

    def _pack(self, batch: Any, root: Place | None, is_plain: bool) -> None:
        """Copy the small tensors together, if there are enough. Any left over go one by one."""
        assert self.device is not None
        ready: list[Tensor] = []
        collect: Callable[..., None] = ready.append if is_plain else partial(self._ready, ready)
        skim(batch, collect, root, partial(_enter_mapping, collect))
        if len(ready) >= FEWEST_PACKED:
            self.keep_alive += ready
            self.moved = send_packed(ready, self.device)
            self.copies += bool(self.moved)

    def _ready(self, ready: list[Tensor], tensor: Tensor, place: Place = _NOWHERE) -> None:
        """Add to `ready` the host tensor that is to be copied for `tensor`, if there is one."""
        if HOST not in place.tags and tensor.is_cpu:
            dtype = self._dtype_for(tensor, place, moves=True)
            if dtype is tensor.dtype:
                ready.append(tensor)
            elif self._casts_on_host(tensor, dtype):
                ready.append(self._cast_to(tensor, dtype, place))

    def _send(self, tensor: Tensor, place: Place = _NOWHERE) -> Tensor:
        if HOST in place.tags or (self.kind == "cpu" and tensor.is_cpu):
            return self._cast(tensor, place)
        dtype = self._dtype_for(tensor, place, moves=True)
        if dtype is tensor.dtype:
            return self._move(tensor)
        if self._casts_on_host(tensor, dtype):
            return self._move(self._cast_to(tensor, dtype, place))
        return self._cast_to(tensor, dtype, place, moves=True)

    def _move(self, tensor: Tensor) -> Tensor:
        moved = self.moved.get(id(tensor))
        if moved is None:
            self.keep_alive.append(tensor)
            moved = self.moved[id(tensor)] = self._copy(tensor)
        return moved

    def _cast(self, tensor: Tensor, place: Place = _NOWHERE) -> Tensor:
        dtype = self._dtype_for(tensor, place, moves=False)
        return tensor if dtype is tensor.dtype else self._cast_to(tensor, dtype, place)

    def _cast_to(
        self, tensor: Tensor, dtype: torch.dtype, place: Place, moves: bool = False
    ) -> Tensor:
        key = id(tensor), dtype, moves
        if key not in self.casts:
            convert = self._copy if moves else _cast_where_it_is
            # A copy is started first, so that the host checks the range while it is under way.
            result = convert(tensor, dtype)
            if dtype is torch.float16 and (value := overflowing_value(tensor, result)):
                if self.policy.on_overflow == "error":
                    raise _Refused(tensor, place.tags, _OVERFLOW.format(value))
                result = convert(saturate(tensor), dtype)
            self.keep_alive.append(tensor)
            self.casts[key] = result
        return self.casts[key]

    def _casts_on_host(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        """Small tensors are cast in order to be packed, and pageable ones to have less to copy."""
        if not tensor.is_cpu or self.kind == "mps":
            return tensor.is_cpu
        if tensor.numel() * tensor.itemsize <= TINY_BYTES:
            return True
        if tensor.layout is not torch.strided or tensor.is_pinned():
            return False
        return dtype.itemsize < tensor.itemsize or tensor.numel() * dtype.itemsize <= SMALL_BYTES

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        kind = self.kind
        if tensor.is_cpu and kind != "cpu":
            self.copies += 1
            if kind == "cuda" and dtype is None and should_pin(tensor, self.ahead):
                assert self.device is not None
                return send_pinned(tensor, self.device)
        return tensor.to(self.device, dtype, kind not in _BLOCKING)

    def _dtype_for(self, tensor: Tensor, place: Place, moves: bool) -> torch.dtype:
        dtype = tensor.dtype
        if self.policy.casts:
            dtype = self.policy.dtype_for(dtype, place.tags)
        if moves and dtype is torch.float64 and self.kind == "mps":
            reason = "is float64, which MPS lacks. Make it float32, or list it in keep_on_host."
            raise _Refused(tensor, place.tags, reason)
        return dtype

    def _send_mover(self, node: Any, container: Container, place: Any, depth: int) -> Any:
        """Move an object that has `.to`, on a copy, since `.to` may work in place.

        A mapping's tensors are ours to pack, and `.to` is left with its own book-keeping. Any
        other object decides what moves: a PackedSequence needs `batch_sizes` on the host.
        """
        if container.is_mapping:
            twin = enter(node, container, self._send, place, self._send_mover, {}, depth)
        else:
            twin = enter(node, container, self._cast, place, None, {}, depth)
        kept: dict[Parts, deque[Tensor]] = {}
        if self.policy.keep_on_host:
            for tensor, trail in tensors_in(twin, place):
                if HOST in trail.tags:
                    kept.setdefault(trail.parts, deque()).append(tensor)
        if place is not None and HOST in place.tags:
            return twin
        moved = container.call_to(twin, self.device, self.kind not in _BLOCKING)
        moved = twin if moved is None else moved

        def put_back(tensor: Tensor, trail: Trail) -> Tensor:
            return kept[trail.parts].popleft() if kept.get(trail.parts) else tensor

        return walk(moved, put_back, Trail(place)) if kept else moved


def _cast_where_it_is(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype=dtype)


def _is_a_few_tensors(batch: Any) -> bool:
    """Whether it is plain at a glance that there is nothing to pack, as in an (x, y) pair."""
    kind = type(batch)
    if (kind is list or kind is tuple or kind is dict) and len(batch) < FEWEST_PACKED:
        return _ONLY_TENSORS.issuperset(map(type, batch.values() if kind is dict else batch))
    return False


def _enter_mapping(collect: Any, node: Any, container: Container, place: Any, depth: int) -> Any:
    """Of the objects that have `.to`, only a mapping's tensors are ours to pack."""
    if container.is_mapping:
        enter(node, container, collect, place, partial(_enter_mapping, collect), Visited(), depth)
    return node
