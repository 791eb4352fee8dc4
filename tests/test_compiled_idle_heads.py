"""Under torch.compile an idle head stays as it is in eager mode, or the step is refused."""

import pytest
import torch
from torch import nn

from lightning_devmove import MulticlassTask, RegressionTask, SliceAwareHead

from .helpers import make_trainer
from .models import Body, Net, assert_same_weights, loader, make_rows, weights_of
from .processes import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")

REFUSAL = r"Task 'rare': .*torch\.compile.*if self\.active\['rare'\]"


def rows_with_rare_in(*labelled):
    rows = make_rows(16)
    for number, row in enumerate(rows):
        row["logp"] = row["w"]
        row["rare"] = row["w"] * (1 if number in labelled else torch.nan)
    return rows


class Two(Net):
    def configure_tasks(self):
        return [RegressionTask("logp"), RegressionTask("rare")]

    def forward(self, batch):
        names = [name for name in ("logp", "rare") if not self.skips_idle or self.active[name]]
        return self.body(batch["x"], names)


def compiled(model):
    return torch.compile(model, backend="aot_eager")


def compiled_body(model):
    model.body.compile(backend="aot_eager")
    return model


def compiled_trunk(model):
    model.body.trunk.compile(backend="aot_eager")
    return model


def fit(model, rows, compile=lambda model: model, **options):
    torch.compiler.reset()
    make_trainer(**options).fit(compile(model), loader(rows, 4))
    return weights_of(model)


def test_torch_gives_zeros_to_what_only_an_unused_output_reaches():
    """Once it does not, the refusal can go."""
    body = Body()
    compiled(body)(torch.rand(2, 6).double())["logp"].sum().backward()
    assert body.heads["rare"].weight.grad.count_nonzero() == 0


class Manual(Two):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.gather_losses(self(batch), batch).loss)
        self.optimizers().step()


@pytest.mark.parametrize(
    ("make", "compile", "accumulation"),
    [(Two, compiled, 1), (Two, compiled, 2), (Two, compiled_body, 1), (Manual, compiled, 1)],
)
def test_a_compiled_idle_head_is_refused_before_it_moves(make, compile, accumulation):
    model, rows = make(), rows_with_rare_in(0)
    with pytest.raises(ValueError, match=REFUSAL):
        fit(model, rows, compile, accumulate_grad_batches=accumulation)
    expected = fit(make(), rows, accumulate_grad_batches=accumulation, max_steps=1)
    # A compiled optimizer rounds its corrections to float32.
    assert_same_weights(weights_of(model), expected, 1e-6)


def test_a_compiled_head_of_weight_0_is_refused():
    model = Two()
    model.configure_tasks = lambda: [RegressionTask("logp"), RegressionTask("rare", weight=0)]
    with pytest.raises(ValueError, match=r"Task 'rare': its weight is 0.*detach that output"):
        fit(model, rows_with_rare_in(*range(16)), compiled)


class Regularised(Two):
    def training_step(self, batch):
        outputs = self(batch)
        return self.gather_losses(outputs, batch).loss + outputs["rare"].square().mean()


class SharingAnOutput(Two):
    def configure_tasks(self):
        return [RegressionTask("logp"), RegressionTask("rare", output="logp")]

    def forward(self, batch):
        return self.body(batch["x"], ["logp"])


class SharingALayer(Two):
    def forward(self, batch):
        both = self.body(batch["x"], ["tox"])["tox"]
        return {"logp": both[:, 0], "rare": both[:, 1]}


class Detaching(Two):
    def forward(self, batch):
        outputs = super().forward(batch)
        return {name: one if self.active[name] else one.detach() for name, one in outputs.items()}


class Pooling(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden, hidden.tanh()


class WithTwoFeatures(Two):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body.trunk = Pooling(6, self.body.heads["rare"].in_features).double()

    def forward(self, batch):
        heads, (hidden, pooled) = self.body.heads, self.body.trunk(batch["x"])
        return {"logp": heads["logp"](hidden), "rare": heads["rare"](pooled)}


class Sliced(Net):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        task = MulticlassTask("family", slices={"first": lambda batch: batch["id"] < 1004})
        self.body = nn.Linear(6, 8).double()
        self.head = SliceAwareHead(task, in_features=8, num_classes=4).double()

    def configure_tasks(self):
        return self.head.tasks()

    def forward(self, batch):
        return self.head(self.body(batch["x"]))


@pytest.mark.parametrize(
    ("make", "compile", "labelled"),
    [
        pytest.param(Two, compiled, [0, 12], id="labelled in another batch of the step"),
        pytest.param(lambda: Two(skips_idle=True), compiled, [0], id="skipped"),
        pytest.param(Two, compiled_trunk, [0], id="heads not compiled"),
        (WithTwoFeatures, compiled_trunk, [0]),
        (Detaching, compiled, [0]),
        (Regularised, compiled, [0]),
        (SharingAnOutput, compiled, [0]),
        (SharingALayer, compiled, [0]),
        (Sliced, compiled, [0]),
    ],
)
def test_compiled_and_eager_runs_give_the_same_weights(make, compile, labelled):
    rows = rows_with_rare_in(*labelled)
    found = fit(make(), rows, compile, accumulate_grad_batches=2)
    assert_same_weights(found, fit(make(), rows, accumulate_grad_batches=2))


def test_a_step_without_any_label_goes_back_through_nothing():
    rows = rows_with_rare_in(*range(4), *range(8, 16))
    for row in rows[4:8]:
        row["logp"] = row["rare"]
    assert_same_weights(fit(Two(), rows, compiled), fit(Two(), rows))


def fit_on_two_ranks(skips_idle, labelled):
    model, rows = Two(skips_idle), rows_with_rare_in(*labelled)
    torch.compiler.reset()
    trainer = make_trainer(strategy="ddp", devices=2, use_distributed_sampler=False)
    trainer.fit(compiled(model), loader(rows[trainer.global_rank :: 2], 4))
    return weights_of(model)


@pytest.mark.parametrize(("skips_idle", "labelled"), [(True, [0]), (False, [0, 9])])
def test_two_compiled_ranks_give_the_eager_weights(skips_idle, labelled):
    expected = fit(Two(), rows_with_rare_in(*labelled), accumulate_grad_batches=2)
    for found in run_ranks(2, fit_on_two_ranks, skips_idle, labelled):
        assert_same_weights(found, expected)


def test_a_head_that_is_idle_on_both_ranks_is_refused_by_both():
    errors = run_ranks(2, fit_on_two_ranks, False, [0], may_fail=True)
    assert ["ValueError: Task 'rare'" in str(error) for error in errors] == [True, True]
