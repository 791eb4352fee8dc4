"""MultiTaskMixin on one process."""

import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_devmove import BinaryTask, MulticlassTask, MultiTaskMixin, RegressionTask

from .helpers import load_fingerprints, make_trainer, needs_data
from .models import (
    Net,
    assert_same_weights,
    chunks,
    loader,
    make_rows,
    plain_loss,
    train_plainly,
    weights_of,
)


class Small(MultiTaskMixin, L.LightningModule):
    def __init__(self, tasks, forward, inputs=4, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.tasks, self.run, self.head = tasks, forward, nn.Linear(inputs, outputs)

    def configure_tasks(self):
        return self.tasks

    def forward(self, batch):
        return self.run(self, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def as_loader(*batches):
    return DataLoader(batches, batch_size=None)


@pytest.mark.parametrize("skips_idle", [False, True])
def test_training_equals_plain_torch_and_leaves_idle_heads_alone(skips_idle):
    rows, model = make_rows(32), Net(skips_idle)
    make_trainer().fit(model, loader(rows, 3))
    assert_same_weights(weights_of(model), train_plainly(chunks(rows, 3))[0])


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_labels_weights_and_uids_keep_every_bit(precision):
    seen = []
    task = RegressionTask("a.b", label="1.y", sample_weight="1.w", ignore_index=-999)
    model = Small([task], lambda m, b: seen.append(b) or m.head(b[0]), outputs=1)
    model.uid = "1.id"
    exact = {
        key: torch.tensor([1.2345678, 999.0 if key == "w" else -999.0]) for key in ("y", "w", "id")
    }
    (result,) = make_trainer(precision=precision).test(model, as_loader([torch.ones(2, 4), exact]))
    assert seen[0][0].itemsize == 2
    torch.testing.assert_close(seen[0][1], exact, rtol=0, atol=0)
    assert result["test/loss"] == pytest.approx((model.head(seen[0][0])[0].item() - 1.2345678) ** 2)


@needs_data
def test_no_adme_value_is_lost_to_bfloat16():
    inputs, labels = load_fingerprints("adme")
    seen = []
    task = RegressionTask("y", columns=range(6))
    model = Small([task], lambda m, b: seen.append(b["y"]) or m.head(b["x"]), 1024, 6)
    make_trainer(precision="bf16-true").test(model, as_loader({"x": inputs, "y": labels}))
    torch.testing.assert_close(seen[0], labels, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_batch_without_labels_moves_nothing(scaled):
    labelled = {"x": torch.rand(2, 4), "y": torch.tensor([0, 2])}
    unlabelled = [{"x": torch.rand(2, 4), "y": torch.tensor([-100, -100])}, {"x": torch.rand(2, 4)}]
    weights = []
    for data in ([labelled, *unlabelled, labelled], [labelled, labelled]):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        plugins = [L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if scaled else None
        model = Small([MulticlassTask("y")], lambda m, b: m.head(b["x"]))
        make_trainer(plugins=plugins).fit(model, as_loader(*data))
        weights.append(weights_of(model))
    assert torch.equal(*weights) and weights[0].isfinite().all()


TOKENS = {"x": torch.rand(3, 5, 4), "y": torch.full((3, 5), -100)}
TOKENS["y"][0, 1], TOKENS["y"][2, :2] = 1, 2
GRID = {"x": torch.rand(3, 4), "y": torch.tensor([[1, -100, 0], [-100] * 3, [-100, 1, 1]])}


@pytest.mark.parametrize(
    ("task", "batch", "selected"),
    [
        (MulticlassTask("y"), TOKENS, (3, 4)),
        (BinaryTask("y"), GRID, (2, 4)),
        (BinaryTask("y", columns=list("abc")), GRID, (2, 4)),
    ],
)
def test_a_head_may_run_on_the_labelled_positions_alone(task, batch, selected):
    shapes, results = [], []

    class Keeping(Small):
        def training_step(self, batch):
            results.append(self.gather_losses(self(batch), batch))
            return results[-1].loss

    def compact(model, batch):
        features = model.active["y"].select(batch["x"])
        shapes.append(features.shape)
        return model.head(features)

    models = Keeping([task], compact), Keeping([task], lambda m, b: m.head(b["x"]))
    for model in models:
        make_trainer().fit(model, as_loader(batch))
    torch.testing.assert_close(weights_of(models[0]), weights_of(models[1]))
    assert list(results[0].golds) == list(results[1].golds) != []
    for name, golds in results[1].golds.items():
        torch.testing.assert_close(*(result.probs[name][golds != -100] for result in results))
    make_trainer().predict(models[0], as_loader(batch))
    models[0](batch)
    assert shapes == [selected, batch["x"].shape, batch["x"].shape]


def test_active_gives_counts_and_masks_by_task_and_column():
    seen = {}

    def forward(model, batch):
        for name in ("y", "y/a", "other"):
            active = model.active[name]
            seen[name] = bool(active), active.count, active.mask.tolist()
        with pytest.raises(KeyError, match=r"no task named 'z'.*'y'"):
            model.active["z"]
        return {"y": model.head(batch["x"])}

    tasks = [BinaryTask("y", columns=list("abc")), BinaryTask("other")]
    make_trainer().fit(Small(tasks, forward), as_loader({**GRID, "other": torch.full((3,), -100)}))
    assert seen == {
        "y": (True, 4, (GRID["y"] != -100).tolist()),
        "y/a": (True, 1, [True, False, False]),
        "other": (False, 0, [False] * 3),
    }


def test_a_forward_outside_a_trainer_does_not_build_the_tasks():
    model = Net(skips_idle=True)
    model.configure_tasks = None
    assert len(model(default_collate(make_rows(2)))) == 5


def test_alike_heads_may_mix_selected_and_full_outputs():
    batch = {"x": torch.rand(3, 4), **{name: GRID["y"][:, i] for i, name in enumerate("abc")}}

    def forward(model, batch):
        full = model.head(batch["x"])
        return {"a": full, "b": model.active["b"].select(full), "c": full}

    model = Small([MulticlassTask(name) for name in "abc"], forward)
    (result,) = make_trainer().validate(model, as_loader(batch))
    expected = sum(F.cross_entropy(model.head(batch["x"]), batch[name]) for name in "abc")
    assert result["val/loss"] == pytest.approx(expected.item())


def relabel(batch, how):
    if how == "in place":
        batch["rare"][0] = 5.0
    elif how == "through numpy":
        batch["rare"].numpy()[0] = 5.0
    else:
        batch = {**batch, "rare": batch["rare"].index_fill(0, torch.tensor(0), 5.0)}
    return batch


@pytest.mark.parametrize("how", ["in place", "through numpy", "in a new batch"])
@pytest.mark.parametrize(
    "where", ["on_after_batch_transfer", "transfer_batch_to_device", "training_step"]
)
def test_masks_follow_labels_that_change_after_the_survey(how, where):
    def hook(self, batch, *args):
        return getattr(Net, where)(self, relabel(batch, how), *args)

    rows, model = make_rows(12), type("Editing", (Net,), {where: hook})(skips_idle=True)
    make_trainer().fit(model, loader(rows, 4))
    for row in rows[::4]:
        row["rare"] = torch.tensor(5.0).double()
    assert_same_weights(weights_of(model), train_plainly(chunks(rows, 4))[0])


def test_mixup_may_turn_classes_into_soft_labels():
    batch = {"x": torch.rand(4, 4), "y": torch.tensor([0, 1, 2, 0])}
    soft = 0.7 * F.one_hot(batch["y"]) + 0.3 * F.one_hot(batch["y"].flip(0))
    model = Small([MulticlassTask("y")], lambda m, b: m.head(b["x"]))
    model.on_after_batch_transfer = lambda batch, _: {**batch, "y": soft}
    (result,) = make_trainer().validate(model, as_loader(batch))
    assert result["val/loss"] == pytest.approx(F.cross_entropy(model.head(batch["x"]), soft).item())


def test_a_term_may_be_added_to_the_loss():
    class Penalised(Net):
        def training_step(self, batch):
            gathered = self.gather_losses(outputs := self(batch), batch)
            gathered.loss += outputs["tox"].square().mean()
            return gathered.loss

    rows, model = make_rows(16), Penalised()
    make_trainer(accumulate_grad_batches=2).fit(model, loader(rows, 4))
    expected, _ = train_plainly(
        chunks(rows, 8), loss_of=lambda o, b: plain_loss(o, b) + o["tox"].square().mean()
    )
    assert_same_weights(weights_of(model), expected)


def test_a_mistyped_label_is_an_error_if_it_is_the_only_one_and_else_a_warning():
    tasks = [MulticlassTask("y"), MulticlassTask("typo", label="yy")]
    with pytest.raises(ValueError, match=r"no task's label.*'yy'.*Nearest paths: 'y'"):
        make_trainer().fit(Small(tasks[1:], lambda *_: {}), as_loader(TOKENS))
    with pytest.warns(UserWarning, match=r"'yy' \(the label of task 'typo'\).*paths: 'y'"):
        make_trainer().fit(Small(tasks, lambda m, b: {"y": m.head(b["x"])}), as_loader(TOKENS))


def test_a_step_that_fetches_its_own_batches_is_refused():
    class Fetching(Net):
        def training_step(self, dataloader_iter):
            pass

    with pytest.raises(ValueError, match="dataloader_iter"), pytest.warns(UserWarning):
        make_trainer().fit(Fetching(), loader(make_rows(4), 4))


def test_class_weights_first_used_in_inference_mode_can_train():
    model, rows = Net(), make_rows(8)
    tasks = model.configure_tasks()
    model.configure_tasks = lambda: tasks
    trainer = make_trainer()
    trainer.validate(model, loader(rows, 4))
    trainer.fit(model, loader(rows, 4))
    assert_same_weights(weights_of(model), train_plainly(chunks(rows, 4))[0])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo hides it unless it is an error
def test_torch_compile():
    rows, model = make_rows(24), Net(skips_idle=True)
    make_trainer(accumulate_grad_batches=2).fit(
        torch.compile(model, backend="aot_eager"), loader(rows, 4)
    )
    assert_same_weights(weights_of(model), train_plainly(chunks(rows, 8))[0])


def test_the_tuner_leaves_no_trace():
    rows, model = make_rows(24), Net()
    model.lr, model.batch_size = 0.1, 2
    model.train_dataloader = lambda: loader(rows, model.batch_size)
    trainer = make_trainer(accumulate_grad_batches=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the Tuner's own, of resuming and of too few points
        assert Tuner(trainer).lr_find(model, num_training=14).results["loss"]
        assert Tuner(trainer).scale_batch_size(model, max_trials=2) >= 4
    assert trainer.callbacks == []
    trainer.fit(model)
    assert_same_weights(weights_of(model), train_plainly(chunks(rows, 2 * model.batch_size))[0])


def test_weight_averaging_and_loading_from_a_checkpoint():
    rows = make_rows(24)
    callbacks = [StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)]
    if hasattr(L.pytorch.callbacks, "WeightAveraging"):
        callbacks.append(L.pytorch.callbacks.WeightAveraging())
    for callback in callbacks:
        model, trainer = Net(skips_idle=True), make_trainer(callbacks=[callback], max_epochs=3)
        trainer.fit(model, loader(rows, 4), loader(rows, 5))
        trainer.save_checkpoint("model.ckpt", weights_only=True)
        loaded = Net.load_from_checkpoint("model.ckpt")
        (result,) = make_trainer().test(loaded, loader(rows, 7))
        batch = default_collate(rows)
        assert result["test/loss"] == pytest.approx(plain_loss(model(batch), batch).item())
