"""A multi-task model that uses most options, and its loss written out in plain torch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy
from torchmetrics.regression import MeanSquaredError, PearsonCorrCoef

from lightning_devmove import BinaryTask, MulticlassTask, MultiTaskMixin, RegressionTask

ASSAYS = ["a", "b", "c"]
CLASS_WEIGHT = [0.5, 2.0, 1.0, 3.0]
WIDTHS = {"tox": 3, "family": 4, "logp": 1, "tags": 5 * 3, "rare": 1}


def make_rows(count, seed=0, dtype=torch.float64):
    """Rows with holes in every label. "rare" is labelled in only rows 1 and 20."""
    generator = torch.Generator().manual_seed(seed)

    def rand(*shape):
        return torch.rand(count, *shape, generator=generator, dtype=dtype)

    def holes(values, share, missing):
        return values.masked_fill(rand(*values.shape[1:]) < share, missing)

    table = {
        "id": torch.arange(count) + 1000,
        "x": rand(6) - 0.5,
        "y": holes(rand(3).round(), 0.4, torch.nan),
        "family": holes((rand() * 4).long(), 0.5, -100),
        "logp": holes(rand() * 3, 0.5, torch.nan),
        "w": rand() + 0.1,
        "tags": holes((rand(5) * 3).long(), 0.7, -100),
        "rare": torch.full((count,), torch.nan, dtype=dtype),
    }
    table["rare"][1:21:19] = 2.0
    return [{key: values[row] for key, values in table.items()} for row in range(count)]


def loader(rows, batch_size, **options):
    return DataLoader(rows, batch_size=batch_size, **options)


class Body(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.trunk = nn.Linear(6, 8, dtype=dtype)
            self.heads = nn.ModuleDict({k: nn.Linear(8, n, dtype=dtype) for k, n in WIDTHS.items()})

    def forward(self, x, names=tuple(WIDTHS)):
        features = self.trunk(x).tanh()
        outputs = {name: self.heads[name](features) for name in names}
        if "tags" in outputs:
            outputs["tags"] = outputs["tags"].view(-1, 5, 3)
        return outputs


def make_optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.1, foreach=False)


class Net(MultiTaskMixin, L.LightningModule):
    def __init__(self, skips_idle=False, dtype=torch.float64, with_metrics=False):
        super().__init__()
        self.body, self.skips_idle, self.with_metrics = Body(dtype), skips_idle, with_metrics

    def configure_tasks(self):
        def scored(**metrics):
            return metrics if self.with_metrics else None

        return [
            BinaryTask("tox", label="y", columns=ASSAYS, metrics=scored(auroc=BinaryAUROC())),
            MulticlassTask(
                "family",
                weight=0.5,
                class_weight=CLASS_WEIGHT,
                metrics=scored(acc=MulticlassAccuracy(4, average="micro")),
            ),
            RegressionTask(
                "logp",
                sample_weight="w",
                metrics=scored(mse=MeanSquaredError(), r=PearsonCorrCoef()),
            ),
            MulticlassTask(
                "tags",
                average_over="rows",
                metrics=scored(acc=MulticlassAccuracy(3, average="micro")),
            ),
            RegressionTask("rare"),
        ]

    def forward(self, batch):
        return self.body(batch["x"], [n for n in WIDTHS if not self.skips_idle or self.active[n]])

    def configure_optimizers(self):
        return make_optimizer(self.parameters())


def plain_losses(outputs, batch):
    """Each labelled task's mean loss, one task at a time."""
    losses = {}
    for column, name in enumerate(ASSAYS):
        if (known := ~batch["y"][:, column].isnan()).any():
            pair = outputs["tox"][known, column], batch["y"][known, column]
            losses[f"tox/{name}"] = F.binary_cross_entropy_with_logits(*pair)
    if (batch["family"] != -100).any():
        weight = outputs["family"].new_tensor(CLASS_WEIGHT)
        losses["family"] = F.cross_entropy(outputs["family"], batch["family"], weight)
    if (known := ~batch["logp"].isnan()).any():
        errors = (outputs["logp"][known, 0] - batch["logp"][known]) ** 2
        losses["logp"] = (errors * batch["w"][known]).sum() / batch["w"][known].sum()
    if rows := (batch["tags"] != -100).any(1).sum():
        total = F.cross_entropy(outputs["tags"].transpose(1, 2), batch["tags"], reduction="sum")
        losses["tags"] = total / rows
    if (known := ~batch["rare"].isnan()).any():
        losses["rare"] = F.mse_loss(outputs["rare"][known, 0], batch["rare"][known])
    return losses


def plain_loss(outputs, batch):
    losses = plain_losses(outputs, batch)
    return sum(loss * (0.5 if name == "family" else 1) for name, loss in losses.items())


def train_plainly(steps, clip=None, loss_of=plain_loss, dtype=torch.float64):
    """Weights and losses after one big batch for each list of rows in `steps`."""
    body, losses = Body(dtype), []
    optimizer = make_optimizer(body.parameters())
    for rows in steps:
        batch = default_collate(rows)
        optimizer.zero_grad()
        loss = loss_of(body(batch["x"]), batch)
        if torch.is_tensor(loss):
            loss.backward()
            losses.append(loss.item())
        if clip:
            nn.utils.clip_grad_norm_(body.parameters(), clip)
        optimizer.step()
    return weights_of(body), losses


def chunks(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def weights_of(module):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in module.parameters()])


def assert_same_weights(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
