"""Talking to the other processes on the host, so that the device is never waited for."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from .adapter import loops
from .host_group import HostGroup, host_group

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Meeting(Enum):
    """The places at which ranks wait for each other."""

    LOADERS = "the start of a pass over the loaders"
    NEXT_BATCH = "the fetching of a batch"
    DUMMY_BATCH = "the lending of a dummy batch"
    STEP_COUNTS = "the start of an accumulated step"
    ACTIVE_TASKS = "the start of a training_step"
    GATHER_LOSSES = "gather_losses in a training_step"
    EXACT_LOSS = "ExactLoss's weighing of a training_step"
    AGGREGATION = "GradientAggregation's part in a step"
    BACKWARD = "the end of a training batch's backward"
    BATCH_END = "the end of a training batch"
    EPOCH_END = "the end of a training epoch"
    TRAINING_SCORES = "the scores at the end of a training epoch"
    EVALUATION_START = "the start of validation or test"
    EVALUATION_END = "the end of validation or test"
    EVALUATION_SCORES = "the scores of validation or test"
    PREDICTIONS = "the collecting of predictions"


_NUMBERS = {meeting: number for number, meeting in enumerate(Meeting)}
# A sum begins with the number of ranks at each meeting, then the number of values that they bring.
_SIZE, _HEADER = len(Meeting), len(Meeting) + 1

_NUMPYS_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)

Values = np.ndarray | Sequence[float]


class PendingSum:
    """A sum over the ranks that is under way.

    All are equally wide, so that two which do not belong together are found out. Gloo would abort
    the process for them, or wait.
    """

    def __init__(self, host: HostGroup, meeting: Meeting, values: Values, size: int) -> None:
        self._meeting, self._size = meeting, size
        message = np.zeros(_HEADER + host.width)
        message[_NUMBERS[meeting]], message[_SIZE] = 1, size
        message[_HEADER : _HEADER + len(values)] = values
        with torch.inference_mode(False):  # gloo's threads write to it, outside that mode
            self._message = torch.from_numpy(message).to(host.device)
            self._work = dist.all_reduce(self._message, group=host.group, async_op=True)

    def is_done_within(self, seconds: float) -> bool:
        """Unlike a wait that times out, this leaves the sum under way."""
        deadline = time.monotonic() + seconds
        while not self._work.is_completed() and time.monotonic() < deadline:
            time.sleep(0.005)
        return bool(self._work.is_completed())

    def wait(self) -> np.ndarray:
        try:
            self._work.wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {dist.get_rank()} waited in vain for the others at {self._meeting.value}. "
                "One of them has failed, or did not come within the strategy's timeout."
            ) from error
        total = self._message.cpu().numpy()
        ranks = total[:_SIZE].sum()
        if total[_NUMBERS[self._meeting]] != ranks:
            places = [f"{n:g} of them at {one.value}" for one, n in zip(Meeting, total) if n]
            raise RuntimeError(
                f"The ranks are out of step: {', and '.join(places)}. Rank {dist.get_rank()} is at "
                f"{self._meeting.value}. All must call gather_losses equally often in a training "
                "step, and must stop, validate and test together."
            )
        if total[_SIZE] != ranks * self._size:
            raise RuntimeError(
                f"The ranks bring different numbers of values to {self._meeting.value}. All must "
                "have the same tasks, parameters and number of loaders."
            )
        return total[_HEADER : _HEADER + self._size]


class Ranks:
    """Every rank must make the same calls, in the same order."""

    def __init__(self, trainer: Trainer) -> None:
        self.count, self.own = trainer.world_size, trainer.global_rank
        if self.count > 1:
            device = trainer.strategy.root_device
            self._host = host_group(dist.group.WORLD, device, loops.timeout_of(trainer))

    def begin_sum(self, meeting: Meeting, values: Values) -> Callable[[], np.ndarray]:
        """Start adding up `values`. The result waits for the total."""
        if self.count == 1:
            return lambda: np.asarray(values)
        flat, shape, host = np.ravel(values), np.shape(values), self._host
        if len(flat) > host.width:
            PendingSum(host, meeting, (), len(flat)).wait()  # so all ranks widen, or none
            host.width = len(flat)
        pending = PendingSum(host, meeting, flat, len(flat))
        return lambda: pending.wait().reshape(shape)

    def begin_vote(self, meeting: Meeting, vote: bool) -> PendingSum:
        """On several ranks: a sum of one number, which can be looked at without waiting."""
        return PendingSum(self._host, meeting, [vote], 1)

    def sum(self, meeting: Meeting, values: Values) -> np.ndarray:
        return self.begin_sum(meeting, values)()

    def gather(self, meeting: Meeting, value: Any) -> list[Any] | None:
        """Every rank's value on rank 0, and None on the others."""
        if self.count == 1:
            return [value]
        self.sum(meeting, ())
        sent: Any = [None] * self.count if self.own == 0 else None
        with torch.inference_mode(False):
            dist.gather_object(to_bytes(value), sent, dst=0, group=self._host.group)
        return None if sent is None else list(map(pickle.loads, sent))

    def exchange(self, meeting: Meeting, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = self.gather(meeting, value)
        return self._broadcast(values, 0)

    def from_rank(self, meeting: Meeting, source: int, make: Callable[[], Any]) -> Any:
        """The result of `make`, run on one rank alone, on every rank."""
        self.sum(meeting, ())
        return self._broadcast(make() if self.own == source else None, source)

    def _broadcast(self, value: Any, source: int) -> Any:
        box = [value]
        if self.count > 1:
            with torch.inference_mode(False):
                dist.broadcast_object_list(box, src=source, group=self._host.group)
        return box[0]


def to_bytes(value: Any) -> bytes:
    _ArrayPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _ArrayPickler(pickle.Pickler):
    """Rank 0 loads each rank's metric states, and an array loads far quicker than a tensor."""

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if is_plain and value.dtype in _NUMPYS_DTYPES:
            return torch.from_numpy, (value.numpy(force=True),)
        return NotImplemented
