"""Under master weights, what a model keeps beside its weights matches float32."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_devmove import MasterWeightsPrecision

from .helpers import make_trainer
from .test_master_weights import HALVES, loader


class Stepping(L.LightningModule):
    def __init__(self, layer, rate=0.0):
        super().__init__()
        self.layer, self.rate = layer, rate

    def training_step(self, batch):
        return self.layer(batch).float().square().mean()

    def predict_step(self, batch):
        return self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def fit(layer, batches, dtype=torch.bfloat16, rate=0.0, wrap=lambda model: model, **options):
    plugins = [MasterWeightsPrecision(dtype, **options)] if dtype else None
    trainer = make_trainer(plugins=plugins)
    trainer.fit(wrap(Stepping(layer, rate)), loader(batches))
    return trainer


class Statistics(nn.Module):
    """Each usual way to write a counter or a moving average."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        for name in ("count", "rebound_count"):
            self.register_buffer(name, torch.tensor(1000.0))
        for name in (
            "in_place",
            "lerped",
            "rebound",
            "by_data",
            "copied",
            "queue",
            "mean",
            "variance",
        ):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        mean = x.mean(0)
        self.count += 1
        self.rebound_count = self.rebound_count + torch.ones(())
        self.in_place.mul_(0.999).add_(mean, alpha=0.001)
        self.lerped.lerp_(mean, 0.001)
        self.rebound = (0.999 * self.rebound + 0.001 * mean).detach()
        self.by_data.data = self.by_data.data * 0.999 + mean * 0.001
        self.copied.copy_(self.copied + 0.001 * (mean - self.copied))
        self.queue = torch.cat([self.queue[1:] + 1e-3, x.new_ones(1)])
        normed = F.batch_norm(x, self.mean, self.variance, self.linear.bias, None, True, 0.001)
        return self.linear((x - self.rebound) / self.count.sqrt() + normed)


@pytest.mark.parametrize("dtype", HALVES)
def test_counters_and_moving_averages_match_float32(dtype):
    batches = list(torch.randn(100, 8, 4) + 2)
    fit(found := Statistics(), batches, dtype)
    fit(expected := Statistics(), batches, None)
    assert found.count == found.rebound_count == 1100 and expected.in_place.min() > 1.08
    for name, buffer in found.named_buffers():
        assert type(buffer) is torch.Tensor
        torch.testing.assert_close(buffer, getattr(expected, name), rtol=0, atol=1e-3, msg=name)


def test_a_llamas_rotary_cosines_match_float32():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 8}
    llama, cosines = (
        LlamaModel(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)),
        [],
    )
    llama.rotary_emb.register_forward_hook(lambda _, given, made: cosines.append(made[0]))
    llama.register_forward_hook(lambda _, given, made: made.last_hidden_state)
    for dtype in (torch.bfloat16, None):
        fit(llama, [torch.zeros(1, 600, dtype=torch.long)], dtype)
    assert torch.equal(cosines[0], cosines[1].bfloat16())


class Tables(nn.Module):
    """Buffers that meet activations in a sum, a product, a matmul and attention."""

    def __init__(self):
        super().__init__()
        self.register_buffer("sinusoids", torch.arange(40.0).view(1, 5, 8).sin())
        self.register_buffer("projection", torch.randn(8, 8) / 3)
        self.register_buffer("mask", torch.full((5, 5), -torch.inf).triu(1))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        length = x.shape[1]
        mask = self.mask[:length, :length]
        x = self.encoder(x + self.sinusoids[:, :length], mask) @ self.projection
        frequencies = self.sinusoids[0, 1]
        x = x * torch.outer(torch.arange(length, dtype=frequencies.dtype), frequencies).cos()
        keys = x * self.sinusoids[0, :length].cos()
        return self.head(F.scaled_dot_product_attention(keys, keys, x, mask))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_model_that_mixes_tables_with_activations_trains_and_predicts(rows, is_compiled):
    batches, found = [torch.randn(rows, 4, 8)] * 3, Tables()
    expected = copy.deepcopy(found)
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=torch.__version__ >= "2.13")
    wrap = compiled if is_compiled else lambda model: model
    trainer = fit(found, batches, rate=0.05, wrap=wrap)
    fit(expected, batches, None, rate=0.05)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=5e-3)
    (predicted,) = trainer.predict(Stepping(found), loader(batches[:1]))
    assert type(predicted) is torch.Tensor and predicted.dtype is torch.bfloat16


def test_a_loss_that_a_buffer_has_scaled_can_be_logged_and_checkpointed():
    class Logging(Stepping):
        def training_step(self, batch):
            self.log("loss", loss := super().training_step(batch) * self.layer.count)
            assert f"{self.layer.count:.1f}" == "1001.0"
            return loss

    trainer = make_trainer(plugins=[MasterWeightsPrecision("bfloat16")], enable_checkpointing=True)
    trainer.fit(Logging(Statistics()), loader([torch.randn(8, 4)]))
    assert torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)


def in_place(teacher, student):
    teacher.mul_(0.999).add_(student, alpha=0.001)


def through_data(teacher, student):
    in_place(teacher.data, student.data)


def by_new_data(teacher, student):
    teacher.data = teacher.data * 0.999 + student.data * 0.001


class Taught(nn.Module):
    def __init__(self, update, is_frozen=True):
        super().__init__()
        self.student, self.update = nn.Linear(4, 4), update
        self.teacher = copy.deepcopy(self.student).requires_grad_(not is_frozen)

    def forward(self, x):
        with torch.no_grad():
            self.update(self.teacher.weight, self.student.weight)
            target = self.teacher(x.to(self.teacher.weight.dtype))
        return self.student(x) - target + 1


@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("update", [in_place, through_data, by_new_data])
def test_a_teacher_that_the_step_updates_is_refused_with_a_way_out(update, is_frozen):
    batches = list(torch.randn(20, 8, 4))
    with pytest.raises(
        RuntimeError, match=r"'layer.teacher.weight'.*on_train_batch_end.*keep_float32"
    ):
        fit(Taught(update, is_frozen), batches, rate=0.1)
    expected = copy.deepcopy(found := Taught(update, is_frozen))
    start = expected.teacher.weight.clone()
    fit(found, batches, rate=0.1, keep_float32="layer.teacher")
    fit(expected, batches, None, rate=0.1)
    assert (expected.teacher.weight - start).abs().max() > 5e-4
    torch.testing.assert_close(found.teacher.weight, expected.teacher.weight, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "update",
    [
        lambda teacher, student: teacher.data_ptr(),  # as a fused kernel does
        lambda teacher, student: teacher.data.copy_(student),
        lambda teacher, student: student.data.clamp_(-0.1, 0.1),
    ],
)
def test_a_read_a_copy_and_a_clamp_are_no_lost_update(update):
    assert fit(Taught(update), list(torch.randn(4, 8, 4)), rate=0.1).global_step == 4


@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_a_checkpoint_within_a_step_holds_the_masters(moment):
    def save(*_):
        model.trainer.save_checkpoint("within.ckpt")
        assert model.layer.head.weight.dtype is torch.bfloat16

    model = Stepping(Tables())
    head = model.layer.head
    (head.register_forward_hook if moment == "forward" else head.register_full_backward_hook)(save)
    make_trainer(plugins=[MasterWeightsPrecision("bfloat16")]).fit(
        model, loader([torch.randn(2, 4, 8)])
    )
    saved = torch.load("within.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)
    assert "state_dict" not in vars(model)
