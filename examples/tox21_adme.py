"""Two data sets through one trunk: Tox21's assays, and six ADME measurements.

    python examples/tox21_adme.py path/to/tox21.csv.gz path/to/ADME_public_set_3521.csv

The labels are by the Tox21 programme, and by Biogen (Fang et al., 2023;
github.com/molecularinformatics/Computational-ADME).
"""

import argparse

import lightning as L
import torch
from molecules import ASSAYS, BITS, read_molecules, split
from torch import nn
from torch.utils.data import DataLoader, StackDataset, Subset
from torchmetrics.classification import BinaryAUROC
from torchmetrics.regression import PearsonCorrCoef

from lightning_devmove import BinaryTask, MultiTaskMixin, RegressionTask, TaskMixer

ENDPOINTS = {
    "human_clearance": "LOG HLM_CLint (mL/min/kg)",
    "rat_clearance": "LOG RLM_CLint (mL/min/kg)",
    "efflux": "LOG MDR1-MDCK ER (B-A/A-B)",
    "solubility": "LOG SOLUBILITY PH 6.8 (ug/mL)",
    "human_unbound": "LOG PLASMA PROTEIN BINDING (HUMAN) (% unbound)",
    "rat_unbound": "LOG PLASMA PROTEIN BINDING (RAT) (% unbound)",
}


class SharedTrunk(MultiTaskMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(BITS, 512), nn.ReLU(), nn.Dropout(0.5))
        self.heads = nn.ModuleDict(
            {"tox": nn.Linear(512, len(ASSAYS)), "adme": nn.Linear(512, len(ENDPOINTS))}
        )

    def configure_tasks(self):
        return [
            BinaryTask("tox", columns=ASSAYS, metrics={"auroc": BinaryAUROC()}),
            RegressionTask("adme", columns=list(ENDPOINTS), metrics={"r": PearsonCorrCoef()}),
        ]

    def forward(self, batch):
        features = self.trunk(batch["bits"])
        # A batch comes from one data set, so the other's head has nothing to do.
        return {name: head(features) for name, head in self.heads.items() if self.active[name]}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tox21_csv")
    parser.add_argument("adme_csv")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    data = {
        "tox": read_molecules(options.tox21_csv, ASSAYS),
        "adme": read_molecules(options.adme_csv, list(ENDPOINTS.values())),
    }
    train, test = {}, {}
    for name, (bits, labels) in data.items():
        train_rows, _, test_rows = split(len(bits))
        if name == "adme":
            labels = labels - labels[train_rows].nanmean(0)
            labels = labels / labels[train_rows].square().nanmean(0).sqrt()
        rows = StackDataset(**{"bits": bits, name: labels})
        train[name] = DataLoader(Subset(rows, train_rows), 128, shuffle=True)
        test[name] = DataLoader(Subset(rows, test_rows), 128)

    model = SharedTrunk()
    trainer = L.Trainer(
        max_epochs=options.epochs,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, TaskMixer(train))
    scores = trainer.test(model, TaskMixer(test, "sequential"), verbose=False)[0]
    print(f"\nTest sets\n{model.task_scores['test']}\n")
    print(f"Tox21, mean AUROC: {scores['test/tox/auroc']:.4f}")
    print(f"ADME, mean Pearson r: {scores['test/adme/r']:.4f}")


if __name__ == "__main__":
    main()
