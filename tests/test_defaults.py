"""With nothing configured, labels keep their digits, and what would come to harm is reported."""

import argparse
import warnings
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devmove import (
    BatchTransfer,
    ExactLoss,
    MasterWeightsPrecision,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    TaskCollator,
    TransferMixin,
    apply_to_sample,
    describe_batch,
    move_to_device,
)

from .helpers import make_trainer
from .test_multitask import Small

YEARS, X = torch.arange(1990.0, 2020.0), torch.linspace(0, 1, 30)


@dataclass
class Sample:
    x: torch.Tensor
    Target: torch.Tensor


class Seeing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.seen, self.weight = [], nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight.float().square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class SeeingMixin(TransferMixin, Seeing):
    pass


def as_loader(*batches):
    return DataLoader(batches, None, collate_fn=lambda batch: batch)


def seen_by(model, data, **options):
    make_trainer(**{"precision": "bf16-true"} | options).fit(model, data)
    return model.seen[0]


def sizes(batch):
    found = []
    apply_to_sample(lambda tensor: found.append(tensor.itemsize), batch)
    return found


WAYS = {
    "function": lambda batch: move_to_device(batch, "cpu", dtype=torch.bfloat16),
    "callback": lambda batch: seen_by(Seeing(), as_loader(batch), callbacks=[BatchTransfer()]),
    "mixin": lambda batch: seen_by(SeeingMixin(), as_loader(batch)),
    "plugin": lambda batch: seen_by(
        Seeing(), as_loader(batch), precision=None, plugins=[MasterWeightsPrecision("bfloat16")]
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "batch",
    [
        (X, YEARS),
        [{"image": X}, {"boxes": YEARS}],
        *({"x": X, name: YEARS} for name in ("label", "Labels", "TARGET", "targets", "y")),
        {"x": X, "deep": [{"targets": [{"year": YEARS}]}]},
        Sample(X, YEARS),
        argparse.Namespace(x=X, y=YEARS),
    ],
)
def test_the_usual_places_of_labels_are_kept(way, batch):
    moved = WAYS[way](batch)
    assert type(moved) is type(batch) and sizes(moved) == [2, 4]


def test_each_loaders_pair_in_a_combined_batch():
    loaders = [as_loader((X, YEARS)), as_loader((X + 1, YEARS + 1))]
    assert sizes(seen_by(Seeing(), loaders, callbacks=[BatchTransfer()])) == [2, 4, 2, 4]
    alone = {"precision": None, "plugins": [MasterWeightsPrecision("bfloat16")]}
    assert sizes(seen_by(Seeing(), loaders, **alone)) == [2, 4, 2, 4]
    with pytest.warns(UserWarning, match="'year' holds whole numbers"):
        alone["plugins"] = [MasterWeightsPrecision("bfloat16")]
        seen_by(Seeing(), as_loader({"year": YEARS}), **alone)


def test_naming_any_path_or_task_ends_the_guess():
    batch, model = {"x": X, "y": X + 1, "z": X + 2}, SeeingMixin()
    assert sizes(move_to_device(batch, "cpu", dtype="bfloat16", keep_dtype=[])) == [2, 2, 2]
    assert sizes(move_to_device((X, X + 1, X + 2), "cpu", dtype="bfloat16")) == [2, 2, 2]
    callbacks = [BatchTransfer(keep_dtype=[])]
    assert sizes(seen_by(SeeingMixin(), as_loader(batch), callbacks=callbacks)) == [2, 2, 2]
    model.keep_dtype = ["z"]
    assert sizes(seen_by(model, as_loader(batch), callbacks=[BatchTransfer()])) == [2, 2, 4]
    seen = []
    model = Small([RegressionTask("z")], lambda _, batch: seen.append(batch) or batch["x"])
    make_trainer(precision="bf16-true").test(model, as_loader(batch), verbose=False)
    assert sizes(seen[0]) == [2, 2, 4]


def test_float32_narrows_float64_inputs():
    batch = {"x": X.double(), "y": YEARS.double(), "half": X.half()}
    assert sizes(move_to_device(batch, "cpu", dtype=torch.float32)) == [4, 8, 2]


class Derived(MultiTaskMixin, L.LightningModule):
    def configure_tasks(self):
        return [RegressionTask("next year")]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"next year": batch["year"] + 1}

    def forward(self, batch):
        return YEARS + 1.5


def test_a_label_made_from_a_cast_tensor_is_an_error():
    data, model = as_loader({"year": YEARS + 0.5}), Derived()
    with pytest.raises(ValueError, match=r"'next year'.*torch.bfloat16.*keep_dtype"):
        make_trainer(precision="bf16-true").test(model, data)
    model.keep_dtype = ["year"]
    (found,) = make_trainer(precision="bf16-true").test(model, data, verbose=False)
    assert found["test/loss"] == 0


class Opaque:
    def __init__(self):
        self.inner, self.circle = X, [{}]
        self.circle[0]["circle"] = self.circle


def warnings_of(action):
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", module="lightning_devmove")
        action()
    return [str(one.message) for one in said]


def test_merged_whole_numbers_and_tensors_left_behind_are_reported_once():
    def batch(step):
        harmless = {"mask": torch.tensor([0, -1e4]), "pixels": torch.arange(256.0), "y": YEARS}
        return harmless | {"t": torch.tensor([101.0 * step]), "meta": [Opaque(), Opaque()]}

    def fit_twice(callback):
        for _ in range(2):
            seen_by(Seeing(), as_loader(*map(batch, range(9))), callbacks=[callback])

    stuck, merged = warnings_of(lambda: fit_twice(BatchTransfer()))
    assert "Opaque at 'meta.0'" in stuck and ".inner" in stuck
    assert "'t' holds whole numbers, such as 303" in merged
    fit_twice(BatchTransfer(keep_on_host=["meta"], keep_dtype=["t", "y"]))


def test_describe_batch_marks_labels_merges_and_nan():
    batch = {"y": YEARS, "year": YEARS + 0, "x": torch.tensor([0.5, torch.nan])}
    lines = describe_batch(batch, dtype="bfloat16").splitlines()
    by_path = {line.split()[0]: line for line in lines}
    assert by_path["y"].endswith("dtype kept") and "MERGES whole numbers (1990)" in by_path["year"]
    assert [path for path, line in by_path.items() if "NaN" in line] == ["x"]


class Holey(MultiTaskMixin, L.LightningModule):
    def __init__(self, selects=False):
        super().__init__()
        self.heads, self.selects = nn.ModuleDict({k: nn.Linear(1, 1) for k in "ab"}), selects

    def configure_tasks(self):
        return [RegressionTask(name) for name in "ab"]

    def forward(self, batch):
        x = self.active["a"].select(batch["x"]) if self.selects else batch["x"]
        return {"a": self.heads["a"](x), "b": self.heads["b"](batch["x"].nan_to_num())}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_first_nan_loss_names_its_tasks_and_the_cause():
    values = torch.tensor([1.0, torch.nan])
    data = as_loader(*[{"x": values[:, None], "a": values, "b": torch.ones(2)}] * 4)
    (said,) = warnings_of(lambda: make_trainer(max_epochs=2).fit(Holey(), data))
    assert "tasks: 'a'. " in said and "unlabelled row" in said and ".select(" in said
    make_trainer().fit(model := Holey(selects=True), data)
    assert model.heads["a"].weight.isfinite()
    nn.init.constant_(model.heads["b"].weight, torch.nan)
    (said,) = warnings_of(lambda: make_trainer().test(model, data, verbose=False))
    assert "tasks: 'b'. " in said


@pytest.mark.parametrize("length", [2, 3, 4])
def test_select_goes_by_dimensions_and_not_by_sizes_that_agree(length):
    labels = torch.zeros(2, length, dtype=torch.long)
    labels[0], labels[1, 0] = -100, -100

    def forward(module, batch):
        active = module.active["tags"]
        assert active.select(torch.zeros(2, 3)).shape == (1, 3)
        with pytest.raises(ValueError, match="select_rows"):
            active.select(torch.zeros(2, 7, 3))
        return active.select(torch.zeros(2, length, 3))

    model = Small([MulticlassTask("tags")], forward)
    (found,) = make_trainer().test(model, as_loader({"tags": labels}), verbose=False)
    assert found["test/loss"] == pytest.approx(1.0986123)


def test_bool_labels_are_not_taken_for_a_mask():
    with pytest.raises(ValueError, match=r"'y' is bool.*numel"):
        seen_by(Seeing(), as_loader({"y": X > 0.5}), callbacks=[ExactLoss("y")], precision=None)


def test_a_mistyped_label_is_reported_though_the_collator_fills_it_in():
    tasks, rows = [RegressionTask("a"), RegressionTask("bb")], [{"a": 1.0, "b": 1.0}] * 2
    model = Small(tasks, lambda _, batch: {"a": batch["a"]})
    with pytest.warns(UserWarning, match="'bb'.*matches nothing"):
        make_trainer().test(model, DataLoader(rows, collate_fn=TaskCollator(tasks)), verbose=False)
