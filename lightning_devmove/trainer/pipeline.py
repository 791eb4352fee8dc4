"""The way of a batch from its loader to its step, for the length of one run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from ..batches.devices import kind_of, resolve_device
from ..batches.move import send
from ..batches.paths import Parts, Place, parse_all
from ..batches.policy import HOST, Policy
from ..batches.streams import SideStream
from ..batches.transfer import Transfer
from ..batches.walk import walk
from ..patches import Patches
from .adapter import loops
from .adapter.batch_hooks import AFTER, BEFORE, HOOKS, TRANSFER
from .adapter.namespaces import is_users
from .adapter.patched_trainer import PatchedTrainer
from .hazard_watch import HazardWatch
from .hook_effects import HookWatch
from .loaders import Loaders, policy_for
from .lockstep import Lockstep
from .origins import Origins, keeping_versions
from .path_watch import PathWatch
from .prepared_batch import PreparedBatch
from .waiting_batches import WaitingBatches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The default where every loader has workers. To be 1 once tests/gpu has passed with it on a GPU.
PREFETCH_WITH_WORKERS = 0


@dataclass
class Settings:
    """What a callback or a mixin asks of the pipeline.

    Attributes:
        weighs_loss: Whether it scales the step's loss, and asks for no move or cast.
        run: What it keeps for the length of the run.
    """

    policy: Policy = field(default_factory=lambda: Policy(guesses_labels=True))
    prefetch: int | None = None
    settled_paths: set[Parts] = field(default_factory=set)
    reported_hazards: set[Parts] = field(default_factory=set)
    weighs_loss: bool = False
    run: Any = None


class TaskRunHooks(Protocol):
    """What the pipeline calls of a multi-task module's `TaskRun`."""

    def label_paths(self) -> dict[Parts, str]: ...
    def names_all_labels(self) -> bool: ...
    def counts_by_users_functions(self) -> bool: ...
    def exact_paths(self) -> tuple[Parts, ...]: ...
    def count(self, prepared: PreparedBatch) -> PreparedBatch: ...
    def begin_batch(self, prepared: PreparedBatch) -> None: ...
    def arrive(self, prepared: PreparedBatch, batch: Any) -> None: ...
    def note_move(self, batch: Any, moved: Any) -> None: ...
    def recount_if_changed(self, batch: Any) -> None: ...


class Pipeline:
    """There is one for a run, however many of our callbacks and mixins take part.

    Attributes:
        members: The settings of those that take part, each under a name of its own.
        patches: What is undone when the run ends.
        copies: The copies to the device so far.
        in_hand: If a member weighs losses, the latest step's batch as it left the host.
        origins: If a member has set it, it learns which host tensor each of the step's came from.
        on_loaded: If set, it is shown each of a loop's batches before any hook is.
    """

    def __init__(self, trainer: Trainer, patched: PatchedTrainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._entry_point = trainer.state.fn
        self.members: dict[str, Settings] = {}
        self.task_run: TaskRunHooks | None = None
        self.patches = Patches()
        self.loaders = Loaders(trainer, self.patches)
        self.copies = 0
        self.in_hand: PreparedBatch | None = None
        self.origins: Origins | None = None
        self.on_loaded: Callable[[Any], None] | None = None
        self._patched = patched
        self._lockstep: Lockstep | None = None
        owners = [
            owner for owner in (self.module, loops.datamodule_of(trainer)) if owner is not None
        ]
        self._users_hooks = {name for name in HOOKS if any(is_users(name, o) for o in owners)}
        self.moves_batches = TRANSFER not in self._users_hooks and not patched.has_users_strategy
        self.can_prefetch = self.moves_batches and BEFORE not in self._users_hooks
        self._hook_watch = HookWatch(owners if BEFORE in self._users_hooks else [])
        self.patches.on_undo(self._hook_watch.show_latest)
        self.waiting = WaitingBatches(patched.lookahead, self._prepare_ahead, self._hook_watch)
        self._batch_is_from_loop = self._is_prefetching = False
        self._index_ahead: int | None = None
        # Batches that were moved ahead, each with the event that ends its copy.
        self._prefetched: WeakKeyDictionary[PreparedBatch, tuple[Any, Any]] = WeakKeyDictionary()

    # Beginning and ending.

    @staticmethod
    def running(trainer: Trainer) -> list[Pipeline]:
        """The last is the innermost run's."""
        patched = PatchedTrainer.find(trainer)
        return [] if patched is None else patched.runs  # type: ignore[return-value]

    @classmethod
    def find(cls, trainer: Trainer) -> Pipeline | None:
        return next(reversed(cls.running(trainer)), None)

    @classmethod
    def join(cls, trainer: Trainer, member: str, settings: Settings) -> Pipeline:
        """From `setup`. A member that is there already is beginning a run within the run."""
        patched, pipeline = PatchedTrainer.find(trainer), cls.find(trainer)
        if (
            pipeline is None
            or member in pipeline.members
            or pipeline._entry_point != trainer.state.fn
        ):
            # A mixin knows its run, also when a second Trainer begins one.
            outer = pipeline or vars(trainer.lightning_module).get("_devmove_pipeline")
            if outer is not None and outer._lockstep is not None:
                outer._lockstep.set_gradients_aside()
            patched = patched or PatchedTrainer(trainer)
            patched.begin_run(pipeline := cls(trainer, patched))
        pipeline.members[member] = settings
        return pipeline

    @classmethod
    def leave(cls, trainer: Trainer, member: str) -> None:
        """From `teardown`. The run ends with its last member."""
        pipeline = cls.find(trainer)
        if pipeline is None or member not in pipeline.members:
            return
        del pipeline.members[member]
        if not pipeline.members:
            pipeline._patched.finish_run()
            if "paths" in vars(pipeline):
                pipeline.paths.warn(run_is_over=True)

    def finish(self) -> None:
        self.patches.undo()
        # A finished run is garbage with cycles. If it held a pinned batch, a loader's forked worker
        # could come to free that, which calls CUDA and aborts the worker.
        self.in_hand = None
        if self.origins is not None:
            self.origins.clear()

    @cached_property
    def only_watches(self) -> bool:
        """ExactLoss alone leaves casting and moving to Lightning, so that no step sees a change."""
        return all(settings.weighs_loss for settings in self.members.values())

    def keep_in_step(self) -> Lockstep:
        """For a member that weighs losses. There is one, however many ask."""
        self._lockstep = self._lockstep or Lockstep(self.trainer, self.patches, self.loaders)
        return self._lockstep

    def has_users_hook(self, name: str) -> bool:
        return name in self._users_hooks

    def process_dataloader(self, loader: Any) -> Any:
        return self.loaders.process(loader)

    # A loop calls these for each batch, with `on_before_batch_transfer` after the first.

    def convert_input(self, batch: Any) -> Any:
        if isinstance(batch, PreparedBatch):
            return batch
        is_the_loops_call = loops.running_hook(self.module) is None
        self._batch_is_from_loop = is_the_loops_call or self._index_ahead is not None
        if self.origins is not None and is_the_loops_call:
            self.origins.clear()
        if self.on_loaded is not None and is_the_loops_call:
            self.on_loaded(batch)
        if self.only_watches:
            convert = self._patched.stock_convert_input
            is_followed = is_the_loops_call and self._patched.plugin_casts
            return self._follow(batch, convert) if is_followed else convert(batch)
        if (
            self.task_run
            and self.trainer.accumulate_grad_batches > 1
            and self._entry_point == "fit"
        ):
            self._hook_watch.before_call()  # in validation too, which may fall within a step
        return self._patched.convert_without_casting(batch)

    def batch_to_device(self, batch: Any, device: torch.device | None, loader: int) -> Any:
        if loops.running_hook(self.module) != "batch_to_device":
            return self._move_at_users_call(batch, device, loader)
        prepared = self._prepared(batch, loader)
        if not self.only_watches:
            self._begin_batch(prepared)
        moved = self._hand_over(prepared, device)
        if moved is None and self._lockstep is not None and self.trainer.training:
            return self._lockstep.replace_none(
                prepared.index,
                lambda dummy: self._hand_over(
                    self._prepare_ahead(dummy, prepared.index, loader), device
                ),
            )
        return moved

    # A mixin's two hooks call these.

    def prepare_unless_user_hook_follows(self, batch: Any, loader: int) -> Any:
        """Prepare a loop's batch, unless a hook of the user's may yet change it."""
        is_last = self._batch_is_from_loop and BEFORE not in self._users_hooks
        return self._prepared(batch, loader) if is_last else batch

    def move(self, batch: Any, device: torch.device) -> Any:
        notices_edits = self.task_run is not None or self.origins is not None
        if notices_edits and torch.is_inference_mode_enabled():
            with keeping_versions():
                return self.move(batch, device)
        moved, copies = send(batch, device, self._policy_for(batch), self._is_prefetching)
        self.copies += copies
        if self.task_run is not None and not self.moves_batches:
            self.task_run.note_move(batch, moved)
        if self.origins is not None and not self.moves_batches:
            self.origins.note(batch, moved)
        return moved

    # Preparing and moving.

    def _prepared(self, batch: Any, loader: int) -> PreparedBatch:
        if isinstance(batch, PreparedBatch):
            return batch
        index, self._index_ahead = self._index_ahead, None
        self._batch_is_from_loop = False
        kept = self._hook_watch.after_call(is_ahead=index is not None)
        index = self.loaders.next_index(loader) if index is None else index
        padding = self.loaders.padding_in(index, loader)
        real_rows = self.loaders.real_rows_in(index, loader)
        prepared = PreparedBatch(batch, index, loader, kept, padding, real_rows)
        return prepared if self.task_run is None else self.task_run.count(prepared)

    def _prepare_ahead(self, batch: Any, index: int, loader: int) -> PreparedBatch:
        """Do for a later batch what the loop has done for the current one."""
        self._index_ahead = index
        try:
            hooked = loops.call_batch_hook(self.module, BEFORE, self.convert_input(batch), loader)
            return self._prepared(hooked, loader)
        finally:
            self._index_ahead = None

    def _begin_batch(self, prepared: PreparedBatch) -> None:
        self.paths.look_at(prepared)
        if self._hazards.is_due(self.paths.first_batch_of is not None):
            policy = self._policy_for(prepared.batch)
            self._hazards.look_at(prepared.batch, policy, needs_labels=not self.trainer.predicting)
        if self.task_run is not None:
            self.task_run.begin_batch(prepared)
        self.waiting.take_turn(prepared)
        if count := self.prefetch_count():
            self._prefetch(prepared, count)

    def _hand_over(self, prepared: PreparedBatch, device: torch.device | None) -> Any:
        """The batch as the step will get it."""
        if self._lockstep is not None:
            self.in_hand = prepared
            self._lockstep.begin_batch(prepared.index, prepared.loader)
        if self.only_watches:
            return self._watch_lightning_move(prepared.batch, device, prepared.loader)
        device = self._device if device is None else resolve_device(device)
        moved = self._after_hook(self._deliver(prepared, device), prepared.loader)
        if self.task_run is not None and (AFTER in self._users_hooks or not self.moves_batches):
            self.task_run.recount_if_changed(moved)
        return moved

    def _move_at_users_call(self, batch: Any, device: torch.device | None, loader: int) -> Any:
        if self.only_watches:
            return self._patched.stock_batch_to_device(batch, device, loader)
        device = self._device if device is None else resolve_device(device)
        if self.moves_batches:
            return self._after_hook(self._call_our_transfer(batch, device, loader), loader)
        moved = self._call_users_transfer(self._cast(batch), device, loader)
        return self._after_hook(moved, loader)

    def _deliver(self, prepared: PreparedBatch, device: torch.device) -> Any:
        """The batch on the device. The task run learns of it as we hand it over, cast or moved."""
        if self._prefetched and prepared in self._prefetched:
            batch, event = self._prefetched.pop(prepared)
            self._side_stream.wait_for(event)
        elif self.moves_batches:
            batch = self._call_our_transfer(prepared.batch, device, prepared.loader)
        else:
            batch = self._follow(prepared.batch, self._cast)
        if self.origins is not None and self.moves_batches:
            self.origins.note(prepared.batch, batch)
        if self.task_run is not None:
            self.task_run.arrive(prepared, batch)
        return (
            batch
            if self.moves_batches
            else self._call_users_transfer(batch, device, prepared.loader)
        )

    def _call_our_transfer(self, batch: Any, device: torch.device, loader: int) -> Any:
        if self._has_mixin:
            return self.module.transfer_batch_to_device(batch, device, loader)
        return self.move(batch, device)

    def _call_users_transfer(self, batch: Any, device: torch.device, loader: int) -> Any:
        """The hook gets a cast batch, as it would from Lightning, and does the moving itself."""
        if self._patched.has_users_strategy:
            batch = self._patched.stock_batch_to_device(batch, device, loader)
        else:
            batch = loops.call_batch_hook(self.module, TRANSFER, batch, device, loader)
        return walk(batch, _back_to_host, self.policy.root) if self.policy.keep_on_host else batch

    def _cast(self, batch: Any) -> Any:
        return Transfer(None, self._policy_for(batch)).run(batch)[0] if self.policy.casts else batch

    def _policy_for(self, batch: Any) -> Policy:
        return policy_for(batch, self.policy, self.trainer)

    def _after_hook(self, batch: Any, loader: int) -> Any:
        if AFTER in self._users_hooks and not self._patched.has_users_strategy:
            return loops.call_batch_hook(self.module, AFTER, batch, loader)
        return batch

    def _watch_lightning_move(self, batch: Any, device: torch.device | None, loader: int) -> Any:
        if self.moves_batches and device is None and kind_of(self._device) != "cpu":
            # Lightning's two calls, taken apart, since the second may change the values.
            target = self.trainer.strategy.root_device
            moved = self._follow(
                batch, lambda b: loops.call_batch_hook(self.module, TRANSFER, b, target, loader)
            )
            return self._after_hook(moved, loader)
        return self._patched.stock_batch_to_device(batch, device, loader)

    def _follow(self, batch: Any, cast_or_move: Callable[[Any], Any]) -> Any:
        origins = self.origins
        return cast_or_move(batch) if origins is None else origins.follow(batch, cast_or_move)

    # Prefetch.

    def prefetch_count(self) -> int:
        """How many batches the running loop copies ahead."""
        asked = self._prefetch_setting
        if asked is not None:
            return asked
        return PREFETCH_WITH_WORKERS if self.loaders.all_have_workers() else 0

    def _prefetch(self, current: PreparedBatch, count: int) -> None:
        self._is_prefetching = True
        try:
            self._start_copy(current)
            with suppress(Exception):  # a bad batch raises again when its turn comes
                for prepared in self.waiting.after(current, count, self.trainer.training):
                    self._start_copy(prepared)
        finally:
            self._is_prefetching = False

    def _start_copy(self, prepared: PreparedBatch) -> None:
        if prepared not in self._prefetched:
            self._prefetched[prepared] = self._side_stream.run(
                lambda: self._call_our_transfer(prepared.batch, self._device, prepared.loader)
            )

    @cached_property
    def _prefetch_setting(self) -> int | None:
        asked = self.members.get("callback", Settings()).prefetch
        if not self.can_prefetch:
            if asked:
                rank_zero_info(
                    f"BatchTransfer does not prefetch: that would call your {BEFORE} or "
                    f"{TRANSFER} ahead of its step."
                )
            return 0
        if asked is None and self.task_run and self.task_run.counts_by_users_functions():
            return 0  # they would run a step early, and may read what that step changes
        return 0 if kind_of(self._device) == "cpu" else asked

    # Settings. They are read at the first batch, when the module's own `setup` has had its say.

    @cached_property
    def policy(self) -> Policy:
        policy = self._requested
        if self.task_run is not None:
            keep_dtype = policy.keep_dtype + self.task_run.exact_paths()
            guesses = policy.guesses_labels and not self.task_run.names_all_labels()
            policy = replace(policy, keep_dtype=keep_dtype, guesses_labels=guesses)
        return replace(policy, precision=self._patched.precision)

    @cached_property
    def paths(self) -> PathWatch:
        wanted = dict.fromkeys(self._requested.keep_on_host, "in keep_on_host")
        wanted |= dict.fromkeys(self._requested.keep_dtype, "in keep_dtype")
        if self.task_run is not None and not self.trainer.predicting:
            wanted |= self.task_run.label_paths()
        return PathWatch(self.trainer, wanted, self._mover.settled_paths)

    @cached_property
    def _hazards(self) -> HazardWatch:
        is_all_ours = self.moves_batches and AFTER not in self._users_hooks
        return HazardWatch(
            self._mover.reported_hazards,
            reports_stuck_tensors=is_all_ours,
            guesses_labels=self.policy.guesses_labels,
        )

    @property
    def _mover(self) -> Settings:
        return self.members.get("mixin") or self.members["callback"]

    @cached_property
    def _requested(self) -> Policy:
        policy = self.members.get("callback", Settings()).policy
        if not self._has_mixin:
            return policy
        module: Any = self.module
        return replace(
            policy,
            keep_on_host=policy.keep_on_host + parse_all(module.keep_on_host),
            keep_dtype=policy.keep_dtype + parse_all(module.keep_dtype or ()),
            guesses_labels=policy.guesses_labels and module.keep_dtype is None,
        )

    @cached_property
    def _has_mixin(self) -> bool:
        return vars(self.module).get("_devmove_pipeline") is self

    @cached_property
    def _device(self) -> torch.device:
        return resolve_device(self.trainer.strategy.root_device)

    @cached_property
    def _side_stream(self) -> SideStream:
        return SideStream(self._device)


def _back_to_host(tensor: Tensor, place: Place) -> Tensor:
    return tensor.cpu() if HOST in place.tags else tensor
