"""What a step sees of the model, and what becomes of the changes that it makes."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics.classification import BinaryAUROC

from lightning_devmove import MasterWeightsPrecision

from .helpers import make_trainer
from .test_master_weights import HALVES, Model, assert_same, fit, loader, make_batches, oracle

UNROUNDED = 1 + 2**-20


class Around(L.LightningModule):
    """One SGD step at rate 1 subtracts the gradient."""

    def __init__(self, layer, run=lambda layer, x: layer(x), rate=1.0):
        super().__init__()
        self.layer, self.run, self.rate = layer, run, rate

    def training_step(self, batch, batch_idx):
        output = self.run(self.layer, batch)
        output = (output[0] if isinstance(output, tuple) else output).float()
        return (output * torch.linspace(-1, 1, output.numel()).to(output).view_as(output)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def attention(layer, x):
    return layer(x, x, x)


def normed(norm):
    return nn.Sequential(nn.Conv1d(4, 4, 1), norm, nn.Conv1d(4, 2, 1))


LAYERS = {
    "lstm": lambda: Around(nn.LSTM(8, 8, 2)),
    "gru": lambda: Around(nn.GRU(8, 8)),
    "attention": lambda: Around(nn.MultiheadAttention(8, 2), attention),
    "encoder": lambda: Around(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu")),
    "batch norm": lambda: Around(normed(nn.BatchNorm1d(4))),
    "bare batch norm": lambda: Around(normed(nn.BatchNorm1d(4, affine=False))),
    "instance norm": lambda: Around(normed(nn.InstanceNorm1d(4, 1e-5, 0.1, True, True))),
    "group norm": lambda: Around(normed(nn.GroupNorm(2, 4))),
    "weight norm": lambda: Around(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))),
    "spectral norm": lambda: Around(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "sparse embedding": lambda: Around(
        nn.Embedding(5, 8, sparse=True), lambda layer, x: layer((x > 0).long())
    ),
    "max_norm": lambda: Around(
        nn.Embedding(5, 8, max_norm=1.0), lambda layer, x: layer((x > 0).long())
    ),
}


def check_layer_follows_float32(name, **options):
    model, batches = LAYERS[name](), [torch.randn(3, 4, 8) for _ in range(2)]
    expected, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = expected.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        expected.training_step(batch, 0).backward()
        optimizer.step()
    fit(model, batches, **options)
    wanted, found = (
        torch.cat([(value - start[key]).flatten() for key, value in m.state_dict().items()])
        for m in (expected, copy.deepcopy(model))
    )
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_changes_as_it_does_in_float32(name):
    check_layer_follows_float32(name)


def check_recomputation(reentrant, **options):
    layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    plain = Around(copy.deepcopy(layers))
    recomputed = Around(layers, lambda m, x: checkpoint(m[1], m[0](x), use_reentrant=reentrant))
    batches = [torch.randn(3, 8)] * 2
    fit(plain, batches, **options)
    fit(recomputed, batches, **options)
    assert_same(recomputed, plain)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    check_recomputation(reentrant)


# torch.compile hides this warning of its own, unless warnings are errors.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_compiled_model_is_compiled_once_and_trains_alike():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, batches = Model(), make_batches(4)
    expected = copy.deepcopy(model.net)
    oracle(expected, batches, torch.float16)
    compiled = torch.compile(model, backend=backend)
    counts = []
    fit(
        compiled,
        batches,
        callbacks=[LambdaCallback(on_after_backward=lambda *_: counts.append(len(graphs)))],
    )
    assert_same(model.net, expected)
    assert counts[1] == counts[-1] > 0


def holder():
    layer = nn.Linear(8, 8)
    layer.register_buffer("table", torch.full((3,), UNROUNDED))
    layer.frozen = nn.Parameter(torch.full((3,), UNROUNDED), requires_grad=False)
    layer.trained = nn.Parameter(torch.full((3,), UNROUNDED))
    return layer


def run_with(action, layer, plugin=None, steps=1, **options):
    def run(layer, x):
        action(layer)
        return layer(x) + 0 * layer.trained.sum()

    fit(Around(layer, run, rate=0.0), [torch.randn(3, 8)] * steps, plugin, **options)


def in_place(tensor):
    with torch.no_grad():
        tensor[0] = 5


def through_data(tensor):
    tensor.data[0] = 5


def by_new_data(tensor):
    tensor.data = torch.cat([tensor.new_full((1,), 5), tensor.data[1:]])


@pytest.mark.parametrize("edit", [in_place, through_data, by_new_data])
@pytest.mark.parametrize("name", ["table", "trained"])
def test_an_edit_in_a_step_is_kept_and_rounds_nothing_else(name, edit):
    layer = holder()
    original = getattr(layer, name)
    run_with(lambda layer: edit(getattr(layer, name)), layer)
    assert getattr(layer, name) is original
    assert original.tolist() == [5, UNROUNDED, UNROUNDED]


def test_a_target_network_set_to_the_online_one_within_a_step():
    layer = holder()
    layer.trained.data.fill_(3)
    run_with(lambda layer: setattr(layer.frozen, "data", layer.trained.data), layer)
    assert layer.frozen.tolist() == [3] * 3


def test_a_buffer_that_a_step_replaces_returns_to_float32():
    layer = holder()
    run_with(lambda m: setattr(m, "table", torch.cat([m.table, m.table + 1])), layer, steps=2)
    assert layer.table.dtype is torch.float32
    assert (layer.table - (UNROUNDED - 1)).tolist() == [1] * 3 + [2] * 6 + [3] * 3


def test_sparse_and_resized_buffers():
    def edit(layer):
        layer.sparse.mul_(2)
        layer.table.data = layer.table.data[:1]

    layer = holder()
    layer.register_buffer("sparse", torch.eye(2).to_sparse())
    run_with(edit, layer, steps=2)
    assert torch.equal(layer.sparse.to_dense(), 4 * torch.eye(2))
    assert layer.table.tolist() == [UNROUNDED]


def test_edits_in_inference_mode_are_kept():
    class Counting(Around):
        def validation_step(self, batch, batch_idx):
            self.layer.table += 1
            self.layer.other = self.layer.other + 1

    model = Counting(holder())
    model.layer.register_buffer("other", torch.zeros(()))
    trainer = make_trainer(plugins=[MasterWeightsPrecision()])
    trainer.validate(model, loader([torch.zeros(1)] * 2), verbose=False)
    assert (model.layer.table.tolist(), model.layer.other.item()) == ([2 + UNROUNDED] * 3, 2)
    assert not model.layer.other.is_inference()


def test_an_edit_between_forward_and_backward_is_not_undone():
    layer = holder()
    halve = LambdaCallback(on_before_zero_grad=lambda *_: layer.trained.data.mul_(0.5))
    run_with(lambda layer: through_data(layer.trained), layer, callbacks=[halve])
    assert layer.trained.tolist() == [2.5, UNROUNDED / 2, UNROUNDED / 2]


def test_unfreezing_within_a_step_is_an_error():
    with pytest.raises(RuntimeError, match=r"switched on for 'layer.frozen'"):
        run_with(lambda layer: layer.frozen.requires_grad_(), holder())


def test_a_frozen_half_part_is_used_as_it_is_and_cannot_be_unfrozen():
    layer, seen = holder(), []
    layer.frozen.data = layer.frozen.data.half()
    unfreeze = LambdaCallback(on_train_batch_end=lambda *_: layer.frozen.requires_grad_())
    with pytest.raises(ValueError, match=r"Found torch.float16 for 'layer.frozen'"):
        run_with(lambda layer: seen.append(layer.frozen), layer, steps=2, callbacks=[unfreeze])
    assert len(seen) == 1
    assert seen[0] is layer.frozen


@pytest.mark.parametrize("dtype", HALVES)
def test_what_stays_float32_within_a_step(dtype):
    layer, seen = holder(), {}
    layer.trained.note = "kept"
    layer.register_buffer("table_2", torch.ones(1))
    layer.part, layer.norm = nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, affine=False)
    layer.metric = BinaryAUROC(thresholds=3)

    def look(layer):
        assert layer.trained.note == "kept"
        seen.update(layer.named_parameters())
        seen.update(layer.named_buffers())

    run_with(look, layer, MasterWeightsPrecision(dtype, keep_float32=["layer.table", "layer.part"]))
    assert {name for name, tensor in seen.items() if tensor.dtype is torch.float32} == {
        "table",
        "table_2",
        "part.weight",
        "norm.running_mean",
        "norm.running_var",
        "metric.thresholds",
    }


def test_a_layers_gradient_is_ready_before_backward_reaches_earlier_layers():
    """DDP overlaps communication with backward only if this holds."""
    layers, order = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), []
    layers[1].weight.register_post_accumulate_grad_hook(lambda _: order.append("late weight"))

    def run(layers, x):
        early = layers[0](x)
        early.register_hook(lambda _: order.append("early output"))
        return layers[1](early.tanh())

    fit(Around(layers, run), [torch.randn(3, 8)])
    assert order == ["late weight", "early output"]


def test_forward_context_gives_hooks_the_half_model():
    outputs = []

    def sample(trainer, model):
        with trainer.precision_plugin.forward_context():
            outputs.append(model(x=torch.ones(2, 4)))
        outputs.append(model(torch.ones(2, 4)))

    fit(Model(), make_batches(1), callbacks=[LambdaCallback(on_train_epoch_end=sample)])
    assert [output.dtype for output in outputs] == [torch.float16, torch.float32]
