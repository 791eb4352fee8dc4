"""Rows that are reordered, repeated, made late, or not the data set's own."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler, StackDataset
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader as GraphLoader
from torchmetrics import MeanAbsoluteError

from lightning_devmove import BinaryTask, PredictionCollector, RegressionTask, gather_losses

from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from .processes import run_ranks
from .test_multitask import Small, as_loader

NUMBERS = torch.tensor([0.0, 1, 2, 10, 4])
DATA = StackDataset(id=torch.arange(5), y=NUMBERS)


def zeros(*tasks, kind=Small):
    return kind(
        tasks, lambda m, b: {t.name: 0 * b["id"] + 0 * m.head(torch.ones(4)).sum() for t in tasks}
    )


def by_label(batch, *_):
    return {key: values[batch["y"].argsort(descending=True)] for key, values in batch.items()}


def is_late(batch):
    return batch["id"] >= 3


def test_marks_and_uids_follow_rows_that_the_step_reorders():
    class Sorting(Small):
        uid = "id"

        def validation_step(self, batch):
            return super().validation_step(by_label(batch))

    sliced = RegressionTask("y", slices={"late": is_late}, metrics={"mae": MeanAbsoluteError()})
    model = zeros(sliced, RegressionTask("late", label="y", where=is_late), kind=Sorting)
    collector = PredictionCollector(order="uid")
    (found,) = make_trainer(callbacks=[collector]).validate(model, DataLoader(DATA, 5))
    assert (found["val/y/late/mae"], found["val/late/loss"]) == (7, 58)
    assert collector.results["y"].golds.tolist() == NUMBERS.tolist()


def sort_in_the_hook():
    model = zeros(RegressionTask("y"))
    model.on_before_batch_transfer = by_label
    trainer = make_trainer(strategy="ddp", devices=2)
    trainer.fit(model, DataLoader(DATA, 8), DataLoader(DATA, 8))
    return [trainer.callback_metrics[key].item() for key in ("train/loss", "val/loss")]


def test_a_repeat_does_not_count_wherever_a_hook_would_have_put_it():
    assert run_ranks(2, sort_in_the_hook) == [pytest.approx([24.2, 24.2])] * 2


def fit_dropping_last(ranks):
    rows, model = make_rows(23), Net(skips_idle=True)
    sampler = DistributedSampler(rows, ranks, int(os.environ["LOCAL_RANK"]), shuffle=False)
    data = loader(rows, 4 // ranks, sampler=sampler, drop_last=True)
    make_trainer(strategy="ddp", devices=ranks).fit(model, data)
    assert len(sampler) == -(-23 // ranks) and not sampler.drop_last
    return weights_of(model)


@pytest.mark.parametrize("ranks", [1, 2])
def test_drop_last_drops_the_step_that_one_process_would(ranks):
    for weights in run_ranks(ranks, fit_dropping_last, ranks):
        assert_same_weights(weights, train_plainly(chunks(make_rows(23), 4)[:-1])[0])


def fit_with_a_static_graph():
    make_trainer(strategy=DDPStrategy(static_graph=True)).fit(Net(), loader(make_rows(4), 4))


def test_a_static_graph_is_refused():
    assert "static_graph=True" in run_ranks(1, fit_with_a_static_graph, may_fail=True)[0]


def test_every_label_may_be_made_on_the_device():
    model = zeros(RegressionTask("made"))
    model.on_after_batch_transfer = lambda batch, _: {**batch, "made": batch["y"] * 1}
    trainer = make_trainer()
    trainer.fit(model, DataLoader(DATA, 2), DataLoader(DATA, 2))
    assert trainer.callback_metrics["val/loss"].item() == pytest.approx(24.2)


def test_a_second_gather_does_not_change_the_logged_loss():
    class Twice(Small):
        def training_step(self, batch):
            loss, part = super().training_step(batch), {k: v[:1] for k, v in batch.items()}
            return loss + self.gather_losses(self(part), part, log=False).loss

        def on_train_batch_end(self, *_):
            self.logged = self.trainer.callback_metrics["train/loss"].item()

    model = zeros(RegressionTask("y"), kind=Twice)
    make_trainer().fit(model, DataLoader(DATA, 5))
    assert model.logged == pytest.approx(24.2)


class Peek(L.Callback):
    def on_validation_epoch_start(self, trainer, module):
        next(iter(trainer.val_dataloaders))


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
@pytest.mark.parametrize("persistent", [False, True])
def test_collectors_are_not_misled_by_other_uses_of_the_loader(persistent):
    data = DataLoader(DATA, 2, shuffle=True, num_workers=1, persistent_workers=persistent)
    collectors = [PredictionCollector(), PredictionCollector("out")]
    trainer = make_trainer(callbacks=[*collectors, *[Peek()] * (not persistent)], max_epochs=2)
    trainer.fit(zeros(RegressionTask("y")), data, data)
    assert [c.results["y"].golds.tolist() for c in collectors] == [NUMBERS.tolist()] * 2
    if persistent:
        with pytest.raises(RuntimeError, match="lost track"):
            make_trainer(callbacks=[Peek(), collectors[0]]).validate(
                zeros(RegressionTask("y")), data
            )


def test_a_task_whose_rows_are_nodes_has_uids_of_its_own():
    graphs = [
        Data(
            x=torch.ones(n, 1),
            y=torch.tensor([float(n)]),
            kind=torch.arange(n) % 2,
            node=10 * n + torch.arange(n),
        )
        for n in (3, 1, 2)
    ]

    def collect(**options):
        tasks = [RegressionTask("y"), BinaryTask("kind", **options)]
        model, collector = Small(tasks, lambda _, b: {"y": b.y, "kind": b.x}), PredictionCollector()
        make_trainer(callbacks=[collector]).test(model, GraphLoader(graphs, 2))
        return collector.results

    results = collect(uid="node")
    assert results["y"].golds.tolist() == [3, 1, 2]
    assert (results["kind"].uids, results["kind"].golds.tolist()) == (
        [10, 20, 21, 30, 31, 32],
        [0, 0, 1, 0, 1, 0],
    )
    with pytest.raises(ValueError, match=r"'kind'.*uid= of its own"):
        collect()


def test_a_label_in_a_heterogeneous_graph():
    graph = HeteroData()
    graph["paper"].y = NUMBERS
    (batch,) = GraphLoader([graph, graph], 2)
    gathered = gather_losses([RegressionTask("y", label="paper.y")], torch.zeros(10), batch)
    assert gathered.loss.item() == pytest.approx(24.2)


def test_predicted_sequences_may_be_one_token_long_and_outputs_squeezed():
    collector = PredictionCollector()
    model = Small(
        [RegressionTask("y"), RegressionTask("z")], lambda _, b: {"y": b, "z": b.sum(1).squeeze()}
    )
    make_trainer(callbacks=[collector]).predict(
        model, as_loader(torch.ones(2, 3), torch.ones(1, 1))
    )
    assert [len(row) for row in collector.results["y"].probs] == [3, 3, 1]
    assert collector.results["z"].probs.tolist() == [3, 3, 1]
