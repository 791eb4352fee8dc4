"""Each metric is what torchmetrics or scikit-learn gives on the whole data, or it is refused."""

import copy
import inspect
import math
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.utilities import CombinedLoader
from sklearn import metrics as sk
from torch.utils.data import IterableDataset
from torchmetrics import (
    Metric,
    audio,
    classification,
    image,
    regression,
    retrieval,
    segmentation,
    text,
)

from lightning_devmove import (
    BinaryTask,
    MulticlassTask,
    PredictionCollector,
    RegressionTask,
    RowTask,
    gather_losses,
)
from lightning_devmove.scores import scoreboard
from lightning_devmove.scores.batch_scores import score_batch
from lightning_devmove.tasks.task_set import TaskSet

from .helpers import make_trainer
from .models import loader
from .processes import run_ranks
from .test_multitask import Small, as_loader
from .test_scores import close_to, ignores_undefined, passthrough

NAN = math.nan


def in_batches(size, **fields):
    starts = range(0, len(fields["y"]), size)
    return [{key: values[at : at + size] for key, values in fields.items()} for at in starts]


def scored(task, batches):
    """The figures that a Trainer would log, without the cost of one."""
    board = scoreboard.Scoreboard(TaskSet(task))
    for batch in batches:
        board.add(score_batch(gather_losses([task], batch["out"], batch)._losses, True))
    return board.scores()


def by_a_trainer(task, size=7, options=None, **fields):
    data = as_loader(*in_batches(size, **fields))
    return make_trainer(**options or {}).test(passthrough(task), data, verbose=False)[0]


# Every metric of torchmetrics.

ARGUMENTS = {
    **dict.fromkeys(["min_precision", "min_recall", "min_sensitivity", "min_specificity"], 0.3),
    **{"num_classes": 3, "num_labels": 3, "beta": 2.0, "p": 3, "threshold": 0.5, "data_range": 1.0},
}
OPTIONS = [{}, {"multidim_average": "samplewise"}, {"num_outputs": 3}]


def metrics_of(domain):
    """All that can be made with no download or further package, in some of their settings."""
    for name in domain.__all__:
        kind = getattr(domain, name)
        if not isinstance(kind, type) or not issubclass(kind, Metric) or "__new__" in vars(kind):
            continue
        if name == "Dice":  # of old releases, which guessed the kind of task
            continue
        parameters = inspect.signature(kind.__init__).parameters
        if {"model_name_or_path", "net_type", "feature", "fs", "metric_func"} & parameters.keys():
            continue
        required = {k: v for k, v in ARGUMENTS.items() if k in parameters and k != "threshold"}
        required |= {"threshold": 0.5} if "threshold" in parameters else {}
        for options in OPTIONS:
            if options.keys() <= parameters.keys():
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    try:
                        yield kind(**required, **options)
                    except (TypeError, ValueError, ModuleNotFoundError):
                        continue


def on_the_whole(metric, preds, golds):
    metric = copy.deepcopy(metric)
    try:
        metric.update(preds, golds)
        return metric.compute()
    except Exception:
        return None


def numbers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [number for item in value for number in numbers_in(item)]
    return torch.as_tensor(value).double().flatten().tolist()


def found_for(task, batches):
    scores = scored(task, batches)
    logged = [value for key, value in scores.figures.items() if key.startswith("y/m")]
    return numbers_in(scores.unlogged["y/m"]) if scores.unlogged else logged


def layouts(domain):
    """Each kind of task, with outputs and labels, and the same as torchmetrics takes them."""
    if domain is classification:
        for shape in [(24,), (24, 3), (24, 3, 2)]:
            out, label = torch.randn(shape), torch.rand(shape).round().long()
            yield BinaryTask, out, label, out.sigmoid()
            out, label = torch.randn(*shape, 3), torch.randint(3, shape)
            yield MulticlassTask, out, label, out.softmax(-1).movedim(-1, 1)
    elif domain is regression:
        for shape in [(24,), (24, 3), (24, 3, 2)]:
            offsets = torch.arange(shape[-1]) * 5.0 * (len(shape) > 1)
            out, label = (torch.rand(shape).double() + 0.1 + offsets for _ in "ab")
            yield RegressionTask, out, label, out
    elif domain is segmentation:
        out, label = torch.rand(2, 6, 3, 8, 8).round()
        yield BinaryTask, out, label.long(), out.long()
    elif domain is text:
        out, label = torch.randn(6, 5, 7), torch.randint(7, (6, 5))
        yield MulticlassTask, out, label, out
        words = [
            [" ".join(random.choices(["a", "be", "cat"], k=6)) for _ in range(6)] for _ in "ab"
        ]
        yield None, words[0], words[1], words[0]
    else:
        out, label = torch.rand(2, 6, *((3, 48, 48) if domain is image else (2, 600)))
        yield RegressionTask, out, label, out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("domain", [classification, regression, segmentation, image, audio, text])
def test_every_metric_is_as_on_the_whole_data_or_is_refused_with_the_way_out(domain, monkeypatch):
    random.seed(0)
    outcomes = {"entries": 0, "rows": 0, "refused": 0}
    for kind, out, label, preds in layouts(domain):
        for metric in metrics_of(domain):
            if (expected := on_the_whole(metric, preds, label)) is None:
                continue
            expected = pytest.approx(numbers_in(expected), rel=1e-4, abs=5e-5, nan_ok=True)
            # Any other is fed batch by batch. This one's own value depends on how it is fed.
            is_fed_once = isinstance(metric, classification.MultilabelRankingLoss)
            monkeypatch.setattr(scoreboard, "MOST_PENDING_BYTES", is_fed_once << 30)
            case = metric, getattr(label, "shape", None)
            is_other_kind = kind is MulticlassTask and "Multiclass" not in type(metric).__name__
            if kind is BinaryTask and "Multiclass" in type(metric).__name__:
                continue
            if kind is not None and not (is_other_kind and domain is classification):
                try:
                    found = found_for(
                        kind("y", metrics={"m": metric}), in_batches(5, out=out, y=label)
                    )
                except ValueError as error:
                    assert "RowTask" in str(error), case
                    outcomes["refused"] += 1
                else:
                    assert found == expected, case
                    outcomes["entries"] += 1
                    continue
            by_row = RowTask(
                "y",
                loss=lambda output, label, mask: output,
                decode=lambda output, preds: preds,
                extras={"preds": "preds"},
                gold="gold",
                metrics={"m": metric},
            )
            ones = torch.ones(len(label))
            found = found_for(by_row, in_batches(2, out=ones, y=ones, preds=preds, gold=label))
            assert found == expected, case
            outcomes["rows"] += 1
    assert outcomes["rows"] >= 3, outcomes
    assert outcomes["entries"] > 15 or domain not in (classification, regression), outcomes


@pytest.mark.parametrize(
    "task",
    [
        RegressionTask("y", metrics={"m": regression.R2Score()}),
        RegressionTask(
            "y", columns=list("abc"), metrics={"m": regression.MeanSquaredError(num_outputs=3)}
        ),
        BinaryTask("y", columns=list("abc"), metrics={"m": classification.MultilabelExactMatch(3)}),
    ],
)
def test_a_metric_of_several_columns_is_refused_with_both_ways_out(task):
    with pytest.raises(ValueError, match=r"Task 'y': metric 'm'.*columns.*RowTask"):
        by_a_trainer(task, out=torch.rand(9, 3), y=torch.rand(9, 3).round())


def test_vector_labels_take_metrics_with_several_outputs():
    out, label = torch.randn(2, 30, 3).double() + torch.arange(3) * 9
    metrics = {"r2": regression.R2Score(), "mse": regression.MeanSquaredError(num_outputs=3)}
    found = by_a_trainer(RegressionTask("y", vector_dim=1, metrics=metrics), out=out, y=label)
    assert found["test/y/r2"] == pytest.approx(sk.r2_score(label, out))
    each = sk.mean_squared_error(label, out, multioutput="raw_values")
    assert [found[f"test/y/mse/{n}"] for n in range(3)] == close_to(each)


@pytest.mark.parametrize("shift", [0, 1])
def test_perplexity_is_that_of_the_labelled_tokens(shift):
    out, label = torch.randn(9, 6, 50) * 3, torch.randint(50, (9, 6))
    label[:, :2] = label[3] = -100
    task = MulticlassTask("y", shift=shift, metrics={"ppl": text.Perplexity()})
    expected = F.cross_entropy(out[:, : 6 - shift].transpose(1, 2), label[:, shift:]).exp()
    assert by_a_trainer(task, 2, out=out, y=label)["test/y/ppl"] == pytest.approx(
        expected.item(), rel=1e-5
    )


# Ranking.


@given(
    st.integers(1, 40),
    st.integers(1, 6),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from(["plain", "tied", "huge", "extreme"]),
    st.integers(0, 1000),
)
def test_one_sort_ranks_every_column_as_scikit_learn_does(rows, width, dtype, spread, seed):
    torch.manual_seed(seed)
    out = torch.randn(rows, width, dtype=dtype)
    extremes = torch.tensor([0.0, -0.0, 1e-44, -1e-44, 3e38, -3e38], dtype=dtype)
    out = {
        "tied": out.round(),
        "huge": out * 300,
        "extreme": extremes[torch.randint(6, out.shape)],
    }.get(spread, out)
    label = (torch.rand(rows, width) < torch.rand(width)).float()
    label = label.masked_fill(torch.rand(rows, width) < 0.3, NAN)
    metrics = {"auroc": classification.BinaryAUROC(), "ap": classification.BinaryAveragePrecision()}
    task = BinaryTask("y", columns=range(width), metrics=metrics)
    with np.errstate(all="ignore"):
        figures = scored(task, in_batches(6, out=out, y=label)).figures
    for column, (scores, golds) in enumerate(zip(out.T.double(), label.T)):
        pair = golds[golds == golds], scores[golds == golds]
        auroc = sk.roc_auc_score(*pair) if len(pair[0].unique()) == 2 else NAN
        precision = sk.average_precision_score(*pair) if pair[0].any() else NAN
        found = figures[f"y/{column}/auroc"], figures[f"y/{column}/ap"]
        assert found == pytest.approx((auroc, precision), abs=1e-12, nan_ok=True)


def score_saturated_logits(**options):
    label = torch.arange(200) % 2
    for sign in (1, -1):
        out = sign * 29 + (4 * torch.randn(200) + 5 * label - 2.5).clamp(-11, 11)
        metrics = {
            "plain": classification.BinaryAUROC(),
            "partial": classification.BinaryAUROC(max_fpr=0.5),
            "wrapped": torchmetrics.wrappers.MinMaxMetric(classification.BinaryAUROC()),
            "function": sk.roc_auc_score,
            "retrieval": retrieval.RetrievalMAP(),
        }
        out += torch.arange(200) * 2e-3  # no ties, which retrieval breaks at random
        task = BinaryTask("y", metrics=metrics, extras={"indexes": "user"})
        found = by_a_trainer(task, 64, options, out=out, y=label, user=torch.zeros(200).long())
        auroc = sk.roc_auc_score(label, out)
        assert [found[f"test/y/{key}"] for key in ("plain", "wrapped/raw", "function")] == close_to(
            [auroc] * 3
        )
        assert found["test/y/partial"] == pytest.approx(sk.roc_auc_score(label, out, max_fpr=0.5))
        assert found["test/y/retrieval"] == pytest.approx(
            sk.average_precision_score(label, out), abs=1e-4
        )
        task = MulticlassTask("y", metrics={"auroc": classification.MulticlassAUROC(2)})
        found = by_a_trainer(task, 64, options, out=F.pad(out[:, None], (1, 0)), y=label)
        assert found["test/y/auroc"] == pytest.approx(auroc)


def test_large_logits_do_not_tie():
    score_saturated_logits()


@pytest.mark.parametrize("size", [1e-12, 1e-4, 1, 1e12])
def test_r2_and_correlation_do_not_depend_on_the_unit(size):
    label = torch.randn(50)
    out = label + 1.5 * torch.randn(50)
    metrics = {
        "r2": regression.R2Score(),
        "r": regression.PearsonCorrCoef(),
        "rse": regression.RelativeSquaredError(),
    }
    found = by_a_trainer(RegressionTask("y", metrics=metrics), out=out * size, y=label * size)
    r2 = sk.r2_score(label, out)
    expected = [r2, np.corrcoef(label, out)[0, 1], 1 - r2]
    assert [found[f"test/y/{key}"] for key in metrics] == pytest.approx(expected, abs=1e-5)


# What metrics are given.


def test_a_sample_weight_of_zero_is_a_missing_label():
    out, label, weight = torch.randn(40), torch.randn(40), torch.rand(40) * (torch.arange(40) % 2)
    label[weight == 0] = 1e6
    metrics = {"r2": regression.R2Score(), "weighted": sk.r2_score}
    model, collector = (
        passthrough(RegressionTask("y", sample_weight="w", metrics=metrics)),
        PredictionCollector(),
    )
    data = loader([{"out": o, "y": y, "w": w} for o, y, w in zip(out, label, weight)], 7)
    (found,) = make_trainer(callbacks=[collector]).test(model, data)
    pair = label[1::2].double(), out[1::2].double()
    assert found["test/y/r2"] == pytest.approx(sk.r2_score(*pair))
    assert found["test/y/weighted"] == pytest.approx(sk.r2_score(*pair, sample_weight=weight[1::2]))
    assert model.task_scores["test"].rows["y"]["coverage"] == 0.5
    assert collector.results["y"].uids == list(range(1, 40, 2))


class Median(Metric):
    def __init__(self):
        super().__init__()
        self.errors = []

    def update(self, preds, target):
        self.errors += (preds - target).abs().tolist()

    def compute(self):
        return np.median(self.errors)


def test_a_metric_with_a_plain_list_has_one_for_each_column_and_epoch():
    model = passthrough(RegressionTask("y", columns=["p", "q"], metrics={"median": Median()}))
    model.forward = lambda batch: batch["out"] * (1 + model.current_epoch) + 0 * model.head.bias[0]
    data = as_loader({"out": torch.tensor([[1.0, 10.0]] * 3), "y": torch.zeros(3, 2)})
    trainer = make_trainer(max_epochs=2)
    trainer.fit(model, data, data)
    assert [trainer.callback_metrics[f"val/y/{c}/median"] for c in "pq"] == [2, 20]


def score_a_plain_list_on_ranks():
    model = passthrough(RegressionTask("y", metrics={"median": Median()}))
    make_trainer(strategy="ddp", devices=2).test(model, loader([{"out": 1.0, "y": 0.0}] * 4, 2))


def test_a_metric_with_a_plain_list_is_refused_on_several_ranks():
    for error in run_ranks(2, score_a_plain_list_on_ranks, may_fail=True):
        assert "gathers values in its attribute 'errors'" in error


def test_the_class_count_may_vary_by_batch():
    batches = [{"out": torch.randn(9, n), "y": torch.randint(n, (9,))} for n in (4, 7, 4, 5)]
    metrics = {
        "acc": classification.MulticlassAccuracy(8, average="micro"),
        "own": lambda golds, probs: sk.accuracy_score(golds, probs.argmax(1)),
    }
    (found,) = make_trainer().test(
        passthrough(MulticlassTask("y", metrics=metrics)), as_loader(*batches)
    )
    expected = torch.cat([b["out"].argmax(1) == b["y"] for b in batches]).float().mean().item()
    assert [found["test/y/acc"], found["test/y/own"]] == close_to([expected] * 2)


class Annotated(torch.Tensor):
    """As MONAI's MetaTensor does, it insists on data of its own in every result."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("cat", "index_select", "__getitem__", "take", "sum", "stack"):
            raise RuntimeError("the batch's metadata no longer fit")
        return super().__torch_function__(func, types, args, kwargs)


def test_a_tensor_subclass_is_scored_as_its_values():
    metrics = {"acc": classification.MulticlassAccuracy(3)}
    tasks = [
        MulticlassTask("y", class_dim=1, metrics=metrics, mask="m", slice_by="site"),
        RowTask(
            "z",
            label="y",
            output="y",
            loss=lambda o, y, m, w: o.sum((1, 2)) * w,
            extras={"w": "site"},
        ),
    ]
    plain = {"out": torch.randn(4, 3, 5), "y": torch.randint(3, (4, 1, 5))}
    plain |= {"m": torch.rand(4, 5) < 0.3, "site": torch.arange(4) % 2}
    annotated = {key: value.as_subclass(Annotated) for key, value in plain.items()}
    found = [
        make_trainer().test(passthrough(*tasks), as_loader(b, b))[0] for b in (annotated, plain)
    ]
    assert found[0] == close_to(found[1])


def test_a_threshold_in_predictions_is_that_of_the_metrics_too():
    class Eager(BinaryTask):
        def predictions(self, probabilities):
            return (probabilities > 0.2).long()

    metrics = {
        "f1": classification.BinaryF1Score(),
        "mcc": classification.BinaryMatthewsCorrCoef(),
        "own": classification.BinaryF1Score(threshold=0.7),
        "auroc": classification.BinaryAUROC(),
    }
    out, label, collector = torch.randn(99), torch.rand(99).round(), PredictionCollector()
    found = by_a_trainer(
        Eager("y", metrics=metrics), 50, {"callbacks": [collector]}, out=out, y=label
    )
    preds = collector.results["y"].preds
    assert torch.equal(preds.bool(), out.sigmoid() > 0.2)
    expected = [sk.f1_score(label, preds), sk.matthews_corrcoef(label, preds)]
    expected += [sk.f1_score(label, out.sigmoid() > 0.7), sk.roc_auc_score(label, out)]
    assert [found[f"test/y/{key}"] for key in metrics] == close_to(expected)


@ignores_undefined
def test_a_function_may_give_arrays_and_dicts_and_be_undefined():
    def needs_two_classes(golds, probs):
        if len(set(golds)) < 2:
            raise ValueError("Only one class is present.")
        return {"each": np.array([golds.mean(), probs.max()])}

    task = BinaryTask("y", columns=["p", "q"], metrics={"m": needs_two_classes})
    found = by_a_trainer(task, out=torch.zeros(4, 2), y=torch.tensor([[1, 0]] * 3 + [[0, 0]]))
    assert [found[f"test/y/{key}"] for key in ("p/m/each/0", "q/m/each/0", "m/each/1")] == close_to(
        [0.75, NAN, 0.5]
    )


def test_a_function_that_does_not_suit_is_named():
    with pytest.raises(ValueError, match=r"Task 'y': metric 'f1' must accept probabilities \[4\]"):
        by_a_trainer(
            BinaryTask("y", metrics={"f1": sk.f1_score}), out=torch.rand(4), y=torch.arange(4) % 2
        )
    with pytest.raises(ValueError, match=r"Task 'y': metric 'r2' takes predictions first"):
        RegressionTask("y", metrics={"r2": partial(torchmetrics.functional.r2_score, adjusted=1)})


# Slices.


def check_slices(seed, ranks=1, **options):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    count, shape = 29, draw.choice([(2,), (3, 2)])
    out, label = torch.randn(count, *shape).double(), torch.rand(count, *shape).round().double()
    label = label.masked_fill(torch.rand(label.shape) < draw.choice([0, 0.4, 0.8]), NAN)
    weight = torch.rand(count).double() + 0.1 if draw.random() < 0.5 else torch.ones(count).double()
    values = draw.choices(draw.choice([["de", "fr", "a/b"], [10, -1, 2]]), k=count)
    user, by_row = torch.randint(4, (count,)), draw.random() < 0.5
    metrics = {
        "auroc": classification.BinaryAUROC(),
        "mse": sk.mean_squared_error,
        "map": retrieval.RetrievalMAP(),
    }
    has_metrics = draw.random() < 0.8
    task = BinaryTask(
        "y",
        columns=["p", "q"],
        slice_by="group",
        slices={"first": lambda batch: batch["user"] == 0},
        sample_weight="w" if (weight != 1).any() else None,
        average_over="rows" if by_row else "labels",
        **({"metrics": metrics, "extras": {"indexes": "user"}} if has_metrics else {}),
    )
    rows = [
        dict(zip(("out", "y", "w", "group", "user"), row))
        for row in zip(out, label, weight, values, user)
    ]
    options |= {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    (found,) = make_trainer(**options).test(
        passthrough(task), loader(rows, draw.randint(1, 9)), verbose=False
    )

    slices = {str(value): torch.tensor([v == value for v in values]) for value in set(values)}
    for name, is_in in (slices | {"first": user == 0}).items():
        for column, key in enumerate(f"test/y/{c}/{name}" for c in "pq"):
            known = (label[..., column] >= 0).view(count, -1) & is_in[:, None]
            scores, golds = (t[..., column].view(count, -1)[known] for t in (out, label))
            weights, users = (t[:, None].expand_as(known)[known] for t in (weight, user))
            total = F.binary_cross_entropy_with_logits(scores, golds, weights, reduction="sum")
            divisor = weight[known.any(1)].sum() if by_row else weights.sum()
            expected = {"loss": (total / divisor).item(), "count": len(golds)}
            if has_metrics and len(golds.unique()) == 2:
                expected["auroc"] = sk.roc_auc_score(golds, scores)
                expected["mse"] = sk.mean_squared_error(
                    golds, scores.sigmoid(), sample_weight=weights
                )
                expected["map"] = retrieval.RetrievalMAP()(
                    scores.sigmoid(), golds.long(), users
                ).item()
            assert {k: found[f"{key}/{k}"] for k in expected} == close_to(expected), (seed, key)
        assert found[f"test/y/{name}/count"] == (label[is_in] >= 0).sum()


@ignores_undefined
@pytest.mark.parametrize("seed", range(16))
def test_each_slice_has_its_own_loss_count_and_metrics(seed, monkeypatch):
    monkeypatch.setattr(scoreboard, "MOST_PENDING_BYTES", seed % 2 << 30)
    check_slices(seed)


def check_slices_on_ranks():
    for seed in range(100, 108):
        check_slices(seed, ranks=2)


def test_slices_functions_and_retrieval_on_two_ranks():
    run_ranks(2, check_slices_on_ranks)


def test_slices_show_in_the_table_and_the_plot():
    task = MulticlassTask("y", slice_by="site")
    label = torch.tensor([0, 1, -100, -100, 1, 1])
    sites = ["10", "10", "9", "9", None, "10"]
    scores = scored(task, in_batches(2, out=torch.zeros(6, 2), y=label, site=sites))
    assert list(scores.rows) == ["y", "y/9", "y/10"]
    assert [line.split()[:3] for line in str(scores).splitlines()[-2:]] == [
        ["y/9", "0", "0.0%"],
        ["y/10", "3", "100.0%"],
    ]
    pytest.importorskip("matplotlib").use("agg")
    assert [tick.get_text().split()[0] for tick in scores.plot()[1].get_yticklabels()] == [
        "y",
        "y/10",
    ]


@pytest.mark.parametrize(
    ("size", "values", "message"),
    [
        (2000, torch.arange(1001), "at most 1,000 different values"),
        (100, torch.arange(1001), "at most 1,000 different values"),
        (9, torch.rand(9), "strings or integers"),
        (9, torch.ones(9, 2).long(), "strings or integers"),
        (9, ["p"] * 9, "differ from the names"),
    ],
)
def test_slice_by_refuses_what_it_cannot_name(size, values, message):
    task, zeros = BinaryTask("y", columns=["p"], slice_by="by"), torch.zeros(len(values), 1)
    with pytest.raises(ValueError, match=f"Task 'y'.*{message}"):
        scored(task, in_batches(size, out=zeros, y=zeros, by=values))


def test_a_thousand_values_are_allowed():
    task, zeros = BinaryTask("y", slice_by="by"), torch.zeros(1000)
    scores = scored(task, in_batches(100, out=zeros, y=zeros, by=torch.arange(1000)))
    assert len(scores.rows) == 1001 and "1000 slices" in str(scores)


def test_a_confusion_matrix_is_logged_but_not_printed(capsys):
    metrics = {
        "cm": classification.MulticlassConfusionMatrix(13),
        "acc": classification.MulticlassAccuracy(13),
    }
    model = passthrough(MulticlassTask("y", metrics=metrics))
    (found,) = make_trainer().test(model, as_loader({"out": torch.eye(13), "y": torch.arange(13)}))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 20 and max(map(len, lines)) < 80 and "'cm' (169 values)" in lines[-1]
    assert (
        found["test/y/cm/12/12"] == model.task_scores["test"].to_pandas().loc["y", "cm/12/12"] == 1
    )


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def validate_with_cycling(lengths, kinds, ranks=1, **options):
    rows = {name: [{"y": float(n)} for n in range(count)] for name, count in zip("abc", lengths)}
    metrics = {"mae": regression.MeanAbsoluteError()}
    tasks = [RegressionTask(name, label=f"{name}.y", metrics=metrics) for name in rows]
    model = Small(tasks, lambda model, batch: {name: 0 * batch[name]["y"] for name in rows})
    loaders = {name: loader(kind(rows[name]), 2) for name, kind in zip(rows, kinds)}
    options |= {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    trainer = make_trainer(**options)
    for _ in range(2):
        (found,) = trainer.validate(model, CombinedLoader(loaders, "max_size_cycle"), verbose=False)
        assert [model.task_scores["val"].rows[name]["labels"] for name in rows] == list(lengths)
        assert [found[f"val/{name}/mae"] for name in rows] == [(n - 1) / 2 for n in lengths]


@pytest.mark.parametrize("kinds", [[list] * 3, [Stream] * 3, [list, Stream, list]])
@pytest.mark.parametrize("lengths", [(3, 13, 7), (8, 8, 1), (4, 5, 6), (2, 2, 2)])
def test_rows_that_validation_cycles_count_once(lengths, kinds):
    validate_with_cycling(lengths, kinds)


def test_rows_that_validation_cycles_count_once_on_two_ranks():
    run_ranks(2, validate_with_cycling, (5, 17, 7), [list] * 3, 2)


def test_whole_rows_are_right_on_small_labels_and_large_logits_too():
    def by_row(metric, **fields):
        task = RowTask("y", loss=lambda o, y, m: (o - y).abs().sum(1), metrics={"m": metric})
        return scored(task, in_batches(7, **fields))

    out, label = torch.randn(2, 40, 2)
    found = by_row(regression.R2Score(), out=out * 1e-4, y=label * 1e-4).figures["y/m"]
    assert found == pytest.approx(sk.r2_score(label, out), rel=1e-5)
    found = by_row(classification.MultilabelAUROC(2), out=out + 29, y=(label > 0).long())
    assert found.figures["y/m"] == pytest.approx(sk.roc_auc_score(label > 0, out + 29))
    pearson = regression.PearsonCorrCoef(num_outputs=2)
    assert by_row(pearson, out=out / (out > 0), y=label).diverged == ["y/m"]
    label[0, 0] = NAN
    with pytest.raises(ValueError, match="NaN in a labelled row"):
        by_row(regression.MeanAbsoluteError(), out=out, y=label)


def test_a_metric_that_absent_classes_would_change_needs_the_outputs_class_count():
    task = MulticlassTask("y", metrics={"m": classification.MulticlassSpecificity(10)})
    with pytest.raises(ValueError, match="metric 'm' must accept"):
        scored(task, [{"out": torch.eye(3), "y": torch.arange(3)}])


def test_each_column_may_have_a_threshold_of_its_own():
    thresholds = torch.tensor([0.2, 0.5, 0.7])

    class ByColumn(BinaryTask):
        def predictions(self, probabilities):
            return (probabilities > thresholds).long()

    out, label = (
        torch.randn(60, 3),
        torch.rand(60, 3).round().masked_fill(torch.rand(60, 3) < 0.3, NAN),
    )
    task = ByColumn("y", columns=range(3), metrics={"f1": classification.BinaryF1Score()})
    figures = scored(task, in_batches(7, out=out, y=label)).figures
    for n, (guess, gold) in enumerate(zip((out.sigmoid() > thresholds).T, label.T)):
        assert figures[f"y/{n}/f1"] == pytest.approx(sk.f1_score(gold[gold >= 0], guess[gold >= 0]))


def test_retrieval_on_scores_of_any_sign_and_a_metric_that_gives_a_tuple():
    out, label = torch.randn(40) * 20 - 10, (torch.arange(40) % 3 == 0).long()
    metrics = {"map": retrieval.RetrievalMAP(), "pair": lambda golds, scores: (golds.sum(), 2)}
    task = RegressionTask("y", metrics=metrics, extras={"indexes": "user"})
    figures = scored(task, in_batches(7, out=out, y=label, user=label * 0)).figures
    assert figures["y/map"] == pytest.approx(sk.average_precision_score(label, out))
    assert (figures["y/pair/0"], figures["y/pair/1"]) == (14, 2)


def test_whole_numbers_beside_nan_name_slices():
    by, zeros = torch.tensor([1, NAN, 2, 1]), torch.zeros(4)
    scores = scored(BinaryTask("y", slice_by="by"), in_batches(4, out=zeros, y=zeros, by=by))
    assert {name: row["labels"] for name, row in scores.rows.items()} == {
        "y": 4,
        "y/1": 2,
        "y/2": 1,
    }


def test_a_binary_metric_on_several_classes_is_named():
    task = MulticlassTask("y", metrics={"m": classification.BinaryAUROC()})
    with pytest.raises(ValueError, match="Use a Multiclass metric"):
        scored(task, [{"out": torch.randn(9, 3), "y": torch.arange(9) % 3}])
