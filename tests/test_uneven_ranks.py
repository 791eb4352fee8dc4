"""Ranks with unequal data, or none, end together with the gradient of one process."""

import gc
import itertools
import random
import warnings
import weakref

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devmove import ExactLoss, MultiTaskMixin, RegressionTask, TaskMixer

from . import exact_loss_models as plain
from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from .processes import rank, run_ranks
from .test_exact_gradient import Losses, Manual, unlabelled
from .test_scores import close_to, expected_figures

ROWS = make_rows(60)
EMPTY = [None, {}, [], {"x": torch.zeros(0, 6), "ids": []}]


class Batches(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Overstated(Batches):
    def __len__(self):
        return len(self.batches) + 3


def as_is(batch):
    return batch


def as_loader(batches, kind):
    return DataLoader(kind(batches), batch_size=None, collate_fn=as_is)


def on_ranks(ranks, **options):
    several = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    return make_trainer(**several | options, use_distributed_sampler=False)


def in_steps(by_rank, accumulation):
    """The real batches of each optimizer step."""
    length = max(map(len, by_rank))
    return [
        [batch for own in by_rank for batch in own[start : start + accumulation] if batch]
        for start in range(0, length, accumulation)
    ]


def joined(batches):
    return list(itertools.chain(*batches))


def draw_shards(draw, ranks, make_batch):
    """Each rank's batches. None stands for one that the collate function could not make."""
    lengths = [draw.randint(0, 6) for _ in range(ranks)]
    by_rank = [[make_batch() if draw.random() < 0.75 else None for _ in range(n)] for n in lengths]
    draw.choice(by_rank).insert(0, make_batch())
    return by_rank


def check_random_shards(seed, ranks):
    draw = random.Random(seed)
    accumulation, kind = draw.randint(1, 4), draw.choice([list, Batches, Overstated])
    epochs, own = draw.randint(1, 2), rank() if ranks > 1 else 0
    has_tasks = seed % 2

    def make_batch():
        if not has_tasks:
            return plain.make_batch(draw.choice([0, 1, 7, 12]), draw.randrange(1000))
        rows = draw.sample(ROWS, draw.randint(1, 3))
        return [unlabelled(row) for row in rows] if draw.random() < 0.25 else rows

    by_rank = draw_shards(draw, ranks, make_batch)
    steps = in_steps(by_rank, accumulation) * epochs
    limit = {"max_epochs": epochs}
    if draw.random() < 0.3 and kind is not Overstated and (ranks > 1 or accumulation > 1):
        steps = steps[: draw.randint(1, len(steps))]
        limit = {"max_epochs": -1, "max_steps": len(steps)}
    nothing = draw.choice(EMPTY) if has_tasks or ranks > 1 or accumulation > 1 else None
    collate = default_collate if has_tasks else as_is
    data = as_loader([nothing if b is None else collate(b) for b in by_rank[own]], kind)
    model, losses = Net(draw.random() < 0.5) if has_tasks else plain.Model(), Losses()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    callbacks = [losses] if has_tasks else [ExactLoss("y")]
    on_ranks(ranks, accumulate_grad_batches=accumulation, callbacks=callbacks, **limit).fit(
        model, data
    )
    if has_tasks:
        weights, expected = train_plainly([rows for step in steps if (rows := joined(step))])
        assert_same_weights(weights_of(model), weights)
        assert list(losses.by_step.values())[-1:] == pytest.approx(expected[-1:])
    else:
        plain.assert_exact(model, steps)


def check_seeds(seeds, ranks):
    for seed in seeds:
        try:
            check_random_shards(seed, ranks)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__`")
@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_random_shards_on_one_process():
    check_seeds(range(60), 1)


@pytest.mark.parametrize("ranks", [2, 3])
def test_random_shards_on_several(ranks):
    run_ranks(ranks, check_seeds, range(100 * ranks, 100 * ranks + 40), ranks)


def half_precision_with_a_scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))]}


class Skipping(Net):
    """Its step, or a hook, gives None for the batches that say so."""

    with_outputs = ()

    def training_step(self, batch):
        if batch["skip"] == "before":
            return None
        loss = self.gather_losses(self(batch), batch).loss
        self.gather_losses(self(batch), batch, log=False)
        return None if batch["skip"] == "after" else loss

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return None if batch["skip"] == "hook" else batch

    def on_train_batch_end(self, outputs, batch, index):
        if self.trainer.world_size > 1:  # alone, a process does not run its dummy batches
            assert bool(outputs) == (not batch["skip"])
        if outputs:
            self.with_outputs = [*self.with_outputs, index]


def skippable(rows, skip=""):
    return default_collate(rows) | {"skip": skip}


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("options", [dict, half_precision_with_a_scaler])
@pytest.mark.parametrize("skip", ["hook", "before"])
def test_a_none_at_either_end_of_a_window_loses_no_step(options, skip):
    rows = make_rows(12, dtype=torch.float32)
    first, second, third = chunks(rows, 4)
    nothing = skippable([unlabelled(rows[0])], skip)
    batches = [skippable(first), nothing, nothing, skippable(second), skippable(third), nothing]
    model = Skipping(dtype=torch.float32)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
    make_trainer(accumulate_grad_batches=2, **options()).fit(model, as_loader(batches, list))
    assert model.with_outputs == [0, 3, 4]
    expected = Net(dtype=torch.float32)
    expected.configure_optimizers = lambda: torch.optim.SGD(expected.parameters(), 0.1)
    make_trainer().fit(expected, loader(rows, 4))
    assert_same_weights(weights_of(model), weights_of(expected), 1e-3)


def a_step_or_hook_that_gives_none():
    a, b, c, d, e, f = chunks(ROWS[:24], 4)
    for skip in ("before", "hook"):
        by_rank = [(a, ""), (b, skip), (c, skip)], [(d, ""), (e, ""), (f, skip)]
        batches = [skippable(*one) for one in by_rank[rank()]]
        on_ranks(2).fit(model := Skipping(), as_loader(batches, list))
        assert_same_weights(weights_of(model), train_plainly([a + d, e])[0])

    # Once counted, its labels keep their share, as if their losses were 0.
    model, losses = Skipping(), Losses()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
    bad = skippable(a, "after") | {"x": torch.full((4, 6), torch.nan, dtype=torch.float64)}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        on_ranks(2, callbacks=[losses]).fit(model, as_loader([[skippable(a), bad][rank()]], list))
    assert sum("counted already" in str(one.message) for one in said) == rank()
    alone = Net()
    alone.configure_optimizers = lambda: torch.optim.SGD(alone.parameters(), 0.05)
    on_ranks(2).fit(alone, loader(a, 4))
    assert_same_weights(weights_of(model), weights_of(alone))
    assert losses.by_step[1] == pytest.approx(train_plainly([a])[1][0])


def a_dummy_is_unharmed_by_steps_and_left_out_of_logged_means():
    class Editing(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch["x"] /= 2
            batch["family"] = batch.pop("raw family") - 1
            return batch

        def training_step(self, batch):
            first = batch["id"][0].double()
            self.log("first", first, on_step=False, on_epoch=True, sync_dist=True, batch_size=4)
            return super().training_step(batch)

        def on_train_epoch_end(self):
            self.log("at the end", 3.0)

    def raw(rows):
        batch = default_collate(rows)
        return batch | {"x": batch["x"] * 2, "raw family": batch["family"] + 1}

    by_rank = chunks(ROWS[:16], 4), [ROWS[40:44]]
    trainer, model = on_ranks(2), Editing()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer.fit(model, as_loader([raw(rows) for rows in by_rank[rank()]], list))
    assert sum("no batch 1 of its own" in str(one.message) for one in said) == rank()
    assert_same_weights(
        weights_of(model), train_plainly([joined(s) for s in in_steps(by_rank, 1)])[0]
    )
    assert trainer.callback_metrics["at the end"] == 3
    assert trainer.callback_metrics["first"].item() == pytest.approx(1000 + (4 + 8 + 12 + 40) / 5)


def limits_and_schedules_go_by_the_longest_shard():
    class Scheduled(Net):
        def configure_optimizers(self):
            self.steps = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

        def on_validation_start(self):
            validated.append(self.global_step)

    by_rank = [ROWS[:8], ROWS[8:40]]
    for options, kept, validations in (
        ({"val_check_interval": 3}, (2, 8), [3, 6]),
        ({"val_check_interval": 0.5}, (2, 8), [4, 8]),
        ({"limit_train_batches": 0.5}, (1, 4), [4]),
        ({"limit_train_batches": 3}, (2, 3), [3]),
    ):
        model, validated = Scheduled(), []
        on_ranks(2, **options).fit(model, loader(by_rank[rank()], 4), loader(ROWS[:4], 4))
        steps = in_steps([chunks(rows, 4)[:n] for rows, n in zip(by_rank, kept)], 1)
        assert_same_weights(weights_of(model), train_plainly([joined(s) for s in steps])[0])
        assert (model.steps, validated) == (max(kept), validations)
    on_ranks(2).fit(model := Manual(), loader(by_rank[rank()], 4))
    steps = in_steps([chunks(rows, 4) for rows in by_rank], 1)
    assert_same_weights(weights_of(model), train_plainly([joined(s) for s in steps])[0])


def validation_without_rows_or_with_none_batches():
    batches = [default_collate(ROWS[:5]), None, {}, default_collate(ROWS[5:30])]
    for own in ([batches, []], [[None], batches]):
        model = Net(with_metrics=True)
        model.register_buffer("marker", torch.zeros(1))
        model.on_train_batch_end = lambda *_, marker=model.marker: marker.fill_(rank() + 1) and None
        model.configure_optimizers = lambda model=model: torch.optim.SGD(model.parameters(), 0.0)
        model.allow_zero_length_dataloader_with_multiple_devices = True
        trainer = on_ranks(2, max_epochs=2, num_sanity_val_steps=2)
        trainer.fit(model, loader(ROWS[:4], 2), as_loader(own[rank()], list))
        figures = {k: v.item() for k, v in trainer.callback_metrics.items() if k.startswith("val")}
        assert figures == close_to(expected_figures(ROWS[:30], "val"))
        assert model.marker.item() == 1


class MeanOverRanks(torch.autograd.Function):
    """Has a collective each way, as SyncBatchNorm does, which DDP refuses on the CPU."""

    @staticmethod
    def forward(ctx, values):
        dist.all_reduce(total := torch.cat([values.sum(0), values.new_tensor([len(values)])]))
        ctx.rows, ctx.total_rows = len(values), total[-1]
        return total[:-1] / total[-1]

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return (gradient / ctx.total_rows).expand(ctx.rows, -1)


class Centred(nn.Module):
    is_shared = True

    def forward(self, values):
        return values - (MeanOverRanks.apply(values) if self.is_shared else values.mean(0))


class CentredSyncBatchNorm(Centred):
    pass


class TwoHeads(MultiTaskMixin, L.LightningModule):
    def __init__(self, in_trunk=nn.Identity, in_head=nn.Identity, is_sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), in_trunk())
        self.a, self.pooler = nn.Linear(3, 1), nn.Linear(3, 3)
        self.b = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), in_head(), nn.Linear(3, 1))
        self.table = nn.Embedding(4, 3, sparse=is_sparse)
        self.runs_all = Centred in (in_trunk, in_head)  # nothing shows that collective
        self.double()

    def configure_tasks(self):
        return [RegressionTask("a"), RegressionTask("b")]

    def forward(self, batch):
        features = self.trunk(batch["x"])
        outputs = {"a": self.a(features)} if self.active["a"] or self.runs_all else {}
        if self.active["b"] or self.runs_all:
            outputs["b"] = self.b(features + self.table(batch["token"]))
        return outputs

    def configure_optimizers(self):
        dense = [p for p in self.parameters() if p is not self.table.weight]
        groups = [{"params": dense, "weight_decay": 0.1}, {"params": [self.table.weight]}]
        return torch.optim.SGD(groups, 0.1)


def two_head_batch(labelled, seed):
    values = torch.rand(2, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    labels = {n: values[:, 3 + k] * (1 if n in labelled else torch.nan) for k, n in enumerate("ab")}
    return {"x": values[:, :3], "token": torch.tensor([seed % 4, 1]), **labels}


def train_two_heads_plainly(model, steps):
    for part in model.modules():
        part.is_shared = False
    optimizer = model.configure_optimizers()
    for batches in steps:
        optimizer.zero_grad()
        whole = [{key: torch.cat([b[key] for b in both]) for key in both[0]} for both in batches]
        outputs, losses = [model(batch) for batch in whole], []
        for name in "ab":
            errors = torch.cat(
                [o[name][:, 0] - b[name].nan_to_num() for o, b in zip(outputs, whole)]
            )
            known = torch.cat([~batch[name].isnan() for batch in whole])
            losses += [errors[known].square().mean()] if known.any() else []
        if losses:
            sum(losses).backward()
        optimizer.step()
    return weights_of(model)


def collectives_in_backward_and_unused_parameters():
    labelled = list(itertools.product(["ab", "a", "b", ""], repeat=2))
    pairs = [
        [two_head_batch(own, 2 * n + r) for r, own in enumerate(both)]
        for n, both in enumerate(labelled)
    ]
    for options, accumulation, ddp in itertools.product(
        [
            {"is_sparse": True},
            *(
                {where: kind}
                for where in ("in_trunk", "in_head")
                for kind in (Centred, CentredSyncBatchNorm)
            ),
        ],
        [1, 3],
        [{}, {"find_unused_parameters": True}],
    ):
        model = TwoHeads(**options)
        trainer = on_ranks(2, accumulate_grad_batches=accumulation, strategy=DDPStrategy(**ddp))
        trainer.fit(model, as_loader([pair[rank()] for pair in pairs], list))
        expected = train_two_heads_plainly(TwoHeads(**options), chunks(pairs, accumulation))
        assert_same_weights(weights_of(model), expected)
        assert torch.equal(model.pooler.weight, TwoHeads().pooler.weight)


def a_none_step_beside_sync_batch_norm():
    class Giving(TwoHeads):
        def training_step(self, batch):
            outputs = self(batch)
            loss = self.gather_losses(outputs, batch).loss if gathers else None
            return loss if not batch["a"].isnan().all() else None

    pair, gathers = [two_head_batch("ab", 0), two_head_batch("", 1)], True
    on_ranks(2).fit(model := Giving(CentredSyncBatchNorm), as_loader([pair[rank()]], list))
    expected = train_two_heads_plainly(TwoHeads(CentredSyncBatchNorm), [[pair]])
    assert_same_weights(weights_of(model), expected)
    gathers = False
    with pytest.raises(RuntimeError, match=r"SyncBatchNorm.*mark its labels missing"):
        on_ranks(2).fit(Giving(CentredSyncBatchNorm), as_loader([pair[1]], list))


def exact_loss_with_a_pooler_or_reentrant_checkpoints():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)

    by_rank = plain.make_batches(1, 6, 0, 5), plain.make_batches(4, 7, seed=1)
    pooled, checkpointed = plain.Model(), plain.Model()
    pooled.pooler = nn.Parameter(torch.ones(1, dtype=torch.float64))
    checkpointed.net = Checkpointed(*checkpointed.net)
    for model in (pooled, checkpointed):
        plain.fit(model, by_rank[rank()], 1, strategy="ddp", devices=2)
        plain.assert_exact(model.net, in_steps(by_rank, 1))
    assert pooled.pooler == 1


def resuming_stateful_shards():
    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

    def fit(path=None):
        data = StatefulDataLoader([ROWS[:8], ROWS[8:28]][rank()], 4)
        on_ranks(2, callbacks=[] if path else [Saver()]).fit(model := Net(), data, ckpt_path=path)
        return weights_of(model)

    assert_same_weights(fit(), fit("1.ckpt"))
    with pytest.raises(ValueError, match="loader had run out"):
        fit("3.ckpt")


def replaced_data_sets_are_freed():
    class Rows(list):
        pass

    class Reloading(Net):
        def fresh(self):
            made.append(weakref.ref(rows := Rows(ROWS[:11])))
            return rows

        def train_dataloader(self):
            data = loader(self.fresh(), 2, **options)
            return TaskMixer({"only": data}) if mixes else data

        def val_dataloader(self):
            return loader(self.fresh(), 2, **options)

        def on_train_epoch_end(self):
            if mixes:
                gc.collect()  # its plan and its open iterator refer to each other
            alive.append(sum(rows() is not None for rows in made))

    gc.disable()
    reversing = {"collate_fn": lambda rows: default_collate(rows[::-1])}
    for options in ({}, {"drop_last": True}, reversing, {"shuffle": True}):
        mixes = "shuffle" in options
        made, alive = [], []
        settings = {"reload_dataloaders_every_n_epochs": 1, "accumulate_grad_batches": 2}
        make_trainer(strategy="ddp", devices=2, max_epochs=4, **settings).fit(Reloading())
        assert len(made) == 8 and alive == [2] * 4, (options, alive)


@pytest.mark.parametrize(
    "check",
    [
        a_step_or_hook_that_gives_none,
        a_dummy_is_unharmed_by_steps_and_left_out_of_logged_means,
        limits_and_schedules_go_by_the_longest_shard,
        validation_without_rows_or_with_none_batches,
        collectives_in_backward_and_unused_parameters,
        a_none_step_beside_sync_batch_norm,
        exact_loss_with_a_pooler_or_reentrant_checkpoints,
        resuming_stateful_shards,
        replaced_data_sets_are_freed,
    ],
)
def test_on_two_ranks(check):
    run_ranks(2, check, timeout=60)


def fit_a_stream_that_fails():
    def batches():
        yield from (default_collate(rows) for rows in chunks(ROWS[:16], 4))
        if rank():
            raise OSError("the disk is gone")
        yield from (default_collate(rows) for rows in chunks(ROWS[16:], 4))

    on_ranks(2, accumulate_grad_batches=4).fit(Net(), batches())


def test_one_ranks_failing_stream_ends_the_job_with_its_error():
    other, own = run_ranks(2, fit_a_stream_that_fails, may_fail=True, timeout=60)
    assert "the disk is gone" in own and "Traceback" in other
