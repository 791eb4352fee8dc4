"""Every use of a private name of torch, torchdata, torchmetrics or Lightning.

Nothing here imports Lightning: its objects are passed in, from either of its two packages.
The tests named test_*contracts.py check what each function assumes.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate

from .patches import Patches

# torch


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """Copies with storage of their own. On CUDA, one kernel fills all those of one dtype."""
    clones = list(map(torch.empty_like, tensors))
    torch._foreach_copy_(clones, tensors)
    return clones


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


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def tensor_tables(module: nn.Module) -> tuple[Any, Any]:
    """The mappings behind a module's own parameters and buffers. They take any tensor."""
    return module._parameters, module._buffers


def watch_for_writes(tensor: Tensor) -> None:
    """Mark a dense tensor's storage as copy-on-write. As its only owner, it is never copied."""
    torch._lazy_clone(tensor)


def may_have_been_written(tensor: Tensor) -> bool:
    """Unlike the version counter, this sees edits through `.data` and by batch norm's kernel."""
    return not torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def run_backward_early(tensor: Tensor) -> None:
    """Have autograd go through `tensor` as soon as it can, and not after all that is newer."""
    tensor.grad_fn._set_sequence_nr(2**62)  # type: ignore[union-attr]


def overflow_flags(scaler: Any, optimizer: Any) -> Iterable[Tensor]:
    """After `unscale_`: the tensors, 0 or 1, by which the scaler will skip the step or not."""
    return scaler._found_inf_per_device(optimizer).values()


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


# Lightning

_NEEDED = (
    "_active_loop",
    "_run_stage",
    "_accelerator_connector.use_distributed_sampler",
    "_data_connector._datahook_selector.get_instance",
    "_logger_connector._callback_metrics",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.should_update_logs",
    "_logger_connector.log_metrics",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.val_loop._data_source.is_defined",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "lightning_module._call_batch_hook",
    "lightning_module._current_fx_name",
    "lightning_module._apply_batch_transfer_handler",
    "predict_loop._data_fetcher",
    "strategy._forward_redirection",
    "validate_loop._data_fetcher",
    "validate_loop._logged_outputs",
    "validate_loop._max_batches",
    "validate_loop._print_results",
)


def check_lightning(trainer: Any) -> None:
    for name in _NEEDED:
        try:
            attrgetter(name)(trainer)
        except AttributeError as error:
            raise RuntimeError(
                f"lightning_devmove needs `Trainer.{name}`, which this version of Lightning lacks. "
                "Upgrade lightning_devmove, or install a Lightning that its README lists as tested."
            ) from error


class Prepared:
    """A batch that has been through `on_before_batch_transfer`, and must not go through again."""


class SkipsPreparedBatches:
    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if isinstance(batch, Prepared):
            return batch
        return super()._on_before_batch_transfer(batch, dataloader_idx)  # type: ignore[misc]


def call_batch_hook(module: Any, name: str, *args: Any) -> Any:
    """Call the DataModule's hook or the module's, whichever Lightning would."""
    return module._call_batch_hook(name, *args)


def silence_hook_warning(trainer: Any, patches: Patches, is_ours: Callable[[str], bool]) -> None:
    """Lightning warns of hooks in a module when there is a DataModule, though the hooks be ours."""
    selector = trainer._data_connector._datahook_selector
    without_module = type(selector)(None, selector.datamodule)
    with_module = selector.get_instance

    @functools.cache
    def get_instance(name: str) -> Any:
        if not is_ours(name):
            return with_module(name)
        chosen = without_module.get_instance(name)
        return selector.model if chosen is None else chosen

    patches.set(selector, "get_instance", get_instance)


def wrap_redirection(strategy: Any, patches: Patches, wrap: Callable[[Any], Any]) -> None:
    """Wrap `(wrapper, module, step_name, *args)`, which runs a step through DDP or FSDP."""
    patches.set(strategy, "_forward_redirection", wrap(strategy._forward_redirection))


def wrap_run(trainer: Any, patches: Patches, wrap: Callable[[Any], Any]) -> None:
    """Wrap what runs the loops. Unlike `on_exception`, it is also there in spawned processes."""
    patches.set(trainer, "_run_stage", wrap(trainer._run_stage))


def has_validation_data(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def spawns_processes(trainer: Any) -> bool:
    """Whether the run happens in processes whose callbacks never come back."""
    launcher = trainer.strategy.launcher
    return any(cls.__name__ == "_MultiProcessingLauncher" for cls in type(launcher).__mro__)


def set_reported_dtype(module: Any, dtype: Any) -> None:
    """Change what a LightningModule's `dtype` says, and none of its tensors."""
    module._dtype = dtype


def call_hooks_and_clip(plugin: Any, module: Any, optimizer: Any) -> None:
    """Call `on_before_optimizer_step`, then `configure_gradient_clipping`."""
    plugin._after_closure(module, optimizer)


def wrap_spawn_results(trainer: Any, wrap: Callable[[Any], Any]) -> None:
    """In a spawned process, wrap what it returns. That comes after teardown, so it is for good."""
    launcher = trainer.strategy.launcher
    launcher._collect_rank_zero_results = wrap(launcher._collect_rank_zero_results)


def has_static_graph(strategy: Any) -> bool:
    return bool(getattr(strategy, "_ddp_kwargs", {}).get("static_graph"))


def is_starting_a_loop() -> bool:
    """Whether the caller is running because a CombinedLoader has called `iter` on a loader."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").endswith("combined_loader"):
        frame = frame.f_back
    return frame is not None


def is_called_by_a_loop(module: Any) -> bool:
    """Within `strategy.batch_to_device`: whether a loop called it, and not the user."""
    return module._current_fx_name == "batch_to_device"


def active_fetcher(trainer: Any) -> Any:
    return trainer._active_loop._data_fetcher


def is_sequential(combined_loader: Any) -> bool:
    return combined_loader._mode == "sequential"


def is_cycling(combined_loader: Any) -> bool:
    return combined_loader._mode == "max_size_cycle"


def loader_states(combined_loader: Any) -> list[Any]:
    return combined_loader._state_dicts()


def load_loader_states(combined_loader: Any, states: list[Any]) -> None:
    combined_loader._load_state_dicts(states)


def override_loader_states(trainer: Any, patches: Patches, states: Callable[[], Any]) -> None:
    """Write `states()` into checkpoints in place of the training loaders' own, unless None."""
    original = trainer.fit_loop.on_save_checkpoint

    def on_save_checkpoint() -> dict[str, Any]:
        saved = original()
        if (ours := states()) is not None:
            saved["combined_loader"] = ours
        return saved

    patches.set(trainer.fit_loop, "on_save_checkpoint", on_save_checkpoint)


def next_train_batch_index(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def is_accumulating(trainer: Any) -> bool:
    """Whether the current training batch is followed by no optimizer step."""
    return trainer.fit_loop._should_accumulate()


def never_skip_evaluation(trainer: Any, patches: Patches) -> None:
    """Lightning skips every hook on a rank without batches, and the others would wait for it."""

    def patch(loop: Any, limits: str) -> None:
        original = loop.setup_data

        def setup_data() -> None:
            original()
            if getattr(loop, limits) and not any(getattr(loop, limits)):
                getattr(loop, limits)[0] = 1  # only a limit: the loader is still empty

        patches.set(loop, "setup_data", setup_data)

    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        patch(loop, "_max_batches")
    patch(trainer.predict_loop, "max_batches")


def is_logging_step(trainer: Any) -> bool:
    return trainer._logger_connector.should_update_logs or bool(trainer.fast_dev_run)


def callback_metrics(trainer: Any) -> dict[str, Any]:
    """The dict itself. The public property first recomputes all that `self.log` holds."""
    return trainer._logger_connector._callback_metrics


def progress_bar_metrics(trainer: Any) -> dict[str, Any]:
    return trainer._logger_connector._progress_bar_metrics


def log_to_loggers(trainer: Any, metrics: dict[str, Any], *, epoch_ended: bool = False) -> None:
    connector = trainer._logger_connector
    connector._logged_metrics.update(metrics)
    step = trainer.fit_loop.epoch_loop._batches_that_stepped - epoch_ended
    connector.log_metrics({**metrics, "epoch": trainer.current_epoch}, step=step)


def add_evaluation_results(trainer: Any, metrics: dict[str, Any]) -> None:
    """From an epoch-end hook: have the loop log, print and return `metrics`."""
    trainer._logger_connector._logged_metrics.update(metrics)
    for results in trainer._active_loop._logged_outputs:
        results.update(metrics)


def wrap_result_printing(trainer: Any, patches: Patches, wrap: Callable[[Any], Any]) -> None:
    """Wrap `(results_by_loader, stage)`, which prints the table after validate and test."""
    for loop in (trainer.validate_loop, trainer.test_loop):
        patches.set(loop, "_print_results", wrap(loop._print_results))


class FitProgress(NamedTuple):
    """Where the fit loop that is asking for a batch takes itself to be.

    Attributes:
        done: The batches of this epoch that it has completed.
        limit: The batches in its epochs.
        unloaded_state: The loader's state in the checkpoint that it is resuming from, if it did
            not load it, as happens once `estimated_stepping_batches` has set up the loaders.
        splits_rows: The Trainer's `use_distributed_sampler`.
    """

    done: int
    limit: float
    unloaded_state: dict[str, Any] | None
    splits_rows: bool


def fit_progress(loader: Any) -> FitProgress | None:
    """None unless Lightning's fit loop is fetching from `loader` at this moment.

    Lightning tells a loader only the epoch's number. That is one higher than the saved one both
    when an epoch was finished and when `max_steps` broke it off and it is to go on. A plain
    module has no hook of ours, so the call stack is the only way to the loop.
    """
    frame = inspect.currentframe()
    while frame is not None:
        loop = frame.f_locals.get("self") if frame.f_code.co_name == "advance" else None
        if loop is not None and hasattr(loop, "batch_progress") and hasattr(loop, "val_loop"):
            return _progress_of(loop, loader)
        frame = frame.f_back
    return None


def _progress_of(epoch_loop: Any, loader: Any) -> FitProgress | None:
    trainer = epoch_loop.trainer
    fit_loop = trainer.fit_loop
    stateful = [
        one
        for one in fit_loop._combined_loader.flattened
        if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
    ]
    if not any(one is loader for one in stateful):
        return None
    is_resuming = fit_loop.restarting or getattr(fit_loop, "is_resuming", False)
    states = fit_loop._combined_loader_states_to_load if is_resuming else []
    state = next((state for one, state in zip(stateful, states) if one is loader), None)
    done = epoch_loop.batch_progress.current.completed
    splits_rows = trainer._accelerator_connector.use_distributed_sampler
    return FitProgress(done, trainer.num_training_batches, state, splits_rows)
