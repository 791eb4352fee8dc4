"""The process group over which ranks add up what their hosts know."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn

# On the wrong network interface, gloo tries to connect for as long as it is allowed to.
_TIME_TO_CONNECT = timedelta(seconds=60)


@dataclass
class HostGroup:
    """A gloo group, or where that cannot start, the default group.

    Attributes:
        device: Where its tensors must lie.
        width: How many values every sum carries. It grows alike on all ranks.
    """

    group: Any
    device: torch.device
    width: int = 32


@functools.cache
def host_group(world: Any, device: torch.device, timeout: timedelta | None) -> HostGroup:
    """One for as long as the job lasts. Call it on every rank.

    Destroying a group can deadlock: it holds the GIL and waits for a thread that needs it.
    """
    error = None
    if dist.get_backend(world) != "gloo":
        _on_any_rank(False, device)  # so that no rank's clock runs while another is yet to come
        _, error = _try_gloo(min(timeout or _TIME_TO_CONNECT, _TIME_TO_CONNECT))
    if not _on_any_rank(error is not None, device):
        group, error = _try_gloo(timeout)
        if not _on_any_rank(error is not None, device):
            return HostGroup(group, torch.device("cpu"))
    rank_zero_warn(
        f"Gloo could not start ({error or 'on another rank'}), so the ranks add up their counts "
        "over the default process group. Results are the same, but each step waits for the device. "
        "To avoid that, set GLOO_SOCKET_IFNAME to the network interface between the nodes."
    )
    return HostGroup(world, device)


def _try_gloo(timeout: timedelta | None) -> tuple[Any, Exception | None]:
    try:
        return dist.new_group(backend="gloo", timeout=timeout), None
    except (RuntimeError, ValueError) as error:
        return None, error


def _on_any_rank(condition: bool, device: torch.device) -> bool:
    count = torch.tensor([int(condition)], device=device)
    dist.all_reduce(count)
    return bool(count)
