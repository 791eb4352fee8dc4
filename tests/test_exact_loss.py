"""ExactLoss in one process: the gradient, and the module's being otherwise unchanged."""

import copy
import pickle
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.utils import parameters_to_vector

from lightning_devmove import (
    BatchTransfer,
    ExactLoss,
    MasterWeightsPrecision,
    MulticlassTask,
    MultiTaskMixin,
)

from .exact_loss_models import (
    Evaluated,
    Model,
    as_loader,
    assert_close,
    assert_exact,
    big_batch_loss,
    fit,
    in_steps,
    make_batches,
    make_net,
    random_case,
    train_plainly,
    weights_of,
)
from .helpers import QUIET, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:`training_step` returned `None`")

COUNTS = (1, 12, 0, 7, 2, None, 3)
UNEVEN = make_batches(*COUNTS)


@pytest.mark.parametrize("seed", range(40))
def test_random_steps_equal_one_big_batch(seed):
    options, accumulation, (batches,) = random_case(seed)
    model, clip = Model(**options), 0.3 if seed % 2 else None
    fit(model, batches, accumulation, *[BatchTransfer()] * (seed % 3 == 0), gradient_clip_val=clip)
    assert_exact(model, in_steps(accumulation, batches), clip=clip)


def test_hooks_get_stocks_outputs():
    ours, stock = Model(tells_count=True), Model(tells_count=True)
    batches = make_batches(5, 5, 5, 5, 5, 5, 2, None, 0)
    for model, added in ((ours, [ExactLoss()]), (stock, [])):
        make_trainer(accumulate_grad_batches=3, callbacks=added).fit(model, as_loader(batches))
    torch.testing.assert_close(ours.outputs, stock.outputs, rtol=0, atol=0, equal_nan=True)
    assert ours.outputs[7] == {} and weights_of(stock).isnan().all()
    assert_exact(ours, in_steps(3, batches))


class Gradients(L.Callback):
    def __init__(self):
        self.seen, self.sizes = [], []

    def on_after_backward(self, trainer, module):
        self.sizes.append(module.net[0].weight.grad.norm().item())

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(parameters_to_vector(p.grad for p in module.parameters()).double())


class PlainGradients(Gradients):
    def on_after_backward(self, trainer, module):
        pass


def true_gradient(batches):
    net = make_net()
    return parameters_to_vector(torch.autograd.grad(big_batch_loss(net, batches), net.parameters()))


def scaled_float16():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0))


PRECISIONS = {
    "64-true": (lambda: {"precision": "64-true"}, 1e-6),
    "32-true": (lambda: {"precision": "32-true"}, 1e-6),
    "bf16-mixed": (lambda: {"precision": "bf16-mixed"}, 2e-2),
    "bf16-true": (lambda: {"precision": "bf16-true"}, 2e-2),
    "16-true": (lambda: {"precision": "16-true"}, 3e-3),
    "16-mixed": (lambda: {"plugins": scaled_float16()}, 3e-3),
    "master float16": (lambda: {"plugins": MasterWeightsPrecision()}, 3e-3),
    "master bfloat16": (lambda: {"plugins": MasterWeightsPrecision("bfloat16")}, 2e-2),
}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_earlier_callback_sees_the_true_gradient_in_every_precision(precision, reduction):
    options, tolerance = PRECISIONS[precision]
    batches, watch = make_batches(0, 1, 12, 7, None, dtype=torch.float32), PlainGradients()
    model = Model(reduction, dtype=torch.float32)
    fit(model, batches, 5, watch, **options())
    expected = true_gradient(batches)
    assert (watch.seen[0] - expected).norm() < tolerance * expected.norm()
    assert_exact(model, [batches], 2 * tolerance)  # the step was taken, though it ended in None


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_in_float16_held_gradients_stay_near_stocks_size_whatever_the_counts(reduction):
    batches = [*make_batches(1), *make_batches(600, 600, 600, rows=100)]
    model, watch = Model(reduction, dtype=torch.float32), Gradients()
    trainer = fit(model, batches, 4, watch, plugins=MasterWeightsPrecision(init_scale=1024.0))
    assert trainer.scaler.get_scale() == 1024 and len(watch.sizes) == 4
    for done, size in enumerate(watch.sizes, start=1):
        usual = true_gradient(batches[:done])[:20].norm() * done / 4
        assert 0.5 <= size / 1024 / usual <= 2


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "master float16"])
def test_a_step_without_a_count_leaves_the_optimizer_alone(precision, fused):
    def weights(*counts):
        model = Model(dtype=torch.float32)
        model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
        batches = make_batches(*counts, dtype=torch.float32)
        trainer = fit(model, batches, 2, **PRECISIONS[precision][0]())
        if precision != "32-true":  # no step has passed for an overflow
            assert trainer.scaler.get_scale() == (1024 if precision == "16-mixed" else 128)
        return weights_of(model)

    assert torch.equal(weights(3, 5, 0, 0, None, 0, 0, None), weights(3, 5))
    assert not torch.equal(weights(3, 5), weights_of(make_net(torch.float32)))


def test_sparse_gradients():
    class Sparse(Model):
        def __init__(self):
            super().__init__()
            self.net = nn.Embedding.from_pretrained(torch.eye(3).double(), False, sparse=True)

        def training_step(self, batch):
            return self.net(batch["ids"]).square().sum() / len(batch["ids"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    model = Sparse()
    fit(model, [{"ids": torch.tensor(ids)} for ids in ([0], [1, 1, 2])], 4, exact=ExactLoss())
    assert model.net.weight.diagonal().tolist() == [0.5, 0.0, 0.5]


class Searching(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def search_plainly(batches):
    model = Searching()
    optimizer = model.configure_optimizers()

    def closure():
        optimizer.zero_grad()
        loss = big_batch_loss(model.net, batches)
        loss.backward()
        return loss

    first_loss = optimizer.step(closure).item()
    return weights_of(model), first_loss


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_closure_that_runs_several_times(reduction):
    model, (weights, loss) = Searching(reduction), search_plainly(UNEVEN[1:2])
    fit(model, UNEVEN[1:2], 1)
    assert_close(weights_of(model), weights, 1e-9)
    assert model.logged[0].item() == pytest.approx(loss)
    with pytest.raises(RuntimeError, match=r"LBFGS.*accumulate_grad_batches=1"):
        fit(Searching(reduction), UNEVEN, 2)


def test_a_schedule_of_accumulation_max_steps_and_an_unsized_loader():
    class Stream:
        def __iter__(self):
            return iter(UNEVEN)

    model, schedule = Model(), callbacks.GradientAccumulationScheduler({0: 3, 1: 2})
    fit(model, Stream(), 1, schedule, max_epochs=5, max_steps=5)
    assert_exact(model, in_steps(3, UNEVEN) + in_steps(2, UNEVEN)[:2])


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_a_step_that_begins_with_a_none_batch_keeps_no_old_gradient():
    model = Model()
    fit(model, as_loader([*UNEVEN[:2], None, UNEVEN[3]]), 2)
    assert_exact(model, [UNEVEN[:2], UNEVEN[3:4]])


class NestedTest(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 1:
            # Lightning itself goes on only if these are put back.
            state, first = copy.copy(trainer.state), trainer._logger_connector._first_loop_iter
            self.results = trainer.test(module, as_loader(UNEVEN[3:]), verbose=False)
            trainer.state, trainer._logger_connector._first_loop_iter = state, first


def test_validation_and_a_test_within_a_step():
    model, nested = Evaluated(), NestedTest()
    fit(model, UNEVEN, 4, nested, val=as_loader(UNEVEN), val_check_interval=3)
    assert_exact(model, in_steps(4, UNEVEN))
    loss = big_batch_loss(make_net(), UNEVEN[3:]).item()
    assert nested.results == [{"test/exact_loss": pytest.approx(loss)}]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_a_resumed_step_is_the_mean_of_the_batches_that_it_has():
    class Save(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 2:
                trainer.save_checkpoint("within.ckpt")

    batches, model, seen = make_batches(1, 12, 4, 7, 2, 9), Model(), []
    fit(Model(), batches, 5, Save())
    model.on_train_batch_start = lambda batch, index: seen.append((index // 5, batch))
    fit(model, batches, 5, ckpt_path="within.ckpt")
    steps = [[batch for step, batch in seen if step == number] for number in (0, 1)]
    assert 1 < len(steps[0]) < 5
    assert_exact(model, steps)


def test_copies_of_the_module_and_swas_pass_without_backward():
    class Copying(Model):
        def training_step(self, batch):
            assert "training_step" not in vars(copy.deepcopy(self))
            return self.step(batch)

    def weights(batches, accumulation, *added):
        model = Copying()
        model.norm = nn.BatchNorm1d(1)  # for which SWA makes its pass
        swa = callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2, device=None)
        options = {"accumulate_grad_batches": accumulation, "max_epochs": 3}
        make_trainer(callbacks=[swa, *added], **options).fit(model, as_loader(batches))
        return weights_of(model)

    whole = {key: torch.cat([batch[key] for batch in UNEVEN[:4]]) for key in "xy"}
    assert_close(weights(UNEVEN[:4], 4, ExactLoss("y")), weights([whole], 1))


@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="new in Lightning 2.6")
def test_an_average_of_the_weights_follows_exact_steps():
    model, average = Model(), callbacks.EMAWeightAveraging(decay=0.5)
    fit(model, UNEVEN[:4], 2, average)
    first, second = (train_plainly(in_steps(2, UNEVEN[:end]))[0] for end in (2, 4))
    assert_close(weights_of(model), (first + second) / 2)


def test_a_compiled_module_is_compiled_once():
    class Compiled(Model):
        def training_step(self, batch):
            labels = batch["y"].flatten()
            return nn.functional.cross_entropy(self.net(batch["x"]).flatten(0, 1), labels)

    model, graphs, batches = Compiled(), [], make_batches(1, 12, 0, 7, 2)
    fit(torch.compile(model, backend=lambda g, _: graphs.append(g) or g), batches, 3)
    assert_exact(model, in_steps(3, batches))
    assert len(graphs) == 1


def test_the_tuner_sees_exact_steps_and_leaves_no_trace():
    class Tuned(Model):
        lr = 0.3

        def on_before_optimizer_step(self, optimizer):
            watch.on_before_optimizer_step(None, self, optimizer)

    model, watch, data = Tuned(), Gradients(), as_loader(UNEVEN[:4])
    trainer = make_trainer(callbacks=[ExactLoss("y")], accumulate_grad_batches=2)
    Tuner(trainer).lr_find(model, data, num_training=2, update_attr=False)
    assert_close(watch.seen[0], true_gradient(UNEVEN[:2]))
    assert "training_step" not in vars(trainer.strategy)


def test_an_empty_step_while_the_callbacks_are_away_costs_no_later_gradient():
    class Away(Model):
        def on_train_batch_start(self, batch, index):
            self.trainer.callbacks = [exact] * index  # as the Tuner does within a fit

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    model, exact = Away(dtype=torch.float32), ExactLoss("y")
    batches = make_batches(0, 7, dtype=torch.float32)
    fit(model, batches, 1, exact=exact, plugins=scaled_float16())
    assert_close(weights_of(make_net()) - weights_of(model), true_gradient(batches), 3e-3)


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_hooks_and_steps_get_the_dtypes_that_stock_gives(precision):
    class Looking(Evaluated):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "seen": batch["x"].dtype, "made": torch.ones(2)}

        def step(self, batch):
            self.found.append((batch["seen"], batch["made"].dtype, batch["x"].dtype))
            return super().step(batch)

        def predict_step(self, batch):
            return self.step(batch)

    def dtypes(*added):
        model, data = Looking(), as_loader(make_batches(3, dtype=torch.float32))
        model.found, trainer = [], make_trainer(callbacks=list(added), precision=precision)
        trainer.fit(model, data, data)
        trainer.predict(model, data)
        return model.found

    assert dtypes(ExactLoss("y")) == dtypes() != []


def test_the_other_namespace():
    import pytorch_lightning as pl

    class Other(pl.LightningModule):
        step, training_step = Model.step, Model.training_step
        configure_optimizers = Model.configure_optimizers
        reduction, tells_count = "mean", False

    model = Other()
    model.net = make_net()
    trainer = pl.Trainer(callbacks=[ExactLoss("y")], accumulate_grad_batches=3, **QUIET)
    trainer.fit(model, as_loader(UNEVEN))
    assert_exact(model, in_steps(3, UNEVEN))


class Configured(Model):
    def __init__(self):
        super().__init__()


def test_lightning_cli_and_pickling(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main"])
    entry = {"class_path": "lightning_devmove.ExactLoss", "init_args": {"count": "y", "shift": 0}}
    config = {"trainer": {**QUIET, "accumulate_grad_batches": 3, "callbacks": [entry]}}
    cli = LightningCLI(Configured, args={**config, "seed_everything": 0}, run=False)
    cli.trainer.fit(cli.model, as_loader(UNEVEN))
    assert_exact(cli.model, in_steps(3, UNEVEN))
    (used,) = (one for one in cli.trainer.callbacks if isinstance(one, ExactLoss))
    model = Model()
    fit(model, UNEVEN, 3, exact=pickle.loads(pickle.dumps(used)))
    assert_exact(model, in_steps(3, UNEVEN))


class Scored(MultiTaskMixin, Model):
    """The mixin is there only for its validation scores."""

    def __init__(self, exact=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.order = []

    def configure_callbacks(self):
        return self.hparams.exact or []

    def configure_tasks(self):
        return [MulticlassTask("y")]

    def forward(self, batch):
        return self.net(batch["x"])

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.order.append(len(self.outputs))
        return batch


def test_beside_a_mixin_there_is_no_look_ahead_no_warning_and_it_is_stored():
    model, trainer = Scored(ExactLoss("y")), make_trainer(accumulate_grad_batches=3)
    trainer.fit(model, as_loader(UNEVEN), as_loader(UNEVEN[:2]))
    assert_exact(model, in_steps(3, UNEVEN))
    assert model.order[:7] == list(range(7))
    metrics = trainer.callback_metrics
    assert metrics["val/exact_loss"].item() == pytest.approx(metrics["val/y/loss"].item())
    trainer.save_checkpoint("stored.ckpt")
    loaded = Scored.load_from_checkpoint("stored.ckpt", weights_only=True)
    loaded.net = make_net()
    make_trainer(accumulate_grad_batches=3).fit(loaded, as_loader(UNEVEN))
    assert_exact(loaded, in_steps(3, UNEVEN))


def test_a_training_step_that_gathers_is_refused():
    class Gathering(Scored):
        def training_step(self, batch):
            return self.gather_losses(self(batch), batch).loss

    with pytest.raises(RuntimeError, match=r"gather_losses.*Remove ExactLoss"):
        fit(Gathering(), UNEVEN, 2)


def test_what_cannot_be_exact_is_refused_and_leaves_no_patch():
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            pass

    manual = Evaluated()
    manual.automatic_optimization = False
    with pytest.raises(ValueError, match=r"manual optimization.*Use automatic"):
        fit(manual, UNEVEN, 1, val=as_loader(UNEVEN))
    assert make_trainer(callbacks=[ExactLoss("y")]).test(manual, as_loader(UNEVEN), verbose=False)[
        0
    ]
    with pytest.raises(ValueError, match=r"ExactLoss cannot.*dataloader_iter"), pytest.warns():
        fit(Fetching(), UNEVEN, 1)
    with pytest.raises(ValueError, match="takes one ExactLoss"):
        fit(Model(), UNEVEN, 1, ExactLoss())
    with pytest.raises(ValueError, match="reduction must be"):
        ExactLoss(reduction="none")
    with pytest.raises(ValueError, match="ExactLoss: shift needs"):
        ExactLoss(shift=1)
    model, trainer = Model(), make_trainer(callbacks=[ExactLoss("labels")])
    with pytest.raises(ValueError, match=r"count at.*labels.*Nearest paths"):
        trainer.fit(model, as_loader(UNEVEN))
    assert not {"training_step", "post_backward"} & {*vars(trainer.strategy), *vars(model)}


def test_each_step_and_the_epoch_are_logged():
    class Rows(CSVLogger):
        def log_metrics(self, metrics, step):
            rows.extend((step, key, value) for key, value in metrics.items() if key != "epoch")

    rows, model, batches = [], Model(), make_batches(1, 12, 0, None, 7)
    trainer = fit(model, batches, 2, logger=Rows("."), log_every_n_steps=1)
    first, last = train_plainly(in_steps(2, batches))[1]
    mean = pytest.approx((13 * first + 7 * last) / 20)
    first, last = pytest.approx(first), pytest.approx(last)
    key = "train/exact_loss"
    assert rows == [(0, key, first), (2, key, last), (2, f"{key}_epoch", mean)]
    assert model.logged == [None, first, first, first, last]
    assert trainer.callback_metrics[key].item() == mean


def test_validation_is_monitored():
    class Scheduled(Evaluated):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.0)
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": self.plateau, "monitor": key}

    key, model = "val/exact_loss", Scheduled()
    best, stop = callbacks.ModelCheckpoint(monitor=key), callbacks.EarlyStopping(key, patience=1)
    options = {"enable_checkpointing": True, "max_epochs": 5, "num_sanity_val_steps": 1}
    trainer = fit(model, UNEVEN, 2, best, stop, val=as_loader(UNEVEN), **options)
    loss = pytest.approx(big_batch_loss(make_net(), UNEVEN).item())
    assert (best.best_model_score.item(), model.plateau.best) == (loss, loss)
    assert trainer.current_epoch == 2


@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "tells_count": True}])
def test_several_loaders_are_logged_apart_and_together(options):
    parts, model = {"a": UNEVEN[:3], "b": UNEVEN[3:]}, Evaluated(**options)
    trainer = make_trainer(callbacks=[ExactLoss("y", reduction=model.reduction)])
    found = trainer.test(model, {k: as_loader(v) for k, v in parts.items()}, verbose=False)
    named = {"test/a": parts["a"], "test/b": parts["b"], "test": UNEVEN}
    expected = {f"{k}/exact_loss": big_batch_loss(model.net, v).item() for k, v in named.items()}
    assert found[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "output",
    [
        lambda x: None,
        lambda x: {"accuracy": x.sum()},
        lambda x: x[:, 0, 0].squeeze(),
        lambda x: x.argmax(),
        lambda x: {"loss": x},
        lambda x: (x.sum(), "text"),
    ],
)
def test_a_step_that_returns_no_loss_logs_nothing(output):
    model, batches = Evaluated(), [*make_batches(3, rows=1), *make_batches(4)]
    model.step = lambda batch: output(batch["x"])
    trainer = make_trainer(callbacks=[ExactLoss("y")])
    assert trainer.validate(model, as_loader(batches), verbose=False) == [{}]


def test_a_key_that_the_module_logs_stays_the_modules():
    class Logging(Evaluated):
        def step(self, batch):
            self.log("test/exact_loss", 9.0, batch_size=1)
            return super().step(batch)

    trainer = make_trainer(callbacks=[ExactLoss("y")])
    assert trainer.test(Logging(), as_loader(UNEVEN), verbose=False) == [{"test/exact_loss": 9.0}]
