"""LossScaleGuard, and the stop that MasterWeightsPrecision makes by itself."""

import csv
import math
import pickle
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_devmove import LossScaleGuard, MasterWeightsPrecision, RegressionTask

from .helpers import make_trainer
from .test_master_weights import Model, TwoHeads, fit, labelled, loader, loss_of, make_batches

pytestmark = pytest.mark.filterwarnings(
    "ignore:Detected call of `lr_scheduler.step", "ignore:The loss is infinite"
)


def mixed(init_scale=128.0, growth_interval=256, device="cpu"):
    scaler = torch.amp.GradScaler(device, init_scale, growth_interval=growth_interval)
    return MixedPrecision("16-mixed", device, scaler)


def master(init_scale=128.0, growth_interval=256, device="cpu"):
    return MasterWeightsPrecision("float16", init_scale, growth_interval)


both_plugins = pytest.mark.parametrize("plugin", [mixed, master])


def history(guard):
    seen = []
    note = LambdaCallback(
        on_train_batch_end=lambda *_: seen.append((guard.scale, guard.skipped_steps))
    )
    return seen, [guard, note]


@settings(max_examples=20)
@given(
    plugin=st.sampled_from([mixed, master]),
    optimizer=st.sampled_from(["sgd", "fused"]),
    overflow_at=st.sets(st.integers(0, 9)),
)
def test_follows_the_scale_and_counts_the_skips(plugin, optimizer, overflow_at):
    expected, scale, good, skips = [], 128, 0, 0
    for step in range(10):
        good, skips = (0, skips + 1) if step in overflow_at else (good + 1, skips)
        scale *= 0.5 if good == 0 else 2 if good % 3 == 0 else 1
        expected.append((scale, skips))
    seen, callbacks = history(LossScaleGuard())
    batches = make_batches(10, overflow_at=overflow_at)
    fit(Model(optimizer), batches, plugin(growth_interval=3), callbacks=callbacks)
    assert seen == expected


@both_plugins
def test_logs_once_for_each_logging_step(plugin):
    logger, batches = CSVLogger("."), make_batches(8, overflow_at=[4])
    options = {"logger": logger, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    trainer = fit(Model(), batches, plugin(), callbacks=[LossScaleGuard()], **options)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    keys = ["step", "train/loss_scale", "train/skipped_steps"]
    assert [[float(row[key]) for key in keys] for row in rows] == [[1, 128, 0], [3, 64, 1]]
    assert trainer.callback_metrics["train/loss_scale"] == 64


@both_plugins
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_collapse_names_the_task_whose_loss_was_not_finite(plugin, accumulate):
    model, batches = TwoHeads(), labelled(*["ab"] * 20)
    for batch in batches[::accumulate]:
        batch["b"] *= 1e30
    options = {"callbacks": [LossScaleGuard(min_scale=10)], "accumulate_grad_batches": accumulate}
    message = r"fell to 8, under the minimum of 10, at step \d.* tasks: 'b'\..* or bfloat16"
    with pytest.raises(FloatingPointError, match=message):
        fit(model, batches, plugin(), **options)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_task_that_overflowed_before_the_scale_last_grew_is_not_blamed():
    batches = labelled(*["ab"] * 10)
    for batch, name in [(batches[0], "a"), *((batch, "b") for batch in batches[4:])]:
        batch[name] *= 1e30
    with pytest.raises(FloatingPointError, match=r"tasks: 'b'\."):
        fit(TwoHeads(), batches, MasterWeightsPrecision(growth_interval=2, min_scale=10))


def test_a_long_list_of_columns_is_cut_short():
    class Wide(TwoHeads):
        def configure_tasks(self):
            return [RegressionTask("a", columns=[f"c{number}" for number in range(12)])]

        def forward(self, batch):
            return self.body(batch["x"])[:, :1].expand(-1, 12)

    batches = [{"x": torch.ones(2, 4), "a": torch.full((2, 12), 1e30)}]
    with pytest.raises(FloatingPointError, match=r"'a/c0', .*'a/c9' and 2 more\."):
        fit(Wide(), batches, MasterWeightsPrecision(min_scale=128))


def test_the_plugin_stops_by_itself_and_starts_afresh_afterwards():
    model, plugin = Model(), MasterWeightsPrecision()
    batches = [{**batch, "boost": math.nan} for batch in make_batches(30)]
    with pytest.raises(FloatingPointError, match=r"minimum of 0.0001.* The loss was not finite\. "):
        fit(model, batches, plugin)
    assert plugin.skipped_steps == 21
    assert fit(model, make_batches(1), plugin).scaler.get_scale() == 128


@both_plugins
def test_finite_losses_with_overflowing_gradients_are_told_apart(plugin):
    batches, guard = make_batches(3, overflow_at=range(3)), LossScaleGuard(min_scale=64)
    with pytest.raises(FloatingPointError, match="Every loss was finite"):
        fit(Model(), batches, plugin(), callbacks=[guard])
    assert pickle.loads(pickle.dumps(guard)).skipped_steps == 2


def test_a_scale_that_starts_too_low_is_told_apart():
    with pytest.raises(FloatingPointError, match="already this low"):
        fit(Model(), make_batches(1), mixed(init_scale=1e-5), callbacks=[LossScaleGuard()])


def test_the_guards_minimum_replaces_the_plugins_for_one_run():
    plugin, batches = MasterWeightsPrecision(min_scale=100), make_batches(1, overflow_at=[0])
    fit(Model(), batches, plugin, callbacks=[LossScaleGuard(min_scale=1)])
    with pytest.raises(FloatingPointError, match="minimum of 100"):
        fit(Model(), batches, plugin, callbacks=[LossScaleGuard()])


@both_plugins
def test_the_count_survives_a_resume(plugin):
    batches, guard = make_batches(3, overflow_at=[0]), LossScaleGuard()
    fit(Model(), batches, plugin(), callbacks=[LossScaleGuard()]).save_checkpoint("a")
    saved = torch.load("a", weights_only=True)["callbacks"]["LossScaleGuard"]
    assert saved == {"version": 1, "skipped_steps": 1}
    fit(Model(), batches, plugin(), "a", callbacks=[guard], max_epochs=2)
    assert (guard.scale, guard.skipped_steps) == (32, 2)


def test_manual_optimization_with_several_steps_in_a_batch():
    class Twice(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer, boost in zip(self.optimizers(), [1e9, 1e9 * batch_idx]):
                optimizer.zero_grad()
                self.manual_backward(loss_of(self.net, {**batch, "boost": boost}))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 6)]

    seen, callbacks = history(LossScaleGuard())
    fit(Twice(), make_batches(2), mixed(), callbacks=callbacks)
    assert seen == [(64, 1), (16, 3)]


def test_nothing_is_read_from_a_tensor_that_the_scaler_would_not_read():
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts[func] += 1
            return func(*args, **(kwargs or {}))

    reads = []
    for plugin, guards in [(mixed, []), (mixed, [LossScaleGuard()]), (master, [LossScaleGuard()])]:
        counts, mode = Counter(), Count()
        window = LambdaCallback(
            on_train_epoch_start=lambda *_, mode=mode: mode.__enter__(),
            on_train_epoch_end=lambda *_, mode=mode: mode.__exit__(None, None, None),
        )
        batches = [
            {**batch, "x": batch["x"].half(), "y": batch["y"].half()}
            for batch in make_batches(4, overflow_at=[1])
        ]
        fit(Model("sgd"), batches, plugin(), callbacks=[*guards, window])
        reads.append(counts[torch.ops.aten._local_scalar_dense.default])
    assert reads[0] == reads[1] == reads[2] >= 4


def test_without_a_scale_the_guard_is_idle_and_warns_under_true_float16():
    guard = LossScaleGuard()
    trainer = fit(Model(), make_batches(1), MasterWeightsPrecision("bfloat16"), callbacks=[guard])
    assert not trainer.callback_metrics
    assert math.isnan(guard.scale)
    with pytest.warns(UserWarning, match="no loss scale.* use MasterWeightsPrecision"):
        make_trainer(precision="16-true", callbacks=[guard]).fit(Model(), loader(make_batches(1)))


@pytest.mark.parametrize("min_scale", [0, -1.0, math.inf, "1", True])
def test_a_bad_minimum(min_scale):
    with pytest.raises(ValueError, match=f"positive, finite number. Found {min_scale!r}"):
        LossScaleGuard(min_scale)
