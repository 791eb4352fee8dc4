import enum
import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils import _pytree
from transformers import PreTrainedTokenizerFast

from lightning_devmove import apply_to_sample, move_to_cpu, move_to_device

from .containers import KINDS, Holder, Pair, Plain, reach

Name = enum.Enum("Name", {"Y": "y"}, type=str)
every_kind = pytest.mark.parametrize(("make", "paths", "check"), KINDS.values(), ids=KINDS)


def tensors():
    return torch.rand(2, 3), torch.rand(2, 3)


@every_kind
def test_it_is_moved_intact_and_the_input_is_untouched(make, paths, check):
    batch = make(*tensors())
    before = [reach(batch, path) for path in paths]
    moved = move_to_device(batch, "meta")
    assert all(reach(batch, path) is old and old.is_cpu for path, old in zip(paths, before))
    assert type(moved) is type(batch)
    del batch
    gc.collect()
    assert all(reach(moved, path).is_meta for path in paths)
    assert check(moved)


@every_kind
def test_casting_and_paths_reach_into_it(make, paths, check):
    a, b = tensors()
    batch = {"inner": make(a, b)}
    first, second = (f"inner.{path}" for path in paths)
    cast = move_to_device(batch, "cpu", dtype=torch.bfloat16, keep_dtype=[second])
    assert torch.equal(reach(cast, first), a.bfloat16())
    assert torch.equal(reach(cast, second), b) and reach(cast, second).dtype is torch.float32
    assert reach(batch, first).dtype is torch.float32
    assert check(cast["inner"])
    moved = move_to_device(batch, "meta", keep_on_host=[second])
    assert reach(moved, first).is_meta and torch.equal(reach(moved, second), b)


@every_kind
def test_a_function_reaches_into_it(make, paths, check):
    a, b = tensors()
    doubled = apply_to_sample(lambda t: t * 2 if t.is_floating_point() else t, make(a, b))
    assert torch.equal(reach(doubled, paths[0]), a * 2)
    assert torch.equal(reach(doubled, paths[1]), b * 2)
    assert check(doubled)


@pytest.mark.parametrize("kind", [set, frozenset])
def test_sets(kind):
    moved = move_to_device(kind([torch.ones(1), "text"]), "meta")
    assert type(moved) is kind and "text" in moved
    assert [item.is_meta for item in moved - {"text"}] == [True]


def test_a_tokenizers_output_still_knows_its_words():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    encoding = PreTrainedTokenizerFast(tokenizer_object=tokenizer)(["a b a"], return_tensors="pt")
    moved = move_to_device(encoding, "meta")
    assert moved.input_ids.is_meta and moved.word_ids(0) == [0, 1, 2]
    assert encoding.input_ids.is_cpu


def test_a_tensordict_knows_its_new_device():
    batch = TensorDict({"a": torch.ones(2)}, [2], device="cpu")
    assert move_to_device(batch, "meta").device.type == "meta"
    assert batch.device.type == "cpu"


@pytest.mark.parametrize(
    "value",
    [None, {}, [], (), "text", b"bytes", range(3), np.ones(3), Holder(*tensors()), Plain, object()],
    ids=lambda value: type(value).__name__,
)
def test_what_is_empty_or_unknown_is_left_alone(value):
    assert move_to_device(value, "meta") is value
    assert move_to_device([value, torch.ones(1)], "meta", dtype=torch.half)[0] is value
    assert apply_to_sample(torch.neg, value) is value
    assert move_to_cpu(value) is value


def test_editing_the_result_leaves_the_input_alone_even_with_nothing_to_move():
    batch = {"inner": {"labels": torch.ones(1)}}
    move_to_device(batch, "cpu")["inner"].pop("labels")
    assert "labels" in batch["inner"]


def test_a_tensor_that_appears_twice_stays_one():
    shared = torch.ones(3)
    batch = {"a": shared, "b": [Pair(shared, shared)]}
    for result in (
        move_to_device(batch, "meta"),
        move_to_device(batch, "cpu", dtype=torch.half),
        apply_to_sample(lambda t: t.add_(1).clone(), batch),
    ):
        assert result["a"] is result["b"][0].a is result["b"][0].b is not shared
    assert shared.tolist() == [2, 2, 2]


def test_shared_containers_are_walked_once():
    batch = torch.ones(1)
    for _ in range(60):
        batch = [batch, batch]
    assert reach(move_to_device(batch, "meta"), ".".join("01" * 30)).is_meta


def nest(depth, wrap):
    batch = torch.ones(1)
    for _ in range(depth):
        batch = wrap(batch)
    return batch


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"k": x}, lambda x: Plain(x, None)])
def test_nesting_is_limited_to_100(wrap):
    assert type(move_to_device(nest(100, wrap), "meta")) is type(wrap(0))
    for depth in (101, 5000):
        with pytest.raises(ValueError, match=r"at most 100 containers deep.* below '\w\.\w"):
            move_to_device(nest(depth, wrap), "meta")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_batch_that_contains_itself_is_refused(device):
    inner = Plain(torch.ones(1), None)
    inner.b = [inner] * 1000
    with pytest.raises(ValueError, match=r"not contain itself.*'x\.b\.0' is the one at 'x'"):
        move_to_device({"x": inner}, device)


leaves = st.one_of(
    st.integers(0, 9).map(torch.tensor), st.text(max_size=2), st.none(), st.integers()
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=6),
        st.lists(inner, max_size=6).map(tuple),
        st.dictionaries(st.text(max_size=2), inner, max_size=4),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=40,
)


@given(trees)
def test_any_tree_gives_what_torchs_pytree_gives(tree):
    expected = _pytree.tree_map_only(torch.Tensor, lambda t: t + 1, tree)
    assert repr(apply_to_sample(lambda t: t + 1, tree)) == repr(expected)


def test_a_to_method_may_pass_its_options_to_one_that_takes_none():
    class Outer(Holder):
        def to(self, *args, **kwargs):
            return Outer(self.a.to(*args, **kwargs), self.b)

    class Boxes(Holder):
        def to(self, device):
            return Boxes(self.a.to(device), None)

    assert move_to_device(Outer(Boxes(torch.ones(1), None), None), "meta").a.a.is_meta


@pytest.mark.parametrize("path", [("t", Name.Y), ("t", "y"), "t.y"])
def test_keys_that_are_string_enums(path):
    moved = move_to_device({"t": {Name.Y: torch.ones(1)}}, "meta", keep_on_host=[path])
    assert moved["t"][Name.Y].is_cpu
