"""How Lightning finds and calls a mixin's batch hooks."""

from __future__ import annotations

from typing import Any

from .namespaces import is_users

BEFORE, TRANSFER, AFTER = HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


class AlreadyHooked:
    """A batch that has been through `on_before_batch_transfer`, and must not go through again."""


class BatchHookDispatch:
    def _call_batch_hook(self, hook_name: str, *args: Any) -> Any:
        if isinstance(args[0], AlreadyHooked):
            return args[0]
        datamodule = getattr(self._trainer, "datamodule", None)  # type: ignore[attr-defined]
        if datamodule is None or is_users(hook_name, self):
            return super()._call_batch_hook(hook_name, *args)  # type: ignore[misc]
        # Lightning would warn of a module's hook beside a DataModule, though the hook be ours.
        return getattr(datamodule if is_users(hook_name, datamodule) else self, hook_name)(*args)
