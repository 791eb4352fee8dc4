"""No host batch outlives its run, or waits for the garbage collector within one.

A loader's forked worker may run the collector, and freeing a pinned tensor there aborts it.
"""

import gc

import lightning as L
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, default_collate

from lightning_devmove import BatchTransfer, ExactLoss, PredictionCollector

from . import simulated_device as sim
from .helpers import make_trainer
from .models import Net, make_rows
from .test_simulated_device import run


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def training_step(self, batch):
        return (batch["x"] * self.weight).mean()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


WAYS = {
    "BatchTransfer": lambda: (Plain(), BatchTransfer(prefetch=1)),
    "ExactLoss": lambda: (Plain(), ExactLoss("family")),
    "mixin": lambda: (Net(with_metrics=True), BatchTransfer(prefetch=1)),
    "collector": lambda: (Net(with_metrics=True), PredictionCollector()),
}
ENDS = [
    {},
    {"accumulate_grad_batches": 3},
    {"accumulate_grad_batches": 3, "max_steps": 1},
    {f"limit_{stage}_batches": 2 for stage in ("train", "val", "test", "predict")},
]


class Storages(L.Callback):
    def __init__(self):
        self.made, self.garbage = [], set()

    def collate(self, rows):
        batch = default_collate(rows)
        tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
        self.made += [(key, StorageWeakRef(t.untyped_storage())) for key, t in tensors.items()]
        return batch

    def alive(self):
        return {(n, key) for n, (key, storage) in enumerate(self.made) if not storage.expired()}

    def on_train_epoch_end(self, *_):
        before = self.alive()
        gc.collect()
        self.garbage |= before - self.alive()


def run_each_loop(way):
    gc.freeze()  # so that collecting is quick
    gc.disable()
    for options in ENDS:
        for loop in ("fit", "test", "predict"):
            storages, (model, callback) = Storages(), WAYS[way]()
            trainer = make_trainer(
                callbacks=[callback, storages], **options, **sim.trainer_options()
            )
            data = DataLoader(make_rows(20), 4, collate_fn=storages.collate)
            getattr(trainer, loop)(model, *[data] * (2 if loop == "fit" else 1))
            assert storages.made
            assert (storages.alive(), storages.garbage) == (set(), set()), (loop, options)


@pytest.mark.parametrize("way", WAYS)
def test_host_batches_are_freed_without_the_garbage_collector(way):
    run(run_each_loop, way)
