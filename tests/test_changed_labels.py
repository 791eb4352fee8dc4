"""The step's own label decides, and the functions that mark rows never see rounded inputs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torchmetrics import MeanAbsoluteError

from lightning_devmove import BinaryTask, MulticlassTask, RegressionTask, gather_losses

from .helpers import make_trainer
from .models import assert_same_weights, weights_of
from .test_multitask import Small, as_loader

EDITS = {
    "in place": lambda label: label[::2].fill_(torch.nan),
    "through numpy": lambda label: label.numpy()[::2].fill(math.nan),
    "through data": lambda label: label.data[::2].fill_(torch.nan),
}


@pytest.mark.parametrize("rows", [4, 300_000])
@pytest.mark.parametrize("edited", ["y", "w"])
@pytest.mark.parametrize("how", EDITS)
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_an_edit_in_the_step_decides_at_any_size(rows, edited, how, stage):
    class Editing(Small):
        def training_step(self, batch):
            EDITS[how](batch[edited])
            self.loss = self.gather_losses(self(batch), batch).loss
            return self.loss

        validation_step = training_step

    task = BinaryTask("y", sample_weight="w" if edited == "w" else None)
    model = Editing([task], lambda m, b: torch.zeros(rows) * m.head.bias[0])
    data = as_loader({"y": torch.ones(rows), "w": torch.ones(rows)})
    run = getattr(make_trainer(limit_val_batches=int(stage != "fit") * 1.0), stage)
    if edited == "w":
        with pytest.raises(ValueError, match="sample_weight must be finite"):
            run(model, data, *[data] * (stage == "fit"))
    else:
        run(model, data, *[data] * (stage == "fit"))
        assert model.loss.item() == pytest.approx(math.log(2), rel=1e-5)


def test_an_output_selected_before_the_holes_moved_is_refused():
    def forward(model, batch):
        selected = model.active["y"].select(batch["x"])
        batch["y"].copy_(batch["y"].flip(0))
        return selected

    batch = {"x": torch.rand(3), "y": torch.tensor([1.0, 2.0, torch.nan])}
    with pytest.raises(ValueError, match=r"Task 'y': the output must have"):
        make_trainer().validate(Small([RegressionTask("y")], forward), as_loader(batch))


YEARS = torch.arange(1990.0, 2040)
BY_YEAR = {"year": YEARS, "y": torch.arange(50), "x": torch.rand(50, 4)}
CHANGES = {
    "a new label": lambda batch: {**batch, "y": batch["y"].float()},
    "a new label and input": lambda batch: {**batch, "y": batch["y"].float(), "x": batch["x"] + 1},
    "copies": lambda batch: {key: value.clone() for key, value in batch.items()},
    "other rows": lambda batch: {key: value.flip(0) for key, value in batch.items()},
    "a renamed input": lambda batch: {"y": batch["y"].float(), "date": batch["year"]},
}


def is_recent(batch):
    assert len(batch.get("x", YEARS)) == 50  # which reads no value
    return batch.get("year", batch.get("date")) >= 2020


def validate_by_year(change, hook, keep_dtype=()):
    def step(self, batch):
        batch = CHANGES[change](batch)
        return self.gather_losses(self(batch), batch).loss

    def transfer(self, batch, *_):
        return CHANGES[change](batch)

    tasks = [
        RegressionTask("recent", label="y", output="y", where=is_recent),
        RegressionTask("y", slices={"recent": is_recent}, metrics={"mae": MeanAbsoluteError()}),
    ]
    methods = {hook: step if hook == "validation_step" else transfer, "keep_dtype": keep_dtype}
    model = type("Changing", (Small,), methods)(tasks, lambda *_: torch.zeros(50))
    (found,) = make_trainer(precision="bf16-true").validate(model, as_loader(BY_YEAR))
    return model.task_scores["val"].rows["recent"]["labels"], found["val/y/recent/mae"]


HOOKS = ["validation_step", "transfer_batch_to_device", "on_after_batch_transfer"]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("change", ["a new label", "a new label and input", "copies"])
@pytest.mark.filterwarnings("ignore:The input at .* holds whole numbers")
def test_rows_are_marked_by_exact_inputs(change, hook):
    assert validate_by_year(change, hook) == (20, 39.5)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(("change", "path"), [("other rows", "year"), ("a renamed input", "date")])
@pytest.mark.filterwarnings("ignore:The input at .* holds whole numbers")
def test_a_rounded_input_that_cannot_be_traced_is_refused_with_the_way_out(change, path, hook):
    with pytest.raises(ValueError, match=rf"Task 'recent'.*'where'.*'{path}'.*keep_dtype"):
        validate_by_year(change, hook)
    assert validate_by_year(change, hook, keep_dtype=["year"]) == (20, 39.5)


def test_an_input_that_lost_nothing_in_the_cast_may_be_reordered():
    model = Small([RegressionTask("y", where=lambda b: b["flag"] > 0)], lambda *_: torch.zeros(3))
    model.on_after_batch_transfer = lambda batch, _: CHANGES["other rows"](batch)
    batch = {"flag": torch.tensor([1.0, 0, 0]), "y": torch.tensor([3.0, 1, 1])}
    (found,) = make_trainer(precision="bf16-true").validate(model, as_loader(batch))
    assert found["val/loss"] == 9


def one_hot(classes):
    return F.one_hot(torch.tensor(classes), 3).double()


UNLABELLED = torch.full((2, 3, 3), torch.nan).double()
FLOAT_LABELS = {
    "one-hot after an unlabelled batch": [UNLABELLED, one_hot([[0, 1, 2], [2, 2, 1]])],
    "soft after an unlabelled batch": [UNLABELLED, one_hot([[0, 1, 2], [2, 2, 1]]) * 0.7 + 0.1],
    "several hot": [one_hot([[0, 1, 2], [2, 2, 1]]) + one_hot([[1, 2, 0], [0, 0, 0]])],
    "classes that look one-hot": [one_hot([0, 2]), one_hot([1, 1])],
    "the same after an unlabelled batch": [
        UNLABELLED[..., 0],
        one_hot([0, 2]),
        one_hot([1, 1]) * 2,
    ],
}


@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("kind", FLOAT_LABELS)
def test_the_output_says_what_float_labels_are_under_accumulation(kind, selects):
    labels = FLOAT_LABELS[kind] * 2
    batches = [{"x": torch.rand(2, 3, 4).double(), "y": label} for label in labels]

    def forward(model, batch):
        return model.head(model.active["y"].select(batch["x"]) if selects else batch["x"])

    model, plain = (Small([MulticlassTask("y")], forward).double() for _ in range(2))
    make_trainer(accumulate_grad_batches=len(labels)).fit(model, as_loader(*batches))
    labelled = [batch for batch in batches if not batch["y"].isnan().all()]
    inputs, label = (torch.cat([batch[key] for batch in labelled]).flatten(0, 1) for key in "xy")
    optimizer = plain.configure_optimizers()
    F.cross_entropy(plain.head(inputs), label if label.ndim == 2 else label.long()).backward()
    optimizer.step()
    assert_same_weights(weights_of(model), weights_of(plain))


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("classes", [slice(None), slice(1, 2)], ids=["all classes", "one class"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("detects_anomalies", [False, True])
def test_junk_logits_at_a_hole_reach_no_gradient(junk, classes, soft, detects_anomalies, request):
    torch.set_anomaly_enabled(detects_anomalies)
    request.addfinalizer(lambda: torch.set_anomaly_enabled(False))
    clean, label = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, -100])
    extra = torch.zeros(4, 3)
    extra[3, classes] = junk
    target = F.one_hot(label.clamp(0)).float().index_fill(0, torch.tensor(3), torch.nan)
    task = MulticlassTask("y", label_smoothing=0.1)
    found = gather_losses([task], clean + extra, {"y": target if soft else label}).loss
    expected = F.cross_entropy(clean, label, label_smoothing=0.1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, clean) for loss in (found, expected)))


def test_a_subclass_keeps_the_quick_paths_unless_its_loss_is_its_own():
    seen = []

    class Thresholded(BinaryTask):
        def predictions(self, probabilities):
            return probabilities > 0.9

    class Centred(BinaryTask):
        def default_loss(self, output, label):
            seen.append(len(label))
            return (output - output.mean() - label) ** 2

    def nodes(kind):
        outputs = {name: torch.rand(3, requires_grad=True) for name in "abcd"}
        batch = dict.fromkeys("abcd", torch.tensor([0.0, 1, torch.nan]))
        with torch.profiler.profile(acc_events=True) as profiler:
            gather_losses([kind(name) for name in "abcd"], outputs, batch)
        return len(profiler.events())

    assert nodes(Thresholded) == nodes(BinaryTask) < nodes(Centred)
    assert seen == [2] * 4


def test_tasks_that_align_each_in_their_own_way_are_not_computed_as_one():
    class Choosing(RegressionTask):
        def align(self, output, shape):
            return output[..., int(self.name)]

    output = torch.arange(3.0).expand(4, 3)
    outputs, batch = dict.fromkeys("012", output), dict.fromkeys("012", torch.zeros(4))
    losses = gather_losses([Choosing(name) for name in "012"], outputs, batch).losses
    assert losses == {"0": 0, "1": 1, "2": 4}


def test_active_follows_a_batch_that_is_passed_by_keyword():
    class ByKeyword(Small):
        def validation_step(self, batch):
            half = {key: values[:2] for key, values in batch.items()}
            return self.gather_losses(self(batch=half), half).loss

    model = ByKeyword([RegressionTask("y")], lambda m, b: m.active["y"].select(b["x"]))
    batch = {"x": torch.zeros(4), "y": torch.tensor([torch.nan, 3, 1, 1])}
    assert make_trainer().validate(model, as_loader(batch))[0]["val/loss"] == 9
