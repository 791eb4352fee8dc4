"""Tasks and callbacks from YAML: python examples/cli.py fit --config examples/cli.yaml"""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from lightning_devmove import MultiTaskMixin, Task


class Net(MultiTaskMixin, L.LightningModule):
    def __init__(self, tasks: list[Task], widths: dict[str, int]):
        super().__init__()
        self.save_hyperparameters()
        self.tasks = tasks
        self.heads = torch.nn.ModuleDict({key: torch.nn.Linear(8, n) for key, n in widths.items()})

    def configure_tasks(self) -> list[Task]:
        return self.tasks

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = {key: head(batch["x"]) for key, head in self.heads.items()}
        return outputs | {"penalty": outputs["largest"].square()}


class MadeUpData(L.LightningDataModule):
    def train_dataloader(self) -> DataLoader:
        x = torch.randn(512, 8)
        signs = (x[:, :2] > 0).float().masked_fill(torch.rand(512, 2) < 0.3, torch.nan)
        rows: Any = [
            {"x": row, "signs": sign, "largest": row[:3].argmax()} for row, sign in zip(x, signs)
        ]
        return DataLoader(rows, batch_size=32)

    val_dataloader = train_dataloader


if __name__ == "__main__":
    LightningCLI(Net, MadeUpData)
