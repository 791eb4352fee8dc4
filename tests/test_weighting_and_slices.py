import os

import lightning as L
import pytest
import torch
from sklearn.metrics import accuracy_score
from torch import nn
from torch.utils.data import DistributedSampler, default_collate
from torchjd.aggregation import PCGrad
from torchjd.autojac import backward, jac_to_grad
from torchmetrics.classification import BinaryAccuracy

from lightning_devmove import (
    BinaryTask,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    SliceAwareHead,
    UncertaintyWeighting,
    gather_losses,
)

from .helpers import make_trainer
from .models import (
    Body,
    Net,
    assert_same_weights,
    chunks,
    loader,
    make_optimizer,
    make_rows,
    plain_losses,
    weights_of,
)
from .processes import run_ranks
from .test_multitask import Small

ROWS = make_rows(36)


class Uncertain(Net):
    def __init__(self):
        super().__init__(skips_idle=True)
        self.weighting = UncertaintyWeighting(self.configure_tasks()).double()

    def combine_losses(self, shares):
        return self.weighting(shares)


def fit_uncertain(ranks, accumulation):
    model, options = Uncertain(), {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    sampler = DistributedSampler(ROWS, ranks, int(os.environ.get("LOCAL_RANK", 0)), shuffle=False)
    data = loader(ROWS, 4 // ranks // accumulation, sampler=sampler)
    make_trainer(accumulate_grad_batches=accumulation, **options).fit(model, data)
    return weights_of(model)


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (1, 4), (2, 2)])
def test_uncertainty_weighting_is_exact_and_leaves_idle_weights_alone(ranks, accumulation):
    body, names = Body(), ["tox/a", "tox/b", "tox/c", "family", "logp", "tags", "rare"]
    scales = {name: torch.zeros((), dtype=torch.double, requires_grad=True) for name in names}
    optimizer = make_optimizer([*body.parameters(), *scales.values()])
    for batch in map(default_collate, chunks(ROWS, 4)):
        losses = plain_losses(body(batch["x"]), batch)
        optimizer.zero_grad()
        sum(
            (0.5 if name == "family" else 1) * loss / scales[name].exp() + scales[name]
            for name, loss in losses.items()
        ).backward()
        optimizer.step()
    expected = torch.cat([weights_of(body), torch.stack([*scales.values()]).detach()])
    for found in run_ranks(ranks, fit_uncertain, ranks, accumulation):
        assert_same_weights(found, expected)


def test_weights_may_change_during_training():
    task, gradients = RegressionTask("y", columns=["p", "q"]), []

    class Schedule(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            task.weight = [1, index]

        def on_before_optimizer_step(self, trainer, module, optimizer):
            gradients.append(module.head.bias.grad.tolist())

    model = Small([task], lambda m, batch: (m.head.bias - m.head.bias.detach())[None], outputs=2)
    make_trainer(callbacks=[Schedule()]).fit(model, loader([{"y": torch.ones(2)}] * 3, 1))
    assert gradients == [[-2, 0], [-2, -2], [-2, -4]]


def test_torchjd_works_on_the_gathered_losses():
    weight = torch.zeros(2, requires_grad=True)
    outputs = {"p": weight[:1], "q": (weight[1] - weight[0])[None]}
    batch = {"p": torch.tensor([-0.5]), "q": torch.tensor([-0.5])}
    losses = gather_losses([RegressionTask("p"), RegressionTask("q")], outputs, batch).losses
    backward(list(losses.values()), inputs=[weight])
    jac_to_grad([weight], PCGrad())
    assert weight.grad.tolist() == pytest.approx([0.5, 1.5])  # (1, 0) and (-1, 1), each projected


def is_heavy(batch):
    assert batch["w"].is_cpu
    return batch["w"] > 0.7


def score_slices(ranks):
    options = {"columns": list("abc"), "metrics": {"acc": BinaryAccuracy()}}
    task = BinaryTask("y", slices={"heavy": is_heavy}, **options)
    trainer = make_trainer(**({"strategy": "ddp", "devices": ranks} if ranks > 1 else {}))
    return trainer.test(Small([task], lambda _, b: b["x"][:, :3]), loader(ROWS[:35], 4))[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_metrics_are_also_reported_for_each_slice(ranks):
    batch, expected = default_collate(ROWS[:35]), []
    for column in range(3):
        chosen = is_heavy(batch) & ~batch["y"][:, column].isnan()
        expected.append(accuracy_score(batch["y"][chosen, column], batch["x"][chosen, column] > 0))
    found = run_ranks(ranks, score_slices, ranks)[0]
    assert [found[f"test/y/{name}/heavy/acc"] for name in "abc"] == pytest.approx(expected)
    assert found["test/y/heavy/acc"] == pytest.approx(sum(expected) / 3)


def test_a_slice_function_must_mark_each_row():
    task = RegressionTask("logp", slices={"odd": lambda batch: batch["x"]})
    with pytest.raises(ValueError, match=r"Task 'logp'.*'odd'.*each of the 36 rows"):
        gather_losses([task], torch.zeros(36), default_collate(ROWS))


class Sliced(MultiTaskMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        task = MulticlassTask("family", slices={"heavy": is_heavy})
        self.head = SliceAwareHead(task, 6, 4, class_weights={"heavy": [1, 2, 3, 4]}).double()

    def configure_tasks(self):
        return self.head.tasks()

    def forward(self, batch):
        return self.head(batch["x"])

    def configure_optimizers(self):
        return make_optimizer(self.parameters())


def test_an_expert_learns_on_its_slice_and_an_indicator_on_every_row():
    model, batch = Sliced(), default_collate(ROWS)
    outputs, heavy = model(batch), is_heavy(batch)
    losses, cross_entropy = model.gather_losses(outputs, batch).losses, nn.functional.cross_entropy
    expected = {
        "family": cross_entropy(outputs["family"], batch["family"]),
        "family/heavy:indicator": nn.BCEWithLogitsLoss()(
            outputs["family/heavy:indicator"], heavy.double()
        ),
        "family/base:expert": cross_entropy(outputs["family/base:expert"], batch["family"]),
        "family/heavy:expert": cross_entropy(
            outputs["family/heavy:expert"][heavy],
            batch["family"][heavy],
            torch.arange(1.0, 5).double(),
        ),
    }
    torch.testing.assert_close(losses, expected)


def test_a_slice_aware_head_is_exact_under_accumulation_and_predicts_without_slices():
    weights = []
    for accumulation in (1, 3):
        torch.manual_seed(0)
        model, trainer = Sliced(), make_trainer(accumulate_grad_batches=accumulation)
        trainer.fit(model, loader(ROWS, 6 // accumulation))
        weights.append(weights_of(model))
    assert_same_weights(*weights)
    assert trainer.predict(model, loader([{"x": ROWS[0]["x"]}], 1))[0]["family"].shape == (1, 4)
