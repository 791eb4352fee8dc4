"""What TaskMixer adds to its loaders' own time, and TaskCollator beside torch's collate.

python -m benchmarks.mixer
"""

import random
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, StackDataset, default_collate

from benchmarks.timing import compare, print_table, show_time, start
from lightning_devmove import BinaryTask, MulticlassTask
from lightning_devmove.data.collator import TaskCollator
from lightning_devmove.data.mixer import TaskMixer

BATCHES = (160, 80, 40)


def in_memory(rows):
    return StackDataset(x=torch.randn(rows, 64), y=torch.randn(rows))


class Augmented(Dataset):
    """Draws from all three global generators, each of which the mixer must then swap."""

    def __init__(self, rows):
        self.x = torch.randn(rows, 64)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index] + torch.randn(64) * random.random() * np.random.rand()}


def drain(*loaders):
    for loader in loaders:
        for _ in loader:
            pass


def mixer_row(title, data, batch_size, **options):
    loaders = {
        str(count): DataLoader(data(count * batch_size), batch_size, shuffle=True, **options)
        for count in BATCHES
    }
    contenders = {
        "alone": partial(drain, *loaders.values()),
        "mixed": partial(drain, TaskMixer(loaders)),
    }
    alone, mixed = compare(contenders, rounds=31).values()
    times = [show_time(seconds / sum(BATCHES)) for seconds in (alone, mixed)]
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
        mixer_row("Random augmentation", Augmented, 32),
        mixer_row("One persistent worker", in_memory, 32, num_workers=1, persistent_workers=True),
    ]
    header = ["Loaders", "Batch size", "Alone", "Mixed", "Added"]
    print_table("TaskMixer: time a batch, three shuffled loaders", header, rows)
    print_table("Collating 32 rows", ["Collate function", "Time"], collator_rows())


if __name__ == "__main__":
    main()
