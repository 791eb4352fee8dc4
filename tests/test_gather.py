from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import default_collate

from benchmarks.tasks import OursFullLogits, PlainTokens, epoch, peak_bytes
from lightning_devmove import BinaryTask, MulticlassTask, RegressionTask, Task, gather_losses

from .models import Body, Net, make_rows, plain_loss, plain_losses

NAN = torch.nan
seeds = st.integers(0, 10_000)


def assert_same_loss_and_gradients(found, expected, inputs):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=found.dtype))
    if torch.is_tensor(expected):
        options = {"allow_unused": True, "retain_graph": True}
        gradients = [torch.autograd.grad(loss, inputs, **options) for loss in (found, expected)]
        torch.testing.assert_close(*gradients)


def logits(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@given(st.integers(1, 24), seeds)
def test_every_kind_of_task_equals_a_plain_loop(rows, seed):
    batch, body = default_collate(make_rows(rows, seed)), Body()
    outputs = body(batch["x"])
    gathered = gather_losses(Net().configure_tasks(), outputs, batch)
    assert_same_loss_and_gradients(gathered.loss, plain_loss(outputs, batch), [*body.parameters()])
    torch.testing.assert_close(gathered.losses, plain_losses(outputs, batch))


@given(
    st.lists(
        st.tuples(st.sampled_from("brm"), st.integers(2, 6), st.floats(0, 1)),
        min_size=1,
        max_size=12,
    ),
    st.integers(1, 9),
    seeds,
)
def test_many_separate_heads_equal_a_plain_loop_whatever_unlabelled_outputs_hold(specs, rows, seed):
    torch.manual_seed(seed)
    tasks, outputs, batch, expected, inputs = [], {}, {}, 0, []
    for number, (kind, classes, missing) in enumerate(specs):
        name, known = f"task.{number}", torch.rand(rows) >= missing
        output = logits(rows, classes) if kind == "m" else logits(rows)
        label = torch.randint(classes if kind == "m" else 2, (rows,)).to(
            torch.long if kind == "m" else torch.double
        )
        make, loss = {
            "b": (BinaryTask, F.binary_cross_entropy_with_logits),
            "r": (RegressionTask, F.mse_loss),
            "m": (MulticlassTask, F.cross_entropy),
        }[kind]
        if known.any():
            expected = expected + (number + 1) * loss(output[known], label[known])
        tasks.append(make(name, weight=number + 1))
        batch[name] = label.masked_fill(~known, -100 if kind == "m" else NAN)
        outputs[name] = output.clone()
        outputs[name][~known] = NAN if number % 2 else torch.inf
        inputs.append(output)
    assert_same_loss_and_gradients(gather_losses(tasks, outputs, batch).loss, expected, inputs)


@given(st.sampled_from([-1, 1]), st.booleans(), st.booleans(), st.sampled_from([0.0, 0.2]), seeds)
def test_multiclass_options_mean_what_they_do_in_torch(class_dim, soft, weighted, smoothing, seed):
    torch.manual_seed(seed)
    output, weight = logits(3, 4, 5), torch.rand(4).double() + 0.1 if weighted else None
    label = torch.rand(3, 4, 5).double().softmax(1) if soft else torch.randint(4, (3, 5))
    if not soft:
        label[0, :3] = -100
    expected = F.cross_entropy(output, label, weight, label_smoothing=smoothing)
    task = MulticlassTask("y", class_weight=weight, label_smoothing=smoothing, class_dim=class_dim)
    label = label.movedim(1, class_dim) if soft else label
    found = gather_losses([task], output.movedim(1, class_dim), {"y": label}).loss
    assert_same_loss_and_gradients(found, expected, [output])


@pytest.mark.parametrize(
    ("label", "shape"),
    [
        ([[0.0, 1.0], [1.0, 0.0]], (2, 2)),  # one-hot
        ([[0.0, 1.0], [1.0, 0.0]], (2, 2, 3)),  # the same numbers as two tokens' classes
        ([[1.0, 1.0], [0.0, 0.0]], (2, 2)),  # soft, but not normalised
    ],
)
def test_the_output_decides_whether_float_labels_are_soft(label, shape):
    output, label = logits(*shape), torch.tensor(label).double()
    target = label if len(shape) == 2 else label.long().flatten()
    expected = F.cross_entropy(output.flatten(0, -2), target)
    torch.testing.assert_close(
        gather_losses([MulticlassTask("y")], output, {"y": label}).loss, expected
    )


def test_a_soft_label_is_missing_as_a_whole():
    output, label = logits(2, 2), torch.tensor([[0.3, 0.7], [NAN, NAN]]).double()
    gathered = gather_losses([MulticlassTask("y")], output, {"y": label})
    torch.testing.assert_close(gathered.loss, F.cross_entropy(output[:1], label[:1]))


@pytest.mark.parametrize("pos_weight", [3.0, [1.0, 2.0, 5.0]])
@pytest.mark.parametrize("columns", [None, list("abc")])
def test_pos_weight_means_what_it_does_in_torch(pos_weight, columns):
    output, label = logits(4, 3), torch.rand(4, 3).round().double()
    losses = F.binary_cross_entropy_with_logits(
        output, label, pos_weight=torch.tensor(pos_weight), reduction="none"
    )[1:]
    label[0] = NAN
    task = BinaryTask("y", pos_weight=pos_weight, columns=columns)
    expected = losses.mean(0).sum() if columns else losses.mean()
    torch.testing.assert_close(gather_losses([task], output, {"y": label}).loss, expected)


@given(st.sampled_from(["labels", "rows"]), st.sampled_from([None, (4,), (4, 3, 2)]), seeds)
def test_columns_are_exactly_one_task_each(average_over, weight_shape, seed):
    torch.manual_seed(seed)
    output, label = logits(4, 3, 2), torch.rand(4, 3, 2).masked_fill(torch.rand(4, 3, 2) < 0.6, NAN)
    weights = torch.rand(weight_shape or 1) + 0.1
    options = {"average_over": average_over, "sample_weight": weight_shape and "w"}
    task = RegressionTask("y", columns=["p", "q"], weight=[2, 3], **options)
    together = gather_losses([task], output, {"y": label, "w": weights})
    for column, name in enumerate(task.names):
        batch = {
            name: label[..., column],
            "w": weights[..., column] if weights.ndim > 1 else weights,
        }
        alone = gather_losses([RegressionTask(name, **options)], output[..., column], batch)
        for field in ("losses", "counts", "uids", "probs", "golds"):
            found, expected = getattr(together, field).get(name), getattr(alone, field).get(name)
            torch.testing.assert_close(found, expected, equal_nan=True)
    expected = sum(together.losses.get(name, 0) * w for name, w in zip(task.names, [2, 3]))
    assert together.loss.item() == pytest.approx(torch.as_tensor(expected).item())


def test_only_active_rows_and_labelled_tasks_are_gathered():
    tasks = [
        MulticlassTask("tags"),
        BinaryTask("flag"),
        RegressionTask("idle"),
        BinaryTask("absent"),
    ]
    outputs = {"tags": logits(3, 2, 4), "flag": logits(3, 1)}
    batch = {
        "tags": torch.tensor([[-100, -100], [1, -100], [3, 0]]),
        "flag": torch.tensor([1, -100, 0]),
        "idle": torch.full((3,), NAN),
        "meta": {"id": ["p", "q", "r"]},
    }
    gathered = gather_losses(tasks, outputs, batch, uid="meta.id")
    assert gathered.counts == {"tags": 3, "flag": 2}
    assert gathered.uids == {"tags": ["q", "r"], "flag": ["p", "r"]}
    assert gathered.golds["tags"].tolist() == [[1, -100], [3, 0]]
    torch.testing.assert_close(gathered.probs["tags"], outputs["tags"][1:].softmax(-1))
    torch.testing.assert_close(gathered.probs["flag"], outputs["flag"][[0, 2], 0].sigmoid())
    assert not gathered.probs["flag"].requires_grad and "idle" not in gathered.probs


def test_a_batch_without_labels_has_a_zero_loss_and_gradient():
    output = torch.full((2,), NAN, requires_grad=True)
    gathered = gather_losses([RegressionTask("y")], output, {"y": torch.full((2,), NAN)})
    gathered.loss.backward()
    assert (gathered.loss.item(), output.grad.tolist(), gathered.losses) == (0, [0, 0], {})


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.half, torch.bfloat16]
)
def test_ordinary_labels_just_work(dtype):
    label, flags, classes = torch.tensor([1, 0, 1]), logits(3), logits(3, 2)
    tasks = [
        BinaryTask("b", label="y"),
        RegressionTask("r", label="y", output="b"),
        MulticlassTask("m", label="y"),
    ]
    gathered = gather_losses(tasks, {"b": flags, "m": classes}, {"y": label.to(dtype)})
    expected = {
        "b": F.binary_cross_entropy_with_logits(flags, label.double()),
        "r": F.mse_loss(flags, label.double()),
        "m": F.cross_entropy(classes, label),
    }
    torch.testing.assert_close(gathered.losses, expected)


def test_half_precision_outputs_are_summed_in_float32():
    output, label = torch.zeros(100_000, dtype=torch.half), torch.full((100_000,), 300.0)
    loss = gather_losses([RegressionTask("y")], output, {"y": label}).loss
    assert loss.dtype is torch.float32 and loss.item() == pytest.approx(90_000)


def test_a_custom_loss_never_sees_a_missing_label():
    seen = []

    def loss(output, label):
        seen.extend(label.tolist())
        return (output - label).abs()

    task = RegressionTask("y", loss=loss, ignore_index=-999)
    gathered = gather_losses([task], torch.zeros(4), {"y": torch.tensor([1.0, -999, NAN, 3.0])})
    assert (seen, gathered.loss.item()) == ([1, 3], 2)


def test_class_weights_apply_to_a_custom_loss_and_a_loss_object_follows_the_output():
    output, label, weight = logits(5, 2), torch.tensor([0, 1, 1, 0, 1]), torch.tensor([1.0, 4.0])
    weighted = MulticlassTask("y", class_weight=weight, loss=nn.CrossEntropyLoss(reduction="none"))
    found = gather_losses([weighted], output, {"y": label}).loss
    torch.testing.assert_close(found, F.cross_entropy(output, label, weight.double()))
    own = MulticlassTask("y", loss=nn.CrossEntropyLoss(weight, reduction="none"))
    assert gather_losses([own], output.to("meta"), {"y": label}).loss.is_meta


def test_a_subclass_may_have_several_outputs_for_a_label():
    class Gaussian(Task):
        def default_loss(self, output, label):
            return F.gaussian_nll_loss(output[:, 0], label, output[:, 1].exp(), reduction="none")

    output, label = logits(3, 2), torch.tensor([1.0, NAN, 2.0]).double()
    expected = F.gaussian_nll_loss(output[::2, 0], label[::2], output[::2, 1].exp())
    torch.testing.assert_close(gather_losses([Gaussian("y")], output, {"y": label}).loss, expected)


def bad(task, output, label, message, **batch):
    output = torch.zeros(output) if isinstance(output, tuple) else output
    label = torch.tensor(label) if isinstance(label, list) else label
    return pytest.param(task, output, {"y": label, **batch}, message, id=message)


@pytest.mark.parametrize(
    ("task", "output", "batch", "message"),
    [
        bad(MulticlassTask("y"), (2, 3), [0, 3], "from 0 to 2.*Found 3"),
        bad(MulticlassTask("y"), (2, 3), [0, -1], "Found -1.*ignore_index=-1"),
        bad(MulticlassTask("y"), (2, 3), [0, 1.5], "whole number.*Found 1.5"),
        bad(MulticlassTask("y"), (2, 1), [0, 0], "2 or more classes"),
        bad(MulticlassTask("y"), (2, 3, 4), [[0] * 4] * 2, r"\[2, 4, classes\].*Found \[2, 3, 4\]"),
        bad(MulticlassTask("y"), (1, 2), [[0.5, NAN]], "missing as a whole"),
        bad(MulticlassTask("y"), (1, 3), [[0.5, 0.5]], "3 classes. Found 2"),
        bad(MulticlassTask("y", class_weight=[1, 2]), (2, 3), [0, 1], "3 classes. Found 2"),
        bad(BinaryTask("y"), (2,), [0, -1], "0 or 1.*Found -1"),
        bad(
            BinaryTask("y", columns=["a", "b"]),
            (2, 3),
            [[0] * 3] * 2,
            r"each column. Found \[2, 3\]",
        ),
        bad(BinaryTask("y", pos_weight=[1, 2]), (3,), [0, 1, 1], r"broadcast.*Found \[2\]"),
        bad(RegressionTask("y"), (2,), [0, torch.inf], "finite.*Found inf"),
        bad(
            RegressionTask("y"),
            (2, 2),
            [0.0, 1.0],
            r"\[2\], since nothing is broadcast. Found \[2, 2\]",
        ),
        bad(RegressionTask("y"), (1,), [NAN, 1.0], r"Found \[1\]"),
        bad(RegressionTask("y"), {"z": torch.ones(1)}, [1.0], r"must hold 'y'. Found \['z'\]"),
        bad(RegressionTask("y"), torch.ones(1).long(), [1.0], "floating-point.*int64"),
        bad(RegressionTask("y"), (1,), "text", "tensor. Found a value of type str"),
        bad(RegressionTask("y", loss=nn.L1Loss()), (2,), [0.0, 1.0], "unreduced"),
        bad(RegressionTask("y", sample_weight="w"), (1,), [1.0], "no sample_weight at 'w'"),
        bad(RegressionTask("y", sample_weight="w"), (1,), [1.0], "Found -1", w=-torch.ones(1)),
        bad(RegressionTask("y", sample_weight="w"), (1,), [1.0], r"shape \[3\]", w=torch.ones(3)),
    ],
)
def test_bad_input_names_the_task_and_the_cause(task, output, batch, message):
    with pytest.raises(ValueError, match=f"Task 'y': .*{message}"):
        gather_losses([task], output, batch)


@pytest.mark.parametrize("wrong", [-1, 3])
def test_among_alike_heads_the_one_at_fault_is_named(wrong):
    outputs = {"p": logits(2, 9), "q": logits(2, 3), "r": logits(2, 9)}
    batch = {"p": torch.tensor([0, 8]), "q": torch.tensor([0, wrong]), "r": torch.tensor([0, 1])}
    with pytest.raises(ValueError, match=f"Task 'q'.*Found {wrong}"):
        gather_losses([MulticlassTask(name) for name in batch], outputs, batch)


def test_no_label_path_lists_the_nearest():
    batch = {"x": torch.ones(1), "targets": {"label": torch.ones(1)}}
    with pytest.raises(ValueError, match=r"task 'y'.*Nearest paths: 'targets.label'"):
        gather_losses([BinaryTask("y", label="target.label")], torch.ones(1), batch)


@pytest.mark.parametrize("other", [BinaryTask("y"), BinaryTask("y/a")])
def test_duplicate_names(other):
    with pytest.raises(ValueError, match=f"duplicate '{other.name}'"):
        gather_losses([BinaryTask("y", columns=["a"]), other], {}, {})


@pytest.mark.parametrize(
    "options",
    [
        {"label": "targets.*.y"},
        {"columns": "abc"},
        {"columns": ["a", "a"]},
        {"weight": [1, 2]},
        {"weight": NAN},
        {"average_over": "batch"},
        {"loss": nn.CrossEntropyLoss},
        {"metrics": {"acc": "accuracy"}},
        {"class_dim": 2},
        {"class_weight": [-1, 1]},
        {"label_smoothing": 0.1, "loss": len},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match="Task 'y'"):
        MulticlassTask("y", **options)


@given(
    st.sampled_from(["binary", "regression", "segmentation"]),
    st.booleans(),
    st.floats(0, 0.5),
    seeds,
)
def test_masking_and_counting_in_torch_equal_picking_and_counting_in_numpy(
    kind, by_rows, missing, seed
):
    torch.manual_seed(seed)
    options = {
        "average_over": "rows" if by_rows else "labels",
        "columns": seed % 2 * list("abc") or None,
    }
    task = {
        "binary": BinaryTask("y", pos_weight=[1, 2, 3], **options),
        "regression": RegressionTask("y", ignore_index=-100, **options),
        "segmentation": MulticlassTask("y", class_dim=1, label_smoothing=0.1, **options),
    }[kind]
    holes, label = torch.rand(4, 5, 3) < missing, torch.randint(2, (4, 5, 3))
    label = (
        label.masked_fill(holes, -100)
        if kind != "binary"
        else label.float().masked_fill(holes, NAN)
    )
    clean = logits(4, 2, 5, 3) if kind == "segmentation" else logits(4, 5, 3)
    junk = [NAN, 1e200, -torch.inf][seed // 6 % 3]
    output = clean.masked_fill(holes.unsqueeze(1) if kind == "segmentation" else holes, junk)
    with mock.patch("lightning_devmove.tasks.losses._prefers_masking", lambda aligned: False):
        picked = gather_losses([task], output, {"y": label})
    with (
        mock.patch("lightning_devmove.tasks.losses._prefers_masking", lambda aligned: True),
        mock.patch("lightning_devmove.tasks.counting.LARGE_LABEL", 0),
        mock.patch("lightning_devmove.tasks.counting.has_many_threads", lambda: seed % 3 > 0),
    ):
        masked = gather_losses([task], output, {"y": label})
        with pytest.raises(ValueError, match="Task 'y'"):
            wrong = label.float() / 0 if kind == "regression" else label.masked_fill(~holes, 2)
            gather_losses([task], output, {"y": wrong})
    assert_same_loss_and_gradients(masked.loss, picked.loss, [clean])
    for field in ("losses", "counts", "probs"):
        torch.testing.assert_close(
            dict(getattr(masked, field)), dict(getattr(picked, field)), equal_nan=True
        )


def test_a_loss_object_with_weights_by_column_is_refused():
    loss = nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor([9.0, 1.0]))
    with pytest.raises(ValueError, match="task's own pos_weight"):
        BinaryTask("y", columns=["a", "b"], loss=loss)


@pytest.mark.parametrize("share", [1.0, 0.9, 0.4])
def test_many_classes_take_no_more_memory_than_plain_cross_entropy(share):
    labels = torch.randint(5000, (8, 32)).masked_fill(torch.rand(8, 32) > share, -100)
    setup = (4, 4, 5000), "cpu", torch.rand(8, 32, 4), labels, 4
    ours, plain = (peak_bytes(epoch(kind, *setup), "cpu") for kind in (OursFullLogits, PlainTokens))
    assert 0.3 * plain < ours < 1.01 * plain
