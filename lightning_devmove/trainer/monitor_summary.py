"""What TransferMonitor prints after training."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..batches.pack import FEWEST_PACKED, SMALL_BYTES
from ..data.mixer import TaskMixer
from ..text_table import show_bytes, text_table
from .adapter import loops
from .pipeline import Pipeline

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

PHASES = {"wait": "waiting for data", "move": "moving", "compute": "computing"}
_COST_OF_A_WORKER = 0.001  # seconds a batch, roughly


def summarise(totals: Mapping[str, float], trainer: Trainer) -> str:
    batches, seconds = totals["batches"], sum(totals[phase] for phase in PHASES)
    rows = [
        [name, f"{totals[phase] / batches * 1e3:.2f} ms", f"{totals[phase] / seconds:.0%}"]
        for phase, name in PHASES.items()
    ]
    facts = [
        f"{show_bytes(totals['bytes'] / batches)} a batch",
        f"{totals['copies'] / batches:.3g} copies a batch",
    ]
    facts += [
        f"{totals[name] / seconds:,.0f} {name}/s" for name in ("rows", "labels") if totals[name]
    ]
    table = text_table([f"{batches:,.0f} training batches", "a batch", "share"], rows)
    return f"{table}\n{'; '.join(facts)}\n{_advice(totals, seconds, trainer)}"


def _advice(totals: Mapping[str, float], seconds: float, trainer: Trainer) -> str:
    # A GPU computes while its host waits, so even this much is seldom there to be gained.
    if totals["compute"] >= seconds / 2:
        share = 1 - totals["compute"] / seconds
        return f"Computing takes most of the time. Quicker data would save {share:.0%} at most."
    a_batch = {name: total / totals["batches"] for name, total in totals.items()}
    loaders = [
        part
        for loader in loops.active_loaders(trainer).flattened
        for part in (loader.loaders.values() if isinstance(loader, TaskMixer) else [loader])
    ]
    cure = _against_waiting if totals["wait"] >= totals["move"] else _against_moving
    return f"Most likely to help: {cure(a_batch, loaders, trainer)}."


def _against_waiting(a_batch: Mapping[str, float], loaders: list[Any], trainer: Trainer) -> str:
    workers = max(getattr(loader, "num_workers", 0) for loader in loaders)
    if workers and _has_small_tensors(a_batch) and Pipeline.find(trainer) is None:
        return "BatchTransfer(), with which small tensors leave a worker in one piece"
    if a_batch["wait"] < _COST_OF_A_WORKER:
        return "larger batches. These load too quickly for more workers to pay"
    if workers + 1 >= _usable_cores() // trainer.num_devices:
        return "less work for each row, such as by caching it. No core is left for another worker"
    return f"more workers in the DataLoader (num_workers is {workers})"


def _against_moving(a_batch: Mapping[str, float], loaders: list[Any], trainer: Trainer) -> str:
    pipeline = Pipeline.find(trainer)
    if trainer.strategy.root_device.type == "cpu":
        return "larger batches, or less work in the transfer hooks"
    if _has_small_tensors(a_batch):
        if pipeline is None and a_batch["tensors"] >= FEWEST_PACKED:
            return "BatchTransfer(), which sends many small tensors in one copy"
        return "larger batches, or fewer tensors in each"
    if not all(getattr(loader, "pin_memory", False) for loader in loaders):
        return "pin_memory=True in the DataLoader"
    if pipeline is None or (pipeline.can_prefetch and not pipeline.prefetch_count()):
        return "BatchTransfer(prefetch=1), which copies while the GPU computes"
    return "smaller inputs, such as uint8 images that are scaled on the device"


def _has_small_tensors(a_batch: Mapping[str, float]) -> bool:
    return 0 < a_batch["bytes"] <= SMALL_BYTES * a_batch["tensors"]


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
