"""A readable picture of a batch, and of what a transfer would do to it."""

from __future__ import annotations

from collections.abc import Sized
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ..text_table import show_bytes, text_table
from .devices import Device, resolve_device
from .hazards import holds_nan, merged_whole_number, stuck_tensors
from .lookup import visible_children
from .move import make_policy
from .overflow import overflowing_value
from .paths import Paths, Trail
from .policy import HOST, OnOverflow, Policy
from .walk import children_of, tensors_in

MOST_CHILDREN = 16


class Description(str):
    """Text that a notebook or the prompt shows as it is."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def describe_batch(
    batch: Any,
    device: Device | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    keep_on_host: Paths = (),
    keep_dtype: Paths | None = None,
    on_overflow: OnOverflow = "error",
) -> str:
    """Show a batch as a tree, with what `move_to_device` would do given the same arguments.

    Nothing is moved. The tree marks the labels that keep their dtype, overflows, whole numbers that
    the cast would merge, NaN, and tensors inside objects that are not entered.

    Args:
        batch: Any nesting of containers.
        device: Where the batch would go. Without it, no move is shown.
        dtype: What float32 tensors would be cast to.
        keep_on_host: Paths that would not be moved.
        keep_dtype: Paths that would never be narrowed. By default, the usual places of labels.
        on_overflow: "error" or "clamp", for a finite value that float16 cannot hold.

    Returns:
        The tree as text, which a notebook or the prompt shows without quotes.

    Example:
        >>> import torch
        >>> from lightning_devmove import describe_batch
        >>> describe_batch({"x": torch.ones(4, 8), "y": torch.ones(4)}, dtype=torch.bfloat16)
        path   what       dtype    device  size   transfer
        -----  ---------  -------  ------  -----  ----------------
        batch  dict of 2
          x    [4, 8]     float32  cpu     128 B  cast to bfloat16
          y    [4]        float32  cpu     16 B   dtype kept
        2 tensors, 144 B
    """
    policy = make_policy(dtype, keep_on_host, keep_dtype, on_overflow).for_batch(batch)
    target = None if device is None else resolve_device(device)
    found = tensors_in(batch, policy.root)  # also refuses a batch that contains itself
    rows: list[list[str]] = []
    _describe(batch, Trail(policy.root), 0, policy, target, rows)
    sizes = {id(tensor): _size(tensor) for tensor, _ in found}
    table = text_table(["path", "what", "dtype", "device", "size", "transfer"], rows, left=6)
    return Description(f"{table}\n{len(sizes)} tensors, {show_bytes(sum(sizes.values()))}")


def _describe(
    node: Any,
    trail: Trail,
    depth: int,
    policy: Policy,
    target: torch.device | None,
    rows: list[list[str]],
) -> None:
    path = "  " * depth + (".".join(map(str, trail.parts)) or "batch")
    if isinstance(node, Tensor):
        shape = "nested" if node.is_nested else str(list(node.shape))
        facts = [shape, _name(node.dtype), str(node.device), show_bytes(_size(node))]
        rows.append([path, *facts, _plan(node, trail, policy, target)])
        return
    children = _visible_children(node, trail)
    is_counted = isinstance(node, (dict, list, tuple)) or (
        bool(children) and isinstance(node, Sized)
    )
    what = type(node).__name__ + (f" of {len(node)}" if is_counted else "")
    stuck = [] if children else stuck_tensors(node)
    note = (
        f"NOT MOVED: tensors at {', '.join(stuck[:3])}{', ...' * (len(stuck) > 3)}" if stuck else ""
    )
    rows.append([path, what, "", "", "", note])
    holders = [(child, below) for child, below in children if _holds_tensors(child)]
    shown = children if holders and len(children) <= MOST_CHILDREN else holders[:MOST_CHILDREN]
    # What needs attention is never hidden.
    shown += [(c, t) for c, t in holders[MOST_CHILDREN:] if _needs_attention(c, t, policy)][
        :MOST_CHILDREN
    ]
    for child, below in shown:
        _describe(child, below, depth + 1, policy, target, rows)
    if holders and len(shown) < len(children):
        rows.append(
            ["  " * (depth + 1) + f"... {len(children) - len(shown)} more", "", "", "", "", ""]
        )


def _visible_children(node: Any, trail: Trail) -> list[tuple[Any, Trail]]:
    return [(child, reduce(getitem, way, trail)) for way, child in visible_children(node).values()]


def _plan(tensor: Tensor, trail: Trail, policy: Policy, target: torch.device | None) -> str:
    steps = ["HOLDS NaN"] if holds_nan(tensor) else []
    dtype = policy.dtype_for(tensor.dtype, trail.tags)
    if dtype is not tensor.dtype:
        steps.append(f"cast to {_name(dtype)}")
        if dtype is torch.float16 and (value := overflowing_value(tensor)) is not None:
            steps.append(
                f"{'clamped' if policy.on_overflow == 'clamp' else 'OVERFLOWS'} ({value:g})"
            )
        if (value := merged_whole_number(tensor, dtype)) is not None:
            steps.append(f"MERGES whole numbers ({value:.0f})")
    elif policy.dtype_for(tensor.dtype, frozenset()) is not dtype:
        steps.append("dtype kept")
    if HOST in trail.tags:
        steps.append("kept on host")
    elif target is not None and tensor.device != target:
        steps.append(f"to {target}")
    return ", ".join(steps)


def _needs_attention(node: Any, trail: Trail, policy: Policy) -> bool:
    if isinstance(node, Tensor):
        plan = _plan(node, trail, policy, None)
        return any(mark in plan for mark in ("OVERFLOWS", "MERGES", "NaN"))
    children = children_of(node)
    if not children:
        return bool(stuck_tensors(node))
    return any(_needs_attention(child, trail[key], policy) for key, child in children)


def _holds_tensors(node: Any) -> bool:
    if isinstance(node, Tensor):
        return True
    children = children_of(node)
    return any(_holds_tensors(c) for _, c in children) if children else bool(stuck_tensors(node))


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
