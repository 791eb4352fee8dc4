"""SliceAwareHead beside a plain head of the same size: python -m benchmarks.slices

The label follows one linear rule, except on a marked slice of 4% of the rows, where it follows
another. Both models see the feature that marks the slice.
"""

import statistics

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset
from torchmetrics.classification import BinaryAccuracy

from lightning_devmove import BinaryTask, MultiTaskMixin, SliceAwareHead

from .timing import QUIET, print_table, start

FEATURES, WIDTH = 10, 32


def in_slice(batch):
    return batch["x"][:, 0] > 1.75


class Classifier(MultiTaskMixin, L.LightningModule):
    train_metrics = False

    def __init__(self, is_aware):
        super().__init__()
        self.task = BinaryTask("y", slices={"hard": in_slice}, metrics={"acc": BinaryAccuracy()})
        self.body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU())
        self.head = SliceAwareHead(self.task, WIDTH)
        if not is_aware:
            size = sum(parameter.numel() for parameter in self.head.parameters())
            hidden = -(-size // (WIDTH + 2))
            self.head = nn.Sequential(nn.Linear(WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def configure_tasks(self):
        return self.head.tasks() if isinstance(self.head, SliceAwareHead) else [self.task]

    def forward(self, batch):
        return self.head(self.body(batch["x"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


def accuracies(is_aware, seed, epochs):
    """On the slice, and on all rows."""
    L.seed_everything(seed, verbose=False)
    x = torch.randn(24_000, FEATURES)
    usual, unusual = (x[:, 1:] @ torch.randn(FEATURES - 1, 2) > 0).unbind(1)
    y = torch.where(in_slice({"x": x}), unusual, usual)
    model, trainer = (
        Classifier(is_aware),
        L.Trainer(**QUIET | {"max_epochs": epochs}, accelerator="cpu"),
    )
    trainer.fit(model, DataLoader(StackDataset(x=x[:4000], y=y[:4000]), 128, shuffle=True))
    (scores,) = trainer.test(
        model, DataLoader(StackDataset(x=x[4000:], y=y[4000:]), 5000), verbose=False
    )
    return scores["test/y/hard/acc"], scores["test/y/acc"]


if __name__ == "__main__":
    start()
    rows = []
    for epochs in (10, 60):
        for name, is_aware in (("plain", False), ("SliceAwareHead", True)):
            on_slice, overall = zip(*(accuracies(is_aware, seed, epochs) for seed in range(5)))
            by_seed = ", ".join(f"{accuracy:.3f}" for accuracy in on_slice)
            rows.append(
                [epochs, name, by_seed, *(f"{statistics.mean(a):.3f}" for a in (on_slice, overall))]
            )
    print_table(
        "Test accuracy", ["Epochs", "Head", "On the slice, by seed", "Mean", "All rows"], rows
    )
