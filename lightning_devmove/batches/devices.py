"""Turning what users call a device into one that is known to exist."""

from __future__ import annotations

import functools

import torch

Device = torch.device | str | int

CPU = torch.device("cpu")


def resolve_device(device: Device) -> torch.device:
    """`device` with its index filled in. It is an error if the device is not there."""
    if device == CPU:
        return CPU
    found = _existing(device)
    if found is not CPU and found.index is None and kind_of(found) != "meta":
        current = getattr(getattr(torch, found.type, None), "current_device", None)
        return torch.device(found.type, current() if current else 0)
    return found


def has_many_threads() -> bool:
    """Whether torch has enough to beat one thread's pass over a large array."""
    return torch.get_num_threads() >= 4


@functools.lru_cache(maxsize=64)
def kind_of(device: torch.device) -> str:
    """`device.type`, which torch formats anew each time."""
    return device.type


@functools.lru_cache(maxsize=64, typed=True)
def _existing(device: Device) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"device must be a torch.device, a string or an index. Found {device!r}.")
    if isinstance(device, int):
        if device < -1:
            raise ValueError(f"device must be a CUDA index, or -1 for the CPU. Found {device}.")
        device = "cpu" if device == -1 else f"cuda:{device}"
    found = torch.device(device)
    if found.type == "cpu":
        return CPU
    backend = getattr(torch, found.type, None)
    if backend is not None and hasattr(backend, "device_count"):
        count = backend.device_count() if backend.is_available() else 0
        if (found.index or 0) >= count:
            raise RuntimeError(
                f"Device '{found}' is not available: this process sees {count} "
                f"{found.type.upper()} devices."
            )
    return found
