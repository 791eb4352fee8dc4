"""A mixin on a module that has its own steps, logs, callbacks and ways to be exported."""

import copy

import lightning as L
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import default_collate

from lightning_devmove import (
    BatchTransfer,
    LossScaleGuard,
    MasterWeightsPrecision,
    MulticlassTask,
    MultiTaskMixin,
    PredictionCollector,
    TaskMixer,
    TransferMonitor,
)

from .helpers import make_trainer
from .models import (
    Body,
    Net,
    assert_same_weights,
    chunks,
    loader,
    make_rows,
    plain_losses,
    train_plainly,
    weights_of,
)
from .test_multitask import Small, as_loader

ROWS = make_rows(24)
BATCH = {"x": torch.eye(4), "y": torch.tensor([0, 1, 2, -100])}


class Existing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.head, self.calls = torch.nn.Linear(4, 3), []

    def forward(self, batch):
        return self.head(batch["x"])

    def training_step(self, batch):
        self.calls.append("training_step")
        return F.cross_entropy(self(batch), batch["y"])

    def predict_step(self, batch, batch_idx):
        return "mine", batch_idx

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Adopted(MultiTaskMixin, Existing):
    def configure_tasks(self):
        return [MulticlassTask("y")]


class Extended(Adopted):
    def training_step(self, batch):
        return super().training_step(batch)


@pytest.mark.parametrize("kind", [Adopted, Extended])
def test_the_users_steps_win_and_one_that_never_gathers_is_told_at_once(kind):
    model, trainer, data = kind(), make_trainer(max_steps=1), as_loader(BATCH, BATCH)
    with pytest.warns(UserWarning, match=r"did not call self.gather_losses.*Return `self.gather"):
        trainer.fit(model, data)
    assert model.calls == ["training_step"]
    assert trainer.predict(model, data) == [("mine", 0), ("mine", 1)]
    (found,) = trainer.test(model, data)
    assert found["test/loss"] == pytest.approx(F.cross_entropy(model(BATCH), BATCH["y"]).item())


def test_a_batch_passes_through_the_mixins_own_two_hooks(monkeypatch):
    calls = []
    for name in ("on_before_batch_transfer", "transfer_batch_to_device"):
        hook = getattr(MultiTaskMixin, name)
        spy = lambda self, *args, hook=hook: calls.append(hook.__name__) or hook(self, *args)  # noqa: E731
        monkeypatch.setattr(MultiTaskMixin, name, spy)
    make_trainer(accumulate_grad_batches=2).fit(Net(), loader(ROWS[:8], 4))
    assert calls == ["on_before_batch_transfer"] * 2 + ["transfer_batch_to_device"] * 2


class TestsInTheFit(L.Callback):
    __test__ = False

    def __init__(self, how):
        self.how, self.results = how, []

    def on_train_epoch_end(self, trainer, module):
        if self.how == "same trainer":
            state = copy.deepcopy(trainer.state)
            self.results += trainer.test(module, loader(ROWS, 5), verbose=False)
            trainer.state = state

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if self.how == "second trainer" and index == 1:  # a step's end: a run clears the gradients
            self.results += make_trainer().validate(module, loader(ROWS, 5), verbose=False)
            module.trainer = trainer


@pytest.mark.parametrize("how", ["same trainer", "second trainer"])
@pytest.mark.parametrize("with_callbacks", [False, True])
def test_a_fit_goes_on_exactly_after_a_run_within_it(how, with_callbacks):
    nested, model = TestsInTheFit(how), Net(skips_idle=True)
    callbacks = [BatchTransfer(), TransferMonitor(summary=False), PredictionCollector()]
    trainer = make_trainer(
        callbacks=[*callbacks * with_callbacks, nested], accumulate_grad_batches=2, max_epochs=2
    )
    before = list(trainer.callbacks)
    model.train_dataloader = lambda: loader(ROWS, 4)  # a test makes the Trainer ask again
    trainer.fit(model)
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 8) * 2)[0])
    assert [len(result) for result in nested.results] == [9, 9]
    assert model.task_scores["train"].rows["rare"]["labels"] == 2
    assert trainer.callbacks == before and "batch_to_device" not in vars(trainer.strategy)


def test_a_checkpoint_still_finds_the_validation_loss_after_a_test():
    nested, model = TestsInTheFit("same trainer"), Net()
    nested.on_validation_epoch_end, nested.on_train_epoch_end = (
        nested.on_train_epoch_end,
        lambda *_: None,
    )
    checkpoint = ModelCheckpoint(monitor="val/loss")
    trainer = make_trainer(callbacks=[nested, checkpoint], enable_checkpointing=True)
    trainer.fit(model, loader(ROWS, 4), loader(ROWS, 4))
    assert checkpoint.best_model_score.item() == pytest.approx(nested.results[0]["test/loss"])


def test_so_does_a_fit_with_master_weights_and_labels_stay_exact():
    def fit(*callbacks):
        rows, model, guard = (
            make_rows(24, dtype=torch.float32),
            Net(dtype=torch.float32),
            LossScaleGuard(),
        )
        options = {"plugins": [MasterWeightsPrecision()], "max_epochs": 2}
        trainer = make_trainer(callbacks=[guard, *callbacks], **options)
        model.train_dataloader = lambda: loader(rows, 4)
        trainer.fit(model)
        return weights_of(model), guard.scale, guard.skipped_steps

    torch.testing.assert_close(fit(TestsInTheFit("same trainer")), fit(), rtol=0, atol=0)


def test_an_error_in_a_run_within_a_fit_leaves_the_trainer_as_it_was_found():
    model, trainer = Net(), make_trainer(callbacks=[TestsInTheFit("same trainer"), BatchTransfer()])
    model.on_test_batch_end = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, loader(ROWS, 4))
    assert len(trainer.callbacks) == 2 and "batch_to_device" not in vars(trainer.strategy)
    assert model.active["rare"].count is None


@pytest.mark.parametrize("order", [["good", "bad"], ["bad", "good"], "mixer"])
def test_a_loader_without_any_label_path_is_reported_by_name(order):
    loaders = {
        "good": as_loader(BATCH),
        "bad": as_loader(*[{"x": BATCH["x"], "ys": BATCH["y"]}] * 2),
    }
    data = TaskMixer(loaders) if order == "mixer" else {name: loaders[name] for name in order}
    with pytest.warns(UserWarning, match=r"loader 'bad' has no task's label.*'ys'") as caught:
        make_trainer().test(Adopted(), data)
    assert sum("no task's label" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("whole_module", [True, False])
def test_a_forward_that_asks_active_is_compiled(whole_module):
    products = []

    def backend(graph, inputs):
        products.append(sum("linear" in str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    model = Net(skips_idle=True)
    if not whole_module:
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    compiled = torch.compile(model, backend=backend) if whole_module else model
    make_trainer().fit(compiled, loader(ROWS, 4))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 4))[0])
    assert {5, 6} <= set(products) and len(products) < 8  # with and without the rare head


class Selective(Net):
    def forward(self, batch):
        features = self.body.trunk(batch["x"])
        names = [name for name in ("logp", "rare") if self.active[name]]
        return {name: self.body.heads[name](self.active[name].select(features)) for name in names}


@pytest.mark.parametrize("has_trained", [False, True])
def test_outside_a_step_it_exports_and_compiles_whole(has_trained):
    model, batch = Selective(), {"x": torch.rand(3, 6).double()}
    if has_trained:
        make_trainer().predict(model, as_loader(batch))
    torch.compiler.reset()
    exported = torch.export.export(model, (batch,), strict=True).module()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close([exported(batch), compiled(batch)], [model(batch)] * 2)


class Scriptable(MultiTaskMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 3)

    def configure_tasks(self):
        return [MulticlassTask("y")]

    def forward(self, batch: dict[str, torch.Tensor]):
        return self.head(batch["x"])


@pytest.mark.filterwarnings("ignore:.*(to_torchscript|torch.jit).* deprecated")
@pytest.mark.parametrize("method", ["script", "trace"])
def test_to_torchscript(method):
    model = Scriptable()
    make_trainer().test(model, as_loader(BATCH))
    scripted = model.to_torchscript(method=method, example_inputs=(BATCH,))
    torch.testing.assert_close(scripted(BATCH), model(BATCH))


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaled_step_without_labels_moves_nothing(fused):
    def fit(*batches):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        model = Small([MulticlassTask("y")], lambda m, b: m.head(b["x"]))
        model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
        plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        make_trainer(plugins=[plugin]).fit(model, as_loader(*batches))
        return weights_of(model)

    unlabelled = {**BATCH, "y": torch.full((4,), -100)}
    assert torch.equal(fit(unlabelled, BATCH, unlabelled, BATCH), fit(BATCH, BATCH))


# Logging.


def test_the_bar_and_callbacks_get_every_steps_losses_between_logging_steps():
    on_bar, monitored = [], []

    class Bar(TQDMProgressBar):
        def on_train_batch_end(self, trainer, module, *args):
            on_bar.append(self.get_metrics(trainer, module)["train/loss"])
            monitored.append(trainer.callback_metrics["train/tox/loss"].item())

    model, checkpoint = Net(), ModelCheckpoint(monitor="train/tox/loss", every_n_train_steps=1)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0)
    options = {"enable_progress_bar": True, "enable_checkpointing": True}
    make_trainer(callbacks=[Bar(), checkpoint], **options).fit(model, loader(ROWS, 8))
    steps = [plain_losses(Body()(b["x"]), b) for b in map(default_collate, chunks(ROWS, 8))]
    tox = [sum(step[f"tox/{name}"].item() for name in "abc") / 3 for step in steps]
    totals = [(sum(step.values()) - step["family"] / 2).item() for step in steps]
    assert on_bar == pytest.approx(totals) and monitored == pytest.approx(tox)
    assert checkpoint.best_model_score.item() == pytest.approx(min(tox))


def fit_and_read_the_log(model, *callbacks):
    trainer = make_trainer(logger=CSVLogger("."), log_every_n_steps=1, callbacks=list(callbacks))
    trainer.fit(model, loader(ROWS, 8), loader(ROWS, 8))
    return trainer, pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv")


def test_the_users_step_is_the_axis_of_our_figures_too():
    class Stepping(Net):
        def on_train_batch_end(self, outputs, batch, index):
            self.log("step", 100.0 + index)

        def on_validation_epoch_end(self):
            self.log("step", 200.0)

        def on_train_epoch_end(self):
            self.log("step", 300.0)

    callbacks = TransferMonitor(summary=False), TestsInTheFit("same trainer")
    _, log = fit_and_read_the_log(Stepping(), *callbacks)
    keys = "train/loss", "transfer/move_seconds", "val/loss", "train/loss_epoch"
    steps = [log.dropna(subset=key)["step"].tolist() for key in keys]
    assert steps == [[100, 101, 102], [100, 101, 102], [200], [300]]


def test_a_key_that_the_user_logs_is_the_users_alone():
    seen = []

    class Logging(Net):
        def training_step(self, batch):
            self.log(f"{'train' if self.training else 'val'}/loss", -1.0, batch_size=8)
            return super().training_step(batch)

        validation_step = training_step

    class Reader(L.Callback):
        def on_validation_end(self, trainer, module):
            seen.append(trainer.callback_metrics["val/loss"].item())

        def on_train_end(self, trainer, module):
            seen.append(trainer.callback_metrics["train/loss"].item())

    model = Logging()
    trainer, log = fit_and_read_the_log(model, Reader())
    assert seen == [-1, -1] and "val/loss" not in trainer.progress_bar_metrics
    assert [log[key].dropna().tolist() for key in ("train/loss", "val/loss")] == [[-1] * 3, [-1]]
    assert log["train/loss_epoch"].count() == 1 and log["train/loss_epoch"].max() > 0
    assert model.task_scores["val"].figures["loss"] > 0 and log["val/tox/loss"].max() > 0


def test_a_callback_may_take_a_batch_through_the_loops_three_calls_itself():
    class Sampling(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            batch = trainer.precision_plugin.convert_input(BATCH)
            self.batch = trainer.strategy.batch_to_device(module.on_before_batch_transfer(batch, 0))

    sampling, model = Sampling(), Small([MulticlassTask("y")], lambda m, b: m.head(b["x"]))
    make_trainer(callbacks=[sampling], precision="bf16-true").fit(model, as_loader(BATCH))
    assert sampling.batch["x"].dtype is torch.bfloat16 and sampling.batch["y"] is BATCH["y"]
