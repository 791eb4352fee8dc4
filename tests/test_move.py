import fnmatch
import io
import itertools
import multiprocessing
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_devmove import move_to_cpu, move_to_cuda, move_to_device
from lightning_devmove.batches import pack, pinning
from lightning_devmove.batches.move import make_policy, send

from .tensor_kinds import DTYPES, assert_packed_like_ordinary, awkward_tensors, dense, random_tensor


@pytest.mark.parametrize("device", [-1, "cpu", torch.device("cpu"), "cpu:0"])
def test_names_of_the_cpu(device):
    tensor = torch.ones(2)
    assert move_to_device([tensor], device)[0] is tensor


@pytest.mark.parametrize("device", [99, "cuda:99", "xpu:99"])
def test_a_missing_device_is_an_error_even_for_an_empty_batch(device):
    with pytest.raises(RuntimeError, match=r":99' is not available"):
        move_to_device({}, device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_move_to_cuda_never_falls_back():
    with pytest.raises(RuntimeError, match="sees 0 CUDA devices"):
        move_to_cuda(torch.ones(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": -2}, "or -1 for the CPU. Found -2"),
        ({"device": None}, "Found None"),
        ({"dtype": torch.int8}, "Found torch.int8"),
        ({"on_overflow": "ignore"}, "Found 'ignore'"),
        ({"keep_dtype": ["a..b"]}, "Found 'a..b'"),
        ({"keep_on_host": [1.5]}, "Found 1.5"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        move_to_device({}, **{"device": "cpu", **arguments})


def test_dtype_casts_float32_only():
    batch = {dtype: torch.ones(2, dtype=dtype) for dtype in DTYPES}
    moved = move_to_device(batch, "meta", dtype="bfloat16")
    assert {old: t.dtype for old, t in moved.items() if t.dtype != old} == {
        torch.float32: torch.bfloat16
    }


def test_move_to_cpu_widens_half_precision_only():
    moved = move_to_cpu({dtype: torch.ones(2, dtype=dtype) for dtype in DTYPES})
    assert {old: t.dtype for old, t in moved.items() if t.dtype != old} == {
        torch.float16: torch.float32,
        torch.bfloat16: torch.float32,
    }


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_rules_go_by_path_not_by_tensor(device):
    shared = torch.rand(3)
    batch = {"x": shared, "y": shared, "z": shared}
    moved = move_to_device(batch, device, dtype=torch.half, keep_dtype="y", keep_on_host="z")
    assert [(t.dtype, t.device.type) for t in moved.values()] == [
        (torch.half, device),
        (torch.float32, device),
        (torch.half, "cpu"),
    ]


def test_a_tuple_is_a_path_for_keys_with_dots():
    batch = {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}
    moved = move_to_device(batch, "meta", keep_on_host=[("a.b",)])
    assert moved["a.b"].is_cpu and moved["a"]["b"].is_meta


def selects(pattern, path):
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(selects(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    return bool(path) and fnmatch.fnmatch(path[0], pattern[0]) and selects(pattern[1:], path[1:])


@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "*", "**"]), min_size=1, max_size=4), max_size=3)
)
def test_patterns_select_what_a_naive_matcher_does(patterns):
    batch = {i: {j: {k: torch.ones(1) for k in "ab"} for j in "ab"} for i in "ab"}
    moved = move_to_device(batch, "meta", keep_on_host=[".".join(p) for p in patterns])
    for i, j, k in itertools.product("ab", repeat=3):
        assert moved[i][j][k].is_cpu == any(selects(pattern, (i, j, k)) for pattern in patterns)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("others", [0.0, torch.nan, -torch.inf])
def test_overflow_is_an_error_that_names_its_path(device, size, others):
    wide = torch.full((size,), others)
    wide[1] = -70000.0
    batch = {"ok": wide, "inputs": [torch.ones(2), wide]}
    with pytest.raises(ValueError, match=r"'inputs\.1' would overflow.*Found 70000"):
        move_to_device(batch, device, dtype=torch.half, keep_dtype=["ok"])


@given(st.floats(width=32) | st.floats(65500, 65540, width=32))
def test_only_what_would_become_infinite_is_refused(value):
    tensor = torch.tensor([value, 1.0])
    if tensor[0].isfinite() and tensor[0].half().isinf():
        with pytest.raises(ValueError, match="overflow"):
            move_to_device(tensor, "cpu", dtype=torch.half)
    else:
        cast = move_to_device(tensor, "cpu", dtype=torch.half)
        torch.testing.assert_close(cast, tensor.half(), rtol=0, atol=0, equal_nan=True)
    assert move_to_device(tensor, "cpu", dtype=torch.bfloat16).dtype is torch.bfloat16


@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_clamping_saturates_and_leaves_infinities(layout):
    tensor = layout(torch.tensor([1e9, -1e9, -torch.inf, 2.0]))
    cast = move_to_device(tensor, "cpu", dtype=torch.half, on_overflow="clamp")
    assert cast.to_dense().tolist() == [65504, -65504, -torch.inf, 2]
    assert tensor.to_dense()[0] == 1e9


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
def test_awkward_tensors_survive_a_cast():
    batch = awkward_tensors()
    cast = move_to_device(batch, "cpu", dtype=torch.half)
    for name, tensor in batch.items():
        expected = tensor.half() if tensor.dtype is torch.float32 else tensor
        assert (type(cast[name]), cast[name].layout) == (type(expected), expected.layout), name
        assert cast[name].requires_grad == tensor.requires_grad
        assert torch.equal(dense(cast[name]), dense(expected)), name
    assert cast["channels_last"].is_contiguous(memory_format=torch.channels_last)


shapes = st.lists(st.sampled_from([1, 2, 3, 17, 40]), max_size=3)


@given(
    st.lists(st.tuples(st.sampled_from(DTYPES), shapes, st.integers(1, 5)), min_size=1, max_size=12)
)
def test_packing_keeps_every_bit(specs):
    tensors = [random_tensor(dtype, shape) for dtype, shape, copies in specs for _ in range(copies)]
    tensors = [tensor for tensor in tensors if tensor.nbytes <= pack.SMALL_BYTES]
    tensors += [torch.rand(2, dtype=torch.complex64).conj() for _ in range(pack.FEWEST_PACKED)]
    packed = pack.send_packed(tensors, torch.device("cpu"))
    moved = [packed.pop(id(tensor)) for tensor in tensors]
    assert not packed
    assert_packed_like_ordinary(tensors, moved)
    torch.save(moved, io.BytesIO())


def test_only_enough_small_and_contiguous_tensors_are_packed():
    enough, cpu = [torch.ones(2) for _ in range(pack.FEWEST_PACKED)], torch.device("cpu")
    others = [torch.ones(2, 3).t(), torch.ones(pack.SMALL_BYTES), torch.ones(0)]
    assert pack.send_packed(others + enough, cpu).keys() == set(map(id, enough))
    assert pack.send_packed(others + enough[1:], cpu) == {}


def test_float64_bound_for_mps_is_refused_by_path():
    batch = {"kept": torch.ones(1).double(), "inner": [torch.ones(1).double()]}
    policy = make_policy(None, ["kept"], (), "error")
    with pytest.raises(ValueError, match=r"'inner\.0' is float64, which MPS lacks"):
        send(batch, torch.device("mps"), policy)  # it fails before it needs the device


@pytest.mark.parametrize("is_threaded", [False, True])
def test_pinned_chunks_make_up_what_to_would_give_and_only_so_many_are_under_way(
    is_threaded, monkeypatch
):
    """The chunks' arithmetic alone. tests/gpu has the pinning and the races."""
    empty, stream = torch.empty, mock.Mock()
    stream.record_event().query.return_value = False
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory, **k: empty(*size, **k))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(pinning, "_are_threads_quicker", lambda: is_threaded)
    monkeypatch.setattr(pinning, "CHUNK_BYTES", 56)
    monkeypatch.setattr(pinning, "MOST_BYTES_UNDER_WAY", 560)
    monkeypatch.setattr(pinning, "_throttle", pinning._Throttle())
    images = torch.rand(4, 3, 9, 11)
    tensors = [images, images.to(memory_format=torch.channels_last), images[:, 1:, ::2].mT]
    for tensor in (
        *tensors,
        images > 0.5,
        images[:1].expand(2, -1, -1, -1),
        images.cfloat().conj(),
        images.cfloat().conj().imag,
        images.view(-1)[1::2].bfloat16(),
        images.view(-1)[1::2],
    ):
        moved = pinning.send_pinned(tensor, torch.device("cpu"))
        torch.testing.assert_close(moved, tensor.clone(), rtol=0, atol=0, check_stride=True)
    waited = stream.record_event.return_value.synchronize.call_count
    assert stream.record_event.call_count - 1 - waited == 10
    assert images.untyped_storage().resizable()


def test_beside_a_loaders_workers_a_large_tensor_is_pinned_only_for_prefetch(monkeypatch):
    monkeypatch.setattr(pinning, "has_many_threads", lambda: True)
    monkeypatch.setattr(multiprocessing.process, "_children", set())  # those of earlier tests
    large = torch.empty(1 << 20)
    assert pinning.should_pin(large, must_not_wait=False)
    batches = iter(torch.utils.data.DataLoader(range(4), num_workers=1))
    assert not pinning.should_pin(large, must_not_wait=False)
    assert pinning.should_pin(large, must_not_wait=True)
    assert len(list(batches)) == 4
