"""Samples of released formats, which must open for ever. Never write one again: add another.

Those of hyperparameters, predictions and the mixer's version 1 are tested beside their features.
"""

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchjd.aggregation import GradVac
from torchjd.scalarization import DWA, UW

from lightning_devmove import (
    GradientAggregation,
    LossScaleGuard,
    MasterWeightsPrecision,
    MultiTaskMixin,
    RegressionTask,
    TaskMixer,
)

from .helpers import ROOT, make_trainer
from .test_mixer import Stream

pytestmark = pytest.mark.filterwarnings("ignore:The loaded checkpoint was produced with")

STORED = ROOT / "tests" / "stored"
X = torch.linspace(-1, 1, 16).view(8, 2)
ROWS = [{"x": x, "a": x[0] + 1, "bc": torch.stack([-2 * x[0], x[1] ** 2])} for x in X]


class Tiny(MultiTaskMixin, L.LightningModule):
    """The model of every sample, so it must stay as it is."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        nn.utils.vector_to_parameters(torch.tensor([0.5, -0.25, 0.125]), self.parameters())
        self.tasks = [RegressionTask("a"), RegressionTask("bc", columns=["b", "c"])]

    def configure_tasks(self):
        return self.tasks

    def forward(self, batch):
        output = self.layer(batch["x"])
        return {"a": output, "bc": output.expand(-1, 2)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)


def fit(sample, **options):
    """A sample was saved after two epochs. The tests' figures are of three, in an unbroken run."""
    trainer = make_trainer(max_epochs=3, **options)
    trainer.fit(Tiny(), DataLoader(ROWS, 4), ckpt_path=STORED / sample)
    return trainer


def weights(trainer):
    return nn.utils.parameters_to_vector(trainer.lightning_module.parameters()).tolist()


def make_mixer():
    loaders = {
        "a": DataLoader(range(100, 120), 2, shuffle=True),
        "b": StatefulDataLoader(Stream(10), 2),
    }
    return TaskMixer(loaders, weights={"a": 1, "b": 1})


def test_a_mixers_state_of_version_2_resumes():
    stored, mixer = torch.load(STORED / "mixer-2.pt", weights_only=True), make_mixer()
    state = stored["state"]
    assert [state[key] for key in ("version", "seed", "epoch", "position")] == [2, 5, 1, 8]
    mixer.load_state_dict(state)
    epochs = [[batch.tolist() for batch in mixer] for _ in range(2)]
    assert [len(one) for one in epochs] == [7, 15] and epochs == stored["rest"]


def test_changed_task_weights_of_version_1_resume():
    stored = torch.load(STORED / "task-weights-1.ckpt", weights_only=True)
    assert stored["devmove_task_weights"]["version"] == 1
    trainer = fit("task-weights-1.ckpt")
    a, bc = trainer.lightning_module.tasks
    assert (a.weight, list(bc.weight)) == (0.25, [2, 0.5])
    assert weights(trainer) == pytest.approx([-0.233967, -0.94956, 0.383053], abs=1e-5)
    trainer.save_checkpoint("again.ckpt")
    again = torch.load("again.ckpt", weights_only=True)["devmove_task_weights"]["tasks"]
    assert {name: one["first"] for name, one in again.items()} == {"a": 3, "bc": 1}


METHODS = {"dwa": DWA, "gradvac": GradVac, "uw": lambda: UW(3)}


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("dwa", [0.17556, -0.513429, 0.582581]),
        ("gradvac", [0.368647, -0.326948, 0.533039]),
        ("uw", [0.268721, -0.427519, 0.528205]),
    ],
)
def test_an_aggregations_state_of_version_1_resumes(method, expected):
    sample = f"aggregation-1-{method}.ckpt"
    stored = torch.load(STORED / sample, weights_only=True)
    assert stored["callbacks"]["GradientAggregation"]["version"] == 1
    trainer = fit(sample, callbacks=[GradientAggregation(METHODS[method]())])
    assert weights(trainer) == pytest.approx(expected, abs=1e-5)


def test_a_master_weights_state_of_version_1_resumes():
    stored = torch.load(STORED / "master-weights-1.ckpt", weights_only=True)
    assert stored["MasterWeightsPrecision"]["version"] == 1
    plugin = MasterWeightsPrecision("float16", init_scale=2.0)
    trainer = fit("master-weights-1.ckpt", plugins=[plugin])
    assert (plugin.scaler.get_scale(), plugin.skipped_steps) == (16384, 2)
    assert weights(trainer) == pytest.approx([0.3069, -0.3933, 0.4986], abs=1e-3)


def test_a_guards_state_of_version_1_resumes():
    stored = torch.load(STORED / "loss-scale-guard-1.ckpt", weights_only=True)
    assert stored["callbacks"]["LossScaleGuard"]["version"] == 1
    guard, scaler = LossScaleGuard(), torch.amp.GradScaler("cpu", 2.0)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    fit("loss-scale-guard-1.ckpt", plugins=[plugin], callbacks=[guard])
    assert (guard.scale, guard.skipped_steps) == (16384, 2)
