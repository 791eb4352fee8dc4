"""Master weights and the loss scale on a CUDA device."""

import copy
import pickle
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_devmove import LossScaleGuard, MasterWeightsPrecision

from ..helpers import make_trainer
from ..test_loss_scale import both_plugins, history, master, mixed
from ..test_master_weights import (
    HALVES,
    Evaluated,
    Model,
    TwoHeads,
    assert_same,
    clipping,
    fit,
    labelled,
    loader,
    make_batches,
    oracle,
)
from ..test_master_weights_contracts import check_writes_are_seen
from ..test_master_weights_layers import (
    LAYERS,
    UNROUNDED,
    check_layer_follows_float32,
    check_recomputation,
    holder,
    run_with,
    through_data,
)

DEVICE = "cuda"

pytestmark = pytest.mark.filterwarnings(
    "ignore:Detected call of `lr_scheduler.step",
    "ignore:Attempting to run cuBLAS, but there was no current CUDA context",
)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "fused"])
def test_equals_the_oracle(dtype, optimizer):
    batches = make_batches(8, overflow_at=[3] if dtype is torch.float16 else [])
    model, plugin = Model(optimizer), MasterWeightsPrecision(dtype, growth_interval=2)
    expected = copy.deepcopy(model.net).to(DEVICE)
    _, skipped = oracle(expected, batches, dtype, optimizer, 2, "norm", interval=2)
    fit(model, batches, plugin, accelerator=DEVICE, accumulate_grad_batches=2, **clipping("norm"))
    assert model.seen == {dtype}
    assert plugin.skipped_steps == len(skipped) == (dtype is torch.float16)
    assert_same(model.net, expected.cpu())


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_changes_as_it_does_in_float32(name):
    check_layer_follows_float32(name, accelerator=DEVICE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    check_recomputation(reentrant, accelerator=DEVICE)


def test_writes_are_seen_and_reads_are_not():
    check_writes_are_seen(DEVICE)


def test_an_edit_in_a_step_is_kept():
    layer = holder()
    run_with(lambda layer: through_data(layer.trained), layer, accelerator=DEVICE)
    assert layer.trained.tolist() == [5, UNROUNDED, UNROUNDED]


def test_resuming_and_evaluating():
    def run(model, epochs, path=None):
        plugin = MasterWeightsPrecision(growth_interval=2)
        trainer = make_trainer(plugins=[plugin], accelerator=DEVICE, max_epochs=epochs)
        trainer.fit(model, loader(batches), loader(batches), ckpt_path=path)
        return trainer

    batches, whole, resumed = make_batches(3, overflow_at=[2]), Evaluated(), Evaluated()
    run(copy.deepcopy(whole), 1).save_checkpoint("a")
    first, second = run(whole, 2), run(resumed, 2, "a")
    assert second.predict(resumed, loader(batches))[0].dtype is torch.float16
    assert_same(resumed, whole)
    plugin = pickle.loads(pickle.dumps(second.precision_plugin))
    assert plugin.state_dict() == first.precision_plugin.state_dict()
    assert plugin.skipped_steps == 2


@both_plugins
def test_the_guard_is_one_step_behind_and_catches_up(plugin):
    guard, batches = LossScaleGuard(), make_batches(4, overflow_at=[1, 3])
    seen, callbacks = history(guard)
    fit(Model("fused"), batches, plugin(device=DEVICE), callbacks=callbacks, accelerator=DEVICE)
    assert seen == [(128, 0), (128, 0), (64, 1), (64, 1)]
    assert (guard.scale, guard.skipped_steps) == (32, 2)


@both_plugins
def test_a_collapse_names_the_task(plugin):
    batches, guard = labelled(*["ab"] * 8), LossScaleGuard(min_scale=10)
    for batch in batches:
        batch["b"] *= 1e30
    with pytest.raises(FloatingPointError, match=r"fell to 8,.* tasks: 'b'\."):
        fit(TwoHeads(), batches, plugin(device=DEVICE), callbacks=[guard], accelerator=DEVICE)


def test_idle_heads_and_a_step_without_labels():
    model = TwoHeads()
    before = copy.deepcopy(model.heads)
    fit(model, labelled("", "a", ""), accelerator=DEVICE)
    assert torch.equal(model.heads["b"].weight, before["b"].weight)
    assert not torch.equal(model.heads["a"].weight, before["a"].weight)


def syncs_in_four_steps(optimizer, plugin, guards):
    def start(trainer, model, batch, batch_idx):
        if batch_idx == 2:
            torch.cuda.set_sync_debug_mode("warn")

    def stop(trainer, model, outputs, batch, batch_idx):
        if batch_idx == 5:
            torch.cuda.set_sync_debug_mode("default")

    batches = [
        {**batch, **{key: batch[key].to(DEVICE, torch.float16) for key in "xy"}}
        for batch in make_batches(6, overflow_at=[3])
    ]
    callbacks = [*guards, LambdaCallback(on_train_batch_start=start, on_train_batch_end=stop)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit(Model(optimizer), batches, plugin, callbacks=callbacks, accelerator=DEVICE)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_neither_the_plugin_nor_the_guard_adds_a_sync():
    counts = {
        optimizer: [
            syncs_in_four_steps(optimizer, plugin(device=DEVICE), guards)
            for plugin, guards in [
                (mixed, []),
                (mixed, [LossScaleGuard()]),
                (master, [LossScaleGuard()]),
            ]
        ]
        for optimizer in ("adamw", "fused")
    }
    # GradScaler itself waits once a step, unless the optimizer is fused.
    assert counts["adamw"][0] > counts["fused"][0], counts
    assert all(max(found) == found[0] for found in counts.values()), counts
