"""A device made of CPU memory that counts copies, syncs and operations, and rejects mixing.

It cannot pin memory or show a race. Registration is process-wide, so call `register` only in a
process of the test's own.
"""

from collections import Counter

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

set_up_backend = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
aten = torch.ops.aten
events = Counter()
# Their results' values or shapes are needed on the host.
_SYNCING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount}
_SYNCING |= {aten._unique2, aten.is_nonzero, aten.item}
_libraries = []


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        made = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="sim:0"
        )
        made.held = held
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"Remote({self.held})"

    def __reduce_ex__(self, protocol):
        return self.held.detach().__reduce_ex__(protocol)

    def numpy(self, force=False):
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is aten.copy_.default:
            return _copy(args[1], args[0])
        if func.overloadpacket in (aten.to, aten.reshape, aten.flatten):  # seen in inference mode
            return func.decompose(*args, **kwargs)
        events["operations"] += 1
        to_host = "device" in kwargs and torch.device(kwargs.pop("device") or "sim").type == "cpu"
        is_masked = func.overloadpacket is aten.index and any(
            index is not None and index.dtype is torch.bool for index in args[1]
        )
        is_read = to_host and func is aten._to_copy.default
        events["syncs"] += is_read or is_masked or func.overloadpacket in _SYNCING
        originals = {}

        def unwrap(value):
            if isinstance(value, Remote):
                originals[id(value.held)] = value
                return value.held
            if isinstance(value, torch.Tensor) and value.ndim > 0:
                raise RuntimeError(f"{func} was given tensors on both the CPU and the device")
            return value

        def wrap(value):
            if not isinstance(value, torch.Tensor) or to_host:
                return value
            if func._schema.is_mutable and id(value) in originals:
                return originals[id(value)]
            with torch.inference_mode(args[0].is_inference() if func.is_view else was_inference):
                return Remote(value)

        was_inference = torch.is_inference_mode_enabled()
        return tree_map(wrap, func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))


def _copy(source, target, non_blocking=False):
    arrives, leaves = isinstance(target, Remote), isinstance(source, Remote)
    events["copies"] += arrives and not leaves
    events["syncs"] += leaves and not arrives
    (target.held if arrives else target).copy_(source.held if leaves else source)
    return target


def register():
    set_up_backend("sim")
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)

    def empty(size, dtype=None, **_):
        return Remote(torch.empty(size, dtype=dtype))

    def empty_strided(size, stride, dtype=None, **_):
        return Remote(torch.empty_strided(size, stride, dtype=dtype))

    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("arange", lambda end, **_: Remote(torch.arange(end)), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    torch.autograd.set_multithreading_enabled(False)
    return torch.device("sim", 0)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    strategy = SingleDeviceStrategy(torch.device("sim", 0), accelerator=_Accelerator())
    return {"strategy": strategy, "accelerator": "auto"}
