"""Losses that a model adds up by itself, as a detector's does, and the counts beside them."""

import random

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torchjd.scalarization import Sum

from lightning_devmove import (
    BatchTransfer,
    ExactLoss,
    GradientAggregation,
    LossTask,
    MasterWeightsPrecision,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    RowTask,
    gather_losses,
)

from .helpers import make_trainer
from .processes import rank, run_ranks
from .test_multitask import Small, as_loader
from .test_uneven_ranks import in_steps, on_ranks


class Plain(L.LightningModule):
    """Every image has a loss, and that is divided by the number of boxes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.classes, self.other = nn.Linear(2, 1).double(), nn.Linear(2, 1).double()

    def summed(self, batch):
        return self.classes(batch["x"]).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5, weight_decay=0.1)


class Detector(MultiTaskMixin, Plain):
    def configure_tasks(self):
        return [LossTask("classes", "boxes", reduction="sum", weight=0.5), RegressionTask("y")]

    def forward(self, batch):
        own = {"classes": self.summed(batch)} if self.active["classes"] else {}
        return {"y": self.other(batch["x"]), **own}


class Combining(Detector):
    def combine_losses(self, shares):
        return shares.losses.sum()


def make_batch(boxes):
    x = torch.randn(3, 2, dtype=torch.float64)
    return {"x": x, "y": x.sum(1), "boxes": boxes}


def plain_loss(model, batches):
    x, boxes = torch.cat([b["x"] for b in batches]), sum(b["boxes"] for b in batches)
    loss = (model.other(x)[:, 0] - x.sum(1)).square().mean()
    return loss + 0.5 * model.summed({"x": x}) / boxes if boxes else loss


def check_seeds(ranks):
    for seed in range(9):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        by_rank = [
            [make_batch(draw.choice([0, 0, 2])) for _ in range(7 - 2 * own)] for own in range(ranks)
        ]
        by_rank[0][0]["boxes"], accumulation = 3, draw.choice([1, 2, 3])
        expected = Plain()
        optimizer = expected.configure_optimizers()
        for batches in in_steps(by_rank, accumulation):
            optimizer.zero_grad()
            plain_loss(expected, batches).backward()
            optimizer.step()
        model = Combining() if seed % 3 == 1 else Detector()
        callbacks = [GradientAggregation(Sum())] if seed % 3 == 2 else []
        trainer = on_ranks(ranks, accumulate_grad_batches=accumulation, callbacks=callbacks)
        own = as_loader(*by_rank[rank() if ranks > 1 else 0])
        trainer.fit(model, own)
        found, wanted = (parameters_to_vector(one.parameters()) for one in (model, expected))
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-12, msg=f"seed {seed}")
        (logged,) = trainer.test(model, own, verbose=False)
        every_batch = [batch for own in by_rank for batch in own]
        assert logged["test/loss"] == pytest.approx(plain_loss(expected, every_batch).item())


def test_a_sum_whose_count_is_0_is_part_of_a_step_that_has_a_count():
    check_seeds(1)


def test_the_same_on_two_ranks_of_which_one_runs_dummy_batches():
    run_ranks(2, check_seeds, 2)


@pytest.mark.parametrize("nothing", [None, 0, torch.tensor(torch.nan)], ids=repr)
def test_a_sum_over_nothing_may_be_left_out_or_undefined(nothing):
    def forward(model, batch):
        return model.head(batch["x"]).sum() * 0 + 6 if batch["n"] else {"own": nothing}

    model = Small([LossTask("own", "n", reduction="sum")], forward)
    data = as_loader(*({"x": torch.eye(4), "n": n} for n in (0, 2)))
    trainer = make_trainer(accumulate_grad_batches=2)
    trainer.fit(model, data, data)
    assert trainer.callback_metrics["train/loss"] == trainer.callback_metrics["val/loss"] == 3


@pytest.mark.parametrize("factor", [1, 0])
def test_exact_loss_refuses_to_lose_such_a_sum(factor):
    class Summing(Plain):
        def training_step(self, batch):
            return self.summed(batch) * (1 if batch["boxes"] else factor)

    callbacks = [ExactLoss("boxes", reduction="sum")]
    trainer = make_trainer(accumulate_grad_batches=2, callbacks=callbacks)
    data = as_loader(make_batch(2), make_batch(0))
    if factor:
        with pytest.raises(RuntimeError, match="a summed loss but a count of 0"):
            trainer.fit(Summing(), data)
    else:
        trainer.fit(Summing(), data)
        assert trainer.global_step == 1


def test_beside_a_loss_task_the_usual_places_of_labels_keep_their_dtype():
    seen = []

    def forward(model, batch):
        seen.append((batch["x"].dtype, batch["targets"][0]["boxes"].dtype))
        return model.head(batch["x"]).sum()

    model = Small([LossTask("own", lambda batch: 1)], forward)
    batch = {"x": torch.eye(4), "targets": [{"boxes": torch.full((2, 4), 301.7)}]}
    make_trainer(precision="bf16-true").fit(model, as_loader(batch))
    assert seen == [(torch.bfloat16, torch.float32)]


def test_the_inputs_beside_a_tasks_label_in_a_pair_are_still_cast():
    def forward(model, batch):
        output = model.head(batch[0] + batch[1]["features"])
        return {"price": output, "penalty": output.mean()}

    tasks = [RegressionTask("price", label="1.price"), LossTask("penalty")]
    batch = torch.eye(4), {"features": torch.eye(4), "price": torch.ones(4)}
    trainer = make_trainer(precision="bf16-true")
    trainer.fit(Small(tasks, forward, outputs=1), as_loader(batch))
    assert trainer.global_step == 1


@pytest.mark.parametrize("way", ["callback", "plugin"])
def test_a_guess_that_finds_no_label_is_reported_once(way):
    class Reading(L.LightningModule):
        def test_step(self, batch):
            pass

    if way == "callback":
        trainer = make_trainer(precision="bf16-true", callbacks=[BatchTransfer()])
    else:
        trainer = make_trainer(plugins=[MasterWeightsPrecision("bfloat16")])
    batch = {"past": torch.rand(2), "future": torch.rand(2)}
    with pytest.warns(UserWarning, match="no label in any .* 'past', 'future'") as caught:
        trainer.test(Reading(), as_loader({"x": torch.rand(2), "y": torch.rand(2)}, *[batch] * 4))
    assert sum("no label" in str(warning.message) for warning in caught) == 1
    trainer = make_trainer(precision="bf16-true", callbacks=[BatchTransfer()])
    trainer.test(Reading(), as_loader({"images": [torch.rand(2), torch.rand(3)]}))


def test_labels_that_only_the_training_step_makes_give_no_validation_loss_of_0():
    class Matching(Small):
        def training_step(self, batch):
            return self.gather_losses(self(batch), {**batch, "made": torch.arange(4) % 3}).loss

    tasks = [MulticlassTask("made", count=lambda batch: 4), MulticlassTask("y", output="made")]
    model = Matching(tasks, lambda model, batch: {"made": model.head(batch["x"])})
    data, trainer = as_loader({"x": torch.eye(4), "y": torch.arange(4) % 3}), make_trainer()
    with pytest.warns(UserWarning) as caught:
        trainer.fit(model, data, data)
    assert any("Task 'made': a val batch has its count" in str(w.message) for w in caught)
    logged = trainer.callback_metrics
    assert logged["val/made/loss"].isnan() and logged["train/made/loss"] > 0


@pytest.mark.parametrize("make", [ExactLoss, lambda count: LossTask("a", count)])
def test_a_count_with_wildcards_is_refused(make):
    with pytest.raises(ValueError, match=r"without wildcards.*pass a function"):
        make("targets.*.labels")


@pytest.mark.parametrize("name", ["future_observed", "observed_values", "valid", "w", "weights"])
def test_a_mask_of_numbers_under_its_usual_names_is_not_counted_as_labels(name):
    batch, outputs = {name: torch.tensor([1.0, 0.0, 0.0])}, torch.tensor(1.0)
    with pytest.raises(ValueError, match="may be a mask or labels"):
        gather_losses([LossTask("a", name)], outputs, batch)
    assert gather_losses([LossTask("a", name, ignore_index=0)], outputs, batch).counts == {"a": 1}


def test_constants_in_a_loss_are_not_rounded_by_a_true_half_precision():
    def loss(output, label):
        return 0 * output + torch.tensor(0.999)

    def forward(model, batch):
        assert torch.get_default_dtype() is torch.bfloat16
        return model.head(batch["x"])

    model = Small([RegressionTask("y", loss=loss)], forward, outputs=1)
    data = as_loader(*[{"x": torch.eye(4), "y": torch.ones(4)}] * 2)
    (logged,) = make_trainer(precision="bf16-true").test(model, data, verbose=False)
    assert logged["test/loss"] == pytest.approx(0.999)


@pytest.mark.parametrize(("value", "expected"), [(2.0, 4.0), (torch.nan, torch.nan)])
@pytest.mark.filterwarnings("ignore:The model's outputs were not finite")
def test_a_row_task_without_a_loss_is_only_scored(value, expected):
    def total(golds, rows):
        return sum(len(gold) * row[0] for gold, row in zip(golds, rows)) / 2

    tasks = [RowTask("found", label="id", gold="boxes", loss=None, metrics={"total": total})]
    batch = {"id": torch.arange(2), "boxes": [torch.ones(4, 4), torch.ones(0, 4)]}
    model = Small(tasks, lambda model, batch: torch.full((2, 1), value))
    (logged,) = make_trainer().test(model, as_loader(batch), verbose=False)
    assert logged["test/found/total"] == pytest.approx(expected, nan_ok=True)
    with pytest.raises(ValueError, match="needs loss= for a weight of 1"):
        RowTask("found", loss=None, weight=1)
