"""How far stock Lightning's gradients and scores are from the true ones, and ours.

python -m benchmarks.exactness [--adme adme_ecfp.npz] [--toxcast toxcast_ecfp.npz]
"""

import argparse
import statistics

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import r2_score, roc_auc_score
from torch.utils.data import DataLoader, StackDataset
from torchmetrics import R2Score
from torchmetrics.classification import BinaryAUROC

from lightning_devmove import BinaryTask, MultiTaskMixin, RegressionTask

from .tasks import Plain
from .timing import QUIET, print_table, start

BATCH, ACCUMULATION, SEEDS, EPOCHS = 8, 16, 3, 5


def column_losses(output, label, is_binary):
    known = ~label.isnan()
    loss = F.binary_cross_entropy_with_logits if is_binary else F.mse_loss
    losses = loss(output, label.nan_to_num(), reduction="none") * known
    return (losses.sum(0) / known.sum(0).clamp(min=1)).sum()


class Network(Plain):
    def __init__(self, columns, is_binary):
        super().__init__(1024, 256, columns)
        self.is_binary = is_binary

    def on_before_optimizer_step(self, optimizer):
        self.gradient = flat_gradient(self)


class Stock(Network):
    """Careful Lightning code: each task's mean over the labels that the batch has."""

    def training_step(self, batch):
        return column_losses(self(batch), batch["y"], self.is_binary)

    def test_step(self, batch):
        self.log("test/loss", Stock.training_step(self, batch), batch_size=len(batch["y"]))


class Ours(MultiTaskMixin, Network):
    train_metrics = False

    def configure_tasks(self):
        kind, metric = (
            (BinaryTask, BinaryAUROC()) if self.is_binary else (RegressionTask, R2Score())
        )
        return [kind("y", columns=range(self.head.out_features), metrics={"score": metric})]


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def true_score(output, label, is_binary):
    scores = []
    for predicted, gold in zip(output.T, label.T):
        known = ~gold.isnan()
        if len(gold[known].unique()) > 1:
            scores.append((roc_auc_score if is_binary else r2_score)(gold[known], predicted[known]))
    return statistics.mean(scores)


def measure(model_type, inputs, labels, is_binary, seed):
    L.seed_everything(seed, verbose=False)
    train, test = torch.randperm(len(inputs)).split(len(inputs) * 4 // 5)[:2]
    loaders = [DataLoader(StackDataset(x=inputs[r], y=labels[r]), BATCH) for r in (train, test)]
    options = {**QUIET, "accelerator": "cpu", "accumulate_grad_batches": ACCUMULATION}
    model, step = model_type(labels.shape[1], is_binary), train[: BATCH * ACCUMULATION]
    column_losses(model({"x": inputs[step]}), labels[step], is_binary).backward()
    true_gradient = flat_gradient(model)
    L.Trainer(**options, max_steps=1).fit(model, loaders[0])
    gradient_error = (model.gradient - true_gradient).norm() / true_gradient.norm()

    trainer = L.Trainer(**options | {"max_epochs": EPOCHS})
    trainer.fit(model, loaders[0])
    (logged,) = trainer.test(model, loaders[1], verbose=False)
    output = model({"x": inputs[test]}).detach()
    loss_error = abs(logged["test/loss"] / column_losses(output, labels[test], is_binary) - 1)
    score = true_score(output, labels[test], is_binary)
    return (
        gradient_error.item(),
        loss_error.item(),
        abs(logged.get("test/score", np.nan) - score),
        score,
    )


def load(path, rows, columns, is_binary):
    if path is None:
        inputs = (torch.rand(rows, 1024) < 0.03).float()
        labels = inputs @ torch.randn(1024, 4) @ torch.randn(4, columns) + 3 * torch.randn(
            rows, columns
        )
        labels = (labels > 0).float() if is_binary else labels
        labels[torch.rand(rows, columns) > torch.linspace(0.05, 0.9, columns)] = torch.nan
    else:
        data = np.load(path)
        inputs = torch.from_numpy(np.unpackbits(data["bits"], axis=1)).float()
        labels = torch.from_numpy(data["labels"])
    if not is_binary:
        labels = labels - labels.nanmean(0)
        labels = labels / labels.square().nanmean(0).sqrt()
    return inputs, labels, is_binary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--adme", "--toxcast"):
        parser.add_argument(name, help="an .npz with packed fingerprint `bits` and `labels`")
    arguments = parser.parse_args()
    start()
    torch.manual_seed(0)
    sets = {
        "ADME (R2)": load(arguments.adme, 3521, 6, False),
        "ToxCast (AUROC)": load(arguments.toxcast, 8597, 617, True),
    }
    rows = []
    for name, data in sets.items():
        for label, model_type in (("stock", Stock), ("ours", Ours)):
            runs = np.array([measure(model_type, *data, seed) for seed in range(SEEDS)])
            errors = ["" if np.isnan(error) else f"{error:.2g}" for error in runs[:, :3].mean(0)]
            rows.append([name, label, *errors, ", ".join(f"{score:.3f}" for score in runs[:, 3])])
    header = [
        "Data",
        "Code",
        "Gradient error",
        "Logged loss error",
        "Logged score error",
        "Test score by seed",
    ]
    print_table(f"Batches of {BATCH}, {ACCUMULATION} to a step", header, rows)
