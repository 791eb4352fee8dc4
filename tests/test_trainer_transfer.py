"""The callback and TransferMixin in a real Trainer."""

import copy
import pickle

import lightning as L
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devmove import BatchTransfer, MultiTaskMixin, TransferMixin

from .containers import FrozenSlots, TaggedDict
from .helpers import QUIET, make_trainer
from .models import Net, loader, make_rows
from .processes import run_ranks

LABELS = torch.tensor([-999.0, 0.123456789, 70000.5])
HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def batches(count=2):
    batch = {"x": torch.ones(3, 2), "wide": torch.ones(3).double(), "y": LABELS}
    batch["frozen"] = FrozenSlots(torch.ones(1), torch.ones(1))
    return DataLoader([batch] * count, batch_size=None, collate_fn=dict)


class Steps:
    def __init__(self):
        super().__init__()
        self.layer, self.seen, self.calls = nn.Linear(2, 1), [], []

    def training_step(self, batch, batch_idx=0, dataloader_idx=0):
        self.seen.append(batch)
        return self.layer.weight.sum() + self.layer.bias.sum()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Plain(Steps, L.LightningModule):
    pass


class Mixed(Steps, TransferMixin, L.LightningModule):
    keep_dtype = ["y"]


def set_up(way, **options):
    callbacks = {"callback": [BatchTransfer(keep_dtype=["y"])], "both": [BatchTransfer()]}
    model = Plain() if way == "callback" else Mixed()
    return model, make_trainer(callbacks=callbacks.get(way, []), **options)


every_way = pytest.mark.parametrize("way", ["callback", "mixin", "both"])


@every_way
@pytest.mark.parametrize(
    ("precision", "single", "double"),
    [
        ("32-true", torch.float32, torch.float64),
        ("bf16-mixed", torch.float32, torch.float64),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("16-true", torch.float16, torch.float16),
        ("64-true", torch.float64, torch.float64),
    ],
)
def test_inputs_follow_the_precision_and_labels_keep_every_bit(way, precision, single, double):
    model, trainer = set_up(way, precision=precision)
    trainer.fit(model, batches(), batches())
    for run in (trainer.validate, trainer.test, trainer.predict):
        run(model, batches())
    assert len(model.seen) == 10
    for batch in model.seen:
        assert (batch["x"].dtype, batch["frozen"].a.dtype) == (single, single)
        assert batch["wide"].dtype is double
        assert batch["y"].tolist() == LABELS.tolist()


def test_dtype_casts_float32_only_and_a_mixins_paths_add_to_the_callbacks():
    model = Mixed()
    make_trainer(callbacks=[BatchTransfer(torch.half, keep_dtype=["frozen.b"])]).test(
        model, batches()
    )
    batch = model.seen[0]
    found = batch["x"], batch["frozen"].a, batch["frozen"].b, batch["y"], batch["wide"]
    assert [tensor.itemsize for tensor in found] == [2, 2, 4, 4, 8]


def test_overflow_under_16_true_names_the_path():
    with pytest.raises(ValueError, match="'y' would overflow"):
        make_trainer(precision="16-true", callbacks=[BatchTransfer(keep_dtype=[])]).test(
            Plain(), batches()
        )


def recording(base, hooks, calls_super=True):
    """A subclass whose `hooks` note their calls and the dtypes that they see."""

    def make(name):
        def hook(self, batch, *args):
            self.calls.append((name, batch["x"].dtype, batch["y"].dtype))
            batch.pop("frozen", None)  # Lightning's own transfer, reached by super(), refuses it
            return getattr(base, name)(self, batch, *args) if calls_super else batch

        return hook

    return type("Recording", (base,), {name: make(name) for name in hooks} | {"__module__": "user"})


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def test_dataloader(self):
        return batches(1)


def expected_calls(hooks):
    return [(h, torch.float32 if h == HOOKS[0] else torch.bfloat16, torch.float32) for h in hooks]


@every_way
@pytest.mark.parametrize("calls_super", [True, False])
def test_a_modules_hooks_run_once_and_see_exact_labels(way, calls_super):
    model, trainer = set_up(way, precision="bf16-true")
    model = recording(type(model), HOOKS, calls_super)()
    trainer.test(model, batches(1))
    assert model.calls == expected_calls(HOOKS)


@every_way
@pytest.mark.parametrize("hooks", [(), HOOKS[:1], HOOKS[1:2], HOOKS])
def test_a_datamodules_hooks_run_once_with_no_warning(way, hooks):
    L.pytorch.trainer.connectors.data_connector.warning_cache.clear()
    model, trainer = set_up(way, precision="bf16-true")
    data = recording(Data, hooks)()
    trainer.test(model, datamodule=data)
    assert data.calls == expected_calls(hooks)
    assert model.seen[0]["x"].dtype is torch.bfloat16 and torch.equal(model.seen[0]["y"], LABELS)


def test_the_hooks_of_a_later_base_class_still_run():
    model = type("Late", (TransferMixin, recording(Plain, HOOKS)), {"keep_dtype": "y"})()
    make_trainer(precision="bf16-true").test(model, batches(1))
    assert model.calls == expected_calls(HOOKS)


def test_a_mixins_hook_moves_a_batch_outside_a_trainer():
    model = Mixed()
    model.keep_on_host = ["y"]
    moved = model.transfer_batch_to_device(next(iter(batches())), torch.device("meta"), 0)
    assert moved["frozen"].a.is_meta and moved["y"].is_cpu


def snapshot(trainer):
    parts = trainer, trainer.strategy, trainer.precision_plugin, trainer.fit_loop, trainer.test_loop
    parts += (trainer._logger_connector,)
    functions = [
        {
            k: v
            for k, v in vars(part).items()
            if callable(v) and k != "_lightning_module" and k != "_model"
        }
        for part in parts
    ]
    return functions, list(trainer.callbacks), "devmove_patches" in vars(trainer)


@pytest.mark.parametrize("fails_in", [None, "prepare_data", "setup", "on_train_batch_end"])
@pytest.mark.parametrize("with_callback", [False, True])
def test_the_trainer_is_left_as_it_was_found(fails_in, with_callback):
    model = Net()
    trainer = make_trainer(callbacks=[BatchTransfer()] * with_callback, accumulate_grad_batches=2)
    before = snapshot(trainer)
    if fails_in is None:
        trainer.fit(model, loader(make_rows(24), 4))
    else:
        setattr(model, fails_in, lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.fit(model, loader(make_rows(24), 4))
        delattr(model, fails_in)
    assert snapshot(trainer) == before
    assert callable(model.validation_step) and model.active["rare"].count is None
    assert pickle.loads(pickle.dumps(model)).body is not model.body


def test_a_copy_made_in_mid_run_is_independent():
    class Copier(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            self.count = copy.deepcopy(module).active["rare"].count, module.active["rare"].count

    copier = Copier()
    make_trainer(callbacks=[copier], max_steps=1).fit(Net(), loader(make_rows(8), 4))
    assert copier.count == (None, 1)


@pytest.mark.parametrize("mixin", [TransferMixin, MultiTaskMixin])
@pytest.mark.parametrize("module", [L.LightningModule, pytorch_lightning.LightningModule, Plain])
def test_a_mixin_listed_too_late_says_how_to_fix_it(mixin, module):
    with pytest.raises(TypeError, match=rf"class Late\({mixin.__name__}, LightningModule\)"):
        type("Late", (module, mixin), {})


def test_a_path_that_matches_nothing_gets_one_warning_with_the_nearest():
    trainer = make_trainer(
        callbacks=[BatchTransfer(keep_on_host=["frozen.c", "**.b"])], max_epochs=2
    )
    with pytest.warns(UserWarning, match="matches nothing") as caught:
        trainer.fit(Plain(), batches(), batches())
        trainer.test(Plain(), batches())
    (message,) = [str(w.message) for w in caught if "matches nothing" in str(w.message)]
    assert "'frozen.c' (in keep_on_host)" in message and "Nearest paths: 'frozen." in message


def test_a_path_that_only_one_loader_has_draws_no_warning():
    other = DataLoader([{"z": torch.ones(1)}], batch_size=None)
    model = Plain()
    make_trainer(callbacks=[BatchTransfer(keep_dtype=["z", "y"])]).fit(
        model, batches(), [batches(), other]
    )
    assert len(model.seen) == 5


def test_two_callbacks_are_refused():
    with pytest.raises(ValueError, match=r"one BatchTransfer\. Found 2"):
        make_trainer(callbacks=[BatchTransfer(), BatchTransfer()]).test(Plain(), batches())


def test_a_plugins_own_conversion_is_kept():
    class Marking(L.pytorch.plugins.Precision):
        def convert_input(self, data):
            return {**data, "marked": True}

    model = Plain()
    make_trainer(callbacks=[BatchTransfer()], plugins=[Marking()]).test(model, batches())
    assert model.seen[0]["marked"]
    casting = type("Casting", (Marking, L.pytorch.plugins.HalfPrecision), {})("bf16-true")
    with pytest.raises(ValueError, match="overrides convert_input"):
        make_trainer(callbacks=[BatchTransfer()], plugins=[casting]).test(model, batches())


@every_way
def test_pytorch_lightning(way):
    bases = (Steps,) if way == "callback" else (Steps, TransferMixin)
    model = type("Model", (*bases, pytorch_lightning.LightningModule), {"keep_dtype": ["y"]})()
    callbacks = [] if way == "mixin" else [BatchTransfer(keep_dtype="y")]
    assert all(isinstance(callback, pytorch_lightning.Callback) for callback in callbacks)
    trainer = pytorch_lightning.Trainer(**QUIET, precision="bf16-true", callbacks=callbacks)
    trainer.fit(model, batches(), batches())
    assert model.seen[0]["x"].dtype is torch.bfloat16 and torch.equal(model.seen[0]["y"], LABELS)


def fit_as_if_on_a_gpu():
    class MovesAgain(L.Callback):
        def on_train_start(self, trainer, module):
            trainer.strategy.model.device_ids, trainer.strategy.model.device_type = [0], "meta"

    model = Plain()
    data = DataLoader(
        range(4), collate_fn=lambda _: TaggedDict("tag", torch.ones(1), torch.ones(1))
    )
    callbacks = [BatchTransfer(keep_on_host=["a"]), MovesAgain()]
    make_trainer(strategy="ddp", devices=2, callbacks=callbacks).fit(model, data)
    return model.seen[0]["a"].is_cpu, model.seen[0].tag


def test_ddp_does_not_move_or_rebuild_the_batch_again():
    assert run_ranks(2, fit_as_if_on_a_gpu) == [(True, "tag")] * 2
