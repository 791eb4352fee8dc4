"""TaskMixer in a Trainer, against a plain torch loop."""

import os
import signal
from contextlib import contextmanager, nullcontext
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devmove import BatchTransfer, MultiTaskMixin, RegressionTask, TaskMixer
from lightning_devmove.trainer.pipeline import Pipeline
from tests.helpers import make_trainer
from tests.processes import rank, run_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital",
    "ignore:This DataLoader will create",
    "ignore:You defined a `validation",
    "ignore:Be aware that when using",
    "ignore:.*was called without a model",
    "ignore:.*there is no last checkpoint",
)
SIZES = {"a": 9, "b": 5}


class Rows(Dataset):
    def __init__(self, name, noise):
        self.name, self.noise = name, noise

    def __len__(self):
        return SIZES[self.name]

    def __getitem__(self, index):
        number = index + 100 * (self.name == "b")
        x = torch.tensor([number, 2.0 * number], dtype=torch.float64).sin()
        return {"id": number, "x": x + self.noise * torch.rand(2), self.name: x.prod()}


def make_mixer(batch_size=2, noise=0.1, kind=DataLoader, workers=0, **options):
    loaders = {
        name: kind(Rows(name, noise), batch_size, shuffle=True, num_workers=workers)
        for name in SIZES
    }
    return TaskMixer(loaders, **options)


class Plain(L.LightningModule):
    asks_for_steps = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Linear(2, 3)
        self.heads = nn.ModuleDict({name: nn.Linear(3, 1) for name in SIZES})
        self.double()
        self.seen = []
        torch.seed()  # nothing may depend on the global generator

    def forward(self, batch):
        features = self.trunk(batch["x"]).tanh()
        return {name: head(features)[:, 0] for name, head in self.heads.items() if name in batch}

    def training_step(self, batch, batch_idx):
        return sum((output - batch[name]).square().mean() for name, output in self(batch).items())

    def validation_step(self, batch, batch_idx):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(batch["id"].tolist())

    def configure_optimizers(self):
        if self.asks_for_steps:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.AdamW(self.parameters(), lr=0.05)

    def weights(self):
        return nn.utils.parameters_to_vector(self.parameters()).detach()


class Mixed(MultiTaskMixin, Plain):
    def configure_tasks(self):
        return [RegressionTask(name) for name in SIZES]

    def training_step(self, batch, batch_idx):
        return self.gather_losses(self(batch), batch).loss

    validation_step = training_step


class AsksForSteps(Plain):
    asks_for_steps = True


class Prefetching(BatchTransfer):
    def on_train_start(self, trainer, pl_module):
        vars(Pipeline.find(trainer))["_prefetch_setting"] = 2


def by_hand(mixer, epochs, accumulation=1):
    """Each task's mean over all its labels in a step."""
    model = Plain()
    optimizer = model.configure_optimizers()
    for _ in range(epochs):
        batches = list(mixer)
        for start in range(0, len(batches), accumulation):
            errors = {}
            for batch in batches[start : start + accumulation]:
                for name, output in model(batch).items():
                    errors.setdefault(name, []).append((output - batch[name]).square())
            optimizer.zero_grad()
            sum(torch.cat(found).mean() for found in errors.values()).backward()
            optimizer.step()
    return model.weights()


def fit(kind, loader, ckpt_path=None, validates=False, callbacks=(), is_told=True, **options):
    model = kind()
    if is_told and not any(isinstance(one, BatchTransfer) for one in callbacks):
        callbacks = [*callbacks, BatchTransfer()]
    saves = any(isinstance(one, (ModelCheckpoint, OnExceptionCheckpoint)) for one in callbacks)
    options = {"max_epochs": 3, "enable_checkpointing": saves, **options}
    trainer = make_trainer(callbacks=list(callbacks), **options)
    val = DataLoader(Rows("a", 0), 9) if validates else None
    trainer.fit(model, loader, val, ckpt_path=ckpt_path)
    return model, trainer


def saving(**when):
    return ModelCheckpoint("saved", "{step}", save_top_k=-1, **when)


def assert_resumes(whole, step, resumed, batches_in_step=1):
    assert resumed.seen == whole.seen[step * batches_in_step :]
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "accumulation"), [(Plain, 1), (Mixed, 1), (Mixed, 3)])
def test_fit_equals_a_plain_loop(kind, accumulation):
    model, trainer = fit(kind, make_mixer(), accumulate_grad_batches=accumulation)
    assert trainer.num_training_batches == 8
    torch.testing.assert_close(model.weights(), by_hand(make_mixer(), 3, accumulation))


@pytest.mark.parametrize(
    ("kind", "mixer", "options"),
    [
        (Plain, {}, {}),
        (Plain, {}, {"validates": True}),
        (Plain, {}, {"max_epochs": -1, "max_steps": 24}),
        (Plain, {}, {"limit_train_batches": 4}),
        (Plain, {"kind": StatefulDataLoader, "temperature": 5}, {}),
        (AsksForSteps, {}, {}),
        (Mixed, {"workers": 1}, {"max_epochs": 2}),
    ],
)
def test_resuming_after_a_batch(kind, mixer, options):
    whole, _ = fit(kind, make_mixer(**mixer), callbacks=[saving(every_n_train_steps=1)], **options)
    for step in (3, 8, 11):
        resumed, _ = fit(kind, make_mixer(**mixer), f"saved/step={step}.ckpt", **options)
        assert_resumes(whole, step, resumed)


@pytest.mark.parametrize("kind", [Plain, AsksForSteps])
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("limits", [{}, {"max_epochs": -1, "max_steps": 24}])
def test_resuming_at_the_end_of_an_epoch(kind, validates, limits):
    options = {"validates": validates, **limits}
    callback = saving(save_on_train_epoch_end=not validates)
    whole, _ = fit(kind, make_mixer(), callbacks=[callback], **options)
    assert_resumes(whole, 8, fit(kind, make_mixer(), "saved/step=8.ckpt", **options)[0])


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("validates", [False, True])
def test_the_batch_size_may_change_at_the_end_of_an_epoch(batch_size, validates):
    callback = saving(save_on_train_epoch_end=not validates)
    fit(Plain, make_mixer(), None, validates, [callback], max_epochs=1)
    resumed, _ = fit(Plain, make_mixer(batch_size), "saved/step=8.ckpt", validates, max_epochs=2)
    mixer = make_mixer(batch_size)
    mixer.set_epoch(1)
    assert resumed.seen == [batch["id"].tolist() for batch in mixer]


def test_resuming_after_a_validation_in_mid_epoch():
    options = {"validates": True, "val_check_interval": 3}
    whole, _ = fit(Plain, make_mixer(), callbacks=[saving()], **options)
    assert_resumes(whole, 11, fit(Plain, make_mixer(), "saved/step=11.ckpt", **options)[0])


@pytest.mark.parametrize("kind", [Plain, AsksForSteps])
def test_a_run_in_several_legs_of_max_steps(kind):
    whole, _ = fit(kind, make_mixer(), max_epochs=4)
    path, seen = None, []
    for stop in (3, 8, 13, 21, 32):
        leg, trainer = fit(kind, make_mixer(), path, max_epochs=-1, max_steps=stop)
        trainer.save_checkpoint(path := f"{stop}.ckpt")
        seen += leg.seen
    assert seen == whole.seen
    assert torch.equal(leg.weights(), whole.weights())


@pytest.mark.parametrize("prefetches", [False, True])
def test_resuming_while_batches_were_fetched_ahead(prefetches):
    def run(path=None, *callbacks, **options):
        callbacks = [*callbacks, *[Prefetching()] * prefetches]
        return fit(
            Mixed, make_mixer(), path, False, callbacks, accumulate_grad_batches=2, **options
        )

    whole, _ = run(None, saving(every_n_train_steps=1))
    for step in (1, 3, 4, 6):
        assert_resumes(whole, step, run(f"saved/step={step}.ckpt")[0], 2)
    run(max_steps=5)[1].save_checkpoint("stopped.ckpt")
    assert_resumes(whole, 5, run("stopped.ckpt", max_epochs=-1, max_steps=12)[0], 2)


@pytest.mark.parametrize("step", [8, 11])
def test_a_batch_that_an_exception_struck_is_not_lost(step):
    class Failing(Plain):
        def training_step(self, batch, batch_idx):
            if self.global_step == step:
                raise MemoryError
            return super().training_step(batch, batch_idx)

    with pytest.raises(MemoryError):
        fit(Failing, make_mixer(), callbacks=[OnExceptionCheckpoint(".")])
    resumed, _ = fit(Plain, make_mixer(), "on_exception.ckpt")
    assert_resumes(fit(Plain, make_mixer())[0], step, resumed)


class Stopping(L.Callback):
    """After `batches` batches it stops as max_time does, is struck, or saves from validation."""

    def __init__(self, how, batches):
        self.how, self.batches = how, batches

    def on_train_batch_end(self, trainer, module, *_):
        if self.how == "time" and len(module.seen) == self.batches:
            trainer.should_stop = True
        if self.how == "signal" and len(module.seen) == self.batches:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_before_backward(self, trainer, module, loss):
        if self.how == "error" and len(module.seen) == self.batches:
            raise MemoryError

    def on_validation_end(self, trainer, module):
        if self.how == "validation" and len(module.seen) == self.batches:
            trainer.save_checkpoint("stopped.ckpt")

    def on_train_epoch_end(self, trainer, module):
        if self.how == "time":
            trainer.save_checkpoint("stopped.ckpt")

    def on_exception(self, trainer, *_):
        trainer.save_checkpoint("stopped.ckpt")


@contextmanager
def stopping(how, batches):
    """The run must stop in that way, and leave no earlier run's checkpoint to resume from."""
    Path("stopped.ckpt").unlink(missing_ok=True)
    error = {"error": MemoryError, "signal": SystemExit}.get(how)
    with pytest.raises(error) if error else nullcontext():
        yield Stopping(how, batches)


@pytest.mark.parametrize("how", ["time", "signal", "error", "validation"])
@pytest.mark.parametrize("kind", [Plain, AsksForSteps, Mixed])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_run_stopped_anywhere_resumes_to_the_unbroken_runs_weights(how, kind, accumulation):
    options = {"accumulate_grad_batches": accumulation, "is_told": False, "max_epochs": 2}
    options |= {"validates": True, "val_check_interval": 1} if how == "validation" else {}
    whole, _ = fit(kind, make_mixer(temperature=5), **options)
    for batches in (1, 3, 5, 7, 8, 10, 15):
        with stopping(how, batches) as callback:
            fit(kind, make_mixer(temperature=5), callbacks=[callback], **options)
        resumed, trainer = fit(kind, make_mixer(temperature=5), "stopped.ckpt", **options)
        assert resumed.seen == whole.seen[-len(resumed.seen) :] and trainer.current_epoch == 2
        assert torch.equal(resumed.weights(), whole.weights()), batches


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("limits", [{}, {"max_epochs": -1, "max_steps": 24}])
def test_resumes_need_no_callback(validates, limits):
    options = {"validates": validates, "is_told": False, **limits}
    whole, _ = fit(Plain, make_mixer(), callbacks=[saving(every_n_train_steps=1)], **options)
    for step in (3, 8, 11):
        resumed, _ = fit(Plain, make_mixer(), f"saved/step={step}.ckpt", **options)
        assert_resumes(whole, step, resumed)
    callback = ModelCheckpoint("ends", "{step}", save_top_k=-1)
    fit(Plain, make_mixer(), callbacks=[callback], **options)
    assert_resumes(whole, 8, fit(Plain, make_mixer(), "ends/step=8.ckpt", **options)[0])
    fit(Plain, make_mixer(), max_steps=3, is_told=False)[1].save_checkpoint("stopped.ckpt")
    assert_resumes(whole, 3, fit(Plain, make_mixer(), "stopped.ckpt", **options)[0])


@pytest.mark.filterwarnings("ignore:When using `Trainer.accumulate_grad_batches")
def test_a_resume_under_an_accumulation_schedule():
    def run(path=None, *callbacks):
        schedule = GradientAccumulationScheduler({0: 2, 1: 3})
        return fit(Mixed, make_mixer(), path, callbacks=[schedule, *callbacks])[0]

    for how, batches in (("time", 13), ("time", 11), ("error", 4)):
        with stopping(how, batches) as callback:
            run(None, callback)
        assert torch.equal(run("stopped.ckpt").weights(), run().weights())


def test_a_loader_goes_on_after_the_batches_that_a_limit_lets_through():
    mixer = TaskMixer({"a": DataLoader(Rows("a", 0), 1)}, weights={"a": 1}, batches_per_epoch=4)
    model, _ = fit(Plain, mixer, limit_train_batches=2, max_epochs=5)
    assert model.seen == [[row % 9] for row in range(10)]


def test_the_seed_is_lightnings_and_on_a_resume_the_checkpoints():
    def seen(seed, mixer, *args, **options):
        L.seed_everything(seed, verbose=False)
        return fit(Plain, mixer, *args, is_told=False, **options)[0]

    shared = make_mixer()
    first = seen(1, shared, callbacks=[saving(every_n_train_steps=3)])
    assert first.seen == seen(7, make_mixer(seed=1)).seen != seen(2, shared).seen
    assert_resumes(first, 3, seen(5, make_mixer(), "saved/step=3.ckpt"))
    seen(1, make_mixer(), callbacks=[ModelCheckpoint("ends", "{step}", save_top_k=-1)])
    assert_resumes(first, 8, seen(5, make_mixer(), "ends/step=8.ckpt"))


def fit_with_a_seed_for_each_rank():
    L.seed_everything(3 + rank(), verbose=False)
    return fit(Plain, make_mixer(), devices=2, strategy="ddp_find_unused_parameters_true")[0].seen


def test_ranks_follow_the_first_ones_seed():
    for own, seen in enumerate(run_ranks(2, fit_with_a_seed_for_each_rank)):
        mixer = make_mixer(seed=3, num_replicas=2, rank=own)
        assert seen == [batch["id"].tolist() for _ in range(3) for batch in mixer]


def test_a_mixer_that_a_combined_loader_cycles_is_reshuffled_and_resumed():
    class Combined(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["mixed"], batch_idx)

        def on_train_batch_start(self, batch, batch_idx):
            super().on_train_batch_start(batch["mixed"], batch_idx)

    def loader():
        return CombinedLoader({"mixed": make_mixer(), "long": range(20)}, "max_size_cycle")

    whole, _ = fit(Combined, loader(), callbacks=[saving(every_n_train_steps=1)], max_epochs=2)
    assert len({str(whole.seen[at : at + 8]) for at in (0, 8, 20, 28)}) == 4
    with pytest.warns(UserWarning, match="not resumable"):  # said of the range
        resumed, _ = fit(Combined, loader(), "saved/step=31.ckpt", max_epochs=2)
    assert_resumes(whole, 31, resumed)


def test_a_second_fit_with_the_same_mixer_starts_afresh():
    mixer = make_mixer()
    first, _ = fit(Mixed, mixer, callbacks=[Prefetching()], max_steps=3)
    assert fit(Mixed, mixer)[0].seen[:3] == first.seen


def mean_errors(model):
    batches = [next(iter(DataLoader(Rows(name, 0), 9))) for name in SIZES]
    return [model.training_step(batch, 0).item() for batch in batches]


def test_validation_sees_every_row_each_time():
    model = Mixed()
    trainer = make_trainer(max_epochs=2, num_sanity_val_steps=2, val_check_interval=4)
    trainer.fit(model, make_mixer(), make_mixer(noise=0))
    reference = Plain()
    reference.load_state_dict(model.state_dict())
    found = [trainer.callback_metrics[f"val/{name}/loss"].item() for name in SIZES]
    assert found == pytest.approx(mean_errors(reference))


def on_two_ranks():
    mixer = make_mixer(noise=0, schedule="round_robin", refill=True)  # before the process group
    options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    whole, trainer = fit(Mixed, mixer, callbacks=[saving(every_n_train_steps=1)], **options)
    scores = trainer.test(whole, make_mixer(noise=0), verbose=False)[0]
    resumed = [
        fit(Mixed, make_mixer(noise=0, schedule="round_robin", refill=True), path, **options)[0]
        for path in sorted(Path("saved").glob("step=[34].ckpt"))
    ]
    try:
        fit(Mixed, make_mixer(seed=trainer.global_rank), **options)
    except ValueError as error:
        return whole.weights(), [model.weights() for model in resumed], scores, str(error)


def test_two_ranks_equal_one_process_and_resume():
    expected = by_hand(make_mixer(4, noise=0, schedule="round_robin", refill=True), 3, 2)
    reference = Plain()
    nn.utils.vector_to_parameters(expected, reference.parameters())
    for weights, resumed, scores, error in run_ranks(2, on_two_ranks):
        torch.testing.assert_close(weights, expected)
        torch.testing.assert_close(resumed, [weights] * 2, rtol=0, atol=0)
        found = [scores[f"test/{name}/loss"] for name in SIZES]
        assert found == pytest.approx(mean_errors(reference))
        assert "seed 0" in error and "seed 1" in error


def test_scoring_a_mixer_draws_no_warning_of_labels_that_come_later():
    (result,) = make_trainer().test(Mixed(), make_mixer(schedule="sequential"))
    assert result["test/b/loss"] > 0


def fit_with_lightnings_splitting_off():
    trainer = make_trainer(strategy="ddp", devices=2, use_distributed_sampler=False)
    trainer.fit(Plain(), make_mixer())


def test_rows_that_may_have_been_split_by_hand_are_not_split_again():
    errors = run_ranks(2, fit_with_lightnings_splitting_off, may_fail=True)
    assert all("name it in already_sharded" in error for error in errors)
