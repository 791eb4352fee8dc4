"""Moving batches to a GPU, beside the peers: python -m benchmarks.transfer_gpu"""

import time
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.models import get_model

from lightning_devmove import BatchTransfer, apply_to_sample, move_to_device

from .batches import make_batches, peers
from .timing import QUIET, compare, print_table, show_time, start
from .transfer import against_peers

CUDA = torch.device("cuda", 0)
TIMED_STEPS = 20, 80
timed = partial(compare, wait=torch.cuda.synchronize)


def moving(batch):
    ours = partial(move_to_device, batch, CUDA)
    return {"ours": ours, **peers(batch, lambda t: t.to(CUDA, non_blocking=True), CUDA)}


def large_tensors():
    rows = []
    for megabytes in (16, 128):
        pageable = torch.rand(megabytes << 18)
        for kind, values in (("pinned", pageable.pin_memory()), ("pageable", pageable)):
            times = timed(
                {
                    "ours": partial(move_to_device, [values], CUDA),
                    "bare": partial(values.to, CUDA, non_blocking=True),
                    "ours half": partial(move_to_device, [values], CUDA, dtype=torch.half),
                    "bare half": partial(values.to, CUDA, torch.half, non_blocking=True),
                }
            )
            rows.append(
                [
                    f"{megabytes} MiB, {kind}",
                    f"{values.nbytes / times['ours'] / 1e9:.1f} GB/s",
                    f"{times['bare'] / times['ours']:.0%}",
                    f"{times['ours half'] / times['bare half'] - 1:+.0%}",
                ]
            )
    header = ["Tensor", "Ours", "Of a bare copy's bandwidth", "Checked float16 over unchecked"]
    print_table("Large tensors", header, rows)


class Busy(L.LightningModule):
    """Keeps the GPU busy for a set number of clock cycles, and times its own steps."""

    def __init__(self, cycles):
        super().__init__()
        self.weight, self.cycles, self.times = torch.nn.Parameter(torch.ones(())), cycles, []

    def training_step(self, batch, index):
        if index in (10, 50):
            torch.cuda.current_stream().synchronize()
            self.times.append(time.perf_counter())
        torch.cuda._sleep(self.cycles)
        return self.weight * batch[0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def overlap():
    pageable = torch.rand(64 << 20)
    per_cycle = timed({"": partial(torch.cuda._sleep, 10_000_000)})[""] / 10_000_000
    rows = []
    for kind, values in (("pinned", pageable.pin_memory()), ("pageable", pageable)):
        copy = timed({"": partial(values.to, CUDA, non_blocking=True)})[""]
        steps = []
        for callbacks in ([], [BatchTransfer(prefetch=1)]):
            model = Busy(int(copy / per_cycle))
            L.Trainer(**QUIET, accelerator="cuda", callbacks=callbacks).fit(
                model, iter([values] * 55)
            )
            steps.append((model.times[1] - model.times[0]) / 40)
        rows.append([f"256 MiB, {kind}", *map(show_time, steps), f"{steps[0] / steps[1]:.2f}x"])
    header = ["Batch", "Stock Lightning", "prefetch=1", "Speed-up"]
    print_table("A step whose copy and compute take equally long", header, rows)


class Images(Dataset):
    """Decoded and normalised images, as from a cache."""

    def __init__(self, length):
        self.images, self.length = torch.randn(64, 3, 224, 224), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.images[index % 64], index % 1000


class Classifier(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.net = get_model(name).to(memory_format=torch.channels_last)
        self.times = []

    def training_step(self, batch, index):
        if index in TIMED_STEPS:
            torch.cuda.current_stream().synchronize()
            self.times.append(time.perf_counter())
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, 0.9)


def image_step(name, callbacks, pin_memory):
    first, last = TIMED_STEPS
    # More batches than are timed, so that the workers stay busy throughout.
    data = DataLoader(Images(128 * 2 * last), 128, num_workers=8, pin_memory=pin_memory)
    model = Classifier(name)
    options = {"accelerator": "cuda", "precision": "bf16-mixed", "max_steps": last + 1}
    L.Trainer(**QUIET, **options, callbacks=callbacks).fit(model, data)
    return (model.times[1] - model.times[0]) / (last - first)


def image_models():
    rows = []
    for name, pin_memory in (("resnet18", False), ("resnet18", True), ("resnet50", False)):
        stock, *ours = (
            image_step(name, callbacks, pin_memory)
            for callbacks in ([], [BatchTransfer(prefetch=0)], [BatchTransfer(prefetch=1)])
        )
        loader = "pin_memory=True" if pin_memory else "default"
        rows.append([name, loader, show_time(stock), *(f"{stock / step:.2f}x" for step in ours)])
    header = ["Model", "Loader", "Stock Lightning", "prefetch=0", "prefetch=1"]
    print_table("A training step on 128 images, from 8 workers", header, rows)


if __name__ == "__main__":
    start("cuda")
    batches = make_batches()
    against_peers("To the GPU, until ready there", moving, batches, torch.cuda.synchronize)
    pinned = {name: apply_to_sample(torch.Tensor.pin_memory, b) for name, b in batches.items()}
    against_peers("The same, from pinned memory", moving, pinned, torch.cuda.synchronize)
    large_tensors()
    overlap()
    image_models()
