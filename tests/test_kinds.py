"""Every kind of task equals plain torch on one big batch, under accumulation and on two ranks."""

import os
import random

import pytest
import torch
from lightning.pytorch.trainer.connectors import accelerator_connector
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DistributedSampler, default_collate

from lightning_devmove import UncertaintyWeighting

from .helpers import make_trainer
from .kinds import NAMES, AllKinds, Body, make_rows, plain_loss, plain_losses
from .models import assert_same_weights, chunks, loader, make_optimizer, weights_of
from .processes import run_ranks
from .test_engines import FSDPOnTheCPU

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


def train_plainly(steps, names=NAMES):
    body = Body()
    optimizer = make_optimizer(body.parameters())
    for rows in steps:
        optimizer.zero_grad()
        if torch.is_tensor(loss := plain_loss(body, default_collate(rows), names)):
            loss.backward()
        optimizer.step()
    return weights_of(body)


def check_random_kinds(seed, ranks=1, **options):
    draw = random.Random(seed)
    names = NAMES if seed % 4 == 0 else draw.sample(NAMES, draw.randint(1, 4))
    rows = make_rows(draw.randint(5, 23), seed, share=draw.choice([0, 0.5, 0.85]))
    size, accumulation = draw.randint(1, 4), draw.randint(1, 4)
    model = AllKinds(names, selects=draw.random() < 0.5)
    sampler = DistributedSampler(rows, ranks, int(os.getenv("LOCAL_RANK", 0)), shuffle=False)
    options |= {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    trainer = make_trainer(accumulate_grad_batches=accumulation, **options)

    (scores,) = trainer.validate(model, loader(rows, size, sampler=sampler), verbose=False)
    with torch.no_grad():
        for key, loss in plain_losses(Body(), default_collate(rows)).items():
            if key.split("/")[0] in names:
                assert scores[f"val/{key}/loss"] == pytest.approx(loss.item()), (seed, key)
    trainer.fit(model, loader(rows, size, sampler=sampler))
    expected = train_plainly(chunks(rows, size * accumulation * ranks), names)
    assert_same_weights(weights_of(model), expected, 1e-8)


@pytest.mark.parametrize("seed", range(40))
def test_random_kinds_on_one_process(seed):
    check_random_kinds(seed)


def check_seeds(seeds):
    for seed in seeds:
        check_random_kinds(seed, ranks=2)


def test_random_kinds_on_two_ranks():
    run_ranks(2, check_seeds, range(100, 124))


class Sharded(AllKinds):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_end(self):
        with FullyShardedDataParallel.summon_full_params(self.trainer.strategy.model):
            self.final_weights = weights_of(self)


def fit_every_kind_sharded():
    rows, model = make_rows(19, share=0.7, dtype=torch.float32), Sharded(dtype=torch.float32)
    accelerator_connector._AcceleratorConnector._check_strategy_and_fallback = lambda self: None
    strategy = FSDPOnTheCPU(
        auto_wrap_policy={torch.nn.Linear}, parallel_devices=[torch.device("cpu")] * 2
    )
    trainer = make_trainer(
        strategy=strategy, accelerator="auto", devices="auto", accumulate_grad_batches=2
    )
    sampler = DistributedSampler(rows, 2, int(os.environ["LOCAL_RANK"]), shuffle=False)
    trainer.fit(model, loader(rows, 2, sampler=sampler))
    body = Body(torch.float32)
    optimizer = torch.optim.SGD(body.parameters(), 0.1)
    for step in chunks(rows, 8):
        optimizer.zero_grad()
        plain_loss(body, default_collate(step)).backward()
        optimizer.step()
    assert_same_weights(model.final_weights, weights_of(body), 1e-5)


def test_every_kind_under_fsdp():
    run_ranks(2, fit_every_kind_sharded)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_every_kind_is_near_its_exact_loss_in_half_precision(precision):
    rows = make_rows(16, dtype=torch.float32)
    names = [name for name in NAMES if name != "pseudo"]  # whose labels rounding may change
    model, trainer = AllKinds(names, dtype=torch.float32), make_trainer(precision=precision)
    (scores,) = trainer.validate(model, loader(rows, 4), verbose=False)
    expected = plain_loss(Body(torch.float32), default_collate(rows), names).item()
    assert scores["val/loss"] == pytest.approx(expected, rel=0.01)
    trainer.fit(model, loader(rows, 4))
    assert weights_of(model).isfinite().all()


def test_learnt_weights_stay_exact_where_a_batch_has_a_count_but_no_labels():
    class Weighted(AllKinds):
        def __init__(self):
            super().__init__(["pseudo", "watched"])
            self.weighting = UncertaintyWeighting(self.configure_tasks()).double()

        def combine_losses(self, shares):
            return self.weighting(shares)

    rows, found = make_rows(24), []
    for size, accumulation in ((8, 1), (1, 8)):
        model = Weighted()
        model.configure_optimizers = lambda model=model: torch.optim.SGD(model.parameters(), 0.1)
        make_trainer(accumulate_grad_batches=accumulation).fit(model, loader(rows, size))
        found.append(weights_of(model))
    assert_same_weights(*found)
    assert model.weighting.weights()["watched"] == 1 != model.weighting.weights()["pseudo"]
