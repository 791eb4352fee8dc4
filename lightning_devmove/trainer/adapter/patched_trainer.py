"""The patches that stand in a Trainer for the length of a run, where it has no hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ...patches import Patches
from . import logs, loops
from .hidden_batch import hiding_the_batch
from .lookahead import LookAhead
from .namespaces import is_users
from .spawn_results import by_file
from .stock_cast import stock_cast

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ATTRIBUTE = "devmove_patches"


class Run(Protocol):
    """One fit, validate, test or predict, to which the patches pass their calls."""

    @property
    def only_watches(self) -> bool: ...
    def convert_input(self, batch: Any) -> Any: ...
    def batch_to_device(self, batch: Any, device: torch.device | None, loader: int) -> Any: ...
    def process_dataloader(self, loader: Any) -> Any: ...
    def finish(self) -> None: ...


class PatchedTrainer:
    """Patches, not callback hooks, so they keep working while the Tuner has the callbacks away.

    Attributes:
        runs: The last is the one that is running. There are several if a callback of a fit calls
            `trainer.test`.
        precision: The dtype to which the Trainer would cast every floating tensor, if any.
        plugin_casts: Whether the plugin's `convert_input` does that, and not FSDP.
        has_users_strategy: Whether the strategy's `batch_to_device` is the user's.
    """

    def __init__(self, trainer: Trainer) -> None:
        loops.check_lightning(trainer)
        self._trainer, self._patches = trainer, Patches()
        self._train_lookahead: LookAhead | None = None
        self.runs: list[Run] = []
        self._outer_metrics: list[dict[str, Any]] = []
        strategy, plugin = trainer.strategy, trainer.precision_plugin
        self.precision, self.plugin_casts = stock_cast(trainer)
        self.has_users_strategy = is_users("batch_to_device", strategy)
        self.stock_batch_to_device = strategy.batch_to_device
        self.stock_convert_input = plugin.convert_input
        self._stock_process_dataloader = strategy.process_dataloader
        self._stock_on_exception = strategy.on_exception
        self._stock_loop_state = trainer.fit_loop.on_save_checkpoint
        self._stock_redirection = strategy._forward_redirection
        self._hiding_redirection = hiding_the_batch(self._stock_redirection)
        patch = self._patches.set
        patch(trainer, _ATTRIBUTE, self)
        patch(plugin, "convert_input", self._convert_input)
        patch(strategy, "batch_to_device", self._batch_to_device)
        patch(strategy, "process_dataloader", self._process_dataloader)
        patch(strategy, "on_exception", self._on_exception)
        patch(strategy, "_forward_redirection", self._redirect)
        patch(trainer.fit_loop, "on_save_checkpoint", self._loop_state)

    @staticmethod
    def find(trainer: Trainer) -> PatchedTrainer | None:
        return vars(trainer).get(_ATTRIBUTE)

    def begin_run(self, run: Run) -> None:
        # A run clears these, and only what `self.log` was given comes back by itself.
        self._outer_metrics.append(dict(logs.callback_metrics(self._trainer)) if self.runs else {})
        self.runs.append(run)

    def finish_run(self) -> None:
        run, metrics = self.runs.pop(), logs.callback_metrics(self._trainer)
        metrics.update(self._outer_metrics.pop() | metrics)
        if not self.runs:
            self._patches.undo()
            logs.drop_next_log(self._trainer)
            if self._train_lookahead is not None:
                self._train_lookahead.give_back()
        run.finish()

    def lookahead(self) -> LookAhead:
        """Of the loop that is running."""
        is_training = self._trainer.training
        lookahead = LookAhead.of(loops.active_fetcher(self._trainer), keeps_states=is_training)
        if is_training:
            self._train_lookahead = lookahead
        return lookahead

    def convert_without_casting(self, batch: Any) -> Any:
        """The plugin's cast would round labels before any hook could stop it, so a run casts."""
        return batch if self.plugin_casts else self.stock_convert_input(batch)

    def _convert_input(self, batch: Any) -> Any:
        return self.runs[-1].convert_input(batch)

    def _batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        return self.runs[-1].batch_to_device(batch, device, dataloader_idx)

    def _redirect(self, *args: Any, **kwargs: Any) -> Any:
        is_stock = self.runs[-1].only_watches
        return (self._stock_redirection if is_stock else self._hiding_redirection)(*args, **kwargs)

    def _process_dataloader(self, loader: Any) -> Any:
        return self._stock_process_dataloader(self.runs[-1].process_dataloader(loader))

    def _on_exception(self, exception: BaseException) -> None:
        """An exception calls no `teardown`."""
        self.finish_run()
        self._stock_on_exception(exception)

    def _loop_state(self) -> dict[str, Any]:
        """A checkpoint gets the loaders' states from before the batches that are waiting."""
        state, lookahead = self._stock_loop_state(), self._train_lookahead
        if lookahead is not None and (states := lookahead.states_to_save()) is not None:
            state["combined_loader"] = states
        return state


def never_skip_evaluation(trainer: Trainer, patches: Patches) -> None:
    """Lightning skips every hook on a rank without batches, and the others would wait for it."""

    def patch(loop: Any, limits: str) -> None:
        original = loop.setup_data

        def setup_data() -> None:
            original()
            if getattr(loop, limits) and not any(getattr(loop, limits)):
                getattr(loop, limits)[0] = 1  # only a limit: the loader is still empty

        patches.set(loop, "setup_data", setup_data)

    patch(loops.evaluation_loop(trainer), "max_batches" if trainer.predicting else "_max_batches")


def set_up_validation_as_such(trainer: Trainer, patches: Patches) -> None:
    """BatchSizeFinder sets up validation's loaders while the Trainer says that it trains."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    original = loop.setup_data

    def setup_data() -> None:
        stage = trainer.state.stage
        if trainer.training:
            trainer.validating = True
        try:
            original()
        finally:
            trainer.state.stage = stage

    patches.set(loop, "setup_data", setup_data)


def wrap_result_printing(trainer: Trainer, patches: Patches, wrap: Callable[[Any], Any]) -> None:
    """Wrap `(results_by_loader, stage)`, which prints the table after validate and test."""
    if trainer.evaluating:
        loop = loops.evaluation_loop(trainer)
        patches.set(loop, "_print_results", wrap(loop._print_results))


def wrap_batch_to_device(trainer: Trainer, patches: Patches, wrap: Callable[[Any], Any]) -> None:
    patches.set(trainer.strategy, "batch_to_device", wrap(trainer.strategy.batch_to_device))


def send_spawn_results_by_file(trainer: Trainer) -> None:
    """Results are sent after teardown, so this patch stays. It ends with the spawned process."""
    if loops.spawns_processes(trainer):
        launcher: Any = trainer.strategy.launcher
        launcher._collect_rank_zero_results = by_file(launcher._collect_rank_zero_results)
