"""The one transfer pipeline: cast, pack and copy the tensors of a batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .containers import Container
from .overflow import LARGEST, overflowing_value, saturate
from .pack import SMALL_BYTES, is_packable, send_packed
from .paths import Parts, Place, Trail, show
from .policy import HOST, Policy
from .walk import enter, tensors_in, walk

# The moved batch, the moved extras, and the number of copies from the host that we made.
Sent = tuple[Any, Sequence[Tensor], int]


class _Refused(Exception):
    """A tensor cannot be sent. Its path is worked out afterwards, off the fast path."""


class Transfer:
    """One batch on its way to `device`. Without a device, it is only cast.

    `ahead` is for copies on a side stream: large tensors are pinned first, since a copy from
    pageable memory makes the host wait.
    """

    __slots__ = ("ahead", "copies", "device", "pending", "policy", "sent", "to_host")

    def __init__(self, device: torch.device | None, policy: Policy, ahead: bool = False) -> None:
        self.device = device
        self.to_host = device is None or device.type == "cpu"
        self.policy = policy
        self.ahead = ahead
        self.copies = 0
        # Both hold the source too, so that its id cannot be reused.
        self.sent: dict[Any, tuple[Tensor, Tensor]] = {}
        self.pending: dict[Any, tuple[Tensor, Tensor]] = {}

    def run(self, batch: Any, extras: Sequence[Tensor] = ()) -> Sent:
        """`extras` are host tensors that ride in the same copy."""
        root = self.policy.root
        try:
            if self.to_host:
                on_mover = None if self.device is None else self._send_mover
                return walk(batch, self._send, root, on_mover), extras, self.copies
            walk(batch, self._collect, root, self._collect_mover)
            for tensor in extras:
                if is_packable(tensor):
                    self.pending[id(tensor)] = (tensor, tensor)
            self._send_pending()
            moved = walk(batch, self._send, root, self._send_mover)
            extras = [self._deliver(tensor, tensor.dtype, True) for tensor in extras]
            return moved, extras, self.copies
        except _Refused as refusal:
            culprit, tags, reason = refusal.args
            trails = (trail for tensor, trail in tensors_in(batch, root) if tensor is culprit)
            parts = next((trail.parts for trail in trails if trail.tags == tags), ())
            raise ValueError(f"The tensor at {show(parts)} {reason}") from None

    def _collect(self, tensor: Tensor, place: Place) -> Tensor:
        if HOST not in place.tags and is_packable(tensor):
            dtype = self._dtype_for(tensor, place, moves=True)
            if dtype is tensor.dtype:
                self.pending[id(tensor)] = (tensor, tensor)
            elif (key := (id(tensor), dtype, True)) not in self.pending:
                self.pending[key] = (tensor, self._in_range(tensor, dtype, place).to(dtype))
        return tensor

    def _collect_mover(self, node: Any, container: Container, place: Place, depth: int) -> Any:
        if container.is_mapping:
            enter(node, container, self._collect, place, self._collect_mover, {}, depth)
        return node

    def _send_pending(self) -> None:
        if not self.pending:
            return
        assert self.device is not None
        sources, ready = zip(*self.pending.values())
        if len(ready) == 1:
            moved = [self._copy(ready[0], ready[0].dtype)]
        else:
            moved = send_packed(list(ready), self.device)
            self.copies += 1
        self.sent.update(zip(self.pending, zip(sources, moved)))

    def _send(self, tensor: Tensor, place: Place) -> Tensor:
        stays = HOST in place.tags or self.device is None or (self.to_host and tensor.is_cpu)
        return self._deliver(tensor, self._dtype_for(tensor, place, not stays), not stays, place)

    def _cast(self, tensor: Tensor, place: Place) -> Tensor:
        return self._deliver(tensor, self._dtype_for(tensor, place, False), False, place)

    def _deliver(
        self, tensor: Tensor, dtype: torch.dtype, moves: bool, place: Any = None
    ) -> Tensor:
        if dtype is not tensor.dtype:
            key: Any = (id(tensor), dtype, moves)
        elif moves:
            key = id(tensor)
        else:
            return tensor
        if key not in self.sent:
            convert = self._copy if moves else _cast_where_it_is
            # The copy is started first, so that the host checks the range while it is under way.
            result = convert(tensor, dtype)
            if (clamped := self._in_range(tensor, dtype, place)) is not tensor:
                result = convert(clamped, dtype)
            self.sent[key] = (tensor, result)
        return self.sent[key][1]

    def _copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        assert self.device is not None
        self.copies += tensor.is_cpu
        if self.ahead and _is_large_and_pageable(tensor) and self.device.type == "cuda":
            tensor = tensor.pin_memory()
        if self.device.type == "mps" and tensor.dtype is torch.float64:
            tensor = tensor.to(dtype)
        return tensor.to(self.device, dtype, non_blocking=self._may_defer())

    def _may_defer(self) -> bool:
        """A deferred copy to the CPU or to MPS could be read before it has landed."""
        return self.device is not None and self.device.type not in ("cpu", "mps")

    def _dtype_for(self, tensor: Tensor, place: Place, moves: bool) -> torch.dtype:
        dtype = tensor.dtype
        if self.policy.casts:
            dtype = self.policy.dtype_for(dtype, place.tags)
        if dtype is torch.float64 and moves and self.device and self.device.type == "mps":
            reason = "is float64, which MPS lacks. Make it float32, or list it in keep_on_host."
            raise _Refused(tensor, place.tags, reason)
        return dtype

    def _in_range(self, tensor: Tensor, dtype: torch.dtype, place: Place) -> Tensor:
        if dtype is not torch.float16 or tensor.dtype is dtype:
            return tensor
        value = overflowing_value(tensor)
        if value is None:
            return tensor
        if self.policy.on_overflow == "clamp":
            return saturate(tensor)
        reason = (
            f"would overflow: float16 holds magnitudes up to {LARGEST:g}. Found {value:g}. Rescale "
            "it, list it in keep_dtype, use bfloat16, or pass on_overflow='clamp'."
        )
        raise _Refused(tensor, place.tags, reason)

    def _send_mover(self, node: Any, container: Container, place: Place, depth: int) -> Any:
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
        if HOST in place.tags:
            return twin
        moved = twin.to(self.device, **(container.to_options if self._may_defer() else {}))
        moved = twin if moved is None else moved

        def put_back(tensor: Tensor, trail: Trail) -> Tensor:
            return kept[trail.parts].popleft() if kept.get(trail.parts) else tensor

        return walk(moved, put_back, Trail(place)) if kept else moved


def _cast_where_it_is(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype=dtype)


def _is_large_and_pageable(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.nbytes > SMALL_BYTES and not tensor.is_pinned()
