"""Running a TorchJD method on the tasks that have labels in a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import _private
from ..patches import Patches

_SHARES_ITS_STATE = "its state is not kept task by task, so an idle task would spoil the others'"
_REFUSED = {
    "FAMO": "it needs the step's losses again after each update",
    "NashMTL": _SHARES_ITS_STATE,
    "ExcessMTL": _SHARES_ITS_STATE,
    "PCD": _SHARES_ITS_STATE,
}
_STATE_IS_KNOWN = ("DWA", "UW", "IMTLL", "GradVac", "GradVacWeighting")
# Their weights do not depend on the step's own losses, so they are known before its first batch.
_LINEAR = ("Sum", "Mean", "Constant", "Random", "DWA", "UW", "IMTLL")


class Method:
    """Its settings, parameters and state have an entry for each slot. A call sees the active ones.

    Attributes:
        is_linear: Whether it is a scalarizer that only weighs each loss.
        learns_from_losses: Whether it has a state or parameters that each step's losses change.
    """

    def __init__(self, method: nn.Module) -> None:
        _check(method)
        self.module, self.name = method, type(method).__name__
        self.is_scalarizer = _is_a(method, "Scalarizer")
        is_torchjds = type(method).__module__.startswith("torchjd.")
        self.is_linear = self.is_scalarizer and is_torchjds and self.name in _LINEAR
        self.learns_from_losses = _is_a(method, "DWA", "UW", "IMTLL")
        self.reset(0)

    def reset(self, slots: int) -> None:
        self._state: dict[str, Tensor] = {}
        if _is_a(self.module, "DWA"):  # NaN: the task has had no label yet
            self._state["averages"] = torch.full((0, slots), torch.nan, dtype=torch.float64)
            self._state["totals"] = torch.zeros(2, slots, dtype=torch.float64)
        if self._gradvac() is not None:
            self._state["cosines"] = torch.zeros(slots, slots, dtype=torch.float64)

    def require_slots(self, names: list[str]) -> None:
        for _, name, values in _private.values_by_task(self.module):
            if values.shape != (len(names),):
                raise ValueError(
                    f"GradientAggregation: {self.name}'s {name.lstrip('_')} must have one entry "
                    f"for each task or column, {len(names)} in all. Found {list(values.shape)}."
                )

    def scalarize(self, losses: Tensor, slots: list[int], seed: int) -> Tensor:
        with self._for_slots(slots, losses, seed):
            if _is_a(self.module, "DWA"):
                _private.show_dwa(self.module, self._averages_of(slots).to(losses))
            return self.module(losses)

    def aggregate(self, jacobian: Tensor, slots: list[int], seed: int) -> Tensor:
        gradvac, index = self._gradvac(), torch.tensor(slots)
        with self._for_slots(slots, jacobian, seed), torch.no_grad():
            if gradvac is None:
                return self.module(jacobian)
            cosines = self._state["cosines"][index[:, None], index].to(jacobian.dtype)
            _private.show_gradvac(gradvac, cosines)  # it updates them in place
            vector = self.module(jacobian)
            self._state["cosines"][index[:, None], index] = cosines.double()
            return vector

    def note_losses(self, losses: Tensor, slots: list[int]) -> None:
        """DWA goes by each task's mean over the epoch's steps in which it had labels."""
        if (totals := self._state.get("totals")) is not None:
            totals = self._state["totals"] = totals.to(losses)
            added = torch.stack([losses.detach(), torch.ones_like(losses)])
            totals[:, slots] += added.where(losses.isfinite(), 0)

    def end_epoch(self) -> None:
        if (totals := self._state.get("totals")) is None or not totals[1].any():
            return
        loss_sums, step_counts = totals.cpu().double()
        earlier, latest = self._state["averages"][-1:], (loss_sums / step_counts)[None]
        if len(earlier):  # a task that has been idle throughout has neither gained nor lost
            latest = latest.where(~latest.isnan(), earlier)
        self._state["averages"] = torch.cat([earlier, latest])
        totals.zero_()

    def state_dict(self) -> dict[str, Any]:
        tensors = self._state | dict(self.module.named_parameters())
        return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._state = {name: state[name].cpu().clone() for name in self._state}
        for name, parameter in self.module.named_parameters():
            parameter.detach().copy_(state[name])

    def _averages_of(self, slots: list[int]) -> Tensor:
        """Of the last two epochs. Where one is not known, the task's rate is 1."""
        averages = self._state["averages"][:, slots]
        return averages.where(~averages.isnan().any(0), 1)

    def _gradvac(self) -> nn.Module | None:
        return next((one for one in self.module.modules() if _is_a(one, "GradVacWeighting")), None)

    @contextmanager
    def _for_slots(self, slots: list[int], like: Tensor, seed: int) -> Iterator[None]:
        """With the same random draws on every rank, and none taken from the user's generators."""
        patches, device = Patches(), like.device
        for owner, name, values in _private.values_by_task(self.module):
            patches.set(owner, name, values.to(like)[slots])
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.default_generator.manual_seed(seed)
                if device.type == "cuda":
                    torch.cuda.default_generators[device.index].manual_seed(seed)
                yield
        except ValueError as error:
            raise ValueError(
                f"GradientAggregation: {self.name} failed, in a step with labels for {len(slots)} "
                f"tasks. {error}"
            ) from error
        finally:
            patches.undo()


def _check(method: Any) -> None:
    if not _is_a(method, "Aggregator", "Scalarizer"):
        raise TypeError(
            "GradientAggregation needs a TorchJD aggregator or scalarizer, such as `UPGrad()`. "
            f"Found {method!r}."
        )
    for part in method.modules():
        reason = next((why for name, why in _REFUSED.items() if _is_a(part, name)), None)
        has_state = _is_a(part, "Stateful") or next(part.parameters(False), None) is not None
        if reason is None and has_state and not _is_a(part, *_STATE_IS_KNOWN):
            reason = "it has a state that we cannot keep straight when a task is idle"
        if reason is not None:
            raise ValueError(f"GradientAggregation cannot run {type(part).__name__}: {reason}.")


def _is_a(instance: Any, *names: str) -> bool:
    """`isinstance` for TorchJD's classes, which need not be installed."""
    classes = (cls for cls in type(instance).__mro__ if cls.__module__.startswith("torchjd."))
    return any(cls.__name__ in names for cls in classes)
