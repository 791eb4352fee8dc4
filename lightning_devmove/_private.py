"""Every use of a private name of torch, torchdata, TorchJD or torchmetrics.

Lightning's are in trainer/adapter. The tests named test_*contracts.py check what each assumes.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate

# torch


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """Copies with storage of their own. On CUDA, one kernel fills all those of one dtype."""
    clones = list(map(torch.empty_like, tensors))
    torch._foreach_copy_(clones, tensors)
    return clones


def multiply_all(tensors: list[Tensor], factor: float | Tensor) -> None:
    """In place. On CUDA, one kernel serves them all if they have the factor's dtype."""
    torch._foreach_mul_(tensors, factor)


def map_sparse_values(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """The public `values` wants a coalesced tensor, and coalescing waits for the device."""
    values = function(tensor._values())
    return torch.sparse_coo_tensor(tensor._indices(), values, tensor.shape, check_invariants=False)


def has_entries(gradient: Tensor) -> bool:
    """False of a sparse one without any row. This does not wait for the device."""
    return not gradient.is_sparse or gradient._nnz() > 0


def call_at_end_of_backward(action: Callable[[], None]) -> None:
    """From within one. Such actions run in order, and DDP's wait for the ranks is one of them."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def broadcast_buffers_if_due(model: DistributedDataParallel) -> None:
    if model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False


def flat_parameters(model: nn.Module) -> list[Tensor]:
    """The tensors in which FSDP gathers gradients, which `use_orig_params` hides."""
    found = (getattr(vars(part).get("_handle"), "flat_param", None) for part in model.modules())
    return [flat for flat in found if flat is not None]


def version_of(tensor: Tensor) -> object:
    """A value that changes with each in-place edit. An inference tensor's equals no other."""
    return object() if tensor.is_inference() else tensor._version


def is_pytree_node(cls: type) -> bool:
    return cls in _pytree.SUPPORTED_NODES


def pytree_children(node: Any) -> list[Any]:
    return list(_pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)[0])


def pytree_rebuild(node: Any, children: list[Any]) -> Any:
    definition = _pytree.SUPPORTED_NODES[type(node)]
    return definition.unflatten_fn(children, definition.flatten_fn(node)[1])


def tensor_tables(module: nn.Module) -> tuple[Any, Any]:
    """The mappings behind a module's own parameters and buffers. They take any tensor."""
    return module._parameters, module._buffers


def watch_for_writes(tensor: Tensor) -> None:
    """Mark a dense tensor's storage as copy-on-write. As its only owner, it is never copied."""
    torch._lazy_clone(tensor)


def may_have_been_written(tensor: Tensor) -> bool:
    """Unlike the version counter, this sees edits through `.data` and by batch norm's kernel."""
    return not torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def without_subclass_dispatch() -> Any:
    """The context in which a subclass's `__torch_function__` calls the operation itself."""
    return torch._C.DisableTorchFunctionSubclass()


def allow_compiling_subclasses() -> Any:
    """A context. On its first run, a compiled graph checks for aliases, and fails on a subclass."""
    config: Any = sys.modules.get("torch._functorch.config")
    has_check = hasattr(config, "check_custom_op_aliasing")
    return config.patch(check_custom_op_aliasing=False) if has_check else nullcontext()


def repeatable_compiled_backward() -> Any:
    """A context. A compiled backward may otherwise overwrite what a second pass needs."""
    config: Any = sys.modules.get("torch._functorch.config")
    return nullcontext() if config is None else config.patch(donated_buffer=False)


def run_backward_early(tensor: Tensor) -> None:
    """Have autograd go through `tensor` as soon as it can, and not after all that is newer."""
    tensor.grad_fn._set_sequence_nr(2**62)  # type: ignore[union-attr]


def overflow_flags(scaler: Any, optimizer: Any) -> Iterable[Tensor]:
    """After `unscale_`: the tensors, 0 or 1, by which the scaler will skip the step or not."""
    return scaler._found_inf_per_device(optimizer).values()


def is_yet_to_unscale(scaler: Any, optimizer: Any) -> bool:
    return scaler.is_enabled() and not scaler._found_inf_per_device(optimizer)


def unstarted_copy(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A loader of the same class and settings, without the original's workers or saved state."""
    clone = copy.copy(loader)
    started = {"_iterator": None, "_initial_iter_for_state_dict": False, "next_iter_state": None}
    own = vars(clone)
    own.update({name: value for name, value in started.items() if name in own}, **attributes)
    if isinstance(start := own.get("_get_iterator"), _WorkerStart):  # it would start the original
        own["_get_iterator"] = _WorkerStart(clone, start.context)
    return clone


class _WorkerStart:
    """A loader's `_get_iterator`, run within `context(loader)`. It keeps no loader alive."""

    def __init__(self, loader: DataLoader[Any], context: Callable[[Any], Any]) -> None:
        self._loader, self.context = weakref.ref(loader), context

    def __call__(self) -> Any:
        loader: Any = self._loader()
        with self.context(loader):
            return type(loader)._get_iterator(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkerStart, (self._loader(), self.context)


def surround_worker_starts(loader: DataLoader[Any], context: Callable[[Any], Any]) -> bool:
    """Have `loader` make its iterators within `context(loader)`. False if it is patched already."""
    start = _WorkerStart(loader, context)
    return vars(loader).setdefault("_get_iterator", start) is start


def restore_worker_starts(loader: DataLoader[Any]) -> None:
    del vars(loader)["_get_iterator"]


def default_collate_functions() -> dict[Any, Any]:
    """The table by type that `default_collate` documents as the way to change it."""
    return collate.default_collate_fn_map


def is_default_stack(function: Any) -> bool:
    return function is collate.collate_tensor_fn


# TorchJD

_VALUES_BY_TASK = ("weights", "reference", "_leak", "log_var", "log_scale")


def values_by_task(method: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """A method's vectors with an entry for each task, each with its owner and attribute.

    A preference vector is the `weights` of a weighting within it.
    """
    found = (
        (m, name, getattr(m, name, None)) for m in method.modules() for name in _VALUES_BY_TASK
    )
    return [(m, name, values) for m, name, values in found if isinstance(values, Tensor)]


def show_dwa(dwa: Any, averages: Tensor) -> None:
    """Have its next call go by these epochs' mean losses, whatever it has seen itself."""
    dwa.reset()
    dwa._previous_averages = list(averages)


def show_gradvac(weighting: Any, cosines: Tensor) -> None:
    weighting._phi_t, weighting._state_key = cosines, (len(cosines), cosines.dtype)


# torchmetrics


def never_sync(metric: Any) -> None:
    metric._to_sync = metric.sync_on_compute = metric.dist_sync_on_step = False


def set_merged_states(metric: Any, by_rank: Sequence[dict[str, Any]]) -> None:
    """Combine the ranks' states as the metric's own sync would, without its collective calls."""
    for name, reduction in metric._reductions.items():
        states = [rank[name] for rank in by_rank]
        if isinstance(states[0], list):
            joined: Any = [item for state in states for item in state]
        elif getattr(reduction, "__name__", "") == "dim_zero_cat":
            joined = torch.cat([torch.atleast_1d(state) for state in states])
        else:
            stacked = torch.stack(torch.broadcast_tensors(*states))
            joined = stacked if reduction is None else reduction(stacked)
        setattr(metric, name, joined)
