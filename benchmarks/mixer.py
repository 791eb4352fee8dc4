"""What TaskMixer adds to its loaders' own time, and TaskCollator beside torch's collate.

python -m benchmarks.mixer
"""

import random
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, StackDataset, default_collate

from benchmarks.timing import compare, print_table, show_time, start
from lightning_devmove import BinaryTask, MulticlassTask, TaskCollator, TaskMixer

BATCHES = (400, 200, 100)


def in_memory(rows):
    return StackDataset(x=torch.randn(rows, 64), y=torch.randn(rows))


class Noisy(Dataset):
    def __init__(self, rows):
        self.x = torch.randn(rows, 64)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index] + torch.randn(64)}


class NoisyThreeWays(Noisy):
    """The worst case: the mixer must swap every global generator for every batch."""

    def __getitem__(self, index):
        return {"x": self.x[index] + torch.randn(64) * random.random() * np.random.rand()}


def drain(*loaders):
    for loader in loaders:
        for _ in loader:
            pass


def interleave_by_hand(loaders):
    """The least that any mixing costs: no seeding, splitting or resuming."""
    turns = [one for loader in loaders for one in [iter(loader)] * len(loader)]
    random.shuffle(turns)
    for batches in turns:
        next(batches)


def mixer_row(title, data, batch_size, **options):
    loaders = {
        str(count): DataLoader(data(count * batch_size), batch_size, shuffle=True, **options)
        for count in BATCHES
    }
    contenders = {
        "alone": partial(drain, *loaders.values()),
        "by hand": partial(interleave_by_hand, loaders.values()),
        "mixed": partial(drain, TaskMixer(loaders)),
    }
    alone, by_hand, mixed = compare(contenders, rounds=11).values()
    times = [show_time(seconds / sum(BATCHES)) for seconds in (alone, by_hand, mixed)]
    return [title, batch_size, *times, f"{mixed / alone - 1:+.1%}"]


def collator_rows():
    collate = TaskCollator([BinaryTask("y"), MulticlassTask("tags")])
    dense = [{"x": torch.randn(64), "y": torch.tensor(1.0)} for _ in range(32)]
    ragged = [{"ids": [1] * n, "y": 1, "tags": [0] * n if n % 2 else None} for n in range(8, 40)]
    times = compare(
        {
            "default_collate, dense": partial(default_collate, dense),
            "TaskCollator, dense": partial(collate, dense),
            "TaskCollator, ragged lists with holes": partial(collate, ragged),
        }
    )
    return [[name, show_time(seconds)] for name, seconds in times.items()]


def main():
    start()
    rows = [
        mixer_row("Tensors in memory", in_memory, 8),
        mixer_row("Tensors in memory", in_memory, 32),
        mixer_row("Tensors in memory", in_memory, 128),
        mixer_row("Noise from torch", Noisy, 32),
        mixer_row("Noise from torch, NumPy and random", NoisyThreeWays, 32),
        mixer_row("One persistent worker", in_memory, 32, num_workers=1, persistent_workers=True),
    ]
    header = [
        "Loaders",
        "Batch size",
        "Alone",
        "Interleaved by hand",
        "TaskMixer",
        "Added to alone",
    ]
    print_table(
        "TaskMixer: time a batch, three shuffled loaders, 700 batches an epoch", header, rows
    )
    print_table("Collating 32 rows", ["Collate function", "Time"], collator_rows())


if __name__ == "__main__":
    main()
