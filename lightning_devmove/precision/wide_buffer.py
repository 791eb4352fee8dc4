"""A buffer that keeps its digits in a half-precision model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions

from .. import _private

_HALVES = (torch.float16, torch.bfloat16)
# What updates a statistic is made of these. They take operands of different dtypes.
_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "mul", "div", "truediv", "lerp", "addcmul", "addcdiv"}
    | {"radd", "rmul", "rdiv", "rtruediv", "maximum", "minimum", "max", "min", "where", "cat"}
)
_WRITE_TO_FIRST = frozenset(
    {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__", "__set__"}
)
_OTHER_KINDS = {
    "__get__": "gets",
    # Positions times frequencies, in rotary code.
    "outer": "tabulates",
    "einsum": "tabulates",
    # These write to their running statistics, so a half copy would not do.
    "batch_norm": "normalises",
    "instance_norm": "normalises",
    # Code that asks for a dtype gets an ordinary tensor of it.
    "float": "casts",
    "double": "casts",
    "to": "may cast",
    "type": "may cast",
}


class WideBuffer(Tensor):
    """It shares a float32 buffer's memory, and gives way where it meets a half-precision tensor.

    What is computed from buffers alone is one too, so tables and counters lose nothing. So is the
    result of arithmetic in which a buffer is the largest operand, as in a moving average's update.
    Any other result with a half operand is in half precision, so that the next layer can take it.
    """

    def keep_rebinding(self, master: Tensor) -> None:
        """An assignment to `.data`, or a resize, has not reached the buffer itself."""
        plain = _plain(self)
        if not master.is_set_to(plain):
            master.data = plain

    # One may outlive its step, as a logged loss does. It is then saved and shown as a plain tensor.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _plain(self).detach().clone()

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(func)
        with _private.without_subclass_dispatch():
            operands = _floats_in([*args, *kwargs.values()])
            # torch.compile cannot give another class to what `.data` returns.
            is_left = kind == "untouched" or (kind == "gets" and torch.compiler.is_compiling())
            if is_left or not any(isinstance(one, WideBuffer) for one in operands):
                return func(*args, **kwargs)
            if any(one.dtype in _HALVES for one in operands):
                return _with_half(func, kind, args, kwargs, operands)
            return _without_half(func, kind, args, kwargs, operands)


def _without_half(func: Any, kind: str, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    """A result with an ordinary float32 operand is ordinary, since that may be a label."""
    result = func(*args, **kwargs)
    if kind == "writes" or "out" in kwargs:
        return result
    has_plain = any(one.ndim and not isinstance(one, WideBuffer) for one in operands)
    is_cast = kind == "casts" or (kind == "may cast" and _has_dtype(args, kwargs))
    return _mapped(result, _plain if is_cast or (has_plain and kind != "tabulates") else _wide)


def _with_half(func: Any, kind: str, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    half = [one.dtype for one in operands if one.dtype in _HALVES][0]  # noqa: RUF015 (compiled)
    wide = [one for one in operands if isinstance(one, WideBuffer)]
    written = [kwargs["out"]] if "out" in kwargs else args[:1] if kind == "writes" else []

    def call(convert: Callable[[Tensor], Tensor]) -> Any:
        named = {key: _mapped(value, convert) for key, value in kwargs.items()}
        return func(*_mapped(args, convert), **named)

    def widened(one: Tensor) -> Tensor:
        return one.to(wide[0].dtype) if one.dtype in _HALVES else one

    if any(isinstance(one, WideBuffer) for one in _floats_in(written)):
        return call(widened)
    if kind == "normalises":
        return call(widened).to(half)
    if kind == "arithmetic" and not written and _is_largest(wide, operands):
        return _mapped(call(widened), _wide)
    return call(lambda one: one.to(half) if isinstance(one, WideBuffer) else one)


@torch.compiler.assume_constant_result
def _kind_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if func in get_default_nowrap_functions():
        return "untouched"
    if name in _WRITE_TO_FIRST or (name.endswith("_") and not name.endswith("__")):
        return "writes"
    return "arithmetic" if name.strip("_") in _ARITHMETIC else _OTHER_KINDS.get(name, "other")


def _has_dtype(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(one, torch.dtype) for one in (*args, *kwargs.values()))


def _is_largest(wide: list[WideBuffer], operands: list[Tensor]) -> bool:
    return max(one.numel() for one in wide) >= max(one.numel() for one in operands)


def _floats_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += _floats_in(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            found.append(value)
    return found


def _mapped(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_mapped(item, convert) for item in value])
    return convert(value) if isinstance(value, Tensor) else value


def _wide(tensor: Tensor) -> Tensor:
    is_wide = tensor.is_floating_point() and tensor.itemsize > 2 and tensor.layout is torch.strided
    return tensor.as_subclass(WideBuffer) if is_wide and type(tensor) is Tensor else tensor


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, WideBuffer) else tensor


if torch.__version__ < "2.7":  # its compiler fails on `as_subclass`, so the graph breaks there
    _wide, _plain = torch.compiler.disable(_wide), torch.compiler.disable(_plain)
