"""TaskCollator, against losses worked out row by row."""

import pickle
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MeanSquaredError

from lightning_devmove import (
    BinaryTask,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    TaskCollator,
    gather_losses,
)
from tests.helpers import make_trainer

NAN = float("nan")


def assert_is(found, expected, dtype):
    torch.testing.assert_close(found, torch.tensor(expected, dtype=dtype), equal_nan=True)


def labels_of(task, *values):
    return TaskCollator([task])([{"y": value} for value in values])["y"]


@pytest.mark.parametrize(
    ("task", "value", "missing", "dtype"),
    [
        (MulticlassTask("y"), 1, -100, torch.int64),
        (MulticlassTask("y", ignore_index=-1), np.int32(1), -1, torch.int32),
        (MulticlassTask("y"), np.uint8(1), -100, torch.int64),
        (MulticlassTask("y"), np.uint16(1), -100, torch.int64),
        (MulticlassTask("y", ignore_index=255), np.uint8(1), 255, torch.uint8),
        (MulticlassTask("y", ignore_index=-999), np.int8(1), -999, torch.int64),
        (MulticlassTask("y", ignore_index=None), 1, NAN, torch.float64),
        (BinaryTask("y"), True, -100, torch.int64),
        (BinaryTask("y", ignore_index=None), torch.tensor(True), NAN, torch.float32),
        (BinaryTask("y", ignore_index=NAN), 1, NAN, torch.float64),
        (BinaryTask("y"), torch.tensor(1.0), NAN, torch.float32),
        (RegressionTask("y"), 1, NAN, torch.float64),
    ],
)
def test_a_hole_gets_the_missing_value_in_a_dtype_that_holds_it(task, value, missing, dtype):
    collate = TaskCollator([task])
    batch = collate([{}, {"y": value}, {"y": None}, {"y": NAN}])
    assert_is(batch["y"], [missing, 1, missing, missing], dtype)
    assert collate([{"y": value}])["y"].dtype is dtype


def test_labels_keep_every_bit():
    assert labels_of(RegressionTask("y"), 0.1, 2**24 + 1).tolist() == [0.1, 2**24 + 1]


def test_a_label_that_no_row_has_leaves_its_task_idle():
    tasks = [RegressionTask(name) for name in "abc"]
    batch = TaskCollator(tasks)([{"a": 1.0, "b": None}, {"a": 3.0}])
    assert batch["b"] is batch["c"] is None
    assert list(gather_losses(tasks, {"a": torch.zeros(2)}, batch).losses) == ["a"]


def test_columns_come_as_lists_or_by_name():
    task = BinaryTask("y", columns=["p", "q"])
    found = labels_of(task, [1, None], {"q": False}, None, np.array([None, 1]), [])
    assert_is(found, [[1, -100], [-100, 0], [-100, -100], [-100, 1], [-100, -100]], torch.int64)
    assert_is(labels_of(task, [0.5, None]), [[0.5, NAN]], torch.float64)


@pytest.mark.parametrize("tags", [[None, 1], [NAN, 1.0]])
def test_classes_with_a_hole_are_padded_to_their_input(tags):
    rows = [{"tokens": [1, 2], "y": tags}, {"tokens": [1, 2, 3]}]
    found = TaskCollator([MulticlassTask("y")])(rows)["y"]
    assert found.nan_to_num(-100).tolist() == [[-100, 1, -100], [-100] * 3]


def test_tasks_that_share_a_label_both_see_its_holes():
    tasks = [BinaryTask("a", label="y"), RegressionTask("b", label="y")]
    batch = TaskCollator(tasks)([{"y": 1}, {}])
    counts = gather_losses(tasks, {"a": torch.zeros(2), "b": torch.zeros(2)}, batch).counts
    assert dict(counts) == {"a": 1, "b": 1}


Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: object
    y: object


@pytest.mark.parametrize(
    ("make", "path", "read"),
    [
        (lambda y: (0.5, y), "1", lambda batch: batch[1]),
        (lambda y: [0.5, y and {"s": y}], "1.s", lambda batch: batch[1]["s"]),
        (lambda y: {"a.b": {3: y}} if y else {}, ("a.b", 3), lambda batch: batch["a.b"][3]),
        (lambda y: {"t": [7, y]}, "t.1", lambda batch: batch["t"][1]),
        (lambda y: Pair(0.5, y), "y", lambda batch: batch.y),
        (lambda y: Pair(0.5, y), "1", lambda batch: batch.y),
        (lambda y: Frozen(0.5, y), "y", lambda batch: batch.y),
        (lambda y: UserDict(y=y), "y", lambda batch: batch.data["y"]),
    ],
)
def test_labels_are_found_by_path_and_rows_keep_their_type(make, path, read):
    rows = [make(None), make(2)]
    batch = TaskCollator([MulticlassTask("task", label=path)])(rows)
    assert type(batch) is type(rows[0])
    assert read(batch).tolist() == [-100, 2]
    assert rows == [make(None), make(2)]


def test_dense_rows_collate_as_by_default():
    rows = [
        {"x": torch.randn(2, 3), "deep": {"a": np.ones(2)[::-1].copy(), "id": n}, "text": str(n)}
        for n in range(3)
    ]
    batch, expected = TaskCollator([BinaryTask("y")])(rows), default_collate(rows)
    assert batch.pop("text") == expected.pop("text")
    torch.testing.assert_close(batch, expected)


def test_strings_and_objects_stay_lists():
    rows = [
        defaultdict(list, words=["a", "b"], note="hi", boxes=[{"k": 1}]),
        defaultdict(list, words=["c"], boxes=[]),
    ]
    assert TaskCollator([BinaryTask("y")])(rows) == {
        "words": [["a", "b"], ["c"]],
        "note": ["hi", None],
        "boxes": [[{"k": 1}], []],
    }


def test_a_mask_comes_from_lengths_and_not_from_values():
    rows = [{"ids": [0, 1, 1], "wave": torch.zeros(1, 2)}, {"ids": [], "wave": torch.ones(2, 2)}]
    batch = TaskCollator([BinaryTask("y")], pad={"ids": 1, "wave": 0})(rows)
    assert_is(batch["ids"], [[0, 1, 1], [1, 1, 1]], torch.int64)
    assert_is(batch["ids_mask"], [[1, 1, 1], [0, 0, 0]], torch.bool)
    assert_is(batch["wave"], [[[0, 0], [0, 0]], [[1, 1], [1, 1]]], torch.float32)
    assert_is(batch["wave_mask"], [[1, 0], [1, 1]], torch.bool)


def test_tokens_and_named_inputs_have_a_mask_when_no_row_is_padded():
    row = {"ids": [4], "wave": [0.5], "flat": [0.5]}
    batch = TaskCollator([BinaryTask("y")], pad={"wave": 0})([row])
    assert batch.keys() - row.keys() == {"ids_mask", "wave_mask"}


def test_a_tokenizers_rows_gain_no_key():
    from transformers import BertConfig, BertForTokenClassification

    def row(length):
        ids = dict.fromkeys(("input_ids", "token_type_ids", "attention_mask"), [1] * length)
        return ids | {"labels": [0] * length}

    collate = TaskCollator(MulticlassTask("labels"), pad={"input_ids": 2})
    config = BertConfig(vocab_size=3, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    for rows in ([row(2), row(3)], [row(2), row(2)]):
        assert (batch := collate(rows)).keys() == rows[0].keys()
        assert BertForTokenClassification(config)(**batch).loss.isfinite()
    unlabelled = [
        {"input_ids": [1] * n, "attention_mask": [1] * n, "tf": [0.5] * n} for n in (1, 2)
    ]
    assert (batch := collate(unlabelled)).keys() == unlabelled[0].keys()
    assert batch["input_ids"].tolist() == [[1, 2], [1, 1]]
    without_task = TaskCollator(BinaryTask("other"), pad={"attention_mask": 0})
    assert without_task([row(1), row(2)])["labels"].tolist() == [[0, -100], [0, 0]]
    assert "input_ids_mask" in without_task([{"input_ids": [1]}])


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2), st.booleans()), min_size=1))
def test_labelled_batches_have_the_same_keys_whatever_their_rows(draws):
    def row(length, wave, is_rare):
        optional = {"wave": [0.5] * wave} if wave else {}
        optional |= {"rare": 1.0, "w": 2.0} if is_rare else {}
        return {"ids": [1] * length, "x": [0.5] * length, "y": 0.0, **optional}

    tasks = [RegressionTask("y"), RegressionTask("rare", sample_weight="w")]
    batch = TaskCollator(tasks, pad={"wave": 0})([row(*draw) for draw in draws])
    assert batch.keys() == {"ids", "ids_mask", "x", "y", "wave", "wave_mask", "rare", "w"}


def test_rows_may_lack_a_named_input():
    batch = TaskCollator([BinaryTask("y")], pad={"age": -1})([{"age": 30}, {}])
    assert (batch["age"].tolist(), batch["age_mask"].tolist()) == ([30, -1], [True, False])


def test_a_tuples_padded_input_carries_its_mask():
    collate = TaskCollator([MulticlassTask("y", label=1)], pad={0: 9})
    (values, mask), labels = collate([([1, 2], None), ([3], [0])])
    assert (values.tolist(), mask.tolist()) == ([[1, 2], [3, 9]], [[True, True], [True, False]])
    assert labels.tolist() == [[-100, -100], [0, -100]]


ROWS = st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=4)


@settings(max_examples=80)
@given(ROWS, st.booleans(), st.sampled_from([-1, 1]), st.sampled_from([None, "row", "label"]))
def test_ragged_labels_give_the_loss_of_the_rows_one_by_one(shapes, soft, class_dim, weighing):
    torch.manual_seed(0)
    shapes = [*shapes, (2, True)]
    logits = torch.randn(len(shapes), max(length for length, _ in shapes), 3, dtype=torch.float64)
    rows, total, count = [], 0, 0
    for (length, has_label), row_logits in zip(shapes, logits):
        rows.append(row := {"tokens": [5] * length})
        if has_label:
            label = torch.randn(length, 3).double().softmax(-1)
            label = label if soft else label.argmax(-1)
            row["y"] = label.T if soft and class_dim == 1 else label
            row["w"] = torch.rand(length if weighing == "label" else ()).double() + 0.5
            weights = row["w"].expand(length) if weighing else torch.ones(length)
            total += (cross_entropy(row_logits[:length], label, reduction="none") * weights).sum()
            count += weights.sum()
            if not weighing:
                del row["w"]
    tasks = [MulticlassTask("y", class_dim=class_dim, sample_weight=weighing and "w")]
    output = logits.transpose(1, 2) if class_dim == 1 else logits
    found = gather_losses(tasks, {"y": output}, TaskCollator(tasks)(rows)).loss
    torch.testing.assert_close(found, total / count)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (MulticlassTask("y"), {}),
        (BinaryTask("y", columns=["p", "q"]), {}),
        (RegressionTask("y"), {"align": {"y": None}}),
    ],
)
def test_classes_and_columns_are_not_mistaken_for_positions(task, options):
    rows = [{"tokens": [1, 2], "y": [0.25, 0.75]}, {"tokens": [1, 2, 3]}]
    assert_is(TaskCollator([task], **options)(rows)["y"], [[0.25, 0.75], [NAN, NAN]], torch.float64)


def test_images_and_their_label_maps_are_padded_together():
    rows = [
        {"image": torch.ones(3, 1, 2), "y": torch.ones(1, 2, dtype=torch.uint8)},
        {"image": torch.ones(3, 2, 1)},
    ]
    task = MulticlassTask("y", class_dim=1, ignore_index=255)
    batch = TaskCollator([task], pad_dims={"image": (1, 2)})(rows)
    assert_is(batch["image_mask"], [[[1, 1], [0, 0]], [[1, 0], [1, 0]]], torch.bool)
    assert torch.equal(batch["image"], batch["image_mask"][:, None].expand(2, 3, 2, 2).float())
    assert_is(batch["y"], [[[1, 1], [255, 255]], [[255, 255], [255, 255]]], torch.uint8)


TWO_INPUTS = [{"a": [1], "b": [1], "y": [0]}, {"a": [1, 2], "b": [1, 2, 3]}]


def test_align_names_the_input_of_a_label():
    assert TaskCollator([MulticlassTask("y")], align={"y": "b"})(TWO_INPUTS)["y"].shape == (2, 3)


@pytest.mark.parametrize(
    ("task", "options", "rows", "message"),
    [
        ({}, {}, [], "at least one row"),
        ({}, {}, [{"y": "cat"}], "Task 'y'.*Found 'cat'"),
        ({}, {}, [{"y": 1}, {"y": [0.5, 0.5]}], r"Task 'y'.*\[\] and \[2\]"),
        ({}, {}, [{"x": 1.0}, {}], "Input 'x'.*row 1"),
        ({}, {}, [{"x": [[1], [1, 2]]}], "Input 'x'"),
        ({}, {}, [{"x": {"a": 1}}, {"x": 2}], "at 'x'.*int in row 1"),
        ({}, {"pad": {"x": 0}}, [{"x": torch.ones(1, 2)}, {"x": torch.ones(1, 3)}], "pad_dims"),
        ({}, {}, TWO_INPUTS, "'a' and 'b'.*align="),
        ({}, {"align": {"y": "a"}}, [{"a": [1, 2], "y": [0]}], r"\[1\] labels for \[2\].*row 0"),
        ({}, {"align": {"y": "aa"}}, [{"a": [1], "y": [0]}], "'aa'.*Nearest paths: 'a'"),
        ({}, {"pad": {"y": 0}}, [], "Found the label 'y'"),
        ({}, {"pad": {"x": -1}}, [{"x": np.ones(1, np.uint8)}], "'x'.*uint8. Found -1"),
        ({}, {"pad_dims": {"x": [1]}}, [{"x": [1]}], "'x'.*pad_dims"),
        ({"label": 1}, {}, [([1], 0), ([1, 2], 0)], "Input '0'.*pad="),
        ({"label": 1}, {}, [(1, 0), (1,)], "tuple of 1 in row 1"),
        ({"label": "a.y"}, {}, [{"a": object()}], "at 'a'.*object"),
        ({"columns": ["p", "q"]}, {}, [{"y": [0, 1]}, {"y": [0]}], r"2 columns.*\[1\] in row 1"),
        ({"columns": ["p", "q"]}, {}, [{"y": {"r": 0}}], r"Found \['r'\]"),
        ({"sample_weight": "w"}, {}, [{"y": 1, "w": 2}, {"y": 0}], "'w'.*None in row 1"),
        ({"sample_weight": "w"}, {}, [{"y": [1, 1, 1], "w": [2, 2]}], r"'w'.*\[2\] in row 0"),
    ],
)
def test_bad_rows_are_refused(task, options, rows, message):
    with pytest.raises(ValueError, match=message):
        TaskCollator([MulticlassTask("y", **task)], **options)(rows)


def test_a_row_that_holds_itself_is_refused():
    row = {}
    row["again"] = row
    with pytest.raises(ValueError, match="at most 100 deep"):
        TaskCollator([BinaryTask("y")])([row])


class Counter(MultiTaskMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.zeros(()))

    def configure_tasks(self):
        metrics = {"mse": MeanSquaredError()}
        return [RegressionTask("y", loss=lambda a, b: (a - b) ** 2, metrics=metrics)]

    def forward(self, batch):
        return self.scale * batch["ids_mask"].sum(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_it_pickles_and_trains_from_a_spawned_worker():
    model = Counter()
    collate = pickle.loads(pickle.dumps(TaskCollator(model.configure_tasks())))
    rows = [{"ids": [0], "y": 1}, {"ids": [0, 0, 0]}, {"ids": [0, 0], "y": 3}]
    workers = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    make_trainer().fit(model, DataLoader(rows, 3, collate_fn=collate, **workers))
    assert model.scale.item() == 2 * (1 * 1 + 2 * 3) / 2
