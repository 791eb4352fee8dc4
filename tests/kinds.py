"""A model with every kind of loss, and the same losses in plain torch on one big batch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from lightning_devmove import (
    BinaryTask,
    LossTask,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    RowTask,
)

from .models import make_optimizer

SHAPES = {
    "text": (7, 4),
    "dice": (4, 4),
    "next": (5, 6),
    "pixels": (3, 2, 2),
    "assays": (3,),
    "normals": (3, 2, 2),
    "years": (2,),
    "gaussian": (2,),
    "censored": (2,),
    "pseudo": (3,),
    "lm": (5, 6),
    "penalty": (2,),
    "watched": (),
}
NAMES = tuple(SHAPES)
MEAN, STD = [2000.0, -5.0], [10.0, 0.5]


def make_rows(count, seed=0, share=0.4, dtype=torch.float64):
    """`share` of each task's rows have no label, and the others have holes."""
    generator = torch.Generator().manual_seed(seed)

    def rand(*shape):
        return torch.rand(count, *shape, generator=generator, dtype=dtype)

    def holes(values, missing, *shape):
        by_row = (rand() < share).view(-1, *[1] * (values.ndim - 1))
        return values.masked_fill(by_row | (rand(*shape or values.shape[1:]) < 0.3), missing)

    lengths = (rand() * 3).long() + 1
    text = ((rand(3) * 3).long() + 1).masked_fill(torch.arange(3) >= lengths[:, None], -100)
    table = {
        "x": rand(6) - 0.5,
        "text": text.masked_fill(rand(1) < share, -100),
        "frames": (rand() * 3).long() + 5,
        "dice": holes(rand(4, 4).round(), torch.nan),
        "next": holes((rand(5) * 6).long(), -100),
        "next weight": rand(5) + 0.1,
        "pixels": holes((rand(1, 2, 2) * 3).long(), 255).byte(),
        "assays": rand(3).round(),
        "w": holes(rand(3) + 0.5, 0),
        "normals": holes(rand(3, 2, 2) + 0.1, 0, 1, 2, 2),
        "years": holes(rand(2) * torch.tensor(STD) + torch.tensor(MEAN), torch.nan),
        "gaussian": holes(rand(), torch.nan),
        "censored": holes(rand(2), torch.nan),
        "is_bound": rand(2) < 0.5,
        "lm": holes((rand(5) * 6).long(), -100),
        "watched": rand(),
    }
    return [{key: values[row] for key, values in table.items()} for row in range(count)]


def ctc(output, label, mask, frames):
    log_probs = output.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_probs, label, frames, mask.sum(1), reduction="none")


def dice(output, label, mask):
    probs = output.sigmoid() * mask
    return 1 - (2 * (probs * label).sum((1, 2)) + 1) / ((probs + label).sum((1, 2)) + 1)


def cosine(output, label):
    return 1 - F.cosine_similarity(output, label, dim=1)


def gaussian(output, label):
    mean, log_variance = output.unbind(1)
    return (log_variance + (label - mean) ** 2 / log_variance.exp()) / 2


def censored(output, label, is_bound):
    return torch.where(is_bound, (label - output).relu(), output - label) ** 2


def rows_in(batch):
    return len(batch["x"])


def make_tasks():
    tasks = [
        RowTask("text", loss=ctc, extras={"frames": "frames"}, average_over="labels"),
        RowTask("dice", loss=dice),
        MulticlassTask("next", shift=1, sample_weight="next weight"),
        MulticlassTask("pixels", class_dim=1, ignore_index=255),
        BinaryTask("assays", columns=list("abc"), mask="w"),
        RegressionTask("normals", vector_dim=1, ignore_index=0, loss=cosine),
        RegressionTask("years", columns=["p", "q"], scale=(MEAN, STD)),
        RegressionTask("gaussian", loss=gaussian),
        RegressionTask(
            "censored", columns=["p", "q"], loss=censored, extras={"is_bound": "is_bound"}
        ),
        MulticlassTask("pseudo", count=rows_in),
        LossTask("lm", "lm", shift=1),
        LossTask("penalty", reduction="sum", weight=0.1),
        RegressionTask("watched", weight=0),
    ]
    return {task.name: task for task in tasks}


class Body(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.trunk = nn.Linear(6, 8, dtype=dtype)
            widths = {name: torch.Size(shape).numel() for name, shape in SHAPES.items()}
            self.heads = nn.ModuleDict({k: nn.Linear(8, n, dtype=dtype) for k, n in widths.items()})

    def head(self, name, features):
        return self.heads[name](features).view(len(features), *SHAPES[name])


def pseudo_labels(logits):
    """As in FixMatch: the model's own guess, where it is confident."""
    confidence, guess = logits.detach().softmax(-1).max(-1)
    return guess.masked_fill(confidence < 0.42, -100)


def causal_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class AllKinds(MultiTaskMixin, L.LightningModule):
    def __init__(self, names=NAMES, selects=False, dtype=torch.float64):
        super().__init__()
        self.body, self.names, self.selects = Body(dtype), names, selects
        for name, head in self.body.heads.items():
            head.requires_grad_(name in names)

    def configure_tasks(self):
        tasks = make_tasks()
        return [tasks[name] for name in self.names]

    def forward(self, batch):
        features, outputs = self.body.trunk(batch["x"]).tanh(), {}
        for name in self.names:
            if not self.selects:
                outputs[name] = self.body.head(name, features)
            elif self.active[name]:
                outputs[name] = self.body.head(name, self.active[name].select_rows(features))
        if "lm" in outputs:
            # Over no labels, this mean and its gradient are NaN.
            labels = batch["lm"][:, 1:]
            log_probs = (
                outputs["lm"][:, :-1].log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
            )
            outputs["lm"] = -(log_probs[..., 0] * (labels >= 0)).sum() / (labels >= 0).sum()
        if "penalty" in outputs:
            outputs["penalty"] = outputs["penalty"].square()
        return outputs

    def training_step(self, batch):
        outputs = self(batch)
        if "pseudo" in outputs:
            batch = batch | {"pseudo": pseudo_labels(outputs["pseudo"])}
        return self.gather_losses(outputs, batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return make_optimizer(self.parameters())


def plain_losses(body, batch):
    """By task or column, the mean loss of each that has a label."""
    features = body.trunk(batch["x"]).tanh()
    out, losses = {name: body.head(name, features) for name in NAMES}, {}
    if rows := [row for row, text in enumerate(batch["text"]) if text[0] > 0]:
        texts = [text[text > 0] for text in batch["text"][rows]]
        log_probs = out["text"][rows].log_softmax(-1).transpose(0, 1)
        lengths = batch["frames"][rows], torch.tensor([len(text) for text in texts])
        total = F.ctc_loss(log_probs, torch.cat(texts), *lengths, reduction="sum")
        losses["text"] = total / lengths[1].sum()
    pairs = [(o[y == y].sigmoid(), y[y == y]) for o, y in zip(out["dice"], batch["dice"])]
    if each := [1 - (2 * p @ y + 1) / (p.sum() + y.sum() + 1) for p, y in pairs if len(y)]:
        losses["dice"] = torch.stack(each).mean()
    if (known := batch["next"][:, 1:] >= 0).any():
        weights, labels = batch["next weight"][:, 1:][known], batch["next"][:, 1:][known]
        each = F.cross_entropy(out["next"][:, :-1][known], labels, reduction="none")
        losses["next"] = each @ weights / weights.sum()
    if (batch["pixels"] != 255).any():
        labels = batch["pixels"][:, 0].long()
        losses["pixels"] = F.cross_entropy(out["pixels"], labels, ignore_index=255)
    for column, name in enumerate("abc"):
        if (known := batch["w"][:, column] > 0).any():
            pair = out["assays"][known, column], batch["assays"][known, column]
            losses[f"assays/{name}"] = F.binary_cross_entropy_with_logits(*pair)
    if (known := batch["normals"].ne(0).any(1)).any():
        losses["normals"] = cosine(out["normals"], batch["normals"])[known].mean()
    for column, name in enumerate("pq"):
        if (known := ~batch["years"][:, column].isnan()).any():
            standard = (batch["years"][known, column] - MEAN[column]) / STD[column]
            losses[f"years/{name}"] = F.mse_loss(out["years"][known, column], standard)
        if (known := ~batch["censored"][:, column].isnan()).any():
            fields = out["censored"], batch["censored"], batch["is_bound"]
            losses[f"censored/{name}"] = censored(*(t[known, column] for t in fields)).mean()
    if (known := ~batch["gaussian"].isnan()).any():
        losses["gaussian"] = gaussian(out["gaussian"][known], batch["gaussian"][known]).mean()
    if ((guess := pseudo_labels(out["pseudo"])) >= 0).any():
        losses["pseudo"] = F.cross_entropy(out["pseudo"], guess, reduction="none").mean()
    if (batch["lm"][:, 1:] >= 0).any():
        losses["lm"] = causal_loss(out["lm"], batch["lm"])
    losses["penalty"] = out["penalty"].square().sum(1).mean()
    losses["watched"] = F.mse_loss(out["watched"], batch["watched"])
    return losses


def plain_loss(body, batch, names=NAMES):
    by_task = [(key.split("/")[0], loss) for key, loss in plain_losses(body, batch).items()]
    trained = [(name, loss) for name, loss in by_task if name in names and name != "watched"]
    return sum(loss * (0.1 if name == "penalty" else 1) for name, loss in trained)
