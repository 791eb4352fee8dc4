"""Twelve toxicity assays from molecular fingerprints. About one label in six is missing.

    python examples/tox21.py [path/to/tox21.csv.gz]

Without a path, the file is read from MoleculeNet. The labels are by the Tox21 programme.
"""

import argparse

import lightning as L
import numpy as np
import torch
from molecules import ASSAYS, BITS, TOX21_URL, read_molecules, split
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, StackDataset, Subset
from torchmetrics.classification import BinaryAUROC

from lightning_devmove import BinaryTask, MultiTaskMixin


class ToxNet(MultiTaskMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(BITS, 512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, len(ASSAYS))
        )

    def configure_tasks(self):
        return [BinaryTask("tox", columns=ASSAYS, metrics={"auroc": BinaryAUROC()})]

    def forward(self, batch):
        return {"tox": self.layers(batch["bits"])}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def scikit_learn_auroc(labels, probabilities):
    """The mean over the assays that have both classes, each on its labelled rows."""
    scores = []
    for gold, guess in zip(labels.T, probabilities.T):
        known = ~np.isnan(gold)
        if len(set(gold[known])) == 2:
            scores.append(roc_auc_score(gold[known], guess[known]))
    return np.mean(scores)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", default=TOX21_URL, help="a path or a URL")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    bits, labels = read_molecules(options.csv, ASSAYS)
    train, val, test = (Subset(StackDataset(bits=bits, tox=labels), r) for r in split(len(bits)))
    model = ToxNet()
    trainer = L.Trainer(
        max_epochs=options.epochs,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(train, 128, shuffle=True), DataLoader(val, 128))
    scores = trainer.test(model, DataLoader(test, 128), verbose=False)[0]
    logits = torch.cat([output["tox"] for output in trainer.predict(model, DataLoader(test, 128))])
    reference = scikit_learn_auroc(labels[test.indices].numpy(), logits.sigmoid().numpy())
    print(f"\nTest set\n{model.task_scores['test']}\n")
    print(f"Mean test AUROC: {scores['test/tox/auroc']:.6f} (scikit-learn: {reference:.6f})")


if __name__ == "__main__":
    main()
