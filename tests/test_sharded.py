"""The mixin under FSDP and FSDP2, as far as a CPU allows."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.connectors import accelerator_connector
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import default_collate

from lightning_devmove import ExactLoss, UncertaintyWeighting

from . import exact_loss_models as plain
from .helpers import make_trainer
from .models import Net, assert_same_weights, loader, make_rows, plain_losses, weights_of
from .processes import rank, run_ranks
from .test_engines import FSDPOnTheCPU
from .test_exact_gradient import unlabelled
from .test_exact_loss_ranks import Sharded, fit_fsdp
from .test_scores import expected_figures
from .test_uneven_ranks import Batches, as_loader, in_steps, joined

ROWS = make_rows(40, dtype=torch.float32)
BY_RANK = (
    [ROWS[:4], [unlabelled(row) for row in ROWS[4:8]], ROWS[8:12], ROWS[12:16], ROWS[16:22]],
    [[unlabelled(ROWS[22])], ROWS[23:30], None],
)


class Weighted(Net):
    def __init__(self):
        super().__init__(skips_idle=True, dtype=torch.float32)
        self.weighting = UncertaintyWeighting(self.configure_tasks())

    def combine_losses(self, shares):
        return self.weighting(shares)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class WeightedUnderFSDP(Weighted):
    def on_train_end(self):
        with FullyShardedDataParallel.summon_full_params(self.trainer.strategy.model):
            self.final_weights = weights_of(self)


class WeightedUnderFSDP2(Weighted):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.body.trunk, *self.body.heads.values(), self.weighting):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        for part in self.modules():  # validation leaves the outermost ones gathered
            getattr(part, "reshard", lambda: None)()
        parts = [parameter.full_tensor().flatten() for parameter in self.parameters()]
        self.final_weights = torch.cat(parts).detach()


def train_weighted_plainly(steps):
    model = Weighted()
    names = [name for task in model.configure_tasks() for name in task.names]
    log_variances, optimizer = (
        dict(zip(names, model.weighting.parameters())),
        model.configure_optimizers(),
    )
    for step in steps:
        batch = default_collate(joined(step))
        optimizer.zero_grad()
        for name, loss in plain_losses(model.body(batch["x"]), batch).items():
            s, weight = log_variances[name], 0.5 if name == "family" else 1
            (weight * loss * (-s).exp() + s).backward(retain_graph=True)
        optimizer.step()
    return weights_of(model)


def fsdp(precision="32-true", wrapped=(nn.Linear, UncertaintyWeighting), **options):
    accelerator_connector._AcceleratorConnector._check_strategy_and_fallback = lambda self: None
    devices = [torch.device("cpu")] * 2
    strategy = FSDPOnTheCPU(auto_wrap_policy=set(wrapped), parallel_devices=devices, **options)
    return {"strategy": strategy, "accelerator": "auto", "devices": "auto", "precision": precision}


def check_learnt_weights(model, engine, accumulation):
    batches = [rows and default_collate(rows) for rows in BY_RANK[rank()]]
    options = {"accumulate_grad_batches": accumulation, "use_distributed_sampler": False}
    data = as_loader(batches, Batches)
    make_trainer(**engine, **options).fit(model, data, data)
    expected = train_weighted_plainly(in_steps(BY_RANK, accumulation))
    assert_same_weights(model.final_weights, expected, 1e-5)


def learnt_weights_and_uneven_shards_under_fsdp():
    check_learnt_weights(WeightedUnderFSDP(), fsdp(), 1)
    check_learnt_weights(WeightedUnderFSDP(), fsdp(use_orig_params=False), 2)
    check_learnt_weights(WeightedUnderFSDP(), fsdp(wrapped=[nn.Linear]), 2)


def learnt_weights_and_uneven_shards_under_fsdp2():
    for accumulation in (1, 2):
        engine = {"strategy": ModelParallelStrategy(2, 1), "devices": 2}
        check_learnt_weights(WeightedUnderFSDP2(), engine, accumulation)


def uneven_evaluation_and_float64_inputs():
    class Checking(Net):
        def forward(self, batch):
            assert batch["x"].dtype is torch.float32 and batch["logp"].dtype is torch.float64
            self.log("rows", float(len(batch["x"])), batch_size=2, sync_dist=True)
            return super().forward(batch)

    rows = make_rows(40)
    by_rank = {"a": (rows[:3], rows[3:20]), "b": (rows[20:], [])}
    model = Checking(dtype=torch.float32, with_metrics=True)
    model.body.load_state_dict(Net().body.state_dict())
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainer = make_trainer(**fsdp(), use_distributed_sampler=False)
    trainer.test(
        model, {name: loader(own[rank()], 4) for name, own in by_rank.items()}, verbose=False
    )
    for prefix, part in (("test", rows), ("test/a", rows[:20]), ("test/b", rows[20:])):
        for key, value in expected_figures(part, prefix).items():
            assert trainer.callback_metrics[key].item() == pytest.approx(
                value, abs=1e-5, nan_ok=True
            ), key
    assert trainer.callback_metrics["rows/dataloader_idx_0"].item() == pytest.approx(20 / 6)


def exact_loss_with_uneven_shards():
    by_rank = [plain.make_batches(*own, dtype=torch.float32) for own in ((1, 12, 0, 5, 4), (9, 2))]
    fit_fsdp(model := Sharded(dtype=torch.float32), by_rank, 2)
    plain.assert_close(model.final_weights, plain.train_plainly(in_steps(by_rank, 2))[0], 1e-5)
    trainer = make_trainer(**fsdp(), use_distributed_sampler=False, callbacks=[ExactLoss("y")])
    (found,) = trainer.test(plain.Evaluated(dtype=torch.float32), plain.as_loader(by_rank[rank()]))
    expected = plain.big_batch_loss(plain.make_net(), joined(by_rank)).item()
    assert found["test/exact_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "check",
    [
        learnt_weights_and_uneven_shards_under_fsdp,
        learnt_weights_and_uneven_shards_under_fsdp2,
        uneven_evaluation_and_float64_inputs,
        exact_loss_with_uneven_shards,
    ],
)
def test_on_two_ranks(check):
    if check.__name__.endswith("fsdp2") and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    run_ranks(2, check, timeout=60)


def test_learnt_weights_load_with_or_without_sharding():
    plainly, sharded = UncertaintyWeighting("ab"), UncertaintyWeighting("ab")
    sharded._make_shardable()
    sharded = pickle.loads(pickle.dumps(copy.deepcopy(sharded)))
    for value, (source, target) in enumerate([(plainly, sharded), (sharded, plainly)], 1):
        nn.init.constant_(source.log_variances[1], value)
        target.load_state_dict(source.state_dict())
        assert target.weights() == pytest.approx({"a": 1, "b": 2.718281828**-value})
