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

BATCH, STEP_ROWS, SEEDS, EPOCHS = 8, 128, 3, 5
BATCH_SIZES = 8, 32, 64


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


def fit_options(batch_size):
    return {**QUIET, "accelerator": "cpu", "accumulate_grad_batches": STEP_ROWS // batch_size}


def gradient_error(model_type, inputs, labels, is_binary, seed, batch_size):
    """Of the first step, relative to one big batch."""
    L.seed_everything(seed, verbose=False)
    step = torch.randperm(len(inputs))[:STEP_ROWS]
    model = model_type(labels.shape[1], is_binary)
    column_losses(model({"x": inputs[step]}), labels[step], is_binary).backward()
    true_gradient = flat_gradient(model)
    loader = DataLoader(StackDataset(x=inputs[step], y=labels[step]), batch_size)
    L.Trainer(**fit_options(batch_size)).fit(model, loader)
    return ((model.gradient - true_gradient).norm() / true_gradient.norm()).item()


def train_and_test(model_type, inputs, labels, is_binary, seed):
    """The errors of the logged loss and score, and the true score."""
    L.seed_everything(seed, verbose=False)
    train, test = torch.randperm(len(inputs)).split(len(inputs) * 4 // 5)[:2]
    loaders = [DataLoader(StackDataset(x=inputs[r], y=labels[r]), BATCH) for r in (train, test)]
    model = model_type(labels.shape[1], is_binary)
    trainer = L.Trainer(**fit_options(BATCH) | {"max_epochs": EPOCHS})
    trainer.fit(model, loaders[0])
    (logged,) = trainer.test(model, loaders[1], verbose=False)
    output = model({"x": inputs[test]}).detach()
    loss_error = abs(logged["test/loss"] / column_losses(output, labels[test], is_binary) - 1)
    score = true_score(output, labels[test], is_binary)
    return loss_error.item(), abs(logged.get("test/score", np.nan) - score), score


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
    gradients, scores = [], []
    for name, data in sets.items():
        for code, model_type in (("stock", Stock), ("ours", Ours)):
            errors = [
                np.mean([gradient_error(model_type, *data, seed, size) for seed in range(SEEDS)])
                for size in BATCH_SIZES
            ]
            gradients.append([name, code, *(f"{error:.2g}" for error in errors)])
            runs = np.array([train_and_test(model_type, *data, seed) for seed in range(SEEDS)])
            errors = ["" if np.isnan(error) else f"{error:.2g}" for error in runs[:, :2].mean(0)]
            scores.append([name, code, *errors, ", ".join(f"{score:.3f}" for score in runs[:, 2])])
    header = ["Data", "Code", *(f"Batches of {size}" for size in BATCH_SIZES)]
    print_table(f"Gradient error in a step of {STEP_ROWS} rows", header, gradients)
    header = ["Data", "Code", "Logged loss error", "Logged score error", "Test score by seed"]
    print_table(f"After {EPOCHS} epochs in batches of {BATCH}", header, scores)
