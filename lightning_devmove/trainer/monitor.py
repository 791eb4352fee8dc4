"""The callback that shows where a training step's time goes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..batches.walk import visit
from ..patches import Patches
from .adapter import logs, loops
from .adapter.namespaces import Callback
from .adapter.patched_trainer import wrap_batch_to_device
from .monitor_summary import summarise
from .pipeline import Pipeline
from .prepared_batch import PreparedBatch
from .task_run import TaskRun

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class TransferMonitor(Callback):
    """A callback that shows where a training step's time goes, as this rank's host sees it.

    Under `transfer/` it logs `wait_seconds`, `move_seconds`, `compute_seconds`, `bytes_per_batch`,
    `copies_per_batch`, `rows_per_second`, and with tasks `labels_per_second`. It never waits for
    the device, so a device's work counts as computing only once the host has to wait for it.

    Args:
        summary: Whether to print a table, and the change most likely to help, after training.
        batch_size_fn: Counts a host batch's rows. By default, its first tensor's length.

    Example:
        >>> import lightning as L
        >>> from lightning.pytorch.demos import BoringModel
        >>> from lightning_devmove import TransferMonitor
        >>> options = {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
        >>> L.Trainer(callbacks=[TransferMonitor()], **options).fit(BoringModel())
        64 training batches  a batch  share
        -------------------  ...      -----
        waiting for data      ... ms   ...%
        moving                ... ms   ...%
        computing             ... ms   ...%
        128 B a batch; 0 copies a batch; ... rows/s
        ...
    """

    def __init__(
        self, summary: bool = True, batch_size_fn: Callable[[Any], int] | None = None
    ) -> None:
        self.summary, self.batch_size_fn = summary, batch_size_fn
        self.totals: dict[str, float] = defaultdict(float)
        self._patches = Patches()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loops.check_lightning(trainer)
        self.totals = defaultdict(float)
        self._logged: dict[str, float] = {}
        self._mark = time.perf_counter()
        wrap_batch_to_device(
            trainer, self._patches, lambda move: partial(self._time, trainer, move)
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._lap("compute")
        self.totals["batches"] += 1
        run = TaskRun.find(trainer)
        if run is not None and run.scores is not None:
            self.totals["labels"] += run.scores.label_count
        if trainer.loggers and logs.is_logging_step(trainer) and not loops.is_accumulating(trainer):
            logs.add_to_next_log(trainer, self._since_last_log())

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mark = time.perf_counter()

    on_validation_end = on_train_epoch_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._patches.undo()
        if self.summary and self.totals["batches"]:
            trainer.print(summarise(self.totals, trainer))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        logs.drop_next_log(trainer)
        self._patches.undo()

    def _time(
        self, trainer: Trainer, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_the_loops_call = loops.running_hook(trainer.lightning_module) == "batch_to_device"
        if not (trainer.training and is_the_loops_call):
            return move(batch, *args, **kwargs)
        pipeline = Pipeline.find(trainer)
        host_tensors = self._count(batch.batch if isinstance(batch, PreparedBatch) else batch)
        copies = 0 if pipeline is None else pipeline.copies
        fetching = 0.0 if pipeline is None else pipeline.waiting.fetch_seconds
        self._lap("wait")
        moved = move(batch, *args, **kwargs)
        self._lap("move")
        if pipeline is not None:  # it may have waited for later batches
            self.totals["wait"] += pipeline.waiting.fetch_seconds - fetching
            self.totals["move"] -= pipeline.waiting.fetch_seconds - fetching
        if pipeline is not None and pipeline.moves_batches:
            self.totals["copies"] += pipeline.copies - copies
        elif trainer.strategy.root_device.type != "cpu":
            self.totals["copies"] += host_tensors
        return moved

    def _lap(self, name: str) -> None:
        now = time.perf_counter()
        self.totals[name] += now - self._mark
        self._mark = now

    def _count(self, batch: Any) -> int:
        tensors: list[Tensor] = []
        visit(batch, tensors.append)
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        self.totals["tensors"] += len(on_host)
        self.totals["bytes"] += sum(tensor.numel() * tensor.itemsize for tensor in on_host)
        if self.batch_size_fn is not None:
            self.totals["rows"] += self.batch_size_fn(batch)
        else:
            self.totals["rows"] += next((tensor.size(0) for tensor in tensors if tensor.ndim), 0)
        return len(on_host)

    def _since_last_log(self) -> dict[str, float]:
        totals, logged, self._logged = self.totals, self._logged, dict(self.totals)
        recent = defaultdict(float, {name: totals[name] - logged.get(name, 0) for name in totals})
        metrics = {
            f"{name}_seconds": recent[name] / recent["batches"]
            for name in ("wait", "move", "compute")
        }
        metrics |= {
            f"{name}_per_batch": recent[name] / recent["batches"] for name in ("bytes", "copies")
        }
        elapsed = recent["wait"] + recent["move"] + recent["compute"]
        metrics |= {
            f"{name}_per_second": recent[name] / elapsed
            for name in ("rows", "labels")
            if totals[name]
        }
        return {f"transfer/{name}": value for name, value in metrics.items()}
