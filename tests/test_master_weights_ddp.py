"""MasterWeightsPrecision and LossScaleGuard in two real processes."""

import copy
import os
from itertools import pairwise

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_devmove import LossScaleGuard, MasterWeightsPrecision

from .processes import run_ranks
from .test_master_weights import Model, TwoHeads, fit, labelled, make_batches, oracle

DDP = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
WRAPPERS = [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}]


def seeded(make):
    torch.manual_seed(0)
    return make()


def with_overflow():
    """Dealt out in turn, two to a step on each rank. Only rank 1 overflows, in step 1."""
    return make_batches(12, overflow_at=[5])


def train_on_shares(rank):
    states = []
    for options in WRAPPERS:
        model, plugin = seeded(lambda: Model("sgd")), MasterWeightsPrecision()
        ddp = {**DDP, "strategy": DDPStrategy(**options)}
        fit(model, with_overflow()[rank::2], plugin, accumulate_grad_batches=2, **ddp)
        states.append((dict(model.net.named_parameters()), plugin.state_dict()))
    return states


def spoil_one_ranks_reduced_gradient(rank):
    def spoil(trainer, model):
        if rank == 1 and trainer.global_step == 1:
            model.net[0].weight.grad.fill_(torch.inf)

    model = seeded(Model)
    callbacks = [LambdaCallback(on_after_backward=spoil)]
    trainer = fit(model, make_batches(3, rank), callbacks=callbacks, **DDP)
    return model.net[0].weight, trainer.precision_plugin.skipped_steps


def train_with_idle_heads(rank):
    model, states = seeded(TwoHeads), []
    model.register_buffer("table", torch.tensor(1 + 2**-20))
    note = LambdaCallback(on_train_batch_end=lambda *_: states.append(copy.deepcopy(model.heads)))
    present = [["a", "a", "", "ab"], ["b", "a", "", ""]][rank]
    fit(model, labelled(*present, seed=rank), callbacks=[note], **DDP)
    return states, model.state_dict()


def collapse_through_one_rank(rank):
    model, batches = seeded(TwoHeads), labelled(*["ab"] * 30)
    for batch in batches if rank == 1 else ():
        batch["b"] = batch["b"] * 1e30
    with pytest.raises(FloatingPointError) as error:
        fit(model, batches, callbacks=[LossScaleGuard(min_scale=10)], **DDP)
    return str(error.value)


SCENARIOS = [
    train_on_shares,
    spoil_one_ranks_reduced_gradient,
    train_with_idle_heads,
    collapse_through_one_rank,
]


def run_scenarios():
    return [scenario(int(os.environ["LOCAL_RANK"])) for scenario in SCENARIOS]


@pytest.fixture(scope="module")
def by_rank():
    return dict(zip(SCENARIOS, zip(*run_ranks(2, run_scenarios))))


def test_two_ranks_equal_one_process_that_accumulates(by_rank):
    expected = seeded(lambda: Model("sgd")).net
    assert oracle(expected, with_overflow(), torch.float16, "sgd", accumulate=4) == (64, [1])
    for states in by_rank[train_on_shares]:
        for parameters, state in states:
            # Far closer than gradients that were summed or reduced in float16 would come.
            wanted = dict(expected.named_parameters())
            torch.testing.assert_close(parameters, wanted, rtol=0, atol=3e-7)
            assert (state["skipped_steps"], state["scaler"]["scale"]) == (1, 64)


def test_ranks_skip_together_though_their_gradients_differ(by_rank):
    first, second = by_rank[spoil_one_ranks_reduced_gradient]
    assert torch.equal(first[0], second[0])
    assert first[1] == second[1] == 1


def test_heads_idle_on_every_rank_are_not_moved(by_rank):
    (heads, first), (_, second) = by_rank[train_with_idle_heads]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["table"] == 1 + 2**-20
    heads = [seeded(TwoHeads).heads, *heads]
    moved = [
        "".join(name for name in "ab" if not torch.equal(old[name].weight, new[name].weight))
        for old, new in pairwise(heads)
    ]
    assert moved == ["ab", "a", "", "ab"]


def test_every_rank_names_the_task_that_failed_on_one(by_rank):
    first, second = by_rank[collapse_through_one_rank]
    assert first == second
    assert "these tasks: 'b'." in first


def test_spawned_ranks_hand_back_the_master_weights():
    model = Model("sgd")
    model.net[1] = nn.BatchNorm1d(8, track_running_stats=False)
    expected = copy.deepcopy(model.net)
    oracle(expected, make_batches(2), torch.float16, "sgd")
    fit(model, make_batches(2), callbacks=[LossScaleGuard()], **{**DDP, "strategy": "ddp_spawn"})
    torch.testing.assert_close(model.net.state_dict(), expected.state_dict(), rtol=0, atol=0)
