"""ExactLoss on two real processes, under DDP and FSDP."""

import os
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.connectors import accelerator_connector
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_devmove import ExactLoss
from lightning_devmove.exact_loss.totals import Totals
from lightning_devmove.tasks.count import Count

from .exact_loss_models import (
    Evaluated,
    Model,
    as_loader,
    assert_close,
    assert_exact,
    big_batch_loss,
    fit,
    in_steps,
    make_batches,
    make_net,
    random_case,
    train_plainly,
    weights_of,
)
from .helpers import make_trainer
from .processes import rank, run_ranks
from .test_engines import FSDPOnTheCPU
from .test_exact_loss import PRECISIONS, Searching, search_plainly

TWO = {"strategy": "ddp", "devices": 2}


def fit_ddp(model, by_rank, accumulation, ddp=None, **options):
    strategy = DDPStrategy(**ddp or {})
    return fit(model, by_rank[rank()], accumulation, strategy=strategy, devices=2, **options)


def random_steps_under_ddp():
    variants = [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}]
    for seed in range(18):
        options, accumulation, by_rank = random_case(seed, ranks=2)
        model, clip = Model(**options), 0.3 if seed % 2 else None
        if seed % 3 == 2:
            model.unused = nn.Parameter(torch.ones(1, dtype=torch.float64))
        fit_ddp(model, by_rank, accumulation, variants[seed % 3], gradient_clip_val=clip)
        weights, losses = train_plainly(in_steps(accumulation, *by_rank), clip)
        assert_close(weights_of(model.net), weights)
        assert getattr(model, "unused", 1) == 1
        assert model.logged[-1].item() == pytest.approx(losses[-1])
        assert [not out for out in model.outputs] == [b["skip"] for b in by_rank[rank()]]


def as_if_on_a_device():
    """Counts stay tensors, and are added up as they would be between GPUs."""
    for seed in range(8):
        options, accumulation, by_rank = random_case(seed, ranks=2, skips=seed % 2)
        model = Model(options["reduction"], tells_count=not seed % 2)
        with (
            mock.patch.object(Totals, "over_ranks", Totals._over_devices),
            mock.patch.object(Count, "number", keep_tensors if model.tells_count else Count.number),
        ):
            fit_ddp(model, by_rank, accumulation)
        assert_exact(model, in_steps(accumulation, *by_rank), steps_when_empty=model.tells_count)


def keep_tensors(self, value, role):
    return value


def every_precision():
    by_rank = [make_batches(*own, dtype=torch.float32) for own in ((1, 0, 9, 0), (12, 3, None, 0))]
    for options, tolerance in PRECISIONS.values():
        model = Model(dtype=torch.float32)
        fit_ddp(model, by_rank, 3, **options())
        assert_exact(model, in_steps(3, *by_rank), 2 * tolerance)


class Sparse(Model):
    def __init__(self, tells_count):
        super().__init__(tells_count=tells_count)
        self.net = nn.Embedding.from_pretrained(torch.eye(3).double(), False, sparse=True)

    def step(self, batch):
        mask = batch["y"] != -100
        if batch["y"][0] == -1:
            return None
        loss = (self.net(batch["y"].clamp(min=0)).square().sum(1) * mask).sum() / mask.sum()
        return {"loss": loss, "sample_size": mask.sum()} if self.tells_count else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def sparse_gradients_a_line_search_and_a_static_graph():
    for other in ([[1, 1, 2], [-100]], [[-1], [1, 1, 2]], [[1, 1, 2], [-1]]):
        by_rank = [[{"y": torch.tensor(y)} for y in own] for own in ([[0], [-100]], other)]
        for tells_count in (False, True):
            with mock.patch.object(Count, "number", keep_tensors if tells_count else Count.number):
                fit_ddp(model := Sparse(tells_count), by_rank, 2)
            assert model.net.weight.diagonal().tolist() == [0.5, 0.0, 0.5]
    by_rank = [make_batches(2), make_batches(11, seed=1)]
    fit_ddp(model := Searching(), by_rank, 1)
    assert_close(weights_of(model), search_plainly(by_rank[0] + by_rank[1])[0], 1e-9)
    by_rank = [make_batches(0, 2, 0), make_batches(11, 3, 4, seed=1)]
    fit_ddp(model := Model(), by_rank, 1, {"static_graph": True})
    assert_exact(model, in_steps(1, *by_rank))


def gradients_that_are_averaged_within_a_step():
    class Eager(Model):
        def training_step(self, batch, index):
            if index == 1:
                self.trainer.strategy.model.require_backward_grad_sync = True
            return self.step(batch)

    by_rank = [make_batches(1, 12, 2, 5), make_batches(9, 0, 11, 1, seed=1)]
    fit_ddp(model := Eager(), by_rank, 4)
    assert_exact(model, in_steps(4, *by_rank))


def repeated_rows():
    def loader(rows, size):
        sampler = DistributedSampler(rows, 2, rank(), shuffle=False)
        return DataLoader([{k: row[k][0] for k in "xy"} for row in rows], size, sampler=sampler)

    rows = make_batches(1, 6, 2, 5, 3, rows=1)
    for size, accumulation in ((1, 2), (2, 1), (3, 1)):
        model = Evaluated()
        trainer = fit(model, loader(rows, size), accumulation, val=loader(rows, size), **TWO)
        assert_exact(model, in_steps(2 * size * accumulation, rows))
        loss = big_batch_loss(model.net, rows).item()
        assert trainer.callback_metrics["val/exact_loss"].item() == pytest.approx(loss)
    trainer = make_trainer(callbacks=[ExactLoss("y")], use_distributed_sampler=False, **TWO)
    model.allow_zero_length_dataloader_with_multiple_devices = True
    found = trainer.test(model, as_loader([] if rank() else rows), verbose=False)
    assert found == [{"test/exact_loss": pytest.approx(loss)}]

    parts = {"short": loader(rows, 1), "full": loader([*rows, rows[0]], 1)}
    model = Model()
    model.training_step = lambda batch: model.step(batch["short"])
    fit(model, CombinedLoader(parts), 3, exact=ExactLoss("short.y"), **TWO)
    assert_exact(model, [rows])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fit(model, CombinedLoader(parts), 3, exact=ExactLoss("full.y"), **TWO)
    assert sum("repeats rows" in str(one.message) for one in said) == rank()


def an_engine_that_accumulates():
    strategy = type("Engine", (DDPStrategy,), {"handles_gradient_accumulation": True})()
    with pytest.raises(ValueError, match=r"ExactLoss cannot.*Use DDP or FSDP"):
        fit(Model(), make_batches(1), 1, strategy=strategy, devices=2)


class Sharded(Model):
    def on_train_end(self):
        with FullyShardedDataParallel.summon_full_params(self.trainer.strategy.model):
            self.final_weights = weights_of(self)


def fit_fsdp(model, by_rank, accumulation, precision="32-true", **options):
    accelerator_connector._AcceleratorConnector._check_strategy_and_fallback = lambda self: None
    devices = [torch.device("cpu")] * 2
    strategy = FSDPOnTheCPU(auto_wrap_policy={nn.Linear}, parallel_devices=devices, **options)
    settings = {"accelerator": "auto", "devices": "auto", "precision": precision}
    fit(model, by_rank[rank()], accumulation, strategy=strategy, **settings)


class UnroundedUnderFSDP(Sharded):
    def training_step(self, batch):
        cast = self.trainer.strategy.mixed_precision_config.param_dtype
        assert batch["n"].dtype is cast  # as without the callback
        loss = self.step(batch) * 0 + self.global_rank
        return {"loss": loss, "sample_size": batch["n"]}


def in_float32(by_rank):
    return [[{**batch, "x": batch["x"].float()} for batch in own] for own in by_rank]


def random_steps_under_fsdp():
    kinds = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"]
    for seed in range(24):
        options, accumulation, by_rank = random_case(seed, ranks=2, skips=False)
        if seed >= 6:  # each way of sharding must rescale, and meet empty batches
            accumulation = 3
            by_rank = [make_batches(1, 12, 0, 0, 4), make_batches(0, 9, 2, 0, 0, seed=1)]
        model = Sharded(**options, dtype=torch.float32)
        precision = "32-true" if seed < 12 else ("bf16-true", "bf16-mixed")[seed // 18]
        sharding = {"use_orig_params": bool(seed % 2), "sharding_strategy": kinds[seed % 3]}
        with mock.patch.object(Count, "number", keep_tensors if seed % 4 < 2 else Count.number):
            fit_fsdp(model, in_float32(by_rank), accumulation, precision, **sharding)
        weights, _ = train_plainly(in_steps(accumulation, *by_rank))
        assert_close(model.final_weights, weights, 1e-5 if seed < 12 else 2e-2)
    (batch,), model = make_batches(3, dtype=torch.float32), UnroundedUnderFSDP(dtype=torch.float32)
    fit_fsdp(model, [[{**batch, "n": torch.tensor(n)}] for n in (257.0, 1003.0)], 1, "bf16-mixed")
    assert model.logged[0].item() == pytest.approx(1003 / 1260, abs=1e-6)
    with pytest.raises(RuntimeError, match=r'FSDP.*"sample_size": 0'):
        fit_fsdp(Sharded(dtype=torch.float32), [make_batches(None)] * 2, 1)


class FullySharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.net[0], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        self.final_weights = torch.cat([p.full_tensor().flatten() for p in self.parameters()])


def random_steps_under_fsdp2():
    for seed in range(6):
        options, accumulation, by_rank = random_case(seed, ranks=2, skips=False)
        model, strategy = FullySharded(**options), ModelParallelStrategy(2, 1)
        with mock.patch.object(Count, "number", keep_tensors if seed % 2 else Count.number):
            fit(model, by_rank[rank()], accumulation, strategy=strategy, devices=2)
        assert_close(
            model.final_weights.detach(), train_plainly(in_steps(accumulation, *by_rank))[0]
        )
    with pytest.raises(ValueError, match="tensor parallelism"):
        fit(Model(), by_rank[0], 1, strategy=ModelParallelStrategy(1, 2), devices=2)


class SummedOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


def an_empty_batch_sends_nothing_through_sync_batch_norm():
    class Normalised(L.LightningModule):
        def __init__(self, reduction):
            super().__init__()
            self.weight, self.reduction = nn.Parameter(torch.zeros(2)), reduction

        def on_train_start(self):  # DDP refuses one on the CPU, so the function stands in
            self.norm = nn.SyncBatchNorm(2, affine=False, track_running_stats=False)

        def training_step(self, count):
            total = SummedOverRanks.apply(self.weight).sum()
            return {
                "loss": total / count if self.reduction == "mean" else total,
                "sample_size": count,
            }

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    for reduction in ("mean", "sum"):
        model, counts = Normalised(reduction), DataLoader([torch.tensor(4 * rank())], None)
        trainer = make_trainer(
            callbacks=[ExactLoss(reduction=reduction)], use_distributed_sampler=False, **TWO
        )
        trainer.fit(model, counts)
        assert model.weight.tolist() == [-0.25, -0.25]


@pytest.mark.parametrize(
    "check",
    [
        random_steps_under_ddp,
        as_if_on_a_device,
        every_precision,
        sparse_gradients_a_line_search_and_a_static_graph,
        gradients_that_are_averaged_within_a_step,
        repeated_rows,
        an_empty_batch_sends_nothing_through_sync_batch_norm,
        an_engine_that_accumulates,
        random_steps_under_fsdp,
        random_steps_under_fsdp2,
    ],
)
def test_on_two_ranks(check):
    if check is random_steps_under_fsdp2 and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    run_ranks(2, check, timeout=60)


class Launched(Evaluated):
    BY_RANK = make_batches(1, 0, 9), make_batches(12, 3, None, seed=1)

    def train_dataloader(self):
        return as_loader(self.BY_RANK[self.global_rank])

    val_dataloader = train_dataloader

    def on_train_batch_end(self, *_):
        pass


def launch():
    del os.environ["LOCAL_RANK"]
    trainer = fit(model := Launched(), None, 2, strategy="ddp_spawn", devices=2)
    return weights_of(model), trainer.callback_metrics["val/exact_loss"].item()


def test_weights_and_logs_come_back_from_spawned_processes():
    ((weights, loss),) = run_ranks(1, launch, timeout=120)
    assert_close(weights, train_plainly(in_steps(2, *Launched.BY_RANK))[0])
    nn.utils.vector_to_parameters(weights, (net := make_net()).parameters())
    assert loss == pytest.approx(big_batch_loss(net, in_steps(3, *Launched.BY_RANK)[0]).item())
