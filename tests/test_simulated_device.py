"""Each check runs in a process of its own, since the device cannot be unregistered."""

import copy

import lightning as L
import pytest
import torch
from torch.utils.data import default_collate
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import Metric

from lightning_devmove import (
    BatchTransfer,
    BinaryTask,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    gather_losses,
    move_to_cpu,
    move_to_device,
)
from lightning_devmove.scores.batch_scores import Entries
from lightning_devmove.scores.metric_feed import MetricFeed
from lightning_devmove.trainer import pipeline

from . import kinds
from . import simulated_device as sim
from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from .processes import run_ranks
from .tensor_kinds import DTYPES, random_tensor
from .test_metrics import Stream, validate_with_cycling
from .test_multitask import Small


def on_the_device(check, *args):
    sim.register()
    return check(*args)


def run(check, *args):
    if sim.set_up_backend is None:
        pytest.skip("this torch cannot make a device in Python")
    return run_ranks(1, on_the_device, check, *args)[0]


class Steps(L.Callback):
    """Records the device's events from the end of one training batch to the end of the next."""

    def __init__(self):
        self.events, self.ids = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.events.append(sim.events.copy())
        if "id" in batch and batch["id"].is_cpu:
            self.ids.append(batch["id"].tolist())
        self.weights = weights_of(module)
        sim.events.clear()


def fit(model, data, *callbacks, ckpt_path=None, **options):
    steps = Steps()
    trainer = make_trainer(callbacks=[*callbacks, steps], **sim.trainer_options(), **options)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return steps, trainer


def move_every_dtype():
    from transformers import BatchEncoding

    tensors = [
        random_tensor(dtype, shape) for dtype in DTYPES for shape in ([], [3], [2, 5], [2, 5])
    ]
    batch = {
        "small": tensors,
        "text": BatchEncoding({"ids": torch.ones(3)}),
        "large": torch.rand(200_000),
    }
    moved = move_to_device(batch, "sim", dtype=torch.half)
    assert (sim.events["copies"], sim.events["syncs"]) == (2, 0)
    sim.events.clear()
    few = move_to_device({"names": ["a", "b", torch.ones(2), "c"], "few": tensors[:18]}, "sim")
    assert sim.events["copies"] == 19 and not few["names"][2].is_cpu
    expected = [t.half() if t.dtype is torch.float32 else t for t in tensors]
    torch.testing.assert_close([t.cpu() for t in moved["small"]], expected, rtol=0, atol=0)
    assert torch.equal(move_to_cpu(moved)["large"], batch["large"].half().float())


def test_many_small_tensors_share_one_copy_and_the_overflow_check_needs_no_sync():
    run(move_every_dtype)


def train(accumulation, prefetch):
    rows = make_rows(48)
    model = Net(skips_idle=True, with_metrics=True)
    callback = BatchTransfer(keep_on_host=["id"], prefetch=prefetch)
    steps, _ = fit(model, loader(rows, 4), callback, accumulate_grad_batches=accumulation)
    assert_same_weights(steps.weights, train_plainly(chunks(rows, 4 * accumulation))[0])
    assert steps.ids == chunks(list(range(1000, 1048)), 4)
    return [(events["copies"], events["syncs"]) for events in steps.events]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_training_takes_no_sync_and_gives_the_cpus_weights(accumulation):
    assert [syncs for _, syncs in run(train, accumulation, 0)[1:]] == [0] * 11


@pytest.mark.parametrize("accumulation", [1, 3])
def test_prefetch_copies_ahead_and_changes_no_result(accumulation):
    events = run(train, accumulation, 2)
    assert not any(syncs for _, syncs in events[1:])
    assert events[-1][0] == 2  # the batch was there; these are the factors of its two losses


def train_every_kind(on_the_device):
    # CTC reads its lengths on the host, and a label made in the step has to be counted there.
    names = [name for name in kinds.NAMES if name not in ("text", "pseudo")]
    model, data = kinds.AllKinds(names, selects=True), loader(kinds.make_rows(24), 4)
    model.validation_step = None
    if not on_the_device:
        make_trainer(accumulate_grad_batches=2).fit(model, data)
        return weights_of(model)
    steps, _ = fit(model, data, accumulate_grad_batches=2)
    return steps.weights, [events["syncs"] for events in steps.events[1:]]


def test_every_kind_of_task_trains_with_no_sync():
    weights, syncs = run(train_every_kind, True)
    assert_same_weights(weights, train_every_kind(False))
    assert syncs == [0] * 5


def validate_with_cycling_ahead(prefetch):
    options = {"callbacks": [BatchTransfer(prefetch=prefetch)], **sim.trainer_options()}
    for kind in (list, Stream):
        validate_with_cycling((3, 13, 10), [kind] * 3, **options)


@pytest.mark.parametrize("prefetch", [1, 3])
def test_cycled_rows_count_once_under_prefetch(prefetch):
    run(validate_with_cycling_ahead, prefetch)


def copies_for_the_last_batch(workers, prefetch):
    pipeline.PREFETCH_WITH_WORKERS = 1
    data, callback = loader(make_rows(12), 4, num_workers=workers), BatchTransfer(prefetch=prefetch)
    return fit(Net(), data, callback)[0].events[-1]["copies"]


@pytest.mark.parametrize(
    ("workers", "prefetch", "was_ahead"), [(1, None, True), (0, None, False), (1, 0, False)]
)
def test_the_default_prefetch_is_only_for_loaders_with_workers(workers, prefetch, was_ahead):
    assert (run(copies_for_the_last_batch, workers, prefetch) < 8) == was_ahead


def steps_seen_by_where():
    pipeline.PREFETCH_WITH_WORKERS = 1
    seen = []

    def curriculum(batch):
        seen.append(model.global_step)
        return torch.ones(len(batch["x"]), dtype=torch.bool)

    model = Net()
    model.configure_tasks = lambda: [RegressionTask("logp", where=curriculum)]
    fit(model, loader(make_rows(12), 4, num_workers=1))
    return seen


def test_by_default_no_function_of_a_task_runs_ahead_of_its_step():
    assert run(steps_seen_by_where) == [0, 1, 2]


def evaluate(prefetch):
    model, rows = Net(with_metrics=True), make_rows(40)
    options = sim.trainer_options() if prefetch else {}
    trainer = make_trainer(callbacks=[BatchTransfer(prefetch=prefetch)], **options)
    loaders = [loader(rows[:30], 4), loader(rows[10:], 7)]
    return trainer.test(model, loaders, verbose=False), trainer.predict(Net(), loaders)


def test_prefetch_in_test_and_predict():
    torch.testing.assert_close(run(evaluate, 3), evaluate(0), equal_nan=True)


def resume_with_prefetch():
    rows, callback = make_rows(24), BatchTransfer(keep_on_host=["id"], prefetch=3)
    saver = L.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    data = StatefulDataLoader(rows, batch_size=4)
    _, trainer = fit(Net(), data, callback, saver, max_steps=3, enable_checkpointing=True)
    trainer.save_checkpoint("after.ckpt")
    resumed = []
    for path in ("step=2.ckpt", "after.ckpt"):
        steps, _ = fit(
            Net(),
            StatefulDataLoader(rows, batch_size=4),
            callback,
            ckpt_path=path,
            max_steps=6,
            max_epochs=-1,
        )
        resumed.append([ids[0] for ids in steps.ids])
    return resumed


def test_prefetch_loses_no_batch_on_resume():
    assert run(resume_with_prefetch) == [[1008, 1012, 1016, 1020], [1012, 1016, 1020]]


def prefetch_past_a_bad_batch():
    batches = [default_collate(rows) for rows in chunks(make_rows(20), 4)]
    batches[3]["y"][0, 0] = 7
    steps = Steps()
    trainer = make_trainer(callbacks=[BatchTransfer(prefetch=3), steps], **sim.trainer_options())
    with pytest.raises(ValueError, match=r"Task 'tox'.*Found 7"):
        trainer.fit(Net(), torch.utils.data.DataLoader(batches, batch_size=None))
    return len(steps.events)


def test_with_prefetch_a_bad_batch_fails_in_its_turn():
    assert run(prefetch_past_a_bad_batch) == 3


class Mixup(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch["logp"][0] = torch.nan
        return batch


def edit_on_the_device():
    rows = make_rows(16)
    steps, _ = fit(Mixup(), loader(rows, 4))
    for row in rows[::4]:
        row["logp"] = row["logp"] * torch.nan
    assert_same_weights(steps.weights, train_plainly(chunks(rows, 4))[0])
    trainer = make_trainer(**sim.trainer_options())
    found = trainer.validate(Mixup(), loader(make_rows(16), 4), verbose=False)
    assert found == [pytest.approx(make_trainer().validate(Net(), loader(rows, 4))[0], nan_ok=True)]


def test_masks_follow_an_edit_on_the_device():
    run(edit_on_the_device)


class Untraceable(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch["logp"].held[0] = torch.nan  # as an edit through `.data` is on a GPU
        return batch


def edit_without_a_trace():
    with pytest.raises(RuntimeError, match=r"Task 'logp'.*labels on the host.*`\.data`"):
        fit(Untraceable(), loader(make_rows(16), 4))


def test_an_edit_on_the_device_that_leaves_no_trace_is_an_error():
    run(edit_without_a_trace)


class WithHooks(Net):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "x": batch["x"] * 1}


class Choosy(Net):
    def configure_tasks(self):
        tasks = super().configure_tasks()
        tasks[0].slices = {"heavy": lambda batch: batch["w"] > 0.7}
        tasks[2].loss = torch.nn.MSELoss(reduction="none")
        return tasks

    def forward(self, batch):
        features, heads = self.body.trunk(batch["x"]).tanh(), self.body.heads
        names = [name for name in heads if self.active[name] and self.active[name].mask is not None]
        outputs = {name: heads[name](self.active[name].select(features)) for name in names}
        return {name: o.view(-1, 5, 3) if name == "tags" else o for name, o in outputs.items()}

    def combine_losses(self, shares):
        return shares.losses.sum()


def train_with_a_bar_and_a_logger(kind):
    rows, logger = make_rows(24), L.pytorch.loggers.CSVLogger(".")
    options = {"enable_progress_bar": True, "logger": logger, "log_every_n_steps": 4}
    steps, _ = fit(kind(with_metrics=True), loader(rows, 4), **options)
    assert_same_weights(steps.weights, train_plainly(chunks(rows, 4))[0])
    return [events["syncs"] > 0 for events in steps.events[1:]]


@pytest.mark.parametrize("kind", [Net, WithHooks, Choosy])
def test_only_a_logging_step_waits_for_the_device(kind):
    assert run(train_with_a_bar_and_a_logger, kind) == [False, False, True, False, False]


def gather_large_labels():
    label = torch.rand(300, 300).round().masked_fill(torch.rand(300, 300) < 0.7, torch.nan)
    output, tasks = torch.randn(300, 300), [BinaryTask("y", columns=range(300))]
    on_device = move_to_device([output, {"y": label}], "sim")
    loss = gather_losses(tasks, *on_device).loss
    assert sim.events["syncs"] == 1
    torch.testing.assert_close(loss.cpu(), gather_losses(tasks, output, {"y": label}).loss)


def test_the_function_reads_back_only_counts():
    run(gather_large_labels)


class Wide(MultiTaskMixin, L.LightningModule):
    def __init__(self, columns):
        super().__init__()
        self.head = torch.nn.Linear(2, columns)

    def configure_tasks(self):
        return [BinaryTask("y", columns=range(self.head.out_features))]

    def forward(self, batch):
        return self.head(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train_on_bulky_labels():
    label = torch.rand(3, 256, 300).round().masked_fill(torch.rand(3, 256, 300) < 0.7, torch.nan)
    batches = [{"id": torch.ones(1), "x": torch.rand(256, 2), "y": y.half()} for y in label]
    on_cpu = Wide(300)
    on_device = copy.deepcopy(on_cpu)
    make_trainer().fit(on_cpu, loader(batches, None))
    steps, _ = fit(on_device, loader(batches, None))
    torch.testing.assert_close(steps.weights, weights_of(on_cpu))
    return steps.events[-1]["copies"], steps.events[-1]["syncs"]


def test_bulky_labels_are_masked_on_the_device():
    assert run(train_on_bulky_labels) == (5, 0)  # the batch's three tensors, and the factors


def train_alike_heads():
    tasks = [MulticlassTask(name) for name in "abc"]
    batch = {
        "id": torch.ones(1),
        "x": torch.eye(4),
        **dict.fromkeys("abc", torch.tensor([0, -100, 1, 1])),
    }
    on_cpu, on_device = (
        Small(tasks, lambda m, b: dict(zip("abc", m.head(b["x"]).split([2, 3, 4], 1))), outputs=9)
        for _ in range(2)
    )
    make_trainer().fit(on_cpu, loader([batch] * 3, None))
    steps, _ = fit(on_device, loader([batch] * 3, None))
    torch.testing.assert_close(steps.weights, weights_of(on_cpu))
    return steps.events[-1]["copies"], steps.events[-1]["syncs"]


def test_alike_heads_are_computed_together_on_the_device():
    assert run(train_alike_heads) == (5, 0)


def validate_alike_heads(keep_on_host, edits):
    class Alike(Small):
        def validation_step(self, batch):
            if edits:
                batch["b"].held[0] = torch.nan
            return super().validation_step(batch)

    model = Alike(
        [RegressionTask(name) for name in "abc"], lambda _, b: dict.fromkeys("abc", b["x"])
    )
    batch = {"x": torch.zeros(2), **{name: torch.tensor([1.0, 3.0]) for name in "abc"}}
    trainer = make_trainer(
        callbacks=[BatchTransfer(keep_on_host=keep_on_host)], **sim.trainer_options()
    )
    try:
        return trainer.validate(model, loader([batch], None), verbose=False)[0]["val/loss"]
    except RuntimeError as error:
        return str(error)


def test_some_of_a_stacks_labels_may_stay_on_the_host_and_none_may_change_without_a_trace():
    assert run(validate_alike_heads, ["a"], False) == 15
    assert run(validate_alike_heads, [], True).startswith("Task 'b': recent batches had 2 labels")


def score_first_for_others_then_on_the_device():
    task = RegressionTask("y", metrics={"sum": SumOfErrors()})
    own, other = MetricFeed(task), MetricFeed(task)
    entries = Entries((2,), 2, None, torch.ones(2), torch.zeros(2))
    other.add(entries)
    first = own.compute([own.export(), other.export()])
    own.reset()
    own.add(move_to_device(entries, "sim"))
    return [scores[None].values["sum"][0].cpu().tolist() for scores in (first, own.compute())]


class SumOfErrors(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(1), "sum")

    def update(self, values, golds):
        self.total = self.total + (values - golds).sum(0, keepdim=True)

    def compute(self):
        return self.total


def test_metrics_follow_the_device_after_an_epoch_in_which_only_other_ranks_had_labels():
    assert run(score_first_for_others_then_on_the_device) == [[2], [2]]


def operations_by_width():
    counts = []
    for columns in (3, 600):
        label = torch.ones(columns).index_fill(0, torch.tensor(0), torch.nan)
        rows = [{"id": 0, "x": torch.ones(2), "y": label}] * 12
        counts.append(fit(Wide(columns), loader(rows, 4))[0].events[-1]["operations"])
    return counts


def test_operations_do_not_grow_with_the_columns():
    narrow, wide = run(operations_by_width)
    assert 0 < wide <= narrow
