"""The CLI, pickling, checkpoints, Fabric, importing and type checking."""

import io
import pickle
import subprocess
import sys

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import default_collate
from torchmetrics.classification import BinaryAUROC

import lightning_devmove as devmove
from examples import cli

from .helpers import QUIET, ROOT, make_trainer
from .models import (
    Body,
    Net,
    assert_same_weights,
    chunks,
    loader,
    make_optimizer,
    make_rows,
    train_plainly,
    weights_of,
)

ROWS = make_rows(24)


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:.*tensorboardX")
def test_the_shipped_config_trains_and_its_checkpoint_loads():
    arguments = ["fit", f"--config={ROOT / 'examples' / 'cli.yaml'}", "--trainer.accelerator=cpu"]
    run = LightningCLI(cli.Net, cli.MadeUpData, args=arguments)
    assert run.trainer.callback_metrics["val/signs/auroc"] > 0.9
    path = run.trainer.checkpoint_callback.best_model_path
    torch.load(path, weights_only=True)
    assert cli.Net.load_from_checkpoint(path).tasks[0].names == ("signs/first", "signs/second")


class Configured(Net):
    def __init__(self, tasks, extra=None):
        super().__init__()
        self.save_hyperparameters()

    def configure_tasks(self):
        return self.hparams.tasks


def squared(output, label):
    return (output - label) ** 2


def saved(tasks, extra=None):
    model, trainer = Configured(tasks, extra), make_trainer(logger=CSVLogger("."))
    trainer.fit(model, loader(ROWS, 8))
    trainer.save_checkpoint("model.ckpt")
    torch.load("model.ckpt", weights_only=True)
    return make_trainer().test(model, loader(ROWS, 8))


@pytest.mark.filterwarnings("ignore:Skipping .* safely dump to YAML")  # as for any metric
def test_tasks_and_callbacks_as_hyperparameters_survive_a_weights_only_load():
    tasks = Net(with_metrics=True).configure_tasks()
    tasks[-1] = devmove.RegressionTask(
        "rare", loss=torch.nn.HuberLoss("none"), weight=np.float64(2)
    )
    expected = saved(tasks, devmove.BatchTransfer(keep_dtype=["x"]))
    admitted = torch.serialization.get_safe_globals()
    with open("model.ckpt", "rb") as file:
        loaded = Configured.load_from_checkpoint(io.BytesIO(file.read()))
    assert isinstance(loaded.hparams.extra, devmove.BatchTransfer)
    assert make_trainer().test(loaded, loader(ROWS, 8)) == expected
    assert set(torch.serialization.get_safe_globals()) == set(admitted)
    make_trainer(max_epochs=2).fit(loaded, loader(ROWS, 8), ckpt_path="model.ckpt")


def test_a_stored_function_is_not_loaded_unasked():
    saved([devmove.RegressionTask("logp", loss=squared)])
    with pytest.raises(pickle.UnpicklingError, match=r"RegressionTask.*weights_only=False"):
        Configured.load_from_checkpoint("model.ckpt")
    assert Configured.load_from_checkpoint("model.ckpt", tasks=[]).hparams.tasks == []
    trusted = Configured.load_from_checkpoint("model.ckpt", weights_only=False)
    assert trusted.hparams.tasks[0].loss is squared


@pytest.mark.filterwarnings("ignore:The loaded checkpoint was produced with")
def test_hyperparameters_of_format_version_1_still_load():
    (task,) = Configured.load_from_checkpoint(
        ROOT / "tests" / "stored" / "tasks-1.ckpt"
    ).hparams.tasks
    assert task.names == ("tox/a", "tox/b", "tox/c") and isinstance(
        task.metrics["auroc"], BinaryAUROC
    )


def test_callbacks_and_tasks_pickle_after_a_run():
    callbacks = [
        devmove.BatchTransfer(keep_dtype=["x"]),
        devmove.PredictionCollector(),
        devmove.TransferMonitor(),
    ]
    tasks = Net(with_metrics=True).configure_tasks()
    results = []
    for _ in range(2):
        model, trainer = Configured(tasks), make_trainer(callbacks=callbacks, precision="64-true")
        trainer.fit(model, loader(ROWS, 8), loader(ROWS, 8))
        results.append(weights_of(model))
        callbacks, tasks = pickle.loads(pickle.dumps((callbacks, tasks)))
    assert torch.equal(*results)


class OtherNet(devmove.MultiTaskMixin, pytorch_lightning.LightningModule):
    skips_idle = with_metrics = True
    forward, configure_tasks, configure_optimizers = (
        Net.forward,
        Net.configure_tasks,
        Net.configure_optimizers,
    )


def test_a_multi_task_run_under_pytorch_lightning():
    model, collector = OtherNet(), devmove.PredictionCollector()
    model.body = Body()
    callbacks = [collector, devmove.TransferMonitor()]
    trainer = pytorch_lightning.Trainer(**QUIET, accumulate_grad_batches=2, callbacks=callbacks)
    trainer.fit(model, loader(ROWS, 4), loader(ROWS, 4))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 8))[0])
    assert collector.results["rare"].uids == [1, 20] and "val/auroc" in trainer.callback_metrics


def test_the_functions_in_fabric():
    fabric, body = L.Fabric(accelerator="cpu"), Body()
    model, optimizer = fabric.setup(body, make_optimizer(body.parameters()))
    tasks = Net().configure_tasks()
    for rows in chunks(ROWS, 4):
        batch = devmove.move_to_device(default_collate(rows), fabric.device)
        optimizer.zero_grad()
        fabric.backward(devmove.gather_losses(tasks, model(batch["x"]), batch).loss)
        optimizer.step()
    assert_same_weights(weights_of(body), train_plainly(chunks(ROWS, 4))[0])


IMPORT_CHECK = """
import sys, warnings, lightning, torch
def state():
    random = torch.get_rng_state().tolist()
    return list(warnings.filters), set(torch.serialization.get_safe_globals()), random
before, modules = state(), set(sys.modules)
import lightning_devmove
assert state() == before and not torch.cuda.is_initialized()
packages = {name.partition(".")[0] for name in sys.modules} - {m.partition(".")[0] for m in modules}
assert packages - set(sys.stdlib_module_names) == {"lightning_devmove"}, packages
"""


def test_importing_changes_nothing_and_loads_no_other_library():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK], cwd=ROOT, check=True, timeout=120)
