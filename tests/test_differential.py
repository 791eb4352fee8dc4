"""Random mixes of task kinds, loaders, accumulation, precision and resumes, against float64."""

import random

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devmove import (
    BinaryTask,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    TaskMixer,
    apply_to_sample,
)

from .helpers import make_trainer
from .test_exact_gradient import Stream

STEPS, WIDTH, CLASS_WEIGHT = 3, 3, torch.tensor([0.5, 2.0, 1.0]).double()
bce = F.binary_cross_entropy_with_logits


def known(label):
    return (label == label) & (label != -100)


def means(loss, output, label, weights=None):
    """The mean over the labelled entries, as a list of one; or an empty list."""
    mask = (
        known(label).all(-1)
        if label.ndim == output.ndim and loss is F.cross_entropy
        else known(label)
    )
    if not mask.any():
        return []
    target = label[mask].double() if label.is_floating_point() else label[mask]
    losses = loss(output[mask], target, reduction="none")
    weights = torch.ones_like(losses) if weights is None else weights[mask].double()
    return [(losses * weights).sum() / weights.sum()]


def by_rows(output, label):
    total = F.cross_entropy(output.transpose(1, 2), label, reduction="sum")
    return [total / rows] if (rows := known(label).any(1).sum()) else []


def weighted(output, label):
    return [F.cross_entropy(output, label, CLASS_WEIGHT)] if known(label).any() else []


def absolute(output, label, reduction="none"):
    return (output - label).abs()


def is_even(batch):
    return batch["id"] % 2 == 0


def classes(*shape):
    return torch.randint(WIDTH, shape)


# By name: the task, the shape of a row's output, a row's label, and the plain losses.
KINDS = {
    "binary": (BinaryTask, (), lambda: torch.rand(()).round(), lambda o, y, b: means(bce, o, y)),
    "class": (MulticlassTask, (WIDTH,), classes, lambda o, y, b: means(F.cross_entropy, o, y)),
    "columns": (
        lambda name, **k: BinaryTask(name, columns=list("abc"), **k),
        (3,),
        lambda: torch.rand(3).round(),
        lambda o, y, b: [loss for c in range(3) for loss in means(bce, o[:, c], y[:, c])],
    ),
    "sample weights": (
        lambda name, **k: RegressionTask(name, sample_weight="w", **k),
        (),
        lambda: torch.randn(()),
        lambda o, y, b: means(F.mse_loss, o, y, b["w"]),
    ),
    "own loss and where": (
        lambda name, **k: RegressionTask(name, loss=absolute, where=is_even, **k),
        (2,),
        lambda: torch.randn(2),
        lambda o, y, b: means(absolute, o[is_even(b)], y[is_even(b)]),
    ),
    "tags by rows": (
        lambda name, **k: MulticlassTask(name, average_over="rows", **k),
        (4, WIDTH),
        lambda: classes(4),
        lambda o, y, b: by_rows(o, y),
    ),
    "class weights": (
        lambda name, **k: MulticlassTask(name, class_weight=CLASS_WEIGHT, **k),
        (WIDTH,),
        classes,
        lambda o, y, b: weighted(o, y),
    ),
    "pixels": (
        lambda name, **k: MulticlassTask(name, class_dim=1, **k),
        (WIDTH, 2, 2),
        lambda: classes(2, 2),
        lambda o, y, b: means(F.cross_entropy, o.movedim(1, -1), y),
    ),
    "soft": (
        MulticlassTask,
        (WIDTH,),
        lambda: torch.rand(WIDTH).softmax(0),
        lambda o, y, b: means(F.cross_entropy, o, y),
    ),
}


def make_row(number, kinds, missing):
    row = {"id": number, "x": torch.randn(5), "w": torch.rand(()) + 0.1}
    for name, kind in kinds.items():
        label = KINDS[kind][2]()
        holes = torch.rand(() if kind == "soft" else label.shape) < missing
        row[name] = label.masked_fill(holes, torch.nan if label.is_floating_point() else -100)
    return row


class Model(MultiTaskMixin, L.LightningModule):
    """Records what each step's rows and weights were, and the gradient that they gave."""

    def __init__(self, kinds, style):
        super().__init__()
        self.kinds, self.style, self.steps, self.ids = kinds, style, [], []
        sizes = {name: torch.Size(KINDS[kind][1]).numel() for name, kind in kinds.items()}
        self.heads = torch.nn.ModuleDict({k: torch.nn.Linear(5, n) for k, n in sizes.items()})

    def configure_tasks(self):
        return [KINDS[kind][0](name, weight=int(name) + 1) for name, kind in self.kinds.items()]

    def forward(self, batch):
        self.ids += batch["id"].tolist()
        outputs = {}
        for name, head in self.heads.items():
            if self.style == "every head" or self.active[name]:
                selects = self.style == "select" and self.kinds[name] != "pixels"
                inputs = self.active[name].select(batch["x"]) if selects else batch["x"]
                outputs[name] = head(inputs).view(len(inputs), *KINDS[self.kinds[name]][1])
        return outputs

    def on_before_optimizer_step(self, optimizer):
        state = {k: (p.detach().clone(), p.grad) for k, p in self.heads.named_parameters()}
        self.steps.append((self.ids, apply_to_sample(torch.Tensor.cpu, state)))
        self.ids = []

    def on_train_batch_end(self, *_):
        if self.global_step == 1 and not self.ids:
            self.trainer.save_checkpoint("first.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def plain_gradients(kinds, rows, state):
    batch = default_collate(rows)
    weights = {key: value.double().requires_grad_() for key, (value, _) in state.items()}
    losses = []
    for name, kind in kinds.items():
        output = F.linear(batch["x"].double(), weights[f"{name}.weight"], weights[f"{name}.bias"])
        plain = KINDS[kind][3](output.view(len(rows), *KINDS[kind][1]), batch[name], batch)
        losses += [loss * (int(name) + 1) for loss in plain]
    if losses:
        sum(losses).backward()
    return {key: value.grad for key, value in weights.items()}


TOLERANCES = {"64-true": 1e-12, "32-true": 1e-5, "bf16-mixed": 0.04, "bf16-true": 0.06}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("seed", range(60))
def test_every_step_has_the_gradient_of_one_big_batch(seed):
    check_a_random_mix(seed, "cpu")


def check_a_random_mix(seed, accelerator):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    chosen = draw.choices(list(KINDS), k=draw.randint(1, 4))
    chosen += [draw.choice(["binary", "class"])] * draw.choice([0, 3])  # enough for a stack
    draw.shuffle(chosen)
    kinds = {str(number): kind for number, kind in enumerate(chosen)}
    size, accumulation = draw.randint(1, 5), draw.randint(1, 4)
    precision = draw.choice(list(TOLERANCES))
    if "own loss and where" in chosen and "bf16" in precision:
        precision = "32-true"  # rounding may flip the sign of an absolute error's gradient
    missing = draw.choice([0, 0.3, 0.8])
    count = size * accumulation * (STEPS - 1) + draw.randint(1, size * accumulation)
    rows = [make_row(number, kinds, missing) for number in range(count)]
    make_loader = draw.choice(
        [
            lambda: StatefulDataLoader(rows, size),
            lambda: StatefulDataLoader(rows, size, num_workers=1),
            # Lightning's own read-ahead loses a stream's batch on resuming, unless ours is there.
            lambda: StatefulDataLoader(Stream(rows) if accumulation > 1 else rows, size),
            lambda: TaskMixer({k: DataLoader(rows[k::2], size, shuffle=True) for k in (0, 1)}),
        ]
    )
    style = draw.choice(["every head", "active heads", "select"])
    whole, resumed = Model(kinds, style), Model(kinds, style)
    for model, path in ((whole, None), (resumed, "first.ckpt")):
        trainer = make_trainer(
            accelerator=accelerator, accumulate_grad_batches=accumulation, precision=precision
        )
        trainer.fit(
            model.double() if precision == "64-true" else model, make_loader(), ckpt_path=path
        )

    assert sorted(number for ids, _ in whole.steps for number in ids) == list(range(count))
    torch.testing.assert_close(
        resumed.steps, whole.steps[1:], **({"rtol": 0, "atol": 0} if accelerator == "cpu" else {})
    )
    for ids, state in whole.steps:
        expected = plain_gradients(kinds, [rows[number] for number in ids], state)
        for key, (_, found) in state.items():
            assert (found is None) == (expected[key] is None), key
            if found is not None:
                error = (found - expected[key]).abs().max() / (1 + expected[key].abs().max())
                assert error < TOLERANCES[precision], key
