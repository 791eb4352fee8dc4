"""Which of a model's tensors are half precision during a step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torchmetrics import Metric

from .. import _private

# In half, running statistics would stall. These layers take half inputs with float32 weights.
_NEVER_NARROWED = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    Metric,
)


class Slot(NamedTuple):
    """Where a module holds a parameter or a buffer."""

    module_name: str
    module: nn.Module
    table: Any
    key: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.key}" if self.module_name else self.key

    @property
    def is_sparse_layer(self) -> bool:
        return vars(self.module).get("sparse") is True

    @property
    def keeps_digits(self) -> bool:
        """True of a dense buffer, but for TorchScript's, whose operations no subclass can see."""
        tensor = self.get()
        is_buffer = self.table is _private.tensor_tables(self.module)[1]
        is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
        return is_buffer and is_dense and not isinstance(self.module, ScriptModule)

    def get(self) -> Tensor | None:
        # TorchScript's tables have no `get`.
        return self.table[self.key] if self.key in self.table else None  # noqa: SIM401

    def set(self, tensor: Tensor) -> None:
        self.table[self.key] = tensor


@dataclass(frozen=True)
class Narrowing:
    """`keep_float32` holds dotted names of modules, parameters and buffers."""

    dtype: torch.dtype
    keep_float32: tuple[str, ...] = ()

    def slots(self, model: nn.Module) -> Iterator[tuple[Slot, Tensor]]:
        """The tensors to narrow, each with its place."""
        kept = tuple(name + "." for name in self.keep_float32)
        for module_name, module in model.named_modules():
            if isinstance(module, _NEVER_NARROWED):
                continue
            for table in _private.tensor_tables(module):
                for key, tensor in table.items():
                    if tensor is None or not tensor.is_floating_point() or tensor.itemsize == 1:
                        continue
                    slot = Slot(module_name, module, table, key)
                    if not kept or not f"{slot.name}.".startswith(kept):
                        yield slot, tensor
