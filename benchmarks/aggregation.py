"""GradientAggregation beside TorchJD by hand, and whether its methods help on ADME.

python -m benchmarks.aggregation [--adme adme_ecfp.npz]
"""

import argparse
import statistics
from functools import partial

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchjd.aggregation import CAGrad, PCGrad, UPGrad
from torchjd.autojac import backward, jac_to_grad
from torchjd.scalarization import DWA, Scalarizer
from torchmetrics.regression import PearsonCorrCoef

from lightning_devmove import GradientAggregation, MultiTaskMixin, RegressionTask

from .precision import standardised
from .tasks import Plain, holey, peak_bytes
from .timing import QUIET, compare, print_table, show_time, start

SEEDS, EPOCHS = 5, 10
METHODS = {"PCGrad": PCGrad, "CAGrad": partial(CAGrad, 0.4), "UPGrad": UPGrad, "DWA": DWA}


class Ours(MultiTaskMixin, Plain):
    train_metrics = False

    def configure_tasks(self):
        columns = range(self.head.out_features)
        return [RegressionTask("y", columns=columns, metrics={"r": PearsonCorrCoef()})]


class ByHand(Plain):
    """One batch on one process, where every task has a label."""

    def __init__(self, method, chunk_size, *widths):
        super().__init__(*widths)
        self.method, self.chunk_size, self.automatic_optimization = method, chunk_size, False

    def training_step(self, batch):
        known, optimizer = ~batch["y"].isnan(), self.optimizers()
        losses = ((self(batch) - batch["y"].nan_to_num()).square() * known).sum(0) / known.sum(0)
        optimizer.zero_grad()
        if isinstance(self.method, Scalarizer):
            self.manual_backward(self.method(losses))
        else:
            backward(losses, parallel_chunk_size=self.chunk_size)
            jac_to_grad(list(self.parameters()), self.method, optimize_gramian_computation=True)
        optimizer.step()
        self.log("train/loss", losses.sum())


def fit(model, batches, *callbacks):
    trainer = L.Trainer(**QUIET, accelerator="cpu", callbacks=list(callbacks))
    trainer.fit(model, DataLoader(batches, None, collate_fn=dict))


def costs():
    rows = []
    for name, tasks, hidden, steps in (
        ("UPGrad", 6, 512, 20),
        ("PCGrad", 6, 512, 20),
        ("UPGrad", 60, 512, 3),
        ("UPGrad", 6, 5120, 3),
        ("UPGrad", 6, 16, 100),
        ("DWA", 6, 512, 60),
    ):
        widths, make = (1024, hidden, tasks), METHODS[name]
        batches = [{"x": torch.rand(128, 1024), "y": holey(128, tasks, 0.5)}] * steps
        fits = {
            "ours": lambda w=widths, b=batches, m=make: fit(Ours(*w), b, GradientAggregation(m())),
            "vmap": lambda w=widths, b=batches, m=make: fit(ByHand(m(), None, *w), b),
            "loop": lambda w=widths, b=batches, m=make: fit(ByHand(m(), 1, *w), b),
        }
        ours, *by_hand = compare(fits, rounds=5).values()
        peaks = [peak_bytes(one, "cpu") / 2**20 for one in fits.values()]
        size = sum(parameter.numel() for parameter in Plain(*widths).parameters())
        times = show_time(ours / steps), f"{min(by_hand) / ours:.2f}x"
        rows.append([name, tasks, f"{size:,}", *times, f"{peaks[0]:.0f}", f"{min(peaks[1:]):.0f}"])
    header = ["Method", "Tasks", "Parameters", "Step", "Against TorchJD", "Peak MiB", "TorchJD's"]
    print_table("A step, against the better of TorchJD's two ways by hand", header, rows)


def held_out_correlation(rows, seed, callbacks):
    """A seed decides the split, the first weights and the order of the rows."""
    L.seed_everything(seed, verbose=False)
    train, test = torch.utils.data.random_split(rows, [0.8, 0.2])
    model = Ours(1024, 128, len(rows[0]["y"]))
    model.body.append(nn.Dropout(0.2))
    trainer = L.Trainer(**QUIET | {"max_epochs": EPOCHS}, accelerator="cpu", callbacks=callbacks)
    trainer.fit(model, DataLoader(train, 128, shuffle=True))
    return trainer.test(model, DataLoader(test, 1024), verbose=False)[0]["test/y/r"]


def adme(path):
    data = np.load(path)
    bits = torch.from_numpy(np.unpackbits(data["bits"], axis=1)).float()
    pairs = zip(*standardised(bits, torch.from_numpy(data["labels"])))
    rows = [{"x": x, "y": y} for x, y in pairs]
    plain = [held_out_correlation(rows, seed, []) for seed in range(SEEDS)]
    table = [["Plain sum", spread(plain), "", ""]]
    for name, make in METHODS.items():
        found = [held_out_correlation(rows, s, [GradientAggregation(make())]) for s in range(SEEDS)]
        gains = [one - base for one, base in zip(found, plain)]
        table.append([name, spread(found), spread(gains, "+"), sum(gain > 0 for gain in gains)])
    header = ["Method", "Mean Pearson r", "Gain on the same seed", f"Seeds won, of {SEEDS}"]
    print_table("ADME, test split", header, table)


def spread(values, sign=""):
    return f"{statistics.mean(values):{sign}.3f} ± {statistics.stdev(values):.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adme")
    options = parser.parse_args()
    start()
    costs()
    if options.adme:
        adme(options.adme)
