"""What each private name used by the precision plugin is assumed to do."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import Precision
from torch import nn

from lightning_devmove import _private
from lightning_devmove.trainer.adapter import loops

from .test_master_weights import Model, fit, make_batches


def test_tensor_tables_decide_what_a_module_sees():
    layer = nn.BatchNorm1d(2)
    parameters, buffers = _private.tensor_tables(layer)
    parameters["weight"], buffers["running_mean"] = half, other = layer.weight.half(), torch.ones(2)
    assert layer.weight is half
    assert next(layer.parameters()) is half
    assert layer.running_mean is other


def test_set_reported_dtype_casts_nothing():
    model = Model()
    loops.set_reported_dtype(model, torch.float16)
    assert (model.dtype, model.net[0].weight.dtype) == (torch.float16, torch.float32)


def check_writes_are_seen(device):
    def watched():
        tensor = torch.ones(2, device=device)
        _private.watch_for_writes(tensor)
        return tensor

    x = torch.randn(3, 2, device=device)
    read, edited, replaced, statistic = (watched() for _ in range(4))
    _ = x * read
    edited.data.add_(1)
    replaced.data = replaced + 1
    F.batch_norm(x, statistic, torch.ones(2, device=device), training=True)
    seen = map(_private.may_have_been_written, (read, edited, replaced, statistic))
    assert list(seen) == [False, True, True, True]
    tensor = torch.ones(2, device=device)
    address = tensor.data_ptr()
    _private.watch_for_writes(tensor)
    assert tensor.add_(1).data_ptr() == address


def test_writes_are_seen_and_reads_are_not():
    check_writes_are_seen("cpu")


@pytest.mark.parametrize("early", [False, True])
def test_run_backward_early(early):
    leaf, order = torch.ones((), requires_grad=True), []
    older, newer = leaf * 2, leaf * 3
    older.register_hook(lambda _: order.append("older"))
    newer.register_hook(lambda _: order.append("newer"))
    if early:
        _private.run_backward_early(older)
    (older + newer).backward()
    assert order[0] == ("older" if early else "newer")


def test_raising_an_overflow_flag_skips_the_step():
    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", 4.0)
    optimizer = torch.optim.SGD([weight], 1.0)
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    (flag,) = _private.overflow_flags(scaler, optimizer)
    assert flag == 0
    flag.fill_(1)
    scaler.step(optimizer)
    scaler.update()
    assert (weight.item(), scaler.get_scale()) == (1, 2)


def test_call_hooks_and_clip():
    model, calls = Model(), []
    trainer = fit(model, make_batches(1))
    model.on_before_optimizer_step = lambda *_: calls.append("hook")
    model.configure_gradient_clipping = lambda *_, **__: calls.append("clip")
    loops.call_hooks_and_clip(Precision(), model, trainer.optimizers[0])
    assert calls == ["hook", "clip"]
