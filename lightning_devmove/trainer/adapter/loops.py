"""What Lightning's loops know and do not publish. They may be of either of its two packages."""

from __future__ import annotations

from datetime import timedelta
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from .namespaces import is_a

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader

# The private names that can be reached before a run begins.
_NEEDED = (
    "_active_loop",
    "_accelerator_connector.use_distributed_sampler",
    "_logger_connector._callback_metrics",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.should_update_logs",
    "_logger_connector.log_metrics",
    "_results",
    "_signal_connector._sigterm_notifier_fn",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._data_source.dataloader",
    "fit_loop._should_accumulate",
    "fit_loop._skip_backward",
    "fit_loop.epoch_loop._results._extract_batch_size",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.automatic_optimization.run",
    "fit_loop.epoch_loop.val_loop._data_source.is_defined",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "lightning_module._call_batch_hook",
    "lightning_module._current_fx_name",
    "lightning_module._trainer",
    "predict_loop._data_fetcher",
    "strategy._forward_redirection",
    "validate_loop._data_fetcher",
    "validate_loop._evaluation_step",
    "validate_loop._logged_outputs",
    "validate_loop._max_batches",
    "validate_loop._print_results",
)


def check_lightning(trainer: Trainer) -> None:
    for name in _NEEDED:
        try:
            attrgetter(name)(trainer)
        except AttributeError as error:
            raise RuntimeError(
                f"lightning_devmove needs `Trainer.{name}`, which this version of Lightning lacks. "
                "Upgrade lightning_devmove, or install a Lightning that its README lists as tested."
            ) from error


def stage_of(trainer: Trainer) -> str:
    if trainer.training:
        return "train"
    return "predict" if trainer.predicting else "test" if trainer.testing else "val"


def evaluation_loop(trainer: Trainer) -> Any:
    """Within `setup`: the loop that this run will validate, test or predict with."""
    return trainer.fit_loop.epoch_loop.val_loop if trainer.training else trainer._active_loop


def evaluation_step_name(trainer: Trainer) -> str:
    return "test_step" if trainer.testing else "validation_step"


def timeout_of(trainer: Trainer) -> timedelta | None:
    """How long the strategy lets a collective wait."""
    return getattr(trainer.strategy, "_timeout", None)


def datamodule_of(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def running_hook(module: LightningModule) -> str | None:
    """The name of the hook that Lightning is calling, if any."""
    return module._current_fx_name


def call_batch_hook(module: LightningModule, name: str, *args: Any) -> Any:
    """Call the DataModule's hook or the module's, whichever Lightning would."""
    return module._call_batch_hook(name, *args)


def is_fitting_without_validation(module: LightningModule) -> bool:
    trainer = module._trainer
    if trainer is None or trainer.state.status != "running" or trainer.state.fn != "fit":
        return False
    return not trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def spawns_processes(trainer: Trainer) -> bool:
    """Whether the run happens in processes whose callbacks never come back."""
    launcher = trainer.strategy.launcher
    return any(cls.__name__ == "_MultiProcessingLauncher" for cls in type(launcher).__mro__)


def is_sharded(trainer: Trainer) -> bool:
    return is_a(trainer.strategy, "FSDPStrategy", "ModelParallelStrategy")


def has_static_graph(trainer: Trainer) -> bool:
    return bool(getattr(trainer.strategy, "_ddp_kwargs", {}).get("static_graph"))


def set_reported_dtype(module: LightningModule, dtype: Any) -> None:
    """Change what a LightningModule's `dtype` says, and none of its tensors."""
    module._dtype = dtype


def call_hooks_and_clip(plugin: Any, module: LightningModule, optimizer: Any) -> None:
    """Call `on_before_optimizer_step`, then `configure_gradient_clipping`."""
    plugin._after_closure(module, optimizer)


# Loaders.


def active_fetcher(trainer: Trainer) -> Any:
    loop: Any = trainer._active_loop
    return loop._data_fetcher


def active_loaders(trainer: Trainer) -> CombinedLoader:
    return active_fetcher(trainer).combined_loader


def running_loaders(trainer: Trainer) -> CombinedLoader | None:
    """`active_loaders`, for a caller that may come before the loop has any."""
    return getattr(trainer._active_loop, "_combined_loader", None)


def is_sequential(loaders: CombinedLoader) -> bool:
    return loaders._mode == "sequential"


def is_cycling(loaders: CombinedLoader) -> bool:
    return loaders._mode == "max_size_cycle"


def lengths_of_ended_loaders(loaders: CombinedLoader) -> list[tuple[Any, int]]:
    """Of a cycling loader's parts, those that have run out, with or without a `__len__`.

    A length is right if its loader ran out at the latest fetch, so keep the first that is given.
    """
    cycle: Any = loaders._iterator
    length = cycle._idx if all(cycle._consumed) else cycle._idx - 1
    return [
        (one, length) for one, has_ended in zip(loaders.flattened, cycle._consumed) if has_ended
    ]


def own_batch_sampler(loader: Any) -> Any:
    """Without the wrapper that Lightning puts around it in predict."""
    batches: Any = getattr(loader, "batch_sampler", None)
    return batches._batch_sampler if is_a(batches, "_IndexBatchSamplerWrapper") else batches


def injects_samplers(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def unloaded_state(trainer: Trainer, loader: Any) -> dict[str, Any] | None:
    """A training loader's state in the checkpoint being resumed, if Lightning has not loaded it.

    It does not once `estimated_stepping_batches` has set up the loaders, and Lightning 2.5.0
    does not after a whole epoch.
    """
    loop = trainer.fit_loop
    if loop._combined_loader is None or not (loop.restarting or loop._loaded_from_state_dict):
        return None
    stateful = [
        one
        for one in loop._combined_loader.flattened
        if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
    ]
    states = zip(stateful, loop._combined_loader_states_to_load)
    return next((state for one, state in states if one is loader), None)


# Training steps.


def next_train_batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def completed_train_batches(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current training batch is followed by no optimizer step."""
    return trainer.fit_loop._should_accumulate()


def is_epoch_broken_off(trainer: Trainer) -> bool:
    """At an epoch's end: whether a limit or a callback has stopped it before its last batch."""
    is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    return is_stopping and not trainer.fit_loop.epoch_loop.batch_progress.is_last_batch


def skips_backward(trainer: Trainer) -> bool:
    """True in SWA's last pass, which only renews the statistics of batch norm."""
    return trainer.fit_loop._skip_backward
