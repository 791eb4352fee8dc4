"""Logged figures equal scikit-learn's on the whole data set, on one process or many."""

import math
import os
import pickle
import warnings

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from scipy.stats import pearsonr
from sklearn import metrics as sk
from torch.utils.data import default_collate
from torchmetrics import MetricCollection, classification, regression, wrappers

from lightning_devmove import BinaryTask, MulticlassTask, RegressionTask
from lightning_devmove.scores import scoreboard

from .helpers import make_trainer
from .models import (
    ASSAYS,
    Body,
    Net,
    chunks,
    loader,
    make_rows,
    plain_loss,
    plain_losses,
    train_plainly,
)
from .processes import run_ranks
from .test_exact_gradient import ONE_SIDED, reversed_collate
from .test_multitask import Small, as_loader

ROWS = make_rows(43)
ignores_undefined = pytest.mark.filterwarnings("ignore:Undefined")


def mean(values):
    values = [value for value in values if not math.isnan(value)]
    return sum(values) / len(values) if values else math.nan


@torch.no_grad()
def expected_figures(rows, prefix):
    batch = default_collate(rows)
    outputs = Body()(batch["x"])

    def score(metric, gold, predicted, needs=1):
        known = (gold == gold) & (gold != -100)
        return (
            metric(gold[known], predicted[known])
            if len(gold[known].unique()) >= needs
            else math.nan
        )

    losses = plain_losses(outputs, batch)
    names = [*(f"tox/{a}" for a in ASSAYS), "family", "logp", "tags", "rare"]
    figures = {f"{name}/loss": float(losses.get(name, math.nan)) for name in names}
    figures["loss"] = float(plain_loss(outputs, batch))
    for column, name in enumerate(ASSAYS):
        pair = batch["y"][:, column], outputs["tox"][:, column]
        figures[f"tox/{name}/auroc"] = score(sk.roc_auc_score, *pair, needs=2)
    for key in ("loss", "auroc"):
        figures[f"tox/{key}"] = mean(figures[f"tox/{name}/{key}"] for name in ASSAYS)
    for name in ("family", "tags"):
        figures[f"{name}/acc"] = score(sk.accuracy_score, batch[name], outputs[name].argmax(-1))
    pair = batch["logp"], outputs["logp"][:, 0]
    figures["mse"] = figures["logp/mse"] = score(sk.mean_squared_error, *pair)
    figures["r"] = figures["logp/r"] = score(lambda *p: pearsonr(*p)[0], *pair, needs=2)
    figures["auroc"], figures["acc"] = (
        figures["tox/auroc"],
        mean([figures["family/acc"], figures["tags/acc"]]),
    )
    return {f"{prefix}/{key}": value for key, value in figures.items()}


def close_to(figures):
    return pytest.approx(figures, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("batch_size", [1, 5, 100])
@pytest.mark.parametrize("memory_cap", [0, 1 << 30])
def test_scores_do_not_depend_on_batching(batch_size, memory_cap, monkeypatch):
    monkeypatch.setattr(scoreboard, "MOST_PENDING_BYTES", memory_cap)
    trainer, model = make_trainer(), Net(skips_idle=True, with_metrics=True)
    for run, prefix in ((trainer.validate, "val"), (trainer.test, "test")):
        assert run(model, loader(ROWS, batch_size)) == [close_to(expected_figures(ROWS, prefix))]


def test_a_training_epoch_is_scored_too():
    model, trainer = Net(with_metrics=True), make_trainer(max_epochs=2, accumulate_grad_batches=2)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0)
    trainer.fit(model, loader(ROWS, 5))
    found = {key: value.item() for key, value in trainer.callback_metrics.items()}
    assert found == close_to(expected_figures(ROWS, "train"))


@ignores_undefined
@pytest.mark.parametrize("names", [["0", "1"], ["near", "far"]])
def test_several_loaders_are_pooled_and_scored_apart(names):
    loaders = [loader(ROWS[:30], 4), loader(ROWS[30:], 4)]
    loaders = loaders if names[0] == "0" else dict(zip(names, loaders))
    expected = expected_figures(ROWS, "val") | expected_figures(ROWS[:30], f"val/{names[0]}")
    expected |= expected_figures(ROWS[30:], f"val/{names[1]}")
    assert make_trainer().validate(Net(with_metrics=True), loaders)[0] == close_to(expected)


def test_loggers_checkpoints_and_early_stopping_get_the_figures():
    checkpoint = ModelCheckpoint(monitor="val/tox/a/auroc", mode="max")
    stopping = EarlyStopping("val/loss", min_delta=100, patience=2)
    trainer = make_trainer(
        callbacks=[checkpoint, stopping],
        enable_checkpointing=True,
        enable_progress_bar=True,
        logger=CSVLogger("."),
        log_every_n_steps=1,
        accumulate_grad_batches=2,
        num_sanity_val_steps=1,
        max_epochs=9,
    )
    trainer.fit(Net(with_metrics=True), loader(ROWS, 8), loader(ROWS, 8))
    log = pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv")
    assert trainer.current_epoch == 3 and log["val/loss"].count() == 3
    assert checkpoint.best_model_score.item() == pytest.approx(log["val/tox/a/auroc"].max())
    assert log["train/loss"].dropna().tolist() == pytest.approx(
        train_plainly(chunks(ROWS, 16) * 3)[1]
    )
    assert log.dropna(subset="train/loss_epoch")["step"].tolist() == [2, 5, 8]
    assert {"train/loss", "val/loss", "val/auroc"} <= trainer.progress_bar_metrics.keys()


def passthrough(*tasks):
    return Small(tasks, lambda model, batch: batch["out"] + 0 * model.head.bias.sum())


def test_an_undefined_metric_is_nan_is_left_out_and_is_reported_once():
    metrics = {"auroc": classification.BinaryAUROC(), "ap": classification.BinaryAveragePrecision()}
    task = BinaryTask("y", columns=["fine", "one class", "none"], metrics=metrics)
    batch = {
        "out": torch.tensor([[1.0] * 3, [0.0] * 3]),
        "y": torch.tensor([[1, 0, -100], [0, 0, -100]]),
    }
    model, trainer = passthrough(task), make_trainer(max_epochs=3, num_sanity_val_steps=1)
    model.train_metrics = False
    with pytest.warns(UserWarning, match="val/y/one class/auroc, val/y/none/auroc") as caught:
        trainer.fit(model, as_loader(batch), as_loader(batch))
    assert sum("Undefined" in str(warning.message) for warning in caught) == 1
    for key in ("auroc", "ap"):
        found = [
            trainer.callback_metrics[f"val/y/{c}{key}"].item() for c in ("", "one class/", "none/")
        ]
        assert found == close_to([1, math.nan, math.nan])


@ignores_undefined
def test_multiclass_auroc_with_an_absent_class_and_r2_of_one_label_are_undefined():
    tasks = [
        MulticlassTask("y", metrics={"auroc": classification.MulticlassAUROC(3)}),
        RegressionTask("z", metrics={"r2": regression.R2Score()}),
    ]
    model = Small(tasks, lambda model, batch: {"y": torch.eye(3), "z": torch.zeros(3)})
    batch = {"y": torch.tensor([0, 2, 2]), "z": torch.tensor([1, torch.nan, torch.nan])}
    (found,) = make_trainer().test(model, as_loader(batch))
    assert math.isnan(found["test/auroc"]) and math.isnan(found["test/r2"])


def test_metrics_keep_full_precision_in_a_bfloat16_model():
    metrics = MetricCollection({"mse": regression.MeanSquaredError(), "r2": regression.R2Score()})
    model = Small([RegressionTask("y", metrics=metrics)], lambda m, batch: batch["out"])
    model.metrics = metrics
    out, gold = torch.full((3000,), 1024.0), 1024 + torch.randn(3000)
    data = as_loader(*({"out": o, "y": g} for o, g in zip(out.split(10), gold.split(10))))
    (found,) = make_trainer(precision="bf16-true").test(model, data)
    assert found["test/mse"] == pytest.approx(sk.mean_squared_error(gold.double(), out))
    assert found["test/r2"] == pytest.approx(sk.r2_score(gold.double(), out), abs=1e-6)


def test_metrics_with_several_values():
    metrics = {
        "f1": classification.MulticlassF1Score(3, average=None),
        "roc": classification.MulticlassROC(3),
    }
    model, batch = (
        passthrough(MulticlassTask("y", metrics=metrics)),
        {"out": torch.randn(30, 3), "y": torch.arange(30) % 3},
    )
    (found,) = make_trainer().test(model, as_loader(batch))
    expected = sk.f1_score(batch["y"], batch["out"].argmax(1), average=None)
    assert [found[f"test/y/f1/{c}"] for c in range(3)] == close_to(expected)
    assert len(model.task_scores["test"].unlogged["y/roc"]) == 3


def test_alike_heads_are_each_scored_on_their_own_classes():
    widths = {"p": 2, "q": 5, "r": 3}
    tasks = [
        MulticlassTask(n, metrics={"auroc": classification.MulticlassAUROC(w)})
        for n, w in widths.items()
    ]
    batch = {
        name: (torch.arange(40) % width).masked_fill(torch.rand(40) < 0.2, -100)
        for name, width in widths.items()
    }
    outputs = {name: torch.randn(40, width) for name, width in widths.items()}
    (found,) = make_trainer().test(Small(tasks, lambda *_: outputs), as_loader(batch))
    for name in "qr":
        known = batch[name] >= 0
        expected = sk.roc_auc_score(
            batch[name][known], outputs[name][known].softmax(1), multi_class="ovr"
        )
        assert found[f"test/{name}/auroc"] == pytest.approx(expected)


def test_a_metric_that_does_not_suit_its_task_is_named():
    task = MulticlassTask("y", metrics={"acc": classification.MulticlassAccuracy(2)})
    with pytest.raises(ValueError, match=r"Task 'y': metric 'acc'.*\[2, 3\]"):
        make_trainer().test(
            passthrough(task), as_loader({"out": torch.ones(2, 3), "y": torch.tensor([0, 1])})
        )


def test_many_tasks_print_a_summary_and_plot(capsys):
    task = BinaryTask("y", columns=range(617), metrics={"acc": classification.BinaryAccuracy()})
    model = passthrough(task)
    (found,) = make_trainer().test(
        model, as_loader({"out": torch.randn(9, 617), "y": torch.rand(9, 617).round()})
    )
    printed = capsys.readouterr().out
    assert "617 tasks" in printed and "test/acc" in printed and len(printed.splitlines()) < 25
    scores = model.task_scores["test"]
    assert scores.to_pandas().loc["y/616", "acc"] == pytest.approx(found["test/y/616/acc"])
    pytest.importorskip("matplotlib").use("agg")
    assert len(scores.plot()[1].collections[0].get_offsets()) == 617


# Several processes.

CASES = [
    {"rows": ROWS, "batch": 4},
    {"rows": ROWS, "batch": 7},  # the repeated row is alone in its batch
    {"rows": ROWS, "batch": 4, "loader": {"collate_fn": reversed_collate}},
    {"rows": ROWS, "batch": 4, "loader": {"shuffle": True}},
    {"rows": ONE_SIDED, "batch": 4},
    {"rows": ROWS[1:2], "batch": 4},
    {"rows": ROWS, "batch": 4, "all on rank 0": True},
]


def score_on_ranks(ranks):
    calls, results = [], []
    for name in ("all_reduce", "gather_object", "broadcast_object_list", "all_gather"):
        original = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *a, f=original, **k: calls.append(1) or f(*a, **k))
    for case in CASES:
        model, rows = Net(skips_idle=True, with_metrics=True), case["rows"]
        is_lopsided = "all on rank 0" in case
        model.allow_zero_length_dataloader_with_multiple_devices = is_lopsided
        rows = [] if is_lopsided and os.environ["LOCAL_RANK"] != "0" else rows
        trainer = make_trainer(
            strategy="ddp", devices=ranks, use_distributed_sampler=not is_lopsided
        )
        calls.clear()
        trainer.test(model, loader(rows, case["batch"], **case.get("loader", {})), verbose=False)
        results.append(({k: v.item() for k, v in trainer.callback_metrics.items()}, len(calls)))
    return results


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_has_the_whole_data_sets_scores(ranks):
    for results in run_ranks(ranks, score_on_ranks, ranks):
        for case, (figures, collective_calls) in zip(CASES, results, strict=True):
            assert figures == close_to(expected_figures(case["rows"], "test")), case | {
                "rows": None
            }
            assert collective_calls <= 10  # however many tasks and batches


def fit_and_validate():
    model = Net(with_metrics=True)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0)
    trainer = make_trainer(strategy="ddp", devices=2, max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(model, loader(ROWS, 4), {"a": loader(ROWS[:21], 4), "b": loader(ROWS[21:], 4)})
    return {key: value.item() for key, value in trainer.callback_metrics.items()}


def test_training_and_validation_scores_in_a_distributed_fit():
    expected = expected_figures(ROWS, "train") | expected_figures(ROWS, "val")
    expected |= expected_figures(ROWS[:21], "val/a") | expected_figures(ROWS[21:], "val/b")
    assert run_ranks(2, fit_and_validate) == [close_to(expected)] * 2


def score_wrappers(ranks):
    f1 = wrappers.ClasswiseWrapper(classification.MulticlassF1Score(3, average=None))
    best = wrappers.MinMaxMetric(classification.MulticlassAccuracy(3, average="micro"))
    task = MulticlassTask("y", columns=["p", "q"], metrics={"f1": f1, "coverage": best})
    gold = torch.arange(12) % 3
    rows = [{"y": torch.stack([label, label])} for label in gold]

    def forward(model, batch):  # column p is right in the first epoch only, and q always
        guess = (batch["y"] + torch.tensor([model.current_epoch, 0])) % 3
        return torch.eye(3)[guess] + 0 * model.head(torch.ones(4)).sum()

    trainer = make_trainer(max_epochs=2, **({"strategy": "ddp", "devices": 2} if ranks > 1 else {}))
    trainer.fit(Small([task], forward), loader(rows, 4), loader(rows, 4))
    keys = "f1/multiclassf1score_1", "coverage/raw", "coverage/max"
    return [trainer.callback_metrics[f"val/y/{c}/{key}"].item() for c in "pq" for key in keys]


@pytest.mark.parametrize("ranks", [1, 2])
def test_wrapped_metrics_keep_columns_apart_and_may_span_epochs(ranks):
    assert run_ranks(ranks, score_wrappers, ranks) == [[0, 0, 1, 1, 1, 1]] * ranks


def score_a_head_that_diverges(ranks, bad_value):
    metrics = {"mae": regression.MeanAbsoluteError(), "r": regression.PearsonCorrCoef()}
    tasks = [
        RegressionTask("y", columns=["fine", "broken", "hole"], metrics=metrics),
        RegressionTask("z", metrics=metrics),
        BinaryTask("flag", metrics={"acc": classification.BinaryAccuracy()}),
    ]
    rows = [{"y": torch.full((3,), n / 2), "z": n / 2, "flag": 0, "n": n} for n in range(6)]
    rows[3]["y"][2] = torch.nan

    def forward(model, batch):
        output = batch["y"].nan_to_num() + 1
        output[batch["n"] == 3, 1:] = bad_value
        return {"y": output, "z": batch["z"] + 1, "flag": batch["z"] * torch.nan}

    model = Small(tasks, forward)
    trainer = make_trainer(**({"strategy": "ddp", "devices": ranks} if ranks > 1 else {}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (found,) = trainer.validate(model, loader(rows, 2), verbose=False)
    return found, model.task_scores["val"].undefined, " ".join(str(w.message) for w in caught)


@pytest.mark.parametrize(("ranks", "bad_value"), [(1, math.nan), (1, math.inf), (2, math.nan)])
def test_an_output_that_is_not_finite_spoils_its_metric_and_the_means(ranks, bad_value):
    found, undefined, said = run_ranks(ranks, score_a_head_that_diverges, ranks, bad_value)[0]
    assert [found[f"val/{key}/mae"] for key in ("y/fine", "y/hole", "z")] == close_to([1, 1, 1])
    assert not any(math.isfinite(found[f"val/{key}"]) for key in ("y/broken/mae", "y/mae", "mae"))
    assert all(math.isnan(found[f"val/{key}"]) for key in ("y/r", "r", "flag/acc", "acc"))
    assert undefined == [] and "Undefined" not in said
    assert "not finite at labelled positions" in said and "val/y/broken/r" in said


@pytest.mark.filterwarnings("ignore:The model's outputs were not finite")
@pytest.mark.parametrize("key", ["val/acc", "val/y/f1/0"])
@pytest.mark.filterwarnings("ignore:The loss is NaN")
def test_a_checkpoint_does_not_keep_an_epoch_that_diverged(key):
    def forward(model, batch):
        spoil = torch.nan if model.current_epoch and not model.training else 0
        return torch.eye(3)[[0, 0, 0]] + 0 * model.head.bias + spoil

    metrics = {
        "acc": classification.MulticlassAccuracy(3),
        "f1": classification.MulticlassF1Score(3, average=None),
    }
    checkpoint, data = ModelCheckpoint(monitor=key, mode="max"), as_loader({"y": torch.arange(3)})
    trainer = make_trainer(callbacks=[checkpoint], enable_checkpointing=True, max_epochs=2)
    trainer.fit(Small([MulticlassTask("y", metrics=metrics)], forward), data, data)
    assert "epoch=0" in checkpoint.best_model_path and trainer.callback_metrics[key].isnan()


def bytes_gathered_for_auroc():
    sizes, gather = [], torch.distributed.gather_object
    torch.distributed.gather_object = lambda value, *args, **kwargs: (
        sizes.append(len(pickle.dumps(value))),
        gather(value, *args, **kwargs),
    )
    for width in (20, 200):
        task = BinaryTask(
            "y", columns=range(width), metrics={"auroc": classification.BinaryAUROC()}
        )
        rows = [
            {"out": torch.rand(width), "y": torch.full((width,), n // 2 % 2)} for n in range(200)
        ]
        make_trainer(strategy="ddp", devices=2).test(
            passthrough(task), loader(rows, 50), verbose=False
        )
    return sizes


def test_what_ranks_send_grows_with_the_columns_and_not_their_square():
    narrow, wide = run_ranks(2, bytes_gathered_for_auroc)[0]
    assert wide < 11 * narrow
