"""A plain module for ExactLoss's tests, and what plain torch makes of its data in one big batch."""

import random

import lightning as L
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from lightning_devmove import ExactLoss

from .helpers import make_trainer

WIDTH, CLASSES, POSITIONS = 4, 3, 6


def make_batch(count, seed=0, skip=False, dtype=torch.float64, rows=2):
    """`count` labels at random places. With `skip`, the step returns None."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, POSITIONS, WIDTH, generator=generator, dtype=torch.float64)
    y = torch.randint(CLASSES, (rows * POSITIONS,), generator=generator)
    y[torch.randperm(len(y), generator=generator)[count:]] = -100
    return {"x": x.to(dtype), "y": y.view(rows, POSITIONS), "skip": skip}


def make_batches(*counts, seed=0, **options):
    """A count of None is a labelled batch whose step returns None."""
    return [
        make_batch(5 if count is None else count, 100 * seed + index, count is None, **options)
        for index, count in enumerate(counts)
    ]


def as_loader(batches):
    return DataLoader(batches, batch_size=None)


def make_net(dtype=torch.float64):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, CLASSES)).to(dtype)


def summed_loss(net, batch):
    labels = batch["y"].flatten()
    mask = labels != -100
    logits = net(batch["x"]).flatten(0, 1)
    picked = logits.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return -(picked * mask).sum(), mask.sum()


def make_optimizer(parameters):
    """Momentum and decay move the weights on a zero gradient too."""
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.5, weight_decay=0.1)


class Model(L.LightningModule):
    """Its mean over no label is NaN, and so are that mean's gradients."""

    def __init__(self, reduction="mean", tells_count=False, dtype=torch.float64):
        super().__init__()
        self.net, self.reduction, self.tells_count = make_net(dtype), reduction, tells_count
        self.outputs, self.logged = [], []

    def step(self, batch):
        if batch.get("skip"):
            return None
        total, count = summed_loss(self.net, batch)
        loss = total / count if self.reduction == "mean" else total
        return {"loss": loss, "sample_size": count} if self.tells_count else loss

    def training_step(self, batch):
        return self.step(batch)

    def configure_optimizers(self):
        return make_optimizer(self.parameters())

    def on_train_batch_end(self, outputs, *_):
        self.outputs.append(outputs)
        self.logged.append(self.trainer.callback_metrics.get("train/exact_loss"))


class Evaluated(Model):
    def validation_step(self, batch, batch_idx=0, dataloader_idx=0):
        return self.step(batch)

    test_step = validation_step


def weights_of(module):
    return parameters_to_vector(module.parameters()).detach().cpu().double()


def big_batch_loss(net, batches):
    """None if there is no label."""
    used = [batch for batch in batches if not batch.get("skip") and (batch["y"] != -100).any()]
    if not used:
        return None
    x, y = (torch.cat([batch[key] for batch in used]) for key in "xy")
    return nn.functional.cross_entropy(net(x.double()).flatten(0, 1), y.flatten())


def train_plainly(steps, clip=None, steps_when_empty=False):
    """The weights after one big batch for each list of batches, and each step's loss."""
    net, losses = make_net(), []
    optimizer = make_optimizer(net.parameters())
    for batches in steps:
        optimizer.zero_grad()
        if (loss := big_batch_loss(net, batches)) is not None:
            loss.backward()
            losses.append(loss.item())
        elif steps_when_empty:
            (0 * parameters_to_vector(net.parameters()).sum()).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()
    return weights_of(net), losses


def in_steps(accumulation, *by_rank):
    starts = range(0, len(by_rank[0]), accumulation)
    return [[b for own in by_rank for b in own[start : start + accumulation]] for start in starts]


def fit(model, batches, accumulation, *callbacks, exact=None, val=None, ckpt_path=None, **options):
    exact = exact or ExactLoss(None if model.tells_count else "y", reduction=model.reduction)
    trainer = make_trainer(
        callbacks=[*callbacks, exact],
        accumulate_grad_batches=accumulation,
        use_distributed_sampler=False,
        **options,
    )
    data = as_loader(batches) if isinstance(batches, list) else batches
    trainer.fit(model, data, val, ckpt_path=ckpt_path)
    return trainer


def assert_close(found, expected, tolerance=1e-12):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def assert_exact(model, steps, tolerance=1e-12, **options):
    assert_close(weights_of(model), train_plainly(steps, **options)[0], tolerance)


def random_case(seed, ranks=1, skips=True):
    """The model's options, the accumulation, and each rank's batches."""
    draw = random.Random(seed)
    choices = [0, 0, 1, 2, 7, 12, *[None] * skips]
    length = draw.randint(1, 7)
    counts = [[draw.choice(choices) for _ in range(length)] for _ in range(ranks)]
    counts[-1][draw.randrange(length)] = 3
    options = {"reduction": draw.choice(["mean", "sum"]), "tells_count": draw.random() < 0.5}
    by_rank = [make_batches(*own, seed=seed * ranks + rank) for rank, own in enumerate(counts)]
    return options, draw.randint(1, 4), by_rank
