"""The row that a DistributedSampler repeats counts for nothing, whatever batches it is put in."""

from collections import namedtuple

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devmove import ExactLoss, PredictionCollector, RegressionTask, TaskCollator
from lightning_devmove.batches.empty import is_empty
from lightning_devmove.data.last_row import without_last_row

from . import exact_loss_models as plain
from .helpers import make_trainer
from .models import (
    Body,
    Net,
    assert_same_weights,
    chunks,
    loader,
    make_rows,
    plain_loss,
    train_plainly,
    weights_of,
)
from .processes import rank, run_ranks
from .test_exact_gradient import reversed_collate
from .test_scores import close_to, expected_figures

ROWS = make_rows(35)
TWO = {"strategy": "ddp", "devices": 2}
Pair = namedtuple("Pair", "left right")


def sampler_of(rows):
    return DistributedSampler(rows, 2, rank(), shuffle=False)


def scores_of(model, data, *callbacks, **options):
    trainer = make_trainer(callbacks=list(callbacks), **TWO, **options)
    return trainer.validate(model, data, verbose=False)[0]


class Bucketing:
    """Its last batch is not the one with the sampler's last row."""

    def __init__(self, sampler, batch_size, drop_last=False):
        self.source, self.batch_size = sampler, batch_size
        self.sampler = None  # Lightning 2.5.0 reads this name

    def __iter__(self):
        rows = list(self.source)
        buckets = [[row for row in rows if row % 3 == bucket] for bucket in range(3)]
        return (batch for bucket in buckets for batch in chunks(bucket, self.batch_size))

    def __len__(self):
        return sum(1 for _ in self)


class CachedLength(BatchSampler):
    def __init__(self, sampler, batch_size, drop_last=False):
        super().__init__(sampler, batch_size, drop_last)
        self.length = super().__len__()

    def __iter__(self):
        return iter(chunks(list(self.sampler), self.batch_size))

    def __len__(self):
        return self.length


def batch_samplers_of_the_users():
    rows, own = ROWS[:33], {"use_distributed_sampler": False}
    for kind in (Bucketing, CachedLength):
        for size in (2, 4, 8):
            data = DataLoader(rows, batch_sampler=kind(sampler_of(rows), size))
            found = scores_of(Net(with_metrics=True), data, **own)
            assert found == close_to(expected_figures(rows, "val"))
            make_trainer(**TWO, **own, max_epochs=2).fit(model := Net(), data)
            by_rank = [list(kind(range(r, 33, 2), size)) for r in (0, 1)]
            steps = [
                [rows[row] for batches in by_rank for batch in batches[n : n + 1] for row in batch]
                for n in range(max(map(len, by_rank)))
            ]
            assert_same_weights(weights_of(model), train_plainly(steps * 2)[0])
            sampler = data.batch_sampler.source if kind is Bucketing else data.batch_sampler.sampler
            assert len(list(sampler)) == 17


def a_resume_masks_no_real_batch():
    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if trainer.global_step == 2:
                trainer.save_checkpoint("middle.ckpt")

    for count, kind in ((33, DataLoader), (35, DataLoader), (33, StatefulDataLoader)):
        rows, found = ROWS[:count], []
        for path in (None, "middle.ckpt"):
            model, data = Net(), kind(rows, 4, sampler=sampler_of(rows))
            make_trainer(**TWO, callbacks=[] if path else [Saver()]).fit(
                model, data, ckpt_path=path
            )
            found.append(weights_of(model))
        steps = chunks(rows, 8)
        # Lightning begins a plain loader anew, and gives it the rest of the epoch's batches.
        resumed = steps[:2] + steps[:3] if kind is DataLoader else steps
        assert_same_weights(found[1], train_plainly(resumed)[0])


class Gathering(Net):
    def validation_step(self, batch):
        self.gathered.append(self.all_gather(batch["id"]) - 1000)
        return super().validation_step(batch)

    def on_validation_start(self):
        self.gathered = []


def all_gather_in_validation():
    as_in_stock = [list(range(0, 35, 2)), [*range(1, 35, 2), 0]]
    for collate, sizes in (
        (None, [8, 8, 2]),
        (TaskCollator(Net().configure_tasks()), [8, 8, 2]),
        (lambda rows: default_collate(rows), [8, 8, 1, 1]),
    ):
        model, collector = Gathering(with_metrics=True), PredictionCollector()
        model.uid = "id"
        found = scores_of(model, loader(ROWS, 8, collate_fn=collate), collector)
        assert found == close_to(expected_figures(ROWS, "val"))
        assert [batch.shape[1] for batch in model.gathered] == sizes
        assert torch.cat(model.gathered, 1).tolist() == as_in_stock
        labelled = [row["id"].item() for row in ROWS if not row["logp"].isnan()]
        assert rank() or collector.results["logp"].uids == labelled
        coverage = model.task_scores["val"].rows["logp"]["coverage"]
        assert coverage == pytest.approx(len(labelled) / 35)


def a_combined_loader_is_left_as_it_was():
    data = loader(ROWS, 8, sampler=sampler_of(ROWS), collate_fn=reversed_collate)
    combined = CombinedLoader([data], "sequential")
    for _ in range(2):
        found = scores_of(Gathering(with_metrics=True), combined)
        assert found == close_to(expected_figures(ROWS, "val")) and combined.flattened == [data]


def batch_norm_in_training():
    def normed(body):
        body.trunk = nn.Sequential(body.trunk, nn.BatchNorm1d(8, dtype=torch.float64))
        return body

    model, body = Net(), normed(Body())
    normed(model.body)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
    make_trainer(**TWO).fit(model, loader(ROWS, 8, sampler=sampler_of(ROWS)))
    optimizer = torch.optim.SGD(body.parameters(), 0.1)
    for step in chunks([*ROWS, ROWS[0]], 16):
        by_rank = [body(default_collate(step[r::2])["x"]) for r in (0, 1)]
        real = [row for r in (0, 1) for row in step[r::2]][: 3 if len(step) == 4 else None]
        outputs = {key: torch.cat([o[key] for o in by_rank])[: len(real)] for key in by_rank[0]}
        optimizer.zero_grad()
        plain_loss(outputs, default_collate(real)).backward()
        optimizer.step()
    assert_same_weights(weights_of(model), weights_of(body))


class Reversing(Net):
    def training_step(self, batch):
        return super().training_step({key: value.flip(0) for key, value in batch.items()})

    validation_step = training_step


class ReversingInAHook(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {key: value.flip(0) for key, value in batch.items()}


class ReversingOnTheHost(Net):
    on_before_batch_transfer = ReversingInAHook.on_after_batch_transfer


def code_that_moves_rows():
    cases = [(Reversing, 8, None), (Net, 8, reversed_collate)]
    cases += [
        (kind, size, None) for kind in (ReversingInAHook, ReversingOnTheHost) for size in (8, 32)
    ]
    for kind, size, collate in cases:
        model, collector = kind(with_metrics=True), PredictionCollector()
        model.uid = "id"
        data = loader(ROWS, size, sampler=sampler_of(ROWS), collate_fn=collate)
        assert scores_of(model, data, collector) == close_to(expected_figures(ROWS, "val"))
        labelled = [row["id"].item() for row in ROWS if not row["logp"].isnan()]
        assert rank() or sorted(collector.results["logp"].uids) == labelled
        make_trainer(**TWO).fit(model, data)
        assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 2 * size))[0])


def exact_loss_with_all_gather_and_a_single_row():
    class Demanding(plain.Evaluated):
        def training_step(self, batch):
            assert len(batch["x"]) > 1  # as batch norm does
            return self.step(batch)

        def validation_step(self, batch):
            self.all_gather(batch["x"])
            return self.step(batch)

    batches = plain.make_batches(*[1, 6, 2, 5, 3] * 7, rows=1)
    rows = [{key: batch[key][0] for key in "xy"} for batch in batches]
    for reduction in ("mean", "sum"):
        model, data = Demanding(reduction), loader(rows, 8, sampler=sampler_of(rows))
        trainer = plain.fit(model, data, 1, val=data, **TWO)
        plain.assert_exact(model, chunks(batches, 16))
        loss = plain.big_batch_loss(model.net, batches).item()
        assert trainer.callback_metrics["val/exact_loss"].item() == pytest.approx(loss)
    trainer = make_trainer(callbacks=[ExactLoss("y")], **TWO)
    assert trainer.validate(model, loader(rows, 5), verbose=False)[0].keys() == {"val/exact_loss"}


@pytest.mark.parametrize(
    "check",
    [
        batch_samplers_of_the_users,
        a_resume_masks_no_real_batch,
        all_gather_in_validation,
        a_combined_loader_is_left_as_it_was,
        batch_norm_in_training,
        code_that_moves_rows,
        exact_loss_with_all_gather_and_a_single_row,
    ],
)
def test_on_two_ranks(check):
    run_ranks(2, check, timeout=60)


def reverse_the_only_batch():
    scores_of(Reversing(), loader(ROWS, 32))


def test_a_step_that_replaces_labels_before_any_batch_could_show_it_is_an_error():
    _, error = run_ranks(2, reverse_the_only_batch, may_fail=True, timeout=60)
    assert "Task 'tox': its label was replaced" in error and "on_before_batch_transfer" in error


@given(st.integers(2, 4), st.integers(1, 4), st.booleans())
def test_cutting_off_a_row_equals_collating_without_it(count, width, is_ours):
    def row(n):
        texts = [f"{n} {k}" for k in range(width)]
        fields = {"text": texts[0], "texts": texts, "tuple": tuple(texts), "deep": [texts] * width}
        fields |= {"pair": Pair(torch.full((width,), n + 0.5), n), "grid": [[n + 0.5] * width] * 2}
        return [fields, *texts[1:]] if width > 2 else fields

    collate = TaskCollator(RegressionTask("y", label="0.y")) if is_ours else default_collate
    rows = [row(n) for n in range(count)]
    cut = without_last_row(collate(rows), loader(rows, 1, collate_fn=collate))
    assert repr(cut) == repr(collate(rows[:-1]))


def test_what_is_an_empty_batch():
    assert all(map(is_empty, [None, {}, (), {"x": torch.zeros(0, 3), "ids": [], "y": None}]))
    full = [
        0,
        [0],
        torch.tensor(0),
        {"boxes": torch.zeros(0, 4), "names": ["a"]},
        torch.zeros(2, 0),
    ]
    assert not any(map(is_empty, full))
