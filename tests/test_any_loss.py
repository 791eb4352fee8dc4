"""Losses that are not one number for each scalar label, and the arguments that they need."""

import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import classification, image, regression, segmentation, text

from lightning_devmove import (
    BinaryTask,
    LossTask,
    MasterWeightsPrecision,
    MulticlassTask,
    PredictionCollector,
    RegressionTask,
    RowTask,
    Task,
    TaskCollator,
    gather_losses,
)
from lightning_devmove.trainer import hyperparameters

from .helpers import make_trainer
from .kinds import ctc, dice, gaussian
from .models import assert_same_weights, loader, weights_of
from .processes import run_ranks
from .test_gather import assert_same_loss_and_gradients, logits
from .test_multitask import Small, as_loader
from .test_scores import passthrough

NAN = torch.nan


def with_sgd(model):
    model.double().configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.5)
    return model


def fitted(make_model, rows, size, accumulation=1):
    model = with_sgd(make_model())
    make_trainer(accumulate_grad_batches=accumulation).fit(model, loader(rows, size))
    return weights_of(model)


def labelled_rows(count):
    return [{"x": torch.randn(4).double(), "y": n % 3} for n in range(count)]


# LossTask, and a weight of 0.


def test_an_auxiliary_term_keeps_its_weight_in_a_short_last_step():
    def forward(model, batch):
        output = model.head(batch["x"])
        return {"y": output, "z": output.logsumexp(1).square().mean()}

    make, rows = partial(Small, [MulticlassTask("y"), LossTask("z")], forward), labelled_rows(10)
    assert_same_weights(fitted(make, rows, 2, accumulation=4), fitted(make, rows, 8))


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        ("labels", {}, 5),
        ("labels", {"shift": 1}, 3),
        ("labels", {"ignore_index": 7}, 4),
        ("is_masked", {}, 1),
        ("ntokens", {}, 11),
        ("sizes.total", {}, 2.5),
        (lambda batch: batch["labels"].max(), {}, 7),
        (None, {}, 2),
    ],
)
def test_each_way_to_count(count, options, expected):
    batch = {
        "labels": torch.tensor([[7, 1, 7], [2, 0, -100]]),
        "is_masked": torch.tensor([[True, False], [False, False]]),
        "ntokens": 11,
        "sizes": {"total": torch.tensor(2.5)},
    }
    task = LossTask("own", count, reduction="sum", **options)
    gathered = gather_losses([task], torch.ones(3, 2), batch)
    assert gathered.counts == {"own": expected}
    assert gathered.loss.item() == pytest.approx(6 / expected)
    assert not gathered.probs and not gathered.uids


def test_a_count_that_forward_pops_still_counts():
    def forward(model, batch):
        return {"own": F.cross_entropy(batch["x"], batch.pop("y")), "other": torch.zeros(())}

    model, batch = (
        Small([LossTask("own", "y"), LossTask("other")], forward),
        {"x": torch.zeros(2, 3), "y": torch.arange(2)},
    )
    assert make_trainer().test(model, as_loader(batch))[0]["test/own/loss"] == pytest.approx(
        np.log(3)
    )


def test_a_mean_over_nothing_gives_no_gradient():
    output, mask = logits(3), torch.zeros(3, dtype=torch.bool)
    mean = (output * mask).sum() / mask.sum()
    gather_losses([LossTask("own", "mask")], mean, {"mask": mask}).loss.backward()
    assert output.grad is None


def test_a_hugging_face_models_own_loss_is_that_of_one_big_batch():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    tokens = [torch.randint(9, (6,)) for _ in range(6)]
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(6) <= n, -100)}
        for n, ids in enumerate(tokens)
    ]

    def make(task):
        model = Small([task], lambda m, batch: m.net(**batch))
        model.net = transformers.GPT2LMHeadModel(config)
        return model

    own = partial(make, LossTask("lm", "labels", shift=1, output="loss"))
    from_logits = partial(make, MulticlassTask("labels", shift=1, output="logits"))
    expected = fitted(own, rows, 6)
    assert_same_weights(fitted(own, rows, 1, accumulation=6), expected, 1e-6)
    assert_same_weights(fitted(from_logits, rows, 2, accumulation=3), expected, 1e-6)


def test_a_mean_over_labels_that_the_step_changes_is_counted_again_or_refused():
    class Masking(Small):
        def training_step(self, batch):
            batch["y"][0] = -100
            self.gathered = self.gather_losses(self(batch), batch)
            return self.gathered.loss

    def forward(model, batch):
        return F.cross_entropy(model.head(batch["x"]), batch["y"])

    model = Masking([LossTask("own", "y")], forward).double()
    make_trainer().fit(model, loader(labelled_rows(4), 4))
    assert model.gathered.counts == {"own": 3}
    with pytest.raises(RuntimeError, match=r"Task 'own'.*count=.*ExactLoss"):
        make_trainer(accumulate_grad_batches=2).fit(model, loader(labelled_rows(8), 4))


@pytest.mark.parametrize("layout", ["loss task", "stack", "columns"])
def test_what_has_weight_zero_gets_no_backward_and_cannot_spoil_the_loss(layout):
    good, bad, label = logits(4), logits(4), torch.rand(4).double()
    spoilt = bad.sqrt() * NAN
    if layout == "columns":
        tasks = [RegressionTask("y", columns=["good", "bad"], weight=[1, 0])]
        outputs, batch = torch.stack([good, bad + NAN], 1), {"y": torch.stack([label, label], 1)}
    else:
        spoilt.register_hook(lambda _: pytest.fail("backward went through a task of weight 0"))
        watched = [RegressionTask(name, label="y", output="bad", weight=0) for name in "ab"]
        if layout == "loss task":
            watched = [LossTask("a", reduction="sum", output="bad", weight=0)]
        tasks, outputs = [RegressionTask("y"), *watched], {"y": good, "bad": spoilt}
        batch = {"y": label}
    gathered = gather_losses(tasks, outputs, batch)
    gathered.loss.backward()
    torch.testing.assert_close(gathered.loss, F.mse_loss(good, label))
    if layout == "columns":  # they share one output
        assert bad.grad.tolist() == [0] * 4
    else:
        assert bad.grad is None
    assert [*gathered.losses.values()][-1].isnan()
    (found,) = make_trainer().validate(Small(tasks, lambda *_: outputs), as_loader(batch))
    assert found["val/loss"] == pytest.approx(gathered.loss.item())


# count=


def fixmatch(model, batch):
    output = model.head(batch["x"])
    confidence, guess = output.detach().softmax(1).max(1)
    return output, guess.masked_fill(confidence < 0.5, -100)


def crop(model, batch):
    kept = batch["x"][:, 0] > 0
    return model.head(batch["x"][kept]), batch["y"][kept]


def mix_up(model, batch):
    return model.head(batch["x"]), 0.7 * F.one_hot(batch["y"], 3) + 0.3 * batch["x"][:, :3].softmax(
        1
    )


@pytest.mark.parametrize("change", [fixmatch, crop, mix_up])
def test_with_a_count_labels_may_be_made_in_the_step_under_accumulation(change):
    class Changing(Small):
        def training_step(self, batch):
            output, label = change(self, batch)
            return self.gather_losses(output, {"y": label}).loss

    def make(**options):
        return Changing([MulticlassTask("y", class_weight=[1, 2, 4], **options)], None)

    rows = labelled_rows(12)
    plain = with_sgd(make())
    output, label = change(plain, next(iter(loader(rows, 12))))
    weight = torch.tensor([1.0, 2, 4]).double()
    (F.cross_entropy(output, label, weight, reduction="sum") / 12).backward()
    plain.configure_optimizers().step()
    counted = partial(make, count=lambda batch: len(batch["x"]))
    assert_same_weights(fitted(counted, rows, 3, accumulation=4), weights_of(plain))
    with pytest.raises(RuntimeError, match=r"count=.*ExactLoss"):
        fitted(make, rows, 3, accumulation=4)


# Columns with a loss of one's own.


def cox(risk, time):
    at_risk = time[None] >= time[:, None]
    return risk[None].where(at_risk, -torch.inf).logsumexp(1) - risk


def focal(output, label):
    loss = F.binary_cross_entropy_with_logits(output, label, reduction="none")
    return (1 - torch.exp(-loss)) ** 2 * loss * (0.25 * label + 0.75 * (1 - label))


POOLING = [
    cox,
    lambda o, y: (o - y).abs() / len(y),
    lambda o, y: (o - y).abs() / y.shape[0],
    lambda o, y: (o - y - (o - y).mean()) ** 2,
    lambda o, y: -y * o.log_softmax(0),
    lambda o, y: o * F.mse_loss(o, y),
    lambda o, y: o * F.cross_entropy(o, y, reduction="none"),
    lambda o, y: (o - y.flip(0)).abs(),
    lambda o, y: o * float(y.detach().numpy().max()),
    lambda o, y: torch.stack([o, y]).amax(1)[0] + o,
]
ELEMENTWISE = [focal, nn.HuberLoss(reduction="none"), lambda o, y: (y - o).clamp(min=0) * 0.9]


@given(st.sampled_from(POOLING + ELEMENTWISE), st.integers(0, 1000))
def test_each_column_is_a_task_of_its_own_for_any_loss(loss, seed):
    torch.manual_seed(seed)
    output, label = logits(9, 4), torch.rand(9, 4).double().masked_fill(torch.rand(9, 4) < 0.4, NAN)
    pairs = [(o[y == y], y[y == y]) for o, y in zip(output.T, label.T) if (y == y).any()]
    expected = sum(loss(*pair).mean() for pair in pairs)
    task = RegressionTask("y", columns=list("abcd"), loss=loss)
    for _ in range(2):
        found = gather_losses([task], output, {"y": label}).loss
        assert_same_loss_and_gradients(found, expected, [output])


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_an_elementwise_loss_is_called_once_for_all_columns(loss):
    calls = []
    task = BinaryTask("y", columns=range(50), loss=lambda o, y: calls.append(1) or loss(o, y))
    gather_losses([task], logits(3, 50), {"y": torch.rand(3, 50)})
    assert len(calls) == 1


def test_a_loss_that_begins_to_pool_later_is_noticed():
    is_mining = False

    def loss(output, label):
        errors = (output - label).abs()
        return errors * (errors >= errors.median()) if is_mining else errors

    task, output, label = (
        RegressionTask("y", columns=["a", "b"], loss=loss),
        logits(9, 2),
        logits(9, 2),
    )
    gather_losses([task], output, {"y": label})
    is_mining = True
    expected = sum(loss(o, y).mean() for o, y in zip(output.T, label.T))
    torch.testing.assert_close(gather_losses([task], output, {"y": label}).loss, expected)


# A loss with parameters.


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, output, label):
        return F.cross_entropy(output / self.temperature, label, reduction="none")


@pytest.mark.parametrize(
    "give", [lambda m: m, lambda m: m.forward, partial, lambda m: lambda o, y: m(o, y)]
)
def test_a_loss_with_parameters_is_trained_and_saved_or_refused(give):
    loss, data = Tempered(), loader(labelled_rows(6), 3)
    model = Small([MulticlassTask("y", loss=give(loss))], lambda m, b: m.head(b["x"])).double()
    with pytest.raises(ValueError, match=r"Task 'y'.*Tempered.temperature.*attribute"):
        make_trainer().fit(model, data)
    loss.requires_grad_(False)
    make_trainer().fit(model, data)
    model.criterion = loss.requires_grad_()
    make_trainer().fit(model, data)
    assert model.state_dict()["criterion.temperature"] != 1


# Layouts.


def test_a_multi_label_map_goes_in_with_its_columns_moved_last():
    output, label = logits(2, 3, 4, 5), torch.rand(2, 3, 4, 5).round().double()
    task = BinaryTask("y", columns=list("abc"))
    with pytest.raises(ValueError, match=r"movedim\(1, -1\)"):
        gather_losses([task], output, {"y": label})
    found = gather_losses([task], output.movedim(1, -1), {"y": label.movedim(1, -1)}).loss
    torch.testing.assert_close(found, 3 * F.binary_cross_entropy_with_logits(output, label))


@pytest.mark.parametrize("shape", [(2,), (2, 1), (2, 3), (2, 1, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float64])
def test_a_mask_has_the_labels_shape_or_its_leading_dimensions(shape, dtype):
    output, mask = logits(2, 3, 4), (torch.arange(np.prod(shape)) % 3 != 1).view(shape)
    known = (
        mask.squeeze().view(*mask.squeeze().shape, *[1] * (3 - mask.squeeze().ndim)).expand(2, 3, 4)
    )
    label = torch.rand(2, 3, 4).round().to(dtype)
    junk = label if dtype is torch.bool else label.masked_fill(~known, 99)
    found = gather_losses([BinaryTask("y", mask="m")], output, {"y": junk, "m": mask.to(dtype)})
    expected = F.binary_cross_entropy_with_logits(output[known], label[known].double())
    assert_same_loss_and_gradients(found.loss, expected, [output])


def test_a_mask_that_the_step_edits_decides():
    class Editing(Small):
        def validation_step(self, batch):
            batch["m"][0] = False
            self.counts = self.gather_losses(batch["y"], batch).counts

    model = Editing([RegressionTask("y", mask="m")], None)
    make_trainer().validate(model, as_loader({"y": torch.ones(3), "m": torch.ones(3).bool()}))
    assert model.counts == {"y": 2}


def test_a_shifted_head_may_run_on_selected_positions():
    rows = [
        {"x": torch.randn(5, 4).double(), "y": torch.tensor([1, 2, -100, n % 3, 0])}
        for n in range(4)
    ]
    tasks = [MulticlassTask("y", shift=1)]
    whole = partial(Small, tasks, lambda m, b: m.head(b["x"]))
    selected = partial(Small, tasks, lambda m, b: m.head(m.active["y"].select(b["x"])))
    assert_same_weights(fitted(selected, rows, 2), fitted(whole, rows, 2))


def test_select_rows_keeps_rows_whatever_their_other_dimensions():
    seen = []

    def forward(model, batch):
        seen.append(model.active["y"].select_rows(batch["x"]))
        return seen[-1]

    batch = {"x": torch.rand(3, 2), "y": torch.tensor([[1, NAN], [NAN, NAN], [2, 3]])}
    make_trainer().validate(Small([RegressionTask("y")], forward), as_loader(batch))
    assert torch.equal(seen[0], batch["x"][[0, 2]])


def test_masks_extras_and_golds_are_never_narrowed():
    seen = {}

    def loss(output, label, mask, time):
        seen["time"] = time
        return output.sum(1)

    task = RowTask("y", loss=loss, mask="m", extras={"time": "t"}, gold="g")
    exact = torch.tensor([2021.0, 2023.0])
    batch = {
        "out": torch.ones(2, 1),
        "y": exact,
        "m": torch.tensor([1e-9, 0]),
        "t": exact,
        "g": exact,
    }
    collector = PredictionCollector()
    trainer = make_trainer(precision="16-true", callbacks=[collector])
    trainer.validate(passthrough(task), as_loader(batch))
    assert seen["time"].tolist() == collector.results["y"].golds.tolist() == [2021]


# Metrics and collected predictions.

WORDS = ["", "red", "green", "blue"]


def greedy(output, frames):
    paths = [row[:length].unique_consecutive() for row, length in zip(output.argmax(-1), frames)]
    return [" ".join(WORDS[word] for word in path if word) for path in paths]


def speech_rows():
    generator, rows = torch.Generator().manual_seed(0), []
    for n in range(11):
        row = {"out": torch.randn(5 + n % 3, 4, generator=generator), "frames": 5 + n % 3}
        row |= {"accent": "north" if n % 2 else "south"}
        if n % 4:
            row["y"] = torch.randint(1, 4, (1 + n % 3,), generator=generator).tolist()
            row["transcript"] = " ".join(WORDS[word] for word in row["y"])
        rows.append(row)
    return rows


def score_speech(ranks, folder):
    metrics = {"wer": text.WordErrorRate(), "exact": sk.accuracy_score}
    options = {"extras": {"frames": "frames"}, "metrics": metrics, "slice_by": "accent"}
    task = RowTask("y", loss=ctc, decode=greedy, gold="transcript", **options)
    collector, model = PredictionCollector(folder), passthrough(task)
    data = DataLoader(speech_rows(), 2, collate_fn=TaskCollator([task]))
    options = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    (scores,) = make_trainer(callbacks=[collector], **options).test(model, data, verbose=False)
    tested = collector.results["y"]
    make_trainer(callbacks=[collector], **options).predict(model, data)
    return scores, tested, collector.results["y"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_metrics_slices_and_the_collector_get_decoded_rows(ranks, tmp_path):
    scores, tested, predicted = run_ranks(ranks, score_speech, ranks, tmp_path)[0]
    rows = speech_rows()
    guesses = [greedy(row["out"][None], [row["frames"]])[0] for row in rows]
    for key, chosen in {"y": range(11), "y/north": range(1, 11, 2)}.items():
        chosen = [n for n in chosen if "y" in rows[n]]
        preds, golds = [guesses[n] for n in chosen], [rows[n]["transcript"] for n in chosen]
        assert scores[f"test/{key}/wer"] == pytest.approx(text.WordErrorRate()(preds, golds).item())
        assert scores[f"test/{key}/exact"] == pytest.approx(sk.accuracy_score(golds, preds))
    assert tested.uids == [n for n in range(11) if n % 4]
    assert tested.preds == [guesses[n] for n in tested.uids] and predicted.preds == guesses
    assert tested.golds == [rows[n]["transcript"] for n in tested.uids]


def test_image_metrics_see_the_labelled_images():
    out, label = torch.randn(7, 1, 16, 16), torch.rand(7, 1, 16, 16).round()
    label[[1, 2, 3]] = NAN

    def loss(output, label, mask):
        return dice(output[:, 0], label[:, 0], mask[:, 0])

    def masks(output):
        return (output[:, 0] > 0).long()

    ssim = image.StructuralSimilarityIndexMeasure(data_range=1.0)
    iou = segmentation.MeanIoU(2, input_format="index")
    tasks = [
        RowTask("y", loss=loss, metrics={"ssim": ssim}),
        RowTask(
            "z", label="y", output="y", loss=loss, decode=masks, gold="g", metrics={"iou": iou}
        ),
    ]
    rows = [{"out": o, "y": y, "g": y[0].nan_to_num().long()} for o, y in zip(out, label)]
    (found,) = make_trainer().test(passthrough(*tasks), loader(rows, 2))
    out, label = out[[0, 4, 5, 6]], label[[0, 4, 5, 6]]
    assert found["test/y/ssim"] == pytest.approx(ssim(out, label).item(), abs=1e-6)
    assert found["test/z/iou"] == pytest.approx(iou(masks(out), label[:, 0].long()).item())


@pytest.mark.filterwarnings("ignore:The loss is NaN")
def test_a_row_whose_output_is_nan_spoils_the_metric_that_decoding_would_hide_it_from():
    task = RowTask(
        "y",
        loss=lambda output, label, mask: F.cross_entropy(output, label, reduction="none"),
        decode=lambda output: output.argmax(1),
        metrics={"acc": sk.accuracy_score},
    )
    batch = {"out": torch.full((2, 3), NAN), "y": torch.tensor([0, 0])}
    with pytest.warns(UserWarning, match="not finite"):
        (found,) = make_trainer().test(passthrough(task), as_loader(batch))
    assert np.isnan(found["test/y/acc"])


@pytest.mark.parametrize("on_disk", [False, True])
def test_classes_go_by_name_in_rows_scores_and_predictions(on_disk):
    metrics = {
        "f1": classification.MulticlassF1Score(3, average=None),
        "cm": classification.MulticlassConfusionMatrix(3),
    }
    task = MulticlassTask("y", classes=["O", "B", "I"], metrics=metrics)
    rows = [
        {"out": torch.eye(3)[[0, 1, 1]], "y": ["O", "B", "I"]},
        {"out": torch.eye(3)[[2, 0]], "y": [None, "O"]},
    ]
    collector = PredictionCollector("out" if on_disk else None)
    data = DataLoader(rows, 2, collate_fn=TaskCollator([task]))
    (found,) = make_trainer(callbacks=[collector]).test(passthrough(task), data)
    assert (found["test/y/f1/O"], found["test/y/f1/I"], found["test/y/cm/I/B"]) == (1, 0, 1)
    assert collector.results["y"].preds == [["O", "B", "B"], ["O"]]
    assert collector.results["y"].golds == [["O", "B", "I"], ["O"]]
    assert collector.to_pandas()["pred"].tolist() == [["O", "B", "B"], ["O"]]


def test_named_classes_by_column_and_shifted_positions_are_collected():
    tasks = [
        MulticlassTask("y", columns=["p", "q"], classes=["no", "yes"]),
        MulticlassTask("z", output="y", shift=1),
    ]
    batch = {"out": torch.eye(2).expand(2, 2, 2), "y": torch.tensor([[1, -100], [0, 0]])}
    batch["z"], collector = torch.tensor([[1, 1], [0, -100]]), PredictionCollector("out")
    make_trainer(callbacks=[collector]).test(passthrough(*tasks), as_loader(batch))
    results = collector.results
    assert results["y"].golds == [["yes", None], ["no", "no"]]
    assert (results["y/q"].uids, results["y/q"].preds) == ([1], ["yes"])
    assert results["z"].positions.tolist() == results["z"].golds.tolist() == [[1]]


@pytest.mark.parametrize("layout", [{}, {"columns": ["p", "q"]}, {"vector_dim": -1}])
def test_scaled_metrics_and_predictions_are_in_the_labels_units(layout):
    mean, std = ([1e9, -3.0], [2.0, 0.1]) if layout else (1e9, 2.0)
    task = RegressionTask(
        "y", scale=(mean, std), metrics={"mae": regression.MeanAbsoluteError()}, **layout
    )
    out = torch.randn(6, 2)
    values = out.double() * torch.tensor(std, dtype=torch.float64) + torch.tensor(
        mean, dtype=torch.float64
    )
    rows = [{"out": o, "y": y + 0.25} for o, y in zip(out, values)]
    collector, model = PredictionCollector(), passthrough(task)
    trainer = make_trainer(callbacks=[collector])
    assert trainer.test(model, loader(rows, 4))[0]["test/y/mae"] == pytest.approx(0.25)
    torch.testing.assert_close(collector.results["y"].preds, values, rtol=0, atol=1e-6)
    trainer.predict(model, loader(rows, 4))
    torch.testing.assert_close(collector.results["y"].preds, values, rtol=0, atol=1e-6)


def test_of_several_outputs_a_label_metrics_get_the_one_that_predictions_picks():
    class Gaussian(RegressionTask):
        def predictions(self, probabilities):
            return probabilities[..., 0]

    options = {"loss": gaussian, "columns": ["p", "q"]}
    scored = {"metrics": {"mae": regression.MeanAbsoluteError()}, **options}
    batch, collector = {"out": torch.randn(5, 2, 2), "y": torch.randn(5, 2)}, PredictionCollector()
    trainer = make_trainer(callbacks=[collector])
    (found,) = trainer.test(passthrough(Gaussian("y", **scored)), as_loader(batch))
    assert found["test/y/mae"] == pytest.approx(
        sk.mean_absolute_error(batch["y"], batch["out"][..., 0])
    )
    assert torch.equal(collector.results["y/q"].probs, batch["out"][:, 1])
    runs = [(make_trainer().test, scored), (trainer.test, options), (trainer.predict, options)]
    for run, given_options in runs:
        with pytest.raises(ValueError, match="override `predictions`"):
            run(passthrough(RegressionTask("y", **given_options)), as_loader(batch))


# Collating and storing.


def test_the_collator_pads_what_goes_with_a_label_and_lets_unlabelled_rows_lack_it():
    tasks = [
        RegressionTask("y", mask="m", loss=lambda o, y, e: o * e, extras={"e": "e"}),
        RegressionTask("v", vector_dim=1),
        LossTask("lm", "labels", shift=1),
        LossTask("rows"),
    ]
    rows = [
        {"ids": [1, 2, 3], "labels": [1, 2, 3]},
        {"ids": [4, 5], "labels": [4, 5], "y": [1.0, 2.0], "m": [True, False], "e": [7, 8]},
        {"ids": [6], "labels": [6], "v": [[1.0], [2.0]]},
    ]
    batch = TaskCollator(tasks)(rows)
    assert batch["m"].tolist() == [[False] * 3, [True, False, False], [False] * 3]
    assert batch["e"].tolist() == [[0, 0, 0], [7, 8, 0], [0, 0, 0]]
    assert batch["v"].shape == (3, 2, 3) and batch["labels"][2].tolist() == [6, -100, -100]
    outputs = {
        "y": torch.ones(3, 3),
        "v": torch.ones(3, 2, 3),
        "lm": torch.ones(()),
        "rows": torch.ones(()),
    }
    assert gather_losses(tasks, outputs, batch).counts == {"y": 1, "v": 1, "lm": 3, "rows": 3}
    rows[0]["e"] = rows[1].pop("e")
    with pytest.raises(ValueError, match=r"'e'.*row 1"):
        TaskCollator(tasks)(rows)


class Stored(Small):
    def __init__(self, tasks):
        super().__init__(tasks, lambda m, b: {"y": m.head(b["x"]), "z": m.head.bias.sum()})
        self.save_hyperparameters()


def test_the_new_kinds_are_stored_among_hyperparameters():
    tasks = [MulticlassTask("y", classes=list("abc"), mask="y", count="y"), LossTask("z", "y")]
    trainer = make_trainer()
    trainer.fit(Stored(tasks).double(), loader(labelled_rows(6), 3))
    trainer.save_checkpoint("saved.ckpt")
    with open("saved.ckpt", "rb") as file:
        first, second = Stored.load_from_checkpoint(io.BytesIO(file.read())).tasks
    assert (first.classes, first.mask, second.count.path) == (("a", "b", "c"), ("y",), ("y",))


def test_a_stored_task_that_is_now_refused_still_opens_and_is_refused_in_use():
    task = BinaryTask("y")
    task._arguments = ("y",), {"loss": nn.BCELoss(reduction="none"), "weight": "1e-3"}
    (opened,) = hyperparameters.revive(hyperparameters.store([task]), weights_only=True)
    assert opened.weight == 0.001
    with pytest.raises(ValueError, match="takes probabilities"):
        gather_losses([opened], torch.rand(2), {"y": torch.ones(2)})


# Errors.


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (BinaryTask, {"slices": "country"}, "slice_by="),
        (BinaryTask, {"slices": {"far": "country"}}, "dict of functions"),
        (BinaryTask, {"ignore_index": [1, -100]}, "one number"),
        (BinaryTask, {"pos_weight": "balanced"}, "pos_weight must be a number"),
        (BinaryTask, {"weight": "heavy"}, "weight must be a number"),
        (BinaryTask, {"loss": nn.BCELoss(reduction="none")}, "takes probabilities"),
        (BinaryTask, {"loss": partial(F.binary_cross_entropy, reduction="none")}, "logits"),
        (BinaryTask, {"where": "is_real"}, "mask="),
        (BinaryTask, {"mask": torch.ones(2)}, "mask must be a path"),
        (BinaryTask, {"sample_weight": 0.5}, "sample_weight must be a path"),
        (BinaryTask, {"extras": ["user"]}, "dict of paths"),
        (BinaryTask, {"extras": {"index": "user"}}, "None has 'index'"),
        (BinaryTask, {"count": 2.5}, "count must be a path"),
        (MulticlassTask, {"class_weight": "balanced"}, "class_weight must be a number"),
        (MulticlassTask, {"label_smoothing": "0.1"}, "from 0 to 1"),
        (MulticlassTask, {"shift": -1}, "from 0 up"),
        (MulticlassTask, {"classes": 3}, "list of names"),
        (RegressionTask, {"scale": 3.0}, "pair"),
        (RegressionTask, {"scale": (NAN, 1)}, "finite"),
        (RegressionTask, {"scale": (0, 0)}, "positive"),
        (RegressionTask, {"scale": ([0, 1], 1)}, "each column"),
        (RegressionTask, {"vector_dim": 0}, "other than the rows"),
        (RowTask, {"loss": None, "weight": 1}, "needs loss="),
        (RowTask, {"loss": dice, "columns": ["a"]}, "no columns"),
        (LossTask, {"reduction": "none"}, "'mean' or 'sum'"),
        (LossTask, {"shift": 1}, "path of the labels"),
    ],
)
def test_a_wrong_argument_is_named(kind, options, message):
    with pytest.raises(ValueError, match=f"Task 'y'.*{message}"):
        kind("y", **options)


L1 = nn.L1Loss(reduction="none")


@pytest.mark.parametrize(
    ("task", "output", "label", "message"),
    [
        (BinaryTask("y"), (4, 3), (4,), "use MulticlassTask"),
        (BinaryTask("y"), (4, 3, 5, 5), (4, 5, 5), r"MulticlassTask\(class_dim=1\)"),
        (MulticlassTask("y"), (4,), (4,), "BinaryTask or RegressionTask"),
        (MulticlassTask("y"), (4, 9, 3), (4, 5), "use RowTask"),
        (MulticlassTask("y"), (), (4,), "use LossTask"),
        (MulticlassTask("y", shift=1), (4, 3), (4,), "shift needs"),
        (MulticlassTask("y", classes=["a", "b"]), (4, 3), (4,), "classes must name"),
        (MulticlassTask("y", count="n"), (4, 3), (4,), "no count at 'n'"),
        (MulticlassTask("y", mask="m"), (4, 3), (4,), "no mask at 'm'"),
        (RegressionTask("y"), (4, 4), (4,), "loss of your own"),
        (RegressionTask("y", loss=L1), (4, 4), (4,), "nothing is broadcast"),
        (
            RegressionTask("y", loss=gaussian, scale=(0, 2)),
            (4, 2),
            (4,),
            "Override `probabilities`",
        ),
        (RegressionTask("y", vector_dim=1), (4, 2, 5), (4, 3, 5), "3 components"),
        (RegressionTask("y", vector_dim=1), (4,), (4,), "vectors along dimension 1"),
        (RowTask("y", loss=ctc), (9, 4, 3), (4, 5), "4 rows first"),
        (RowTask("y", loss=lambda o, y, m: o.sum()), (4, 2), (4, 5), "each of the 4 rows"),
        (LossTask("y"), (4,), (4,), "reduction='sum'"),
    ],
)
def test_a_wrong_shape_names_what_would_fit(task, output, label, message):
    with pytest.raises(ValueError, match=f"Task 'y'.*{message}"):
        gather_losses([task], torch.zeros(output), {"y": torch.zeros(label)})


def test_hidden_states_are_not_met_with_advice_to_ignore_a_token():
    with pytest.raises(ValueError, match="hidden states") as caught:
        gather_losses([MulticlassTask("y")], torch.zeros(1, 2, 32), {"y": torch.tensor([[3, 76]])})
    assert "ignore_index=76" not in str(caught.value)


def test_a_vector_with_a_hole_and_rows_of_unequal_number_are_refused():
    with pytest.raises(ValueError, match="missing as a whole"):
        gather_losses(
            [RegressionTask("y", vector_dim=1)], logits(1, 2), {"y": torch.tensor([[1, NAN]])}
        )
    with pytest.raises(ValueError, match=r"equally long.*Pass count"):
        gather_losses(
            [LossTask("y")], torch.ones(()), {"nodes": torch.ones(9), "graphs": torch.ones(2)}
        )


def test_a_collated_bool_count_stays_one_and_a_slice_value_may_be_absent():
    tasks = [LossTask("own", "m"), RegressionTask("y", slice_by="g")]
    rows = [{"m": [True, False, False], "y": 1.0, "g": 7}, {"m": [True, False], "y": 2.0}]
    batch = TaskCollator(tasks)(rows)
    outputs = {"own": torch.ones(()), "y": torch.ones(2)}
    assert gather_losses(tasks, outputs, batch).counts == {"own": 2, "y": 2}
    assert batch["g"] == [7, None]


@pytest.mark.parametrize(
    ("key", "message"),
    [("ntokens", "their sum"), ("src_lengths", "their sum"), ("attention_mask", "ignore_index=0")],
)
def test_a_count_whose_name_shows_that_it_holds_no_labels_is_refused(key, message):
    with pytest.raises(ValueError, match=f"Task 'own'.*{message}"):
        gather_losses([LossTask("own", key)], torch.ones(()), {key: torch.tensor([1, 0])})


def test_a_count_of_the_tasks_own_label_follows_its_shift():
    task = MulticlassTask("y", shift=1, count="y")
    assert gather_losses([task], logits(1, 3, 2), {"y": torch.ones(1, 3).long()}).counts == {"y": 2}


def test_a_loss_that_edits_in_place_before_it_pools_is_applied_once():
    def loss(output, label):
        label -= 1
        return (output - label) ** 2 / len(label)

    task = RegressionTask("y", columns=["p", "q"], loss=loss)
    assert gather_losses([task], torch.zeros(1, 2), {"y": torch.full((1, 2), 3.0)}).loss == 8


def test_a_column_of_weight_zero_without_labels_leaves_the_others_counted_once():
    task = RegressionTask("y", columns=["p", "q"], weight=[1, 0], loss=lambda o, y: (o - y) ** 2)
    assert gather_losses([task], torch.zeros(1, 2), {"y": torch.tensor([[3.0, NAN]])}).loss == 9


def test_an_extra_has_its_further_dimension_last_or_where_the_classes_are():
    def loss(output, label, soft):
        return F.cross_entropy(output, soft, reduction="none")

    task = MulticlassTask("y", class_dim=1, loss=loss, extras={"soft": "soft"})
    output, soft = logits(2, 3, 4), torch.rand(2, 3, 4).double()
    for extra in (soft, soft.movedim(1, -1).numpy()):
        found = gather_losses([task], output, {"y": torch.ones(2, 4).long(), "soft": extra})
        torch.testing.assert_close(found.loss, F.cross_entropy(output, soft))
    with pytest.raises(ValueError, match="the second or the last"):
        gather_losses(
            [task], output[..., :3], {"y": torch.ones(2, 3).long(), "soft": soft[..., :3]}
        )


@pytest.mark.parametrize("kind", [RegressionTask, Task])
@pytest.mark.parametrize("columns", [None, ["p", "q"]])
def test_selected_entries_with_several_outputs_are_not_taken_for_rows(kind, columns):
    label = torch.tensor([[NAN, 1.0], [NAN, 2.0]])
    label = label if columns is None else torch.stack([label, label + 1], -1)
    batch, tasks = (
        {"x": torch.randn(*label.shape, 2), "y": label},
        [kind("y", loss=gaussian, columns=columns)],
    )
    forwards = (lambda m, b: b["x"], lambda m, b: m.active["y"].select(b["x"]))
    whole, selected = (make_trainer().test(Small(tasks, f), as_loader(batch))[0] for f in forwards)
    assert selected == pytest.approx(whole)


@pytest.mark.parametrize(
    "task", [Task("y", loss=lambda o, y: o - y), RowTask("y", loss=lambda o, y, m: o - y)]
)
def test_a_loss_that_broadcasts_outputs_against_labels_is_refused(task):
    with pytest.raises(ValueError, match="Squeeze the output"):
        gather_losses([task], logits(4, 1), {"y": torch.ones(4)})


@pytest.mark.parametrize(
    "options", [{"precision": "bf16-true"}, {"plugins": [MasterWeightsPrecision("bfloat16")]}]
)
def test_a_loss_with_parameters_trains_in_half_precision(options):
    class Projected(nn.Linear):
        def forward(self, output, label):
            return F.cross_entropy(super().forward(output), label, reduction="none")

    loss = Projected(3, 3)
    model = Small([MulticlassTask("y", loss=loss)], lambda m, b: m.head(b["x"]))
    model.criterion, before = loss, loss.weight.detach().clone()
    make_trainer(**options).fit(model, as_loader({"x": torch.eye(4), "y": torch.arange(4) % 3}))
    assert (loss.weight.float() - before).abs().min() > 0.05
