"""Segmentation, depth and surface normals on generated images of balls, each partly labelled.

python examples/dense.py
"""

import argparse

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.regression import MeanAbsoluteError

from lightning_devmove import MulticlassTask, MultiTaskMixin, RegressionTask, RowTask

CLASSES = ["wall", "red ball", "blue ball"]
UNLABELLED = 255
SIZE = 24


def make_scene():
    """A ball before a wall 5 m away. The nearer it is, the brighter."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIZE)] * 2, indexing="ij")
    centre, radius, kind = torch.rand(2) - 0.5, 0.4 + 0.3 * torch.rand(()), torch.randint(1, 3, ())
    across, down = (x - centre[0]) / radius, (y - centre[1]) / radius
    towards = (1 - across**2 - down**2).clamp(min=0).sqrt()
    is_ball = towards > 0
    depth = torch.where(is_ball, 2 + 2 * torch.rand(()) - radius * towards, 5)
    normals = torch.stack([across, down, towards]).where(is_ball, torch.eye(3)[2, :, None, None])
    colour = torch.tensor([[0.5, 0.5, 0.5], [1, 0.2, 0.2], [0.2, 0.2, 1]])[is_ball * kind]
    light = torch.stack([1 + 0.5 * normals[0], 1 + 0.5 * normals[1], torch.ones_like(x)])
    scene = {
        "image": colour.movedim(-1, 0) * light * 4 / depth + 0.02 * torch.randn(3, SIZE, SIZE),
        "classes": (is_ball * kind).byte()[None],  # [1, H, W], as a mask file is read
        "depth": depth.masked_fill(torch.rand(SIZE, SIZE) < 0.3, 0)[None],  # 0: no reading
        "normals": normals,
    }
    if torch.rand(()) < 0.4:
        scene["classes"].fill_(UNLABELLED)
    if torch.rand(()) < 0.4:
        scene["normals"].fill_(torch.nan)
    return scene


def dice_loss(logits, classes, is_labelled):
    """One loss for each image."""
    probs = logits.softmax(1) * is_labelled
    wanted = F.one_hot(classes[:, 0].long(), len(CLASSES)).movedim(-1, 1) * is_labelled
    overlap, total = (probs * wanted).sum((2, 3)), (probs + wanted).sum((2, 3))
    return 1 - ((2 * overlap + 1) / (total + 1)).mean(1)


def mean_iou(golds, guesses):
    pairs = [(golds == n, guesses == n) for n in range(len(CLASSES))]
    return np.mean([(gold & guess).sum() / max((gold | guess).sum(), 1) for gold, guess in pairs])


def cosine_loss(output, normals):
    return 1 - F.cosine_similarity(output, normals, dim=1)


def mean_degrees(golds, outputs):
    cosines = (golds * outputs).sum(1) / np.linalg.norm(outputs, axis=1)
    return np.degrees(np.arccos(cosines.clip(-1, 1))).mean()


class SceneNet(MultiTaskMixin, L.LightningModule):
    train_metrics = False

    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(inputs, 24, 3, padding=1) for inputs in (3, 24, 24)]
        self.body = nn.Sequential(*(part for layer in layers for part in (layer, nn.SiLU())))
        widths = {"classes": len(CLASSES), "depth": 1, "normals": 3}
        self.heads = nn.ModuleDict({name: nn.Conv2d(24, n, 1) for name, n in widths.items()})

    def configure_tasks(self):
        return [
            MulticlassTask(
                "classes",
                class_dim=1,
                ignore_index=UNLABELLED,
                classes=CLASSES,
                metrics={"accuracy": MulticlassAccuracy(len(CLASSES))},
            ),
            RowTask(
                "dice",
                label="classes",
                output="classes",
                ignore_index=UNLABELLED,
                loss=dice_loss,
                decode=lambda logits: logits.argmax(1, keepdim=True),
                metrics={"iou": mean_iou},
            ),
            RegressionTask(
                "depth", ignore_index=0, scale=(4.5, 1.0), metrics={"mae": MeanAbsoluteError()}
            ),
            RegressionTask(
                "normals", vector_dim=1, loss=cosine_loss, metrics={"degrees": mean_degrees}
            ),
        ]

    def forward(self, batch):
        features = self.body(batch["image"] - 0.5)
        return {name: head(features) for name, head in self.heads.items()}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    train, test = ([make_scene() for _ in range(count)] for count in (options.images, 128))
    model = SceneNet()
    trainer = L.Trainer(
        max_epochs=options.epochs,
        accumulate_grad_batches=2,
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(train, batch_size=8, shuffle=True))
    (scores,) = trainer.test(model, DataLoader(test, batch_size=32), verbose=False)
    print(f"\nTest set\n{model.task_scores['test']}")
    return scores


if __name__ == "__main__":
    main()
