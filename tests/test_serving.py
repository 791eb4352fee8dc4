"""A task converts raw outputs without labels, and the errors on a user's way there."""

import pytest
import torch
from torchmetrics import MeanAbsoluteError
from torchmetrics.retrieval import RetrievalMAP

from lightning_devmove import BinaryTask, LossTask, MulticlassTask, RegressionTask, RowTask, Task

from .helpers import make_trainer
from .test_multitask import Small, as_loader

MEAN, STD = torch.tensor([400.0, -3.0]), torch.tensor([50.0, 0.5])
SCALE = MEAN.tolist(), STD.tolist()
KINDS = {
    "binary": (lambda: BinaryTask("y"), (5, 1), lambda z: z[:, 0].sigmoid()),
    "classes": (lambda: MulticlassTask("y"), (5, 3), lambda z: z.softmax(1)),
    "pixels": (
        lambda: MulticlassTask("y", class_dim=1),
        (5, 3, 2, 4),
        lambda z: z.softmax(1).permute(0, 2, 3, 1),
    ),
    "scaled": (lambda: RegressionTask("y", scale=(400, 50)), (5,), lambda z: 400 + 50 * z),
    "columns": (
        lambda: RegressionTask("y", columns=["a", "b"], scale=SCALE),
        (5, 2),
        lambda z: MEAN + STD * z,
    ),
    "vectors": (
        lambda: RegressionTask("y", vector_dim=1, scale=SCALE),
        (5, 2, 3, 4),
        lambda z: MEAN + STD * z.permute(0, 2, 3, 1),
    ),
}


class Served(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task = task

    def forward(self, output):
        return self.task.postprocess(output)


@pytest.mark.filterwarnings("ignore:.*get_attr")  # torch 2.6 warns of any constant that it exports
@pytest.mark.filterwarnings("ignore:Node .* does not reference")
@pytest.mark.parametrize("kind", KINDS)
def test_postprocess_gives_probabilities_or_units_also_when_exported_or_compiled(kind):
    make_task, shape, by_hand = KINDS[kind]
    served, output = Served(make_task()), torch.randn(shape).bfloat16()
    exported = torch.export.export(served, (output,)).module()
    compiled = torch.compile(served, fullgraph=True, backend="eager")
    for function in (exported, compiled, served):
        torch.testing.assert_close(function(output).float(), by_hand(output.float()))
    assert served(output).dtype.itemsize >= 4


@pytest.mark.parametrize("task", [RowTask("y", loss=torch.add), LossTask("y")], ids=repr)
def test_postprocess_refuses_a_task_without_probabilities(task):
    with pytest.raises(ValueError, match=r"Task 'y': a \w+ has no probabilities"):
        task.postprocess(torch.ones(2))


class Graded(Task):
    def default_loss(self, output, label):
        return output.sum(1)

    def predictions(self, probabilities):
        return probabilities.argmax(-1)


@pytest.mark.parametrize(
    ("task", "width", "message"),
    [
        (Graded("y", metrics={"m": MeanAbsoluteError()}), 3, "so pass a function"),
        (
            BinaryTask("y", metrics={"m": RetrievalMAP()}, extras={"indexes": "user"}),
            1,
            r"with indexes \(a list of 4\)\. If it needs indexes as numbers",
        ),
    ],
)
def test_a_metric_that_cannot_take_its_inputs_gets_the_way_out(task, width, message):
    model = Small([task], lambda m, batch: m.head(batch["x"]), outputs=width)
    batch = {"x": torch.eye(4), "y": torch.tensor([0, 1, 1, 0]), "user": list("aabb")}
    with pytest.raises(ValueError, match=message):
        make_trainer().test(model, as_loader(batch))


@pytest.mark.parametrize("loop", ["fit", "test"])
def test_an_infinite_loss_is_reported_as_such_and_not_by_the_nan_that_follows(loop):
    tasks = [RegressionTask("huge"), RegressionTask("fine", output="huge")]
    model = Small(tasks, lambda m, batch: {"huge": m.head(batch["x"])}, outputs=1)
    batch = {"x": torch.eye(4), "huge": torch.full((4,), 3e38), "fine": torch.ones(4)}
    with pytest.warns(UserWarning) as caught:
        getattr(make_trainer(), loop)(model, as_loader(*[batch] * 3))
    (message,) = [str(w.message) for w in caught if str(w.message).startswith("The loss")]
    assert message.startswith("The loss is infinite for these tasks: 'huge'. ")


@pytest.mark.parametrize("shape", [(1, 4, 2, 2), (1, 4, 2, 3), (3, 1)])
def test_a_scale_by_column_is_not_spread_over_several_outputs_of_one_label(shape):
    task = RegressionTask("y", columns=["a", "b"], scale=SCALE, loss=torch.sub)
    with pytest.raises(ValueError, match=r"Task 'y': scale needs one output .* `probabilities`"):
        task.postprocess(torch.zeros(shape))
    torch.testing.assert_close(task.postprocess(torch.zeros(2, 2))[0].float(), MEAN)
