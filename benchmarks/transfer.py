"""Walking, casting and moving on the CPU, beside the peers: python -m benchmarks.transfer"""

import resource
import statistics
from functools import partial

import lightning as L
import torch
from lightning.pytorch.plugins import HalfPrecision

from lightning_devmove import (
    BatchTransfer,
    TransferMixin,
    TransferMonitor,
    apply_to_sample,
    move_to_device,
)

from .batches import make_batches, peers
from .timing import QUIET, compare, print_table, show_time, start

CPU = torch.device("cpu")


def against_peers(title, contenders_for, batches, wait=lambda: None):
    rows, ratios = [], []
    for name, batch in batches.items():
        times = compare(contenders_for(batch), wait=wait)
        ours = times.pop("ours")
        best = min(times, key=times.get)
        ratios.append(times[best] / ours)
        peer = f"{show_time(times[best])} ({best})"
        rows.append(
            [name, show_time(ours), peer, f"{ratios[-1]:.2f}x", f"{times['Lightning'] / ours:.2f}x"]
        )
    rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x", ""])
    print_table(title, ["Batch", "Ours", "Fastest peer", "Against it", "Against Lightning"], rows)


def applying(batch):
    def same(tensor):
        return tensor

    return {"ours": lambda: apply_to_sample(same, batch), **peers(batch, same)}


def moving(batch):
    ours = partial(move_to_device, batch, CPU)
    return {"ours": ours, **peers(batch, lambda tensor: tensor.to(CPU), CPU)}


def casting(batch):
    """These paths keep no float from the cast, since the peers cannot."""
    plugin = HalfPrecision("bf16-true")
    paths = {"keep_on_host": ["**.src_lengths"], "keep_dtype": ["1.*.id"]}
    return {
        "ours": partial(move_to_device, batch, CPU, dtype=torch.bfloat16, **paths),
        **peers(batch, lambda tensor: tensor.bfloat16() if tensor.is_floating_point() else tensor),
        "Lightning": lambda: L.fabric.utilities.move_data_to_device(
            plugin.convert_input(batch), CPU
        ),
    }


def overflow_check():
    rows = []
    for size in (1_000_000, 10_000_000, 50_000_000):
        values = torch.rand(size)
        times = compare(
            {"ours": partial(move_to_device, values, CPU, dtype=torch.half), "bare": values.half}
        )
        rows.append(
            [f"{size:,}", *map(show_time, times.values()), f"{times['ours'] / times['bare']:.2f}x"]
        )
    print_table("Checked cast to float16", ["Values", "Ours", "Bare cast", "Cost"], rows)


class Tiny(L.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def training_step(self, batch):
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class TinyMixed(TransferMixin, Tiny):
    pass


def fit(model_type, make_callbacks, steps=200, shape=(4, 8)):
    data = iter([(torch.rand(shape), torch.rand(4))] * steps)
    trainer = L.Trainer(**QUIET, accelerator="cpu", callbacks=make_callbacks())
    trainer.fit(model_type(shape[1]), data)


def trainer_overhead():
    times = compare(
        {
            "stock Trainer": partial(fit, Tiny, list),
            "BatchTransfer": partial(fit, Tiny, lambda: [BatchTransfer()]),
            "TransferMixin": partial(fit, TinyMixed, list),
            "TransferMonitor": partial(fit, Tiny, lambda: [TransferMonitor(summary=False)]),
        },
        rounds=31,
    )
    stock = times["stock Trainer"]
    rows = [
        [name, show_time(t / 200), f"{(t - stock) / 200 * 1e6:+.0f} µs", f"{t / stock - 1:+.1%}"]
        for name, t in times.items()
    ]
    print_table("A training step of a tiny model", ["With", "Step", "Added", "Change"], rows)


def growth():
    rows = []
    for leaves in (1_000, 10_000, 100_000):
        batch = [{"a": torch.ones(2), "b": torch.ones(2)} for _ in range(leaves // 2)]
        cast = partial(move_to_device, batch, CPU, dtype=torch.bfloat16, keep_dtype=["*.b"])
        seconds = compare({"": cast}, rounds=5)[""]
        rows.append([f"{leaves:,} leaves", f"{show_time(seconds / leaves)} a leaf"])
    for steps in (1_000, 10_000):
        fit(Tiny, lambda: [BatchTransfer(keep_dtype=["1"])], steps)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        rows.append([f"{steps:,} steps", f"{peak:.0f} MiB peak memory"])
    print_table("Growth", ["Size", "Cost"], rows)


if __name__ == "__main__":
    start()
    growth()
    batches = make_batches()
    against_peers("apply_to_sample", applying, batches)
    against_peers("move_to_device with nothing to move", moving, batches)
    against_peers("With paths and a cast to bfloat16", casting, batches)
    overflow_check()
    trainer_overhead()
