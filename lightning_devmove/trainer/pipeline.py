"""What takes the place of Lightning's own casting and moving for the length of a run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from .. import _private
from ..batches.devices import resolve_device
from ..batches.move import send
from ..batches.paths import Parts, Place, parse_all
from ..batches.policy import HOST, Policy
from ..batches.streams import SideStream
from ..batches.transfer import Transfer
from ..batches.walk import walk
from ..data.packed_collate import PackedLoaders
from ..patches import Patches
from .loaders import runs_ahead
from .lookahead import Item, LookAhead
from .namespaces import is_users
from .path_watch import PathWatch
from .sealing import seal_arguments
from .stock_cast import stock_cast

if TYPE_CHECKING:
    from .task_run import TaskRun

BEFORE, TRANSFER, AFTER = HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


@dataclass
class Settings:
    """What a callback or a mixin asks of the pipeline."""

    policy: Policy = field(default_factory=Policy)
    prefetch: int | None = None
    settled_paths: set[Parts] = field(default_factory=set)


class Pipeline:
    """There is one for a Trainer, however many of our callbacks and mixins take part.

    It lives in patches on the strategy, not in callback hooks, so it keeps working while the Tuner
    has taken the callbacks away.
    """

    def __init__(self, trainer: Any) -> None:
        _private.check_lightning(trainer)
        self.trainer, self.module = trainer, trainer.lightning_module
        self.patches = Patches()
        self.from_callback: Settings | None = None
        self.from_mixin: Settings | None = None
        self.tasks: TaskRun | None = None
        self.copies = 0
        self.fetch_seconds = 0.0
        self.item: Item | None = None
        self._train_lookahead: LookAhead | None = None
        self._previous: tuple[Any, int, int] = (None, 0, 0)
        self._install()

    @staticmethod
    def find(trainer: Any) -> Pipeline | None:
        return vars(trainer).get("devmove_pipeline")

    @classmethod
    def of(cls, trainer: Any) -> Pipeline:
        return cls.find(trainer) or cls(trainer)

    @classmethod
    def finish(cls, trainer: Any) -> None:
        if (pipeline := cls.find(trainer)) is not None:
            pipeline.patches.undo()
            if "paths" in vars(pipeline):
                pipeline.paths.warn(run_is_over=True)

    @cached_property
    def policy(self) -> Policy:
        """Made at the first batch, when the module's own `setup` has had its say."""
        policy = self._requested
        exact = () if self.tasks is None else self.tasks.state.exact_paths()
        return replace(policy, precision=self._precision, keep_dtype=policy.keep_dtype + exact)

    def move(self, batch: Any, device: torch.device) -> Any:
        """The transfer itself, which is also what a mixin's `transfer_batch_to_device` does."""
        if self.item is None or self.item.survey is None:
            return self._send(batch, None, device)
        self.item.survey = self.item.survey.follow(batch)
        return self._send(batch, self.item, device)

    def upcoming(self, current: Item, count: int) -> Iterator[Item]:
        """The batches after `current`, each taken through `on_before_batch_transfer` once."""
        training = self.trainer.training
        lookahead = LookAhead.of(_private.active_fetcher(self.trainer), keeps_states=training)
        if training:
            self._train_lookahead = lookahead
        began = time.perf_counter()
        entries = lookahead.upcoming(count)
        self.fetch_seconds += time.perf_counter() - began
        for offset, entry in enumerate(entries, start=1):
            batch, index, loader = entry
            if not isinstance(batch, Item):
                batch = _private.call_batch_hook(self.module, BEFORE, self._convert(batch), loader)
                entry[0] = self._item(batch, current.index + offset if training else index, loader)
            yield entry[0]

    def _install(self) -> None:
        trainer, patches = self.trainer, self.patches
        strategy, plugin = trainer.strategy, trainer.precision_plugin
        self._plugin_convert = plugin.convert_input
        self._precision, self._plugin_casts = stock_cast(trainer)
        self._strategy_transfer = strategy.batch_to_device
        self._users_hooks = {
            name
            for name in HOOKS
            if is_users(name, self.module) or is_users(name, trainer.datamodule)
        }
        self._is_users_strategy = is_users("batch_to_device", strategy)
        self.moves_batches = TRANSFER not in self._users_hooks and not self._is_users_strategy
        on_exception = strategy.on_exception

        def undo_then_handle(exception: BaseException) -> None:
            patches.undo()
            on_exception(exception)

        patches.set(trainer, "devmove_pipeline", self)
        patches.set(strategy, "on_exception", undo_then_handle)
        patches.set(strategy, "batch_to_device", self._batch_to_device)
        patches.set(plugin, "convert_input", self._convert)
        patches.on_undo(self._give_back_batches)
        packed, process = PackedLoaders(), strategy.process_dataloader

        def process_dataloader(loader: Any) -> Any:
            packed.add(loader)
            return process(loader)

        patches.set(strategy, "process_dataloader", process_dataloader)
        patches.on_undo(packed.release)
        _private.wrap_redirection(strategy, patches, seal_arguments)
        _private.silence_hook_warning(
            trainer, patches, lambda name: not is_users(name, self.module)
        )
        _private.override_loader_states(
            trainer,
            patches,
            lambda: self._train_lookahead and self._train_lookahead.states_to_save(),
        )

    def _give_back_batches(self) -> None:
        if self._train_lookahead is not None:
            self._train_lookahead.give_back()

    def _convert(self, batch: Any) -> Any:
        """The plugin's cast would round labels before any hook could stop it, so we do it later."""
        if self.tasks is not None:
            self.tasks.expect_batch()
        if self._plugin_casts or isinstance(batch, Item):
            return batch
        return self._plugin_convert(batch)

    def _batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        device = self._device if device is None else resolve_device(device)
        if not _private.is_called_by_a_loop(self.module):
            return self._deliver(Item(batch, 0, dataloader_idx), device)
        item = batch if isinstance(batch, Item) else None
        if item is None:
            item = self._item(batch, self._index(dataloader_idx), dataloader_idx)
        self.paths.look_at(item)
        if self.tasks is not None:
            self.tasks.begin(item)
        if count := self.prefetch_count():
            self._prefetch_after(item, count)
        batch = self._deliver(item, device)
        if self.tasks is not None:
            self.tasks.arrived(item, batch)
        return batch

    def _item(self, batch: Any, index: int, loader: int) -> Item:
        item = Item(batch, index, loader)
        if self.tasks is not None:
            self.tasks.prepare(item)
        return item

    def _index(self, loader: int) -> int:
        """The index within its loader of a batch that was not looked ahead at."""
        if self.trainer.training:
            return _private.next_train_batch_index(self.trainer)
        fetcher = _private.active_fetcher(self.trainer)
        previous_fetcher, previous_loader, index = self._previous
        index = index + 1 if previous_fetcher is fetcher and previous_loader == loader else 0
        self._previous = fetcher, loader, index
        return index

    def _deliver(self, item: Item, device: torch.device) -> Any:
        if item.staged is not None:
            batch, event = item.staged
            self._side_stream.wait_for(event)
        elif not self.moves_batches:
            batch = self._through_users_transfer(item, device)
        else:
            batch = self._send(item.batch, item, device)
        if AFTER in self._users_hooks and not self._is_users_strategy:
            batch = _private.call_batch_hook(self.module, AFTER, batch, item.loader)
        return batch

    def _through_users_transfer(self, item: Item, device: torch.device) -> Any:
        """The hook gets a cast batch, as it would from Lightning, and does the moving itself."""
        batch = Transfer(None, self.policy).run(item.batch)[0] if self.policy.casts else item.batch
        outer, self.item = self.item, item
        try:
            if self._is_users_strategy:
                batch = self._strategy_transfer(batch, device, item.loader)
            else:
                batch = _private.call_batch_hook(self.module, TRANSFER, batch, device, item.loader)
        finally:
            self.item = outer
        return walk(batch, _back_to_host, self.policy.root) if self.policy.keep_on_host else batch

    def _send(
        self, batch: Any, item: Item | None, device: torch.device, ahead: bool = False
    ) -> Any:
        survey = None if item is None else item.survey
        cargo = [] if survey is None or device.type == "cpu" else survey.cargo()
        if survey is not None and torch.is_inference_mode_enabled():
            # Inference tensors have no version counter, by which we notice edits to labels.
            with torch.inference_mode(False), torch.no_grad():
                return self._send(batch, item, device, ahead)
        extras = [shipped.as_tensor(device) for shipped in cargo]
        moved, arrived, copies = send(batch, device, self.policy, extras, ahead)
        self.copies += copies
        for shipped, tensor in zip(cargo, arrived):
            shipped.moved = tensor
        if survey is not None:
            survey.arrive(moved)
        return moved

    def _prefetch_after(self, current: Item, count: int) -> None:
        self._stage(current)
        try:
            for item in self.upcoming(current, count):
                self._stage(item)
        except ValueError:
            pass  # a bad batch: the error is raised again when its turn comes

    def _stage(self, item: Item) -> None:
        if item.staged is None:
            item.staged = self._side_stream.run(
                lambda: self._send(item.batch, item, self._device, True)
            )

    @cached_property
    def _device(self) -> torch.device:
        return resolve_device(self.trainer.strategy.root_device)

    @cached_property
    def _side_stream(self) -> SideStream:
        return SideStream(self._device)

    @cached_property
    def _prefetch(self) -> int | None:
        asked = None if self.from_callback is None else self.from_callback.prefetch
        if BEFORE in self._users_hooks or not self.moves_batches:
            if asked:
                rank_zero_info(
                    f"BatchTransfer does not prefetch: that would call your {BEFORE} or "
                    f"{TRANSFER} ahead of its step."
                )
            return 0
        return 0 if self._device.type == "cpu" else asked

    def prefetch_count(self) -> int:
        if self._prefetch is not None:
            return self._prefetch
        loaders = _private.active_fetcher(self.trainer).combined_loader.flattened
        return int(all(map(runs_ahead, loaders)))

    @cached_property
    def _requested(self) -> Policy:
        policy = Policy() if self.from_callback is None else self.from_callback.policy
        if self.from_mixin is None:
            return policy
        return replace(
            policy,
            keep_on_host=policy.keep_on_host + parse_all(self.module.keep_on_host),
            keep_dtype=policy.keep_dtype + parse_all(self.module.keep_dtype),
        )

    @cached_property
    def paths(self) -> PathWatch:
        wanted = dict.fromkeys(self._requested.keep_on_host, "in keep_on_host")
        wanted |= dict.fromkeys(self._requested.keep_dtype, "in keep_dtype")
        if self.tasks is not None and not self.trainer.predicting:
            wanted |= self.tasks.state.label_roles()
        settings = self.from_mixin or self.from_callback
        return PathWatch(
            self.trainer, wanted, set() if settings is None else settings.settled_paths
        )


def _back_to_host(tensor: Tensor, place: Place) -> Tensor:
    return tensor.cpu() if HOST in place.tags else tensor
