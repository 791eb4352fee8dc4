import doctest
import io

import lightning as L
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from lightning_devmove import BatchTransfer, move_to_cpu, move_to_cuda, move_to_device
from lightning_devmove.batches import pinning
from lightning_devmove.batches.streams import SideStream
from lightning_devmove.trainer import pipeline

from ..helpers import make_trainer
from ..tensor_kinds import (
    DTYPES,
    assert_packed_like_ordinary,
    awkward_tensors,
    dense,
    random_tensor,
)

ABOUT_10_MS = 20_000_000


def copies_to_the_gpu(function):
    function()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if "HtoD" in event.name]


def small_tensors():
    shapes = [], [3], [5, 7], [5, 7], [3000], [3000], [3000]
    return [random_tensor(dtype, shape) for dtype in DTYPES for shape in shapes]


def test_small_tensors_cross_in_one_pinned_copy():
    tensors = small_tensors()
    (copy,) = copies_to_the_gpu(lambda: move_to_cuda(tensors))
    assert "Pinned" in copy


@pytest.fixture
def many_threads():
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(1)


def test_a_few_tensors_go_directly():
    batch = [torch.rand(1 << 20), torch.rand(1 << 14).pin_memory(), torch.rand(3), torch.rand(3)]
    names = copies_to_the_gpu(lambda: move_to_cuda(batch))
    assert sorted("Pinned" in name for name in names) == [False, False, False, True]


@pytest.mark.usefixtures("many_threads")
def test_large_pageable_tensors_are_pinned_first_and_arrive_as_with_to():
    images = torch.rand(17, 3, 301, 303)
    batch = [images, images.to(memory_format=torch.channels_last), images[:, 1:, ::2].mT]
    batch += images > 0.5, images[:1].expand(5, -1, -1, -1), images.cfloat().conj()
    names = copies_to_the_gpu(lambda: move_to_cuda(batch))
    assert len(names) >= len(batch) and all("Pinned" in name for name in names)
    for tensor, moved in zip(batch, move_to_cuda(batch), strict=True):
        torch.testing.assert_close(moved, tensor.cuda(), rtol=0, atol=0, check_stride=True)


@pytest.mark.usefixtures("many_threads")
def test_a_pinned_copy_does_not_wait_and_its_source_may_be_refilled(monkeypatch):
    values, busy = torch.zeros(1 << 20), torch.cuda.Event()
    torch.cuda._sleep(50 * ABOUT_10_MS)
    warm = [move_to_cuda(values) for _ in range(8)]  # allocating may wait for the device
    del warm
    torch.cuda.synchronize()
    torch.cuda._sleep(50 * ABOUT_10_MS)
    busy.record()
    moved = [move_to_cuda(values.fill_(number)) for number in range(8)]
    assert not busy.query()
    monkeypatch.setattr(pinning, "MOST_BYTES_UNDER_WAY", values.nbytes)
    moved.append(move_to_cuda(values.fill_(8)))
    assert busy.query() and all((tensor == n).all() for n, tensor in enumerate(moved))


def test_packed_tensors_act_as_ordinary_ones():
    tensors = small_tensors()
    moved = move_to_cuda(tensors)
    torch.save(moved, io.BytesIO())
    assert_packed_like_ordinary(tensors, moved)
    weight = torch.ones((), device="cuda", requires_grad=True)
    first, second, *_ = move_to_cuda([torch.ones(4) for _ in range(30)])
    product = (weight * first).sum()
    second.mul_(weight)
    (product + second.sum()).backward()
    assert weight.grad.item() == 8


def test_keeping_one_tensor_does_not_keep_the_batch():
    before = torch.cuda.memory_allocated()
    kept = move_to_cuda([torch.rand(4096) for _ in range(500)])[0]
    assert kept.is_cuda and torch.cuda.memory_allocated() - before == kept.nbytes


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
@pytest.mark.parametrize("dtype", [None, torch.half])
def test_awkward_tensors(dtype):
    batch = awkward_tensors()
    moved = move_to_device(batch, 0, dtype=dtype)
    for name, tensor in batch.items():
        expected = tensor.to("cuda", dtype if tensor.dtype is torch.float32 else None)
        assert (type(moved[name]), moved[name].layout) == (type(expected), expected.layout), name
        assert moved[name].is_cuda and moved[name].requires_grad == tensor.requires_grad
        assert torch.equal(dense(moved[name]), dense(expected)), name
    assert moved["channels_last"].is_contiguous(memory_format=torch.channels_last)


def test_every_container():
    containers = pytest.importorskip("tests.containers", exc_type=ImportError)
    for name, (make, paths, check) in containers.KINDS.items():
        values = torch.rand(2, 3), torch.rand(2, 3)
        moved = move_to_cuda(make(*values))
        assert check(moved) and all(containers.reach(moved, path).is_cuda for path in paths), name
        back = move_to_cpu(moved)
        assert all(torch.equal(containers.reach(back, p), v) for p, v in zip(paths, values)), name


def test_staging_memory_is_not_reused_while_its_copy_waits():
    torch.cuda._sleep(10 * ABOUT_10_MS)
    moved = [move_to_cuda([torch.full((9 * k,), n) for k in range(1, 30)]) for n in range(100)]
    assert all((tensor == n).all() for n, batch in enumerate(moved) for tensor in batch)


def test_the_example_that_is_skipped_without_a_gpu():
    source = move_to_cuda.__doc__.replace("# doctest: +SKIP", "")
    example = doctest.DocTestParser().get_doctest(source, {}, "move_to_cuda", None, 0)
    assert doctest.DocTestRunner().run(example) == (0, 3)


def test_a_copy_to_the_host_is_ready_on_return():
    values = torch.zeros(1 << 20, device="cuda", dtype=torch.half)
    torch.cuda._sleep(5 * ABOUT_10_MS)
    back = move_to_cpu({"values": values.add_(3)})["values"]
    assert back.dtype is torch.float32 and (back == 3).all()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_moving_and_checking_for_overflow_need_no_sync():
    batch = [*small_tensors(), torch.rand(1 << 22), torch.rand(1 << 22).pin_memory()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        move_to_device(batch, "cuda", dtype=torch.half)
        with pytest.raises(ValueError, match="'0' would overflow"):
            move_to_device([torch.full((1 << 20,), 1e9)], "cuda", dtype=torch.half)
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Racer(L.LightningModule):
    """Reads its batch only after a delay, and churns the allocator in between."""

    def __init__(self, delay):
        super().__init__()
        self.weight, self.delay, self.seen = torch.nn.Parameter(torch.ones(())), delay, []

    def training_step(self, batch):
        torch.cuda._sleep(self.delay)
        for size in (100, 1 << 18):
            torch.full((size,), -1.0, device=self.device)
        tensors = [batch["large"], batch["pinned"], *batch["deep"][0]["small"]]
        self.seen.append(torch.stack([bound for t in tensors for bound in t.float().aminmax()]))
        return self.weight * 1

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def numbered(number):
    small = [torch.full((100,), number), torch.full((100,), float(number))]
    large = torch.full((1 << 18,), float(number))
    return {"large": large, "pinned": large.pin_memory(), "deep": [{"small": small}]}


def race(slow, monkeypatch):
    """Whether every batch held its own number, in all four loops."""
    if slow == "copy":
        run = SideStream.run
        monkeypatch.setattr(
            SideStream,
            "run",
            lambda self, work: run(self, lambda: (torch.cuda._sleep(ABOUT_10_MS), work())[1]),
        )
    model, data = (
        Racer(ABOUT_10_MS if slow == "compute" else 1),
        DataLoader(range(24), None, collate_fn=numbered),
    )
    trainer = make_trainer(accelerator="cuda", callbacks=[BatchTransfer(prefetch=2)])
    trainer.fit(model, data, data)
    trainer.test(model, data)
    trainer.predict(model, data, return_predictions=False)
    return bool((torch.stack(model.seen).cpu() == torch.arange(24).repeat(4)[:, None]).all())


@pytest.mark.parametrize("slow", ["copy", "compute"])
def test_prefetch_has_no_race(slow, monkeypatch):
    assert race(slow, monkeypatch)


@pytest.mark.parametrize(
    ("slow", "owner", "guard"),
    [("copy", SideStream, "wait_for"), ("compute", torch.cuda.Stream, "wait_stream")],
)
def test_the_race_test_fails_without_each_guard(slow, owner, guard, monkeypatch):
    monkeypatch.setattr(owner, guard, lambda *_: None)
    assert not race(slow, monkeypatch)


def numbered_in_a_worker(number):
    small = [torch.full((100,), number) for _ in range(30)]
    large = torch.full((1 << 19,), float(number))
    return {"large": large, "pinned": large[:1000].clone(), "deep": [{"small": small}]}


@pytest.mark.parametrize("slow", ["copy", "compute"])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_the_default_prefetch_for_loaders_with_workers_has_no_race(slow, pin_memory, monkeypatch):
    monkeypatch.setattr(pipeline, "PREFETCH_WITH_WORKERS", 1)
    run, staged = SideStream.run, []

    def slowly(work):
        staged.append(torch.cuda._sleep(ABOUT_10_MS if slow == "copy" else 1))
        return work()

    monkeypatch.setattr(SideStream, "run", lambda self, work: run(self, lambda: slowly(work)))
    options = {"collate_fn": numbered_in_a_worker, "num_workers": 2, "pin_memory": pin_memory}
    model = Racer(ABOUT_10_MS if slow == "compute" else 1)
    data = DataLoader(range(16), None, **options)
    trainer = make_trainer(accelerator="cuda", callbacks=[BatchTransfer()])
    trainer.fit(model, data, data)
    trainer.predict(model, data, return_predictions=False)
    assert len(staged) == 48
    assert (torch.stack(model.seen).cpu() == torch.arange(16).repeat(3)[:, None]).all()


def test_prefetch_waits_for_a_loader_that_computes_on_the_device():
    def computed(number):
        values = torch.zeros(1 << 18, device="cuda")
        torch.cuda._sleep(ABOUT_10_MS)
        return {"large": values.add_(number), "pinned": values, "deep": [{"small": []}]}

    model, callback = Racer(1), BatchTransfer(torch.bfloat16, prefetch=2)
    trainer = make_trainer(accelerator="cuda", callbacks=[callback])
    trainer.test(model, DataLoader(range(12), None, collate_fn=computed))
    assert (torch.stack(model.seen).cpu() == torch.arange(12)[:, None]).all()
