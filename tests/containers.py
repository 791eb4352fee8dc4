"""Awkward containers. Each kind is a function of two tensors, a path to each, and a check."""

import collections
import dataclasses
import functools
import types
import typing

import attrs
import pydantic
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree
from torch_geometric.data import Batch, Data, HeteroData
from transformers import BatchEncoding, BatchFeature
from transformers.modeling_outputs import BaseModelOutput

Pair = collections.namedtuple("Pair", "a b")


class TypedPair(typing.NamedTuple):
    a: torch.Tensor
    b: torch.Tensor


class TaggedDict(dict):
    def __init__(self, tag, a, b):
        super().__init__(a=a, b=b)
        self.tag = tag


class TaggedList(list):
    def __init__(self, tag, a, b):
        super().__init__([a])
        self.tag, self.b = tag, b


class TaggedTuple(tuple):
    def __new__(cls, tag, a, b):
        made = super().__new__(cls, (a, b))
        made.tag = tag
        return made


class TaggedOrdered(collections.OrderedDict):
    def __init__(self, tag, a, b):
        super().__init__(b=b, a=a)
        self.move_to_end("b")
        self.tag = tag


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class DotDict(dict):
    __getattr__ = dict.__getitem__


class SlottedMapping(collections.abc.Mapping):
    __slots__ = ("_items", "tag")

    def __init__(self, tag, **items):
        self._items, self.tag = items, tag

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@dataclasses.dataclass
class Plain:
    a: torch.Tensor
    b: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    a: torch.Tensor
    b: torch.Tensor
    tag: str = "tag"


@dataclasses.dataclass(frozen=True)
class Late:
    a: torch.Tensor
    later: dataclasses.InitVar[torch.Tensor]
    b: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self, later):
        object.__setattr__(self, "b", later)


@dataclasses.dataclass
class Cached:
    a: torch.Tensor
    make: typing.Callable

    def __post_init__(self):
        assert self.b is not None

    @functools.cached_property
    def b(self):
        return self.make()


@attrs.frozen
class Attrs:
    a: torch.Tensor
    _b: torch.Tensor

    @property
    def b(self):
        return self._b


class Model(pydantic.BaseModel, arbitrary_types_allowed=True, frozen=True, extra="allow"):
    a: torch.Tensor
    tag: str = "tag"


class Holder:
    def __init__(self, a, b):
        self.a, self.b = a, b


class Registered(Holder):
    pass


_pytree.register_pytree_node(Registered, lambda r: ([r.a, r.b], None), lambda c, _: Registered(*c))


class MovesInPlace(Holder):
    def to(self, device):
        self.a, self.b = self.a.to(device), self.b.to(device)


class MovesAnew(Holder):
    def to(self, device, non_blocking=False):
        return MovesAnew(self.a.to(device), self.b.to(device))


def _hetero(a, b):
    graph = HeteroData()
    graph["paper"].x, graph["author"].x = a, b
    return graph


def _tagged(moved):
    return moved.tag == "tag"


def kind(make, paths=("a", "b"), check=lambda moved: True):
    return make, paths, check


INDICES = ("0", "1")
KINDS = {
    "dict": kind(lambda a, b: {"a": a, "b": b, "n": 3}, check=lambda m: m["n"] == 3),
    "list": kind(lambda a, b: [a, b], INDICES),
    "tuple": kind(lambda a, b: (a, b), INDICES),
    "integer keys": kind(lambda a, b: {0: a, 1: b}, INDICES),
    "late in a list": kind(lambda a, b: [a, *"text" * 5, b], ("0", "21")),
    "late in spans": kind(lambda a, b: [[*[(1, 2)] * 9, (3, a)], b], ("0.9.1", "1")),
    "OrderedDict": kind(lambda a, b: collections.OrderedDict(a=a, b=b)),
    "defaultdict": kind(
        lambda a, b: collections.defaultdict(list, a=a, b=b), check=lambda m: m["new"] == []
    ),
    "Counter": kind(lambda a, b: collections.Counter({"a": a, "b": b})),
    "deque": kind(lambda a, b: collections.deque([a, b], 5), INDICES, lambda m: m.maxlen == 5),
    "ChainMap": kind(
        lambda a, b: collections.ChainMap({"a": a}, {"b": b}), check=lambda m: len(m.maps) == 2
    ),
    "UserDict": kind(lambda a, b: collections.UserDict(a=a, b=b)),
    "UserList": kind(lambda a, b: collections.UserList([a, b]), INDICES),
    "namedtuple": kind(Pair),
    "namedtuple by index": kind(Pair, INDICES),
    "NamedTuple": kind(TypedPair),
    "return type": kind(lambda a, b: torch.return_types.max((a, b)), ("values", "indices")),
    "mappingproxy": kind(lambda a, b: types.MappingProxyType({"a": a, "b": b})),
    "dict subclass": kind(functools.partial(TaggedDict, "tag"), check=_tagged),
    "list subclass": kind(functools.partial(TaggedList, "tag"), ("0", "b"), _tagged),
    "tuple subclass": kind(functools.partial(TaggedTuple, "tag"), INDICES, _tagged),
    "OrderedDict subclass": kind(
        functools.partial(TaggedOrdered, "tag"), check=lambda m: _tagged(m) and [*m] == ["a", "b"]
    ),
    "read-only dict": kind(lambda a, b: FrozenDict(a=a, b=b)),
    "own __dict__": kind(lambda a, b: AttrDict(a=a, b=b), check=lambda m: m.a is m["a"]),
    "own __getattr__": kind(lambda a, b: DotDict(a=a, b=b)),
    "slotted Mapping": kind(lambda a, b: SlottedMapping("tag", a=a, b=b), check=_tagged),
    "dataclass": kind(Plain),
    "frozen slots dataclass": kind(FrozenSlots, check=_tagged),
    "init=False field": kind(Late),
    "cached property": kind(lambda a, b: Cached(a, lambda: b)),
    "attrs": kind(Attrs),
    "pydantic": kind(lambda a, b: Model(a=a, b=b), check=_tagged),
    "SimpleNamespace": kind(lambda a, b: types.SimpleNamespace(a=a, b=b)),
    "pytree node": kind(Registered),
    ".to in place": kind(MovesInPlace),
    ".to anew": kind(MovesAnew),
    "PackedSequence": kind(
        lambda a, b: [PackedSequence(a, torch.tensor([2])), b],
        ("0.data", "1"),
        lambda m: m[0].batch_sizes.is_cpu,
    ),
    "BatchEncoding": kind(lambda a, b: BatchEncoding({"a": a, "b": b})),
    "BatchFeature": kind(lambda a, b: BatchFeature({"a": a, "b": b})),
    "ModelOutput": kind(
        lambda a, b: BaseModelOutput(last_hidden_state=a, hidden_states=(b,)),
        ("last_hidden_state", "hidden_states.0"),
        lambda m: m.last_hidden_state is m["last_hidden_state"],
    ),
    "TensorDict": kind(
        lambda a, b: TensorDict({"a": a, "next": {"b": b}}, [2]).lock_(),
        ("a", "next.b"),
        lambda m: m.batch_size == (2,) and m[0].batch_size == (),
    ),
    "PyG graph": kind(lambda a, b: Data(x=a, y=b), ("x", "y"), lambda m: m.num_nodes == 2),
    "PyG batch": kind(
        lambda a, b: Batch.from_data_list([Data(x=a[i : i + 1], y=b[i : i + 1]) for i in (0, 1)]),
        ("x", "y"),
        lambda m: m.num_graphs == 2 and m[1].x.shape == (1, 3),
    ),
    "PyG hetero": kind(_hetero, ("paper.x", "author.x"), lambda m: m.num_nodes == 4),
    "decoder cache": kind(
        lambda a, b: {"layers": ({"self": (a, None)}, {"self": (None, b)})},
        ("layers.0.self.0", "layers.1.self.1"),
    ),
}


def reach(node, path):
    """Follow a path as a user's own code would."""
    for part in path.split("."):
        if part.isdigit():
            node = node[int(part)]
        elif isinstance(node, (collections.abc.Mapping, HeteroData)):
            node = node[part]
        else:
            node = getattr(node, part)
    return node
