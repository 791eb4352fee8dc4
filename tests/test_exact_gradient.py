"""Any ranks and any accumulation give the step of one process on one big batch."""

import os

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DistributedSampler, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from .processes import run_ranks

ROWS = make_rows(46)


class Stream(IterableDataset):
    """Unsized and resumable."""

    def __init__(self, rows, fails_at=None):
        self.rows, self.fails_at, self.position = rows, fails_at, 0

    def __iter__(self):
        while self.position < len(self.rows):
            if self.position == self.fails_at:
                raise OSError("the disk is gone")
            self.position += 1
            yield self.rows[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Losses(L.Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_end(self, trainer, *_):
        if "train/loss" in trainer.callback_metrics:
            self.by_step.setdefault(
                trainer.global_step, trainer.callback_metrics["train/loss"].item()
            )


def fit(model, data, validation=None, ckpt_path=None, **options):
    make_trainer(**options).fit(model, data, validation, ckpt_path=ckpt_path)
    return weights_of(model)


@settings(max_examples=15)
@given(
    st.integers(1, 7), st.integers(1, 6), st.booleans(), st.booleans(), st.sampled_from([None, 0.3])
)
def test_any_accumulation(batch_size, accumulation, is_sized, skips_idle, clip):
    data, losses = loader(ROWS if is_sized else Stream(ROWS), batch_size), Losses()
    options = {"accumulate_grad_batches": accumulation, "gradient_clip_val": clip, "max_epochs": 2}
    found = fit(Net(skips_idle), data, callbacks=[losses], **options)
    expected, expected_losses = train_plainly(chunks(ROWS, batch_size * accumulation) * 2, clip)
    assert_same_weights(found, expected)
    assert list(losses.by_step.values()) == pytest.approx(expected_losses, rel=1e-9)


@pytest.mark.parametrize("data", [ROWS, Stream(ROWS)], ids=["sized", "unsized"])
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"limit_train_batches": 7}, chunks(ROWS[:28], 12)),
        ({"max_steps": 2}, chunks(ROWS[:24], 12)),
        ({"val_check_interval": 2, "num_sanity_val_steps": 2}, chunks(ROWS, 12)),
    ],
)
def test_limits_and_validation_in_mid_window(data, options, steps):
    if isinstance(data, Stream):
        data = Stream(ROWS)
    found = fit(Net(), loader(data, 4), loader(ROWS, 9), accumulate_grad_batches=3, **options)
    assert_same_weights(found, train_plainly(steps)[0])


@pytest.mark.filterwarnings("ignore:When using `Trainer.accumulate_grad_batches")
def test_an_accumulation_schedule():
    callbacks = [GradientAccumulationScheduler({0: 5, 1: 1, 2: 2})]
    found = fit(Net(), loader(ROWS, 4), callbacks=callbacks, max_epochs=3)
    assert_same_weights(
        found, train_plainly(chunks(ROWS, 20) + chunks(ROWS, 4) + chunks(ROWS, 8))[0]
    )


class Combined(Net):
    def configure_tasks(self):
        tasks = super().configure_tasks()
        for task in tasks:
            source = "other" if task.name == "family" else "main"
            task.label = (source, *task.label)
            task.sample_weight = task.sample_weight and (source, *task.sample_weight)
        return tasks

    def forward(self, batch):
        return self.body(batch["main"]["x"]) | self.body(batch["other"]["x"], ["family"])


def test_a_combined_loader():
    data = CombinedLoader({"main": loader(ROWS, 4), "other": loader(ROWS, 4)}, "max_size_cycle")
    assert_same_weights(
        fit(Combined(), data, accumulate_grad_batches=5), train_plainly(chunks(ROWS, 20))[0]
    )


@pytest.mark.parametrize("order", ["super first", "super last", "no super"])
def test_labels_edited_in_the_hook_are_the_ones_counted(order):
    calls = []

    class Editing(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            calls.append(batch["id"][0].item())
            if order == "super first":
                batch = super().on_before_batch_transfer(batch, dataloader_idx)
            batch["logp"][batch["id"] % 3 == 0] = torch.nan
            return super().on_before_batch_transfer(batch, 0) if order == "super last" else batch

    rows = [{**r, "logp": r["logp"] * torch.nan} if r["id"] % 3 == 0 else r for r in ROWS]
    found = fit(Editing(), loader(ROWS, 4), accumulate_grad_batches=3)
    assert_same_weights(found, train_plainly(chunks(rows, 12))[0])
    assert calls == list(range(1000, 1046, 4))


class LabelsOnDevice(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "rare": batch["x"][:, 0].masked_fill(batch["id"] % 3 > 0, torch.nan)}


def test_labels_made_on_the_device_under_accumulation_are_an_error():
    with pytest.raises(RuntimeError, match=r"Task 'rare'.*on_before_batch_transfer"):
        fit(LabelsOnDevice(), loader(ROWS, 4), accumulate_grad_batches=2)


def test_a_loader_that_overwrites_its_batch_under_accumulation_is_an_error():
    def refill():
        batch = default_collate(ROWS[:4])
        for rows in chunks(ROWS[:16], 4):
            for key, values in default_collate(rows).items():
                batch[key].numpy()[...] = values.numpy()
            yield batch

    with pytest.raises(RuntimeError, match="overwritten"):
        fit(Net(), refill(), accumulate_grad_batches=2)


def test_a_loaders_error_comes_in_its_turn_and_one_window_at_most_is_held():
    stream, ahead = Stream(ROWS, fails_at=30), []

    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            ahead.append(stream.position // 4 - index - 1)

    with pytest.raises(OSError, match="the disk is gone"):
        fit(Net(), loader(stream, 4), accumulate_grad_batches=3, callbacks=[Watch()])
    assert len(ahead) == 6 and max(ahead) == 2  # Lightning itself reads an unsized loader 1 ahead


@pytest.mark.parametrize("is_sized", [True, False])
@pytest.mark.parametrize("saved_after", [3, 4])
def test_a_resumed_run_loses_no_batch(is_sized, saved_after):
    seen = []

    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            seen.append(batch["id"][0].item())
            if index + 1 == saved_after:
                trainer.save_checkpoint("middle.ckpt")

    def run(**options):
        data = StatefulDataLoader(ROWS if is_sized else Stream(ROWS), batch_size=4)
        return fit(Net(), data, accumulate_grad_batches=3, callbacks=[Saver()], **options)

    unbroken, resumed = run(), run(ckpt_path="middle.ckpt")
    assert seen[12:] == seen[saved_after:12]
    if saved_after == 3:  # Lightning's checkpoints hold no half-accumulated gradient
        assert_same_weights(resumed, unbroken)


# Several processes.


def reversed_collate(rows):
    return default_collate(rows[::-1])


class Manual(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch))
        optimizer.step()


def fit_on_ranks(ranks, cases):
    results = []
    for case in cases:
        rows, losses = case.get("rows", ROWS), Losses()
        sampler = DistributedSampler(rows, ranks, int(os.environ["LOCAL_RANK"]), shuffle=False)
        data = loader(rows, case["batch"], sampler=sampler, **case.get("loader", {}))
        model = case.get("model", Net)(skips_idle=case.get("skips", False))
        found = fit(
            model,
            data,
            strategy=DDPStrategy(**case["ddp"]) if "ddp" in case else "ddp",
            devices=ranks,
            accumulate_grad_batches=case.get("accumulate", 1),
            gradient_clip_val=case.get("clip"),
            callbacks=[losses],
        )
        results.append((found, list(losses.by_step.values())))
    return results


def unlabelled(row):
    blank = {k: v * torch.nan for k, v in row.items() if k in ("y", "logp", "rare")}
    return row | blank | {k: torch.full_like(row[k], -100) for k in ("family", "tags")}


ONE_SIDED = [
    unlabelled(row) if index % 6 or 12 <= index < 24 else row for index, row in enumerate(ROWS)
]
CASES = [
    {"batch": 2},
    {"batch": 1, "skips": True, "accumulate": 3, "clip": 0.3},
    {"batch": 3, "skips": True, "accumulate": 2, "rows": ROWS[:43]},
    {"batch": 4, "rows": ROWS[:43], "loader": {"collate_fn": reversed_collate}},
    {"batch": 2, "rows": ROWS[:36], "loader": {"collate_fn": reversed_collate, "drop_last": True}},
    {"batch": 2, "rows": ONE_SIDED},
    {"batch": 1, "rows": ONE_SIDED, "skips": True, "accumulate": 2},
    {"batch": 2, "skips": True, "model": Manual},
    {"batch": 2, "skips": True, "ddp": {"find_unused_parameters": True}},
    {"batch": 2, "skips": True, "accumulate": 2, "ddp": {"gradient_as_bucket_view": True}},
]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ddp(ranks):
    for results in run_ranks(ranks, fit_on_ranks, ranks, CASES):
        for case, (weights, losses) in zip(CASES, results, strict=True):
            steps = chunks(
                case.get("rows", ROWS), ranks * case["batch"] * case.get("accumulate", 1)
            )
            expected, expected_losses = train_plainly(steps, case.get("clip"))
            assert (weights - expected).abs().max() < 1e-9, case | {"rows": None}
            assert list(dict.fromkeys(losses)) == pytest.approx(expected_losses, rel=1e-9)


def test_ddp_with_labels_made_on_the_device():
    rows = [LabelsOnDevice().on_after_batch_transfer(default_collate([r]), 0) for r in ROWS]
    expected, _ = train_plainly(chunks([{k: v[0] for k, v in row.items()} for row in rows], 4))
    for ((weights, _),) in run_ranks(2, fit_on_ranks, 2, [{"batch": 2, "model": LabelsOnDevice}]):
        assert_same_weights(weights, expected)


@pytest.mark.parametrize("bad_row", [20, 21])
def test_an_error_on_one_rank_ends_the_job_with_that_error(bad_row):
    rows = [*ROWS[:bad_row], ROWS[bad_row] | {"family": torch.tensor(9)}, *ROWS[bad_row + 1 :]]
    errors = run_ranks(2, fit_on_ranks, 2, [{"batch": 2, "rows": rows}], may_fail=True, timeout=60)
    own, other = errors[bad_row % 2], errors[1 - bad_row % 2]
    assert "Task 'family'" in own and "Found 9" in own and "Traceback" in other
