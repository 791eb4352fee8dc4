"""What TransferMonitor prints after training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import _private
from ..batches.pack import SMALL_BYTES
from ..text_table import show_bytes, text_table
from .pipeline import Pipeline

PHASES = {"wait": "waiting for data", "move": "moving", "compute": "computing"}
_WORTH_FIXING = 0.1
_COST_OF_A_WORKER = 0.001  # seconds a batch, roughly


def summarise(totals: Mapping[str, float], trainer: Any) -> str:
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


def _advice(totals: Mapping[str, float], seconds: float, trainer: Any) -> str:
    loaders = _private.active_fetcher(trainer).combined_loader.flattened
    pipeline = Pipeline.find(trainer)
    if max(totals["wait"], totals["move"]) < _WORTH_FIXING * seconds:
        return "The data keep up with the model: only a faster step would help."
    if totals["wait"] >= totals["move"]:
        if totals["wait"] / totals["batches"] < _COST_OF_A_WORKER:
            return "Most likely to help: larger batches. These load too quickly for workers to pay."
        workers = max(getattr(loader, "num_workers", 0) for loader in loaders)
        return f"Most likely to help: more workers in the DataLoader (num_workers is {workers})."
    if trainer.strategy.root_device.type == "cpu":
        return "Most likely to help: larger batches, or less work in the transfer hooks."
    if totals["bytes"] / totals["batches"] <= SMALL_BYTES * max(
        1, totals["copies"] / totals["batches"]
    ):
        if pipeline is None:
            return "Most likely to help: BatchTransfer(), which sends small tensors in one copy."
        return "Most likely to help: larger batches, or fewer tensors in each."
    if not all(getattr(loader, "pin_memory", False) for loader in loaders):
        return "Most likely to help: pin_memory=True in the DataLoader."
    if pipeline is None or pipeline.from_callback is None or not pipeline.from_callback.prefetch:
        return (
            "Most likely to help: BatchTransfer(prefetch=1), which copies while the GPU computes."
        )
    return (
        "Most likely to help: smaller inputs, such as uint8 images that are scaled on the device."
    )
