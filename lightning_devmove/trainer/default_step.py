"""Steps that a mixin supplies only where the module has none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .adapter import loops
from .adapter.namespaces import is_lightning_class, is_users

Step = TypeVar("Step", bound=Callable[..., Any])


class _DefaultStep:
    """Gives way to a step in a later base class, as in `class New(MultiTaskMixin, MyModule)`.

    Lightning reads a step's signature, so the user's method must be found, not called by ours.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step

    def __set_name__(self, mixin: type, name: str) -> None:
        self._mixin, self._name = mixin, name

    def __get__(self, module: Any, cls: type) -> Any:
        name, bases = self._name, cls.__mro__
        place = bases.index(self._mixin)
        is_through_super = any(name in vars(base) for base in bases[:place])
        if module is not None and not is_through_super:
            if self._is_unwanted(module):
                return None
            if name in vars(module):
                return vars(module)[name]
        for base in bases[place + 1 :]:
            is_stock = base.__name__ == "LightningModule" and is_lightning_class(base)
            if name in vars(base) and not is_stock:
                return getattr(super(self._mixin, cls if module is None else module), name)
        return self._step.__get__(module, cls)

    # With these two, `__get__` also has its say after torch.compile has wrapped the step.

    def __set__(self, module: Any, step: Any) -> None:
        vars(module)[self._name] = step

    def __delete__(self, module: Any) -> None:
        del vars(module)[self._name]

    def _is_unwanted(self, module: Any) -> bool:
        """Without data, this step would make Lightning warn of, and the Tuner ask for, a loader."""
        return (
            self._name == "validation_step"
            and loops.is_fitting_without_validation(module)
            and not is_users(self._name, module)
        )


def default_step(step: Step) -> Step:
    return _DefaultStep(step)  # type: ignore[return-value]
