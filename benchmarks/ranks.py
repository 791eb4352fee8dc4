"""What several ranks cost: a step's time and traffic, and an epoch's end on rank 0.

python -m benchmarks.ranks
"""

import pickle
import statistics
import time

import lightning as L
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from lightning_devmove import BinaryTask, ExactLoss, gather_losses
from lightning_devmove.scores.batch_scores import score_batch
from lightning_devmove.scores.scoreboard import Scoreboard
from lightning_devmove.tasks.task_set import TaskSet
from lightning_devmove.trainer.ranks import to_bytes

from .tasks import Ours, Vectorised, holey
from .timing import QUIET, compare, print_table, show_time, start

ROUNDS, BATCHES, WARM_UP = 5, 80, 12


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Meter(L.Callback):
    """A batch's mean time, and the collectives that Python starts for it. DDP's are in C++."""

    def on_train_start(self, trainer, module):
        self.sizes, self.marks = [], []
        for name in ("all_reduce", "broadcast"):
            setattr(dist, name, self.counted(getattr(dist, name)))

    def counted(self, collective):
        def call(tensor, *args, **options):
            self.sizes.append(tensor.nbytes)
            return collective(tensor, *args, **options)

        return call

    def on_train_batch_start(self, trainer, module, batch, index):
        self.marks.append((time.perf_counter(), len(self.sizes), sum(self.sizes)))

    def on_train_end(self, trainer, module):
        first, last = torch.tensor([self.marks[WARM_UP], self.marks[-4]], dtype=torch.float64)
        steps = (BATCHES - 4 - WARM_UP) / trainer.accumulate_grad_batches
        trainer.callback_metrics.update(zip(("seconds", "calls", "bytes"), (last - first) / steps))


def measure(way, columns, ranks=2, accumulation=1, kind=list, rows=128):
    batches = [{"x": torch.rand(rows, 1024), "y": holey(rows, columns, 0.71)}] * BATCHES
    callbacks = [Meter(), *([ExactLoss("y")] if way == "ExactLoss" else [])]
    options = {"devices": ranks, "strategy": "ddp_fork", "accumulate_grad_batches": accumulation}
    trainer = L.Trainer(
        **QUIET | options, accelerator="cpu", callbacks=callbacks, use_distributed_sampler=False
    )
    model = (Ours if way == "mixin" else Vectorised)(1024, 512, columns)
    trainer.fit(model, DataLoader(kind(batches), None))
    return {key: value.item() for key, value in trainer.callback_metrics.items()}


def step_times():
    rows, ways = [], ("inexact", "mixin", "ExactLoss")
    for name, case in {
        "12 columns": {"columns": 12},
        "617 columns": {"columns": 617},
        "12 columns, 4 batches a step": {"columns": 12, "accumulation": 4},
        "12 columns, from a stream": {"columns": 12, "kind": Stream},
        "12 columns, batches of 2,048": {"columns": 12, "rows": 2048},
    }.items():
        rounds = [[measure(way, **case)["seconds"] for way in ways] for _ in range(ROUNDS)]
        inexact, *ours = map(statistics.median, zip(*rounds))
        rows.append([name, show_time(inexact), *(f"{inexact / one:.2f}x" for one in ours)])
    print_table("A step on two gloo ranks", ["Case", "Inexact", "Mixin", "ExactLoss"], rows)


def traffic():
    rows = []
    for way, columns in (("inexact", 12), ("mixin", 12), ("mixin", 617), ("ExactLoss", 12)):
        found = [measure(way, columns, ranks) for ranks in (2, 4)]
        rows.append([way, columns, *(f"{f['calls']:g}, {f['bytes']:,.0f} B" for f in found)])
    print_table(
        "A step's collectives, and their bytes", ["Way", "Columns", "2 ranks", "4 ranks"], rows
    )


def epoch_end(ranks=256, rows_a_rank=1000):
    """Rank 0's own work: it unpickles what each rank has exported, and computes the scores."""
    rows = []
    for columns in (12, 617):
        rows.append([columns])
        for metrics in (None, {"accuracy": BinaryAccuracy()}, {"auroc": BinaryAUROC()}):
            tasks = [BinaryTask("y", columns=range(columns), metrics=metrics)]
            board, batch = Scoreboard(TaskSet(tasks)), {"y": holey(rows_a_rank, columns, 0.71)}
            gathered = gather_losses(tasks, torch.randn(rows_a_rank, columns), batch)
            board.add(score_batch(gathered._losses, True))
            sent = to_bytes(board.export())

            def merge(board=board, sent=sent):
                board.scores([pickle.loads(sent) for _ in range(ranks)])

            seconds = compare({"merge": merge}, rounds=3)["merge"]
            rows[-1].append(f"{len(sent) * ranks / 2**20:.3g} MiB, {show_time(seconds)}")
    header = ["Columns", "Losses alone", "With accuracy", "With AUROC"]
    print_table(f"An epoch's end on rank 0 of {ranks}, {rows_a_rank:,} rows each", header, rows)


if __name__ == "__main__":
    start()
    step_times()
    traffic()
    epoch_end()
