"""Batches a second through a Trainer, from a loader's worker: python -m benchmarks.workers

With --snips and --tox21, also two real jobs whose workers tokenise text and build graphs.
"""

import argparse
import statistics
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import lightning as L
import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_devmove import BatchTransfer, apply_to_sample

from . import real_jobs
from .batches import plain_recursion
from .timing import QUIET, keep_freed_memory, print_table, start

WARM_UP = 5


class Repeated(Dataset):
    """Gives new tensors for each row, as a data set that reads or decodes does."""

    def __init__(self, row, length):
        self.row, self.length = plain_recursion(torch.Tensor.numpy, row), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return from_numpy(self.row, np.copy)


class Columns(Dataset):
    """A table in memory, which gives a whole batch for a list of indices."""

    def __init__(self, columns, length):
        self.columns, self.length = columns, length

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        rows = torch.tensor(indices) % 256
        return plain_recursion(lambda column: column[rows], self.columns)


def from_numpy(node, prepare=lambda array: array):
    if isinstance(node, np.ndarray):
        return torch.from_numpy(prepare(node))
    if isinstance(node, dict):
        return {key: from_numpy(value, prepare) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return [from_numpy(value, prepare) for value in node]
    return node


def as_it_is(batch):
    return batch


def side_by_side(rows):
    return list(zip(*rows))


def ints(*shape):
    return torch.randint(1000, shape)


def detection_row(height, width):
    boxes = {"boxes": torch.rand(6, 4), "labels": ints(6), "area": torch.rand(6), "id": ints(1)}
    return torch.rand(3, height, width), boxes


def small_cases():
    """By name: what makes a data set of a given length, the batch size, the collate function."""
    text = {"input_ids": ints(128), "attention_mask": ints(128), "labels": ints(128)}
    heads = {"x": torch.rand(256, 64)} | {f"head{n}": ints(256) for n in range(20)}
    features = {f"f{n}": torch.rand(256) if n % 3 else ints(256) for n in range(150)}
    return {
        "(x, y) pair": (partial(Repeated, (torch.rand(128), ints())), 32, default_collate),
        "tokenised text": (partial(Repeated, text), 16, default_collate),
        "20 heads": (partial(Columns, heads), 32, as_it_is),
        "150 features": (partial(Columns, features), 64, as_it_is),
        "detection, 64 x 64": (partial(Repeated, detection_row(64, 64)), 8, side_by_side),
    }


def large_cases():
    image = torch.rand(3, 224, 224), ints()
    return {
        "32 images of 224 x 224": (partial(Repeated, image), 32, default_collate),
        "detection, 300 x 400": (partial(Repeated, detection_row(300, 400)), 8, side_by_side),
    }


class Reader(L.LightningModule):
    """A step that does next to nothing, so that what is timed is the wait for the batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class NumpyReader(Reader):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return from_numpy(batch)


class Stopwatch(L.Callback):
    """Leaves out the start of the workers, which is the same for all."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == WARM_UP:
            self.began = time.perf_counter()
        elif trainer.is_last_batch:
            self.rate = (index - WARM_UP) / (time.perf_counter() - self.began)


def to_numpy(collate, rows):
    return apply_to_sample(torch.Tensor.numpy, collate(rows))


def to_tensordict(collate, rows):
    def keyed(node):
        if isinstance(node, torch.Tensor):
            return node
        items = node.items() if isinstance(node, dict) else enumerate(node)
        return {str(key): keyed(value) for key, value in items}

    return TensorDict(keyed(collate(rows)), []).consolidate()


def stacked_on_the_heap(rows):
    """`default_collate` without its shared memory, which NumPy and TensorDict have no use for."""
    if isinstance(rows[0], torch.Tensor):
        return torch.stack(rows)
    if isinstance(rows[0], dict):
        return {key: stacked_on_the_heap([row[key] for row in rows]) for key in rows[0]}
    return [stacked_on_the_heap(column) for column in zip(*rows)]


@contextmanager
def file_system_sharing():
    torch.multiprocessing.set_sharing_strategy("file_system")
    yield
    torch.multiprocessing.set_sharing_strategy("file_descriptor")


def rate(model, loader, callbacks=()):
    watch = Stopwatch()
    L.Trainer(**QUIET, accelerator="cpu", callbacks=[*callbacks, watch]).fit(model, loader)
    return watch.rate


def run(way, case, workers, batches):
    make_data, batch_size, collate = case
    by_hand = stacked_on_the_heap if collate is default_collate else collate
    collates = {"NumPy": partial(to_numpy, by_hand), "TensorDict": partial(to_tensordict, by_hand)}
    data = make_data((batches + WARM_UP + 1) * batch_size)
    loader = DataLoader(
        data, batch_size, num_workers=workers, collate_fn=collates.get(way, collate)
    )
    model = NumpyReader() if way == "NumPy" else Reader()
    with file_system_sharing() if way == "file_system" else nullcontext():
        return rate(model, loader, [BatchTransfer()] if way == "ours" else [])


def median_rates(contenders, rounds):
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            rates[name].append(contender())
    return {name: statistics.median(found) for name, found in rates.items()}


def table(title, cases, peers, workers, seconds=0.4, rounds=5):
    rows, ratios = [], {peer: [] for peer in peers}
    for name, case in cases.items():
        contenders = {}
        for way in ("ours", *peers):
            batches = max(10, int(run(way, case, workers, 10) * seconds))
            contenders[way] = partial(run, way, case, workers, batches)
        rates = median_rates(contenders, rounds)
        for peer in peers:
            ratios[peer].append(rates["ours"] / rates[peer])
        rows.append([name, f"{rates['ours']:,.0f}", *(f"{ratios[p][-1]:.2f}x" for p in peers)])
    means = [f"{statistics.geometric_mean(ratios[peer]):.2f}x" for peer in peers]
    header = ["Batch", "Ours, a second", *(f"Against {peer}" for peer in peers)]
    print_table(title, header, [*rows, ["geometric mean", "", *means]])


def real_table(jobs):
    rows = []
    for name, (make_model, loader) in jobs.items():
        rates = median_rates(
            {
                "ours": lambda m=make_model, data=loader: rate(m(), data, [BatchTransfer()]),
                "stock": lambda m=make_model, data=loader: rate(m(), data),
            },
            rounds=5,
        )
        rows.append([name, f"{rates['ours']:,.0f}", f"{rates['ours'] / rates['stock']:.2f}x"])
    print_table("Real jobs, one worker", ["Job", "Ours, a second", "Against stock"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snips", help="the folder that holds train/seq.in and train/label")
    parser.add_argument("--tox21", help="tox21.csv.gz")
    arguments = parser.parse_args()
    start()
    keep_freed_memory()
    by_hand = ["stock", "file_system", "NumPy", "TensorDict"]
    table("Small tensors, one worker", small_cases(), by_hand, workers=1)
    table("Large images, one worker", large_cases(), by_hand, workers=1)
    table("No workers", small_cases() | large_cases(), ["stock"], workers=0, rounds=9)
    jobs = {}
    if arguments.snips:
        jobs["Snips: tokenising, and a bag of words"] = real_jobs.snips(arguments.snips)
    if arguments.tox21:
        jobs["Tox21: SMILES to graphs, and a 2-layer GCN"] = real_jobs.tox21(arguments.tox21)
    if jobs:
        real_table(jobs)
