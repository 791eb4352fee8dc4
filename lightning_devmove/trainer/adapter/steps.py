"""Standing around a module's step and its backward, where Lightning has no hook."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Gets the step ready to call, the loop's batch, and the step's, which DDP or FSDP may have rebuilt.
Inside = Callable[[Callable[[], Any], Any, Any], Any]


def wrap_step(
    trainer: Trainer,
    patches: Patches,
    name: str,
    inside: Inside,
    after: Callable[[Any], Any] | None = None,
) -> None:
    """Have `inside` run the module's step, and `after` give the output that the loop gets.

    `inside` is within the forward of DDP or FSDP, which look for parameters in what it returns.
    `after` is outside that, and outside the precision's context.
    """
    module, stock = trainer.lightning_module, getattr(trainer.strategy, name)

    def step(batch: Any, *args: Any, **kwargs: Any) -> Any:
        # The module is as the user made it by the time its step runs, so it can be copied there.
        for_one_call = Patches()

        def stand_in(*given: Any, **named: Any) -> Any:
            for_one_call.undo()
            return inside(partial(getattr(module, name), *given, **named), batch, given[0])

        for_one_call.set(module, name, stand_in)
        try:
            output = stock(batch, *args, **kwargs)
        finally:
            for_one_call.undo()
        return output if after is None else after(output)

    patches.set(trainer.strategy, name, step)


def wrap_optimization(
    trainer: Trainer, patches: Patches, around: Callable[[Callable[[], Any], Any, int], Any]
) -> None:
    """Wrap a training batch's step, backward and update.

    `around` gets those ready to call, the optimizer and the batch's index. It returns the outputs
    for `on_train_batch_end`.
    """
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    stock = loop.run

    def run(optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        return around(partial(stock, optimizer, batch_idx, kwargs), optimizer, batch_idx)

    patches.set(loop, "run", run)


def wrap_backward(
    trainer: Trainer, patches: Patches, around: Callable[[Callable[[], None], Tensor], None]
) -> None:
    """`around` gets the backward ready to call, and its loss. It is within the hooks for it."""
    stock = trainer.precision_plugin.backward

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        around(partial(stock, loss, *args, **kwargs), loss)

    patches.set(trainer.precision_plugin, "backward", backward)


def replace_backward_loss(
    trainer: Trainer, patches: Patches, replace: Callable[[Tensor], Tensor]
) -> None:
    """Under manual optimization, this comes before DDP looks for the parameters in it."""
    stock = trainer.strategy.backward
    patches.set(trainer.strategy, "backward", lambda loss, *a, **k: stock(replace(loss), *a, **k))


def before_training_step(trainer: Trainer, patches: Patches, action: Callable[[], None]) -> None:
    """After every `on_train_batch_start` of the user's."""
    patches.call_before(trainer.strategy, "on_train_batch_start", action)


def after_batch_hooks(trainer: Trainer, patches: Patches, action: Callable[[], None]) -> None:
    """In training, validation and test."""
    patches.call_before(trainer._logger_connector, "on_batch_end", action)


def loss_in(output: Any) -> Tensor | None:
    """Of what a training step has returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def with_loss(output: Any, loss: Tensor) -> Any:
    """Lightning makes a plain dict of any mapping, so nothing is lost by doing it here."""
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss
