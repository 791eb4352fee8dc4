"""Batches of the shapes that real models use, and the peers that move them."""

import dataclasses

import optree
import torch
from accelerate.utils import recursively_apply, send_to_device
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning_utilities import apply_to_collection
from tensordict import TensorDict


@dataclasses.dataclass
class Part:
    ids: torch.Tensor
    mask: torch.Tensor
    name: str


optree.register_pytree_node(
    Part, lambda p: ((p.ids, p.mask), p.name), lambda name, t: Part(*t, name), namespace="benchmark"
)


def make_batches():
    def ints(*shape):
        return torch.randint(1000, shape)

    tokens = {"input_ids": ints(32, 128), "attention_mask": ints(32, 128)}
    return {
        "(x, y) pair": (torch.rand(64, 128), ints(64)),
        "translation": {
            "id": ints(32),
            "nsentences": 32,
            "ntokens": 960,
            "net_input": {
                "src_tokens": ints(32, 30),
                "src_lengths": ints(32),
                "prev": ints(32, 30),
            },
            "target": ints(32, 30),
        },
        "text with strings": {
            **tokens,
            "text": [f"sentence {row}" for row in range(32)],
            "words": [[f"word{n}" for n in range(40)] for _ in range(32)],
        },
        "detection": (
            [torch.rand(3, 300, 400) for _ in range(8)],
            [
                {"boxes": torch.rand(n, 4), "labels": ints(n), "area": torch.rand(n), "id": ints(1)}
                for n in range(3, 11)
            ],
        ),
        "50 small features": {f"f{n}": torch.rand(64) if n % 3 else ints(64) for n in range(50)},
        "300 small features": {
            f"f{n}": torch.rand(64, 1 + n % 4) if n % 3 else ints(64) for n in range(300)
        },
        "span tuples": {
            **tokens,
            "spans": [[(n, n + 2, "PER") for n in range(20)] for _ in range(32)],
        },
        "dataclasses": [Part(ints(16, 64), ints(16, 64) > 9, f"part {n}") for n in range(4)],
        "large images": {"image": torch.rand(64, 3, 224, 224), "label": ints(64)},
    }


def plain_recursion(fn, node):
    if isinstance(node, torch.Tensor):
        return fn(node)
    if isinstance(node, dict):
        return {key: plain_recursion(fn, value) for key, value in node.items()}
    if isinstance(node, list):
        return [plain_recursion(fn, value) for value in node]
    if isinstance(node, tuple):
        return tuple([plain_recursion(fn, value) for value in node])
    return node


def peers(batch, fn, device=None):
    """The peers that can apply `fn` to this batch or, given a device, move it."""

    def on_tensors(leaf):
        return fn(leaf) if isinstance(leaf, torch.Tensor) else leaf

    found = {
        "Lightning": lambda: apply_to_collection(batch, torch.Tensor, fn),
        "accelerate": lambda: recursively_apply(fn, batch),
        "optree": lambda: optree.tree_map(on_tensors, batch, namespace="benchmark"),
        "recursion": lambda: plain_recursion(fn, batch),
    }
    if device is not None:
        found["Lightning"] = lambda: move_data_to_device(batch, device)
        found["accelerate"] = lambda: send_to_device(batch, device, non_blocking=True)
    if isinstance(batch, list):  # these two pass over dataclasses without a word
        del found["accelerate"], found["recursion"]
    if isinstance(batch, dict):
        built = TensorDict(batch, [])  # not timed, as if the collate function had made it
        found["TensorDict"] = lambda: built.apply(fn)
        if device is not None:
            found["TensorDict"] = lambda: built.to(device, non_blocking=True)
    return found
