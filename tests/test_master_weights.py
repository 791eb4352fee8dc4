"""MasterWeightsPrecision against a plain-torch loop that keeps two models, as fairseq does."""

import copy
import math
import pickle
from itertools import pairwise

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.precision import standardised, training_loss
from lightning_devmove import (
    BatchTransfer,
    LossScaleGuard,
    MasterWeightsPrecision,
    MultiTaskMixin,
    RegressionTask,
)

from .helpers import QUIET, load_fingerprints, make_trainer, needs_data
from .processes import run_ranks

HALVES = [torch.float16, torch.bfloat16]

OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9),
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.01, weight_decay=0.1),
    "fused": lambda groups: torch.optim.Adam(groups, 0.01, fused=True),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, 0.05),
}


def make_net():
    """With tied weights, a frozen bias and two kinds of normalisation."""
    net = nn.Sequential(
        nn.Linear(4, 8),
        nn.BatchNorm1d(8),
        nn.Tanh(),
        nn.Linear(8, 8),
        nn.LayerNorm(8),
        nn.Linear(8, 8),
        nn.Linear(8, 1),
    )
    net[5].weight = net[3].weight
    net[3].bias.requires_grad_(False)
    return net


def make_optimizer(name, net):
    matrices = [p for p in net.parameters() if p.ndim > 1]
    vectors = [p for p in net.parameters() if p.ndim == 1]
    optimizer = OPTIMIZERS[name]([{"params": matrices}, {"params": vectors, "lr": 0.02}])
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def make_batches(count, seed=0, overflow_at=()):
    """`boost` multiplies the loss: a large one overflows float16 in backward."""
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "x": torch.randn(6, 4, generator=generator),
            "y": torch.randn(6, 1, generator=generator),
            "boost": 1e9 if index in overflow_at else 1.0,
        }
        for index in range(count)
    ]


def loader(batches):
    return DataLoader(batches, batch_size=None)


def loss_of(net, batch):
    return F.mse_loss(net(batch["x"]).float(), batch["y"].float()) * batch["boost"]


class Steps:
    def __init__(self, optimizer="adamw"):
        super().__init__()
        self.net, self.optimizer_name, self.seen = make_net(), optimizer, set()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        self.seen |= {self.net[0].weight.dtype, batch["x"].dtype, self.dtype, torch.ones(1).dtype}
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        optimizer, scheduler = make_optimizer(self.optimizer_name, self.net)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Steps, L.LightningModule):
    pass


class Evaluated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch["x"])


def half_of(master, dtype):
    half = copy.deepcopy(master)
    for layer in half:
        if not isinstance(layer, nn.BatchNorm1d):
            layer.to(dtype)
    return half


def oracle(master, batches, dtype, optimizer="adamw", accumulate=1, clip=None, interval=256):
    """Train `master` in place. Returns the scale and the numbers of the skipped steps."""
    device = master[0].weight.device
    optimizer, scheduler = make_optimizer(optimizer, master)
    scale, good, skipped = 128.0 if dtype is torch.float16 else 1.0, 0, []
    for step, start in enumerate(range(0, len(batches), accumulate)):
        optimizer.zero_grad()
        for batch in batches[start : start + accumulate]:
            half = half_of(master, dtype)
            half.zero_grad()
            batch = {**batch, "x": batch["x"].to(device, dtype), "y": batch["y"].to(device)}
            (loss_of(half, batch) / accumulate * scale).backward()
            master[1].load_state_dict(dict(half[1].named_buffers()), strict=False)
            for wide, narrow in zip(master.parameters(), half.parameters()):
                if narrow.grad is not None:
                    wide.grad = narrow.grad.float() + (0 if wide.grad is None else wide.grad)
        grads = [p.grad.div_(scale) for p in master.parameters() if p.grad is not None]
        if not all(grad.isfinite().all() for grad in grads):
            scale, good = scale / 2, 0
            skipped.append(step)
        else:
            if clip is not None:
                by = {"norm": nn.utils.clip_grad_norm_, "value": nn.utils.clip_grad_value_}[clip]
                by([p for group in optimizer.param_groups for p in group["params"]], 0.1)
            optimizer.step()
            good += 1
            if good == interval and dtype is torch.float16:
                scale, good = scale * 2, 0
        scheduler.step()
    return scale, skipped


def assert_same(model, expected):
    torch.testing.assert_close(
        model.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False
    )


def fit(model, batches, plugin=None, ckpt_path=None, **options):
    trainer = make_trainer(plugins=[plugin or MasterWeightsPrecision()], **options)
    trainer.fit(model, loader(batches), ckpt_path=ckpt_path)
    return trainer


def clipping(clip):
    return {} if clip is None else {"gradient_clip_val": 0.1, "gradient_clip_algorithm": clip}


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(HALVES),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    accumulate=st.integers(1, 3),
    clip=st.sampled_from([None, "norm", "value"]),
    overflow_at=st.sets(st.integers(3, 7), max_size=2),
    seed=st.integers(0, 99),
)
def test_equals_the_oracle_bit_for_bit(dtype, optimizer, accumulate, clip, overflow_at, seed):
    torch.manual_seed(seed)
    batches = make_batches(8, seed, overflow_at if dtype is torch.float16 else ())
    model, plugin = Model(optimizer), MasterWeightsPrecision(dtype, growth_interval=3)
    expected = copy.deepcopy(model.net)
    scale, skipped = oracle(expected, batches, dtype, optimizer, accumulate, clip, interval=3)
    fit(model, batches, plugin, accumulate_grad_batches=accumulate, **clipping(clip))
    assert_same(model.net, expected)
    assert model.seen == {dtype}
    assert plugin.skipped_steps == len(skipped)
    assert (plugin.scaler.get_scale() if plugin.scaler else 1.0) == scale


def test_a_planted_overflow_skips_exactly_that_step():
    model, weights = Model(), []
    note = LambdaCallback(on_train_batch_end=lambda *_: weights.append(model.net[0].weight.clone()))
    trainer = fit(model, make_batches(5, overflow_at=[2]), callbacks=[note])
    assert [torch.equal(a, b) for a, b in pairwise(weights)] == [False, True, False, False]
    assert trainer.optimizers[0].state[model.net[0].weight]["step"] == 4
    assert trainer.scaler.get_scale() == 64


@pytest.mark.parametrize("dtype", HALVES)
def test_updates_too_small_for_half_add_up_on_unrounded_weights(dtype):
    class Drift(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(1 + 2**-20))

        def training_step(self, batch, batch_idx):
            return -self.weight.float()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 2**-16)

    model = Drift()
    fit(model, make_batches(4), MasterWeightsPrecision(dtype))
    assert model.weight.item() == 1 + 2**-20 + 2**-14


def test_hooks_see_the_true_float32_gradients_on_the_models_parameters():
    model, batches, seen = Model(), make_batches(1), []
    expected = copy.deepcopy(model.net)
    loss_of(expected, batches[0]).backward()
    note = LambdaCallback(on_before_optimizer_step=lambda *_: seen.append(model.net[6].weight.grad))
    fit(model, batches, callbacks=[note])
    torch.testing.assert_close(seen[0], expected[6].weight.grad, rtol=0.02, atol=0.005)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_steps_that_return_none():
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (0, 1, 3) else super().training_step(batch, batch_idx)

    model = Skipping()
    trainer = fit(model, make_batches(4), accumulate_grad_batches=2)
    assert trainer.optimizers[0].state[model.net[0].weight]["step"] == 1


def test_a_closure_optimizer_works_in_bfloat16_and_is_refused_in_float16():
    class Quasi(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.net[6].parameters(), 0.5, max_iter=5)

    model, batches = Quasi(), make_batches(1)
    with pytest.raises(ValueError, match=r"without a closure. Found LBFGS"):
        fit(model, batches)
    assert not model.seen
    before = loss_of(model.net, batches[0])
    fit(model, batches, MasterWeightsPrecision("bfloat16"))
    assert loss_of(model.net, batches[0]) < before / 2


# Multi-task models.


class TwoHeads(MultiTaskMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.heads = nn.ModuleDict({"a": nn.Linear(8, 1), "b": nn.Linear(8, 1)})

    def configure_tasks(self):
        return [RegressionTask("a"), RegressionTask("b")]

    def forward(self, batch):
        self.batch = batch
        hidden = self.body(batch["x"]).tanh()
        return {name: head(hidden) for name, head in self.heads.items() if self.active[name]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=0.1)


def labelled(*present, seed=0):
    """One batch for each string of the tasks that have labels in it."""
    generator = torch.Generator().manual_seed(seed)
    return [
        {"x": torch.randn(6, 4, generator=generator)}
        | {
            name: torch.randn(6, generator=generator) + (0 if name in names else torch.nan)
            for name in "ab"
        }
        for names in present
    ]


@pytest.mark.parametrize("dtype", HALVES)
def test_idle_heads_and_steps_without_labels_move_nothing(dtype):
    model, states = TwoHeads(), []
    note = LambdaCallback(
        on_train_batch_end=lambda *_: states.append(copy.deepcopy(model.state_dict()))
    )
    fit(model, labelled("", "ab", "a", ""), MasterWeightsPrecision(dtype), callbacks=[note])
    moved = [
        {key.rpartition(".")[0] for key in old if not torch.equal(old[key], new[key])}
        for old, new in pairwise(states)
    ]
    assert moved == [{"body", "heads.a", "heads.b"}, {"body", "heads.a"}, set()]


def test_inputs_are_cast_and_labels_are_not():
    model, batches = TwoHeads(), labelled("ab")
    batches[0] |= {"boxes": torch.tensor([1e6]), "wide": torch.ones(1, dtype=torch.float64)}
    fit(model, batches, callbacks=[BatchTransfer(keep_dtype="boxes")])
    assert model.batch["x"].dtype == model.batch["wide"].dtype == torch.float16
    assert torch.equal(model.batch["a"], batches[0]["a"])
    assert model.batch["boxes"].item() == 1e6


def test_an_input_that_overflows_is_an_error_with_the_plugin_alone():
    batches = make_batches(1)
    batches[0]["x"][0, 0] = 1e6
    with pytest.raises(ValueError, match=r"x.* would overflow"):
        fit(Model(), batches)


# Checkpoints, and what comes after a run.


@pytest.mark.parametrize("dtype", HALVES)
def test_resumes_bit_for_bit(dtype):
    batches = make_batches(5, overflow_at=[1] if dtype is torch.float16 else [])
    whole, plugins = Model(), [MasterWeightsPrecision(dtype, growth_interval=4) for _ in range(2)]
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fit(whole, batches, plugins[0], max_epochs=3, callbacks=[saver], enable_checkpointing=True)
    resumed = Model()
    with pytest.warns(UserWarning, match=r"callbacks used to create the checkpoint"):
        fit(resumed, batches, plugins[1], "epoch=0.ckpt", max_epochs=3)
    assert_same(resumed, whole)
    assert plugins[1].state_dict() == plugins[0].state_dict()
    assert plugins[1].skipped_steps == (3 if dtype is torch.float16 else 0)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_holds_the_master_weights(weights_only):
    model, batches = Model(), make_batches(3)
    expected = copy.deepcopy(model.net)
    oracle(expected, batches, torch.float16)
    save = LambdaCallback(on_train_batch_end=lambda t, *_: t.save_checkpoint("a", weights_only))
    fit(model, batches, callbacks=[save])
    assert_same(Model.load_from_checkpoint("a").net, expected)
    state = torch.load("a", weights_only=True).get("MasterWeightsPrecision")
    if weights_only:
        assert state is None
    else:
        assert (state["version"], state["scaler"]["scale"]) == (1, 128)


def test_a_checkpoint_of_another_format_is_refused():
    plugin = MasterWeightsPrecision()
    with pytest.raises(ValueError, match=r"format version 1. Found 2"):
        plugin.load_state_dict({**plugin.state_dict(), "version": 2})


def test_checkpoints_pass_between_precisions():
    first = make_trainer()
    first.fit(Model(), loader(make_batches(2)))
    first.save_checkpoint("float32")
    fit(Model(), make_batches(2), ckpt_path="float32", max_epochs=2).save_checkpoint("half")
    last = fit(Model(), make_batches(2), MasterWeightsPrecision("bfloat16"), "half", max_epochs=3)
    assert last.global_step == 6


def test_evaluation_runs_in_half_and_leaves_the_master_weights_alone():
    model, batches = Evaluated(), make_batches(1)
    parameters = list(model.parameters())
    trainer = make_trainer(plugins=[MasterWeightsPrecision()], num_sanity_val_steps=1)
    trainer.fit(model, loader(batches), loader(batches))
    trainer.save_checkpoint("a")
    trained = copy.deepcopy(model)
    expected = half_of(model.net, torch.float16).eval()(batches[0]["x"].half())
    assert torch.equal(trainer.predict(model, loader(batches))[0], expected)
    loss = trainer.validate(model, loader(batches), verbose=False)
    assert trainer.test(Evaluated(), loader(batches), ckpt_path="a", verbose=False) == loss
    assert_same(model, trained)
    assert all(old is new for old, new in zip(parameters, model.parameters()))
    assert model.dtype == torch.get_default_dtype() == torch.float32


def test_a_second_fit_carries_on_from_the_weights_and_the_scale():
    model, batches = Model(), make_batches(3, overflow_at=[1])
    trainer = fit(model, batches)
    before = copy.deepcopy(model)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(batches))
    assert (trainer.scaler.get_scale(), trainer.precision_plugin.skipped_steps) == (32, 2)
    fit(before, batches, MasterWeightsPrecision(init_scale=64))
    assert_same(model, before)


@pytest.mark.parametrize("hook", ["training_step", "backward", "on_before_optimizer_step"])
def test_an_error_leaves_a_float32_model_and_a_plugin_that_works(hook):
    def fail(*_):
        raise KeyError("planted")

    model, plugin = type("Failing", (Model,), {hook: fail})(), MasterWeightsPrecision()
    with pytest.raises(KeyError, match=r"planted"):
        fit(model, make_batches(1), plugin)
    assert {(type(p), p.dtype) for p in model.parameters()} == {(nn.Parameter, torch.float32)}
    assert torch.get_default_dtype() == torch.float32
    assert fit(Model(), make_batches(2), pickle.loads(pickle.dumps(plugin))).global_step == 2


# Lightning's other parts.


def test_stochastic_weight_averaging_averages_the_master_weights():
    model, starts = Model(), []
    model.net[1] = nn.Identity()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.01)
    note = LambdaCallback(on_train_epoch_start=lambda *_: starts.append(model.net[0].bias.clone()))
    fit(model, make_batches(2), max_epochs=3, callbacks=[note, StochasticWeightAveraging(0.01, 1)])
    torch.testing.assert_close(model.net[0].bias, sum(starts) / 3, rtol=1e-6, atol=0)


def test_an_exponential_average_is_kept_in_float32():
    averaging = getattr(L.pytorch.callbacks, "WeightAveraging", None)
    if averaging is None:
        pytest.skip("this Lightning has no WeightAveraging")
    model, steps = Evaluated(), []
    note = LambdaCallback(on_train_batch_end=lambda *_: steps.append(model.net[6].weight.clone()))
    ema = averaging(use_buffers=False, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.999))
    trainer = make_trainer(plugins=[MasterWeightsPrecision()], callbacks=[note, ema])
    trainer.fit(model, loader(make_batches(2)), loader(make_batches(1)))
    expected = 0.999 * steps[0] + 0.001 * steps[1]
    torch.testing.assert_close(model.net[6].weight, expected, rtol=1e-6, atol=0)


def test_the_learning_rate_finder_leaves_no_trace():
    model, batches = Model(), make_batches(4, overflow_at=[2])
    expected = copy.deepcopy(model.net)
    oracle(expected, batches, torch.float16)
    trainer = make_trainer(plugins=[MasterWeightsPrecision()])
    Tuner(trainer).lr_find(model, loader(batches), num_training=4, update_attr=False)
    assert (trainer.scaler.get_scale(), trainer.precision_plugin.skipped_steps) == (128, 0)
    fit(model, batches, trainer.precision_plugin)
    assert_same(model.net, expected)


def test_parameters_unfrozen_and_added_to_the_optimizer_later_are_trained():
    model = Model()
    bias = model.net[3].bias
    before = bias.clone()
    model.configure_optimizers = lambda: torch.optim.Adam(model.net[0].parameters(), 1e-6)

    def unfreeze(trainer, module, batch, batch_idx):
        if batch_idx == 1:
            trainer.optimizers[0].add_param_group({"params": [bias.requires_grad_()]})

    fit(model, make_batches(2), callbacks=[LambdaCallback(on_train_batch_start=unfreeze)])
    torch.testing.assert_close((bias - before).abs(), torch.full((8,), 1e-6), rtol=0.05, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_model_summary_runs_an_example_input(dtype):
    model = Model()
    model.example_input_array = torch.zeros(7, 4, dtype=dtype)
    summary = L.pytorch.callbacks.ModelSummary()
    shown = []
    summary.summarize = lambda data, *_, **__: shown.append(dict(data)["Out sizes"])
    fit(model, make_batches(1), callbacks=[summary], enable_model_summary=True)
    assert shown == [["[7, 1]"]]


def train_with_pytorch_lightning():
    import pytorch_lightning as pl

    for dtype in HALVES:
        model, batches = type("Twin", (Steps, pl.LightningModule), {})("sgd"), make_batches(3)
        expected = copy.deepcopy(model.net)
        oracle(expected, batches, dtype, "sgd", clip="norm")
        ours = {"plugins": [MasterWeightsPrecision(dtype)], "callbacks": [LossScaleGuard()]}
        ours["callbacks"].append(BatchTransfer())
        trainer = pl.Trainer(**QUIET, **clipping("norm"), **ours)
        trainer.fit(model, loader(batches))
        assert_same(model.net, expected)


def test_a_pytorch_lightning_trainer_clips_too():
    """In a process of its own, since the plugin's class gains a base."""
    run_ranks(1, train_with_pytorch_lightning)


# What is refused.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float32}, "float16 or bfloat16. Found torch.float32"),
        ({"dtype": "16-true"}, "float16 or bfloat16. Found '16-true'"),
        ({"dtype": None}, "float16 or bfloat16. Found None"),
        ({"init_scale": 0}, "init_scale must be a positive, finite number. Found 0"),
        ({"min_scale": float("nan")}, "min_scale must be a positive, finite number. Found nan"),
        ({"init_scale": 1, "min_scale": 2}, "at least min_scale, 2. Found 1"),
        ({"growth_interval": 0.5}, "whole number from 1 up. Found 0.5"),
        ({"keep_float32": [nn.LayerNorm]}, "list of names. Found .*LayerNorm"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        MasterWeightsPrecision(**options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.half(), "Found torch.float16 for 'net.0.weight'"),
        (lambda m: m.net[6].double(), "Found torch.float64 for 'net.6.weight'"),
        (lambda m: m.net.append(nn.LazyLinear(1)), "lazy tensor 'net.7.weight'"),
        (lambda m: m.register_buffer("mask", torch.tensor(-1e9)), r"1e\+09 in the model's 'mask'"),
        (lambda m: setattr(m, "automatic_optimization", False), "needs automatic optimization"),
    ],
)
def test_unsupported_models_are_refused_before_any_step(spoil, message):
    model = Model()
    spoil(model)
    with pytest.raises(ValueError, match=message):
        fit(model, make_batches(1))
    assert not model.seen


def test_a_name_to_keep_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match=r"Found 'net.0.wieght'.*net.0.weight"):
        fit(Model(), make_batches(1), MasterWeightsPrecision(keep_float32="net.0.wieght"))


def test_a_strategy_that_manages_parameters_itself_is_refused():
    class Sharding(L.pytorch.strategies.Strategy):
        root_device, is_global_zero = torch.device("cpu"), True
        model_to_device = barrier = all_gather = lambda *_: None
        broadcast = reduce = lambda self, value, *_, **__: value

    with pytest.raises(ValueError, match=r"single device or DDP. Found Sharding"):
        fit(Model(), make_batches(1), strategy=Sharding())


@needs_data
@pytest.mark.filterwarnings("ignore:The loss is NaN")
def test_adme_converges_where_true_half_precision_ends_at_nan():
    data = TensorDataset(*standardised(*load_fingerprints("adme")))
    single, true, master = (
        training_loss(data, setting, "cpu", epochs=1)
        for setting in ("32-true", "16-true", "master float16")
    )
    assert math.isnan(true)
    assert master == pytest.approx(single, rel=0.05)
