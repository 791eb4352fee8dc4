"""One training stream from several loaders."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

import torch.distributed as dist

from .cursor import Cursor, FitProgress
from .epoch_plan import Epoch, EpochPlan, check_loaders, own_share
from .schedule import Schedule, require_count, require_known

STATE_VERSION = 2


class TaskMixer:
    """One stream of batches from several loaders, each batch taken unchanged from one of them.

    It has a length, and serves as a Trainer's loader or in a plain loop. The order of the loaders,
    the order of their rows and what their data sets draw at random all follow from `seed` and the
    epoch. Under `torch.distributed`, each rank gets its own share of every loader's rows, and all
    ranks take the loaders in the same order.

    Args:
        loaders: DataLoaders, or other iterables of batches, by name.
        schedule: "proportional" interleaves all batches at random, "round_robin" takes the
            loaders in turn, and "sequential" one after the other.
        seed: By default that of `seed_everything`, or 0 without it, and on a resume the saved one.
            One that is given must be the same on all ranks.
        weights: By name, each loader's share of the batches. Loaders are refilled as needed.
        temperature: Shares in proportion to `length ** (1 / temperature)`, in place of weights.
        batches_per_epoch: The epoch's length under weights or a temperature. By default, the sum of
            the loaders' lengths.
        refill: Go through shorter loaders again, until each has given as much as the longest.
        max_batches: The most that a loader gives in an epoch: one number for each, or by name. A
            loader without a length needs it.
        already_sharded: The names of loaders that hold only this rank's rows. A loader with a
            DistributedSampler need not be named.
        num_replicas: The number of shares, if it is not the size of the default process group.
        rank: This process's share, with `num_replicas`.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from lightning_devmove import TaskMixer
        >>> loaders = {"assays": DataLoader([1, 2, 3]), "measurements": DataLoader([10])}
        >>> list(TaskMixer(loaders, "round_robin"))
        [tensor([1]), tensor([10]), tensor([2]), tensor([3])]
    """

    batch_sampler = None  # Lightning reads it of any evaluation loader that has a `sampler`
    # The Trainer's side sets this, to have Lightning show it each mixer that a loop takes up.
    _on_new: ClassVar[Callable[[], None]] = staticmethod(lambda: None)

    def __new__(cls, *args: Any, **kwargs: Any) -> TaskMixer:
        cls._on_new()  # here, since unpickling in a spawned process calls no `__init__`
        return super().__new__(cls)

    def __init__(
        self,
        loaders: Mapping[str, Iterable[Any]],
        schedule: Literal["proportional", "round_robin", "sequential"] = "proportional",
        seed: int | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        temperature: float | None = None,
        batches_per_epoch: int | None = None,
        refill: bool = False,
        max_batches: int | Mapping[str, int] | None = None,
        already_sharded: Collection[str] = (),
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        check_loaders(loaders)
        self.loaders = dict(loaders)
        names = list(loaders)
        self._schedule = Schedule.checked(
            names, schedule, refill, weights, temperature, max_batches, batches_per_epoch
        )
        if seed is not None:
            require_count("seed", seed, least=0)
        self._is_seed_given = seed is not None
        # Unless it is given, it is settled by a Trainer or a saved state, or else at each epoch.
        self._seed, self._is_seed_settled = int(seed or 0), self._is_seed_given
        self._first_epoch = 0
        self._sharded = [already_sharded] if isinstance(already_sharded, str) else already_sharded
        require_known("already_sharded", self._sharded, names)
        self._given_share = num_replicas, rank
        own_share(num_replicas, rank)
        self._cursor = Cursor()
        self._saved: dict[str, Any] = {}
        self._plan: EpochPlan | None = None
        self._running: object | None = None
        self._fit_progress: Callable[[], FitProgress | None] | None = None
        self._follow_lightnings_seed(may_ask_rank_0=False, warns=False)

    @property
    def sampler(self) -> _EpochSetter:
        """Lightning looks here for `set_epoch`."""
        return _EpochSetter(self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without it, each iteration is the next epoch.

        Args:
            epoch: Its number, from 0 up.
        """
        require_count("epoch", epoch, least=0)
        self._cursor.ask(int(epoch))
        self._running = None

    def __len__(self) -> int:
        return self._current_plan().length

    def __iter__(self) -> Iterator[Any]:
        # All else waits for the first batch, since Lightning calls `set_epoch` after `iter`.
        self._current_plan().measure()
        return self._batches()

    @property
    def loader_names(self) -> list[str]:
        """The names of the loaders, in the order given."""
        return list(self.loaders)

    def loader_name(self, batch_index: int) -> str:
        """Name the loader that a batch comes from.

        Args:
            batch_index: The batch's place in the current epoch.
        """
        return self.loader_names[self._epoch().turns[batch_index]]

    def is_repeat(self, batch_index: int) -> bool:
        """Tell whether a batch only keeps this rank in step with the others, and must not count.

        Args:
            batch_index: The batch's place in the current epoch.
        """
        return batch_index in self._epoch().repeats

    def state_dict(self) -> dict[str, Any]:
        """Return the mixer's position. A Trainer saves it in its checkpoints unasked."""
        cursor, plan = self._cursor, self._current_plan()
        if cursor.is_loaded:
            return self._saved
        return {
            "version": STATE_VERSION,
            "setup": plan.description,
            "length": plan.length,
            "epoch": cursor.epoch,
            "lap": cursor.lap,
            "position": cursor.position,
            "shift": cursor.shift,
            "loaders": plan.states() if cursor.position else {},
            "seed": plan.seed,
            "first_epoch": plan.first_epoch,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration go on from a saved position.

        Args:
            state: What `state_dict` returned. If that was in mid-epoch, this mixer must be set up
                as that one was.
        """
        version = state.get("version") if isinstance(state, Mapping) else None
        if version not in (1, STATE_VERSION) or "setup" not in state:
            found = sorted(state) if version is None and isinstance(state, Mapping) else version
            raise ValueError(
                f"TaskMixer needs the state of a TaskMixer, in a format version up to "
                f"{STATE_VERSION}. Found {found!r}."
            )
        self._saved = _from_version_1(state) if version == 1 else dict(state)
        self._running, self._first_epoch = None, self._saved["first_epoch"]
        if not self._is_seed_given:
            self._seed, self._is_seed_settled = self._saved["seed"], True
        place = {key: state[key] for key in ("epoch", "lap", "position", "shift")}
        self._cursor = Cursor(**place, is_loaded=True, is_told_epochs=self._cursor.is_told_epochs)

    def __getstate__(self) -> dict[str, Any]:
        """Workers and open iterators stay behind."""
        return {**vars(self), "_plan": None, "_running": None, "_fit_progress": None}

    def __repr__(self) -> str:
        return f"TaskMixer({list(self.loaders)}, schedule={self._schedule.kind!r})"

    def _join_trainer(self, is_new_run: bool) -> None:
        """Called on every rank, when a loop takes up this mixer."""
        if is_new_run and not self._cursor.is_loaded:
            self._is_seed_settled, self._first_epoch = self._is_seed_given, 0
        is_default_group = self._given_share[0] is None
        self._follow_lightnings_seed(may_ask_rank_0=is_default_group, warns=True)
        self._is_seed_settled = True
        if is_default_group:
            self._current_plan().compare_with_other_ranks()

    def _join_fit(self, progress: Callable[[], FitProgress | None], injects_samplers: bool) -> None:
        """`progress` gives None once the fit is over."""
        self._fit_progress = progress
        if self._given_share[0] is None and not injects_samplers:
            self._current_plan().require_split_by_user()

    def _follow_lightnings_seed(self, *, may_ask_rank_0: bool, warns: bool) -> None:
        if self._is_seed_settled:
            return
        seeds = [int(os.environ.get("PL_GLOBAL_SEED", "0"))]
        if own_share(*self._given_share).ranks == 1:
            self._seed = seeds[0]
        elif may_ask_rank_0:  # ranks are often seeded differently, and must share one order
            dist.broadcast_object_list(seeds, src=0)
            self._seed = seeds[0]
        else:
            self._seed = 0
            if seeds[0] and warns:
                warnings.warn(
                    "A TaskMixer cannot ask here whether all ranks have the same seed_everything, "
                    "so it takes seed 0. For another order in another run, pass it a seed.",
                    stacklevel=1,
                )

    def _current_plan(self) -> EpochPlan:
        """Made late, since a mixer is often built before the process group is."""
        plan, share = self._plan, own_share(*self._given_share)
        wanted = share, self._seed, self._first_epoch
        if plan is None or (plan.share, plan.seed, plan.first_epoch) != wanted:
            plan = self._plan = EpochPlan(
                self.loaders, self._schedule, self._seed, self._sharded, share, self._first_epoch
            )
        return plan

    def _epoch(self) -> Epoch:
        return self._current_plan().epoch(self._cursor.epoch)

    def _batches(self) -> Iterator[Any]:
        fit = None if self._fit_progress is None else self._fit_progress()
        if fit is not None and (asked := self._cursor.asked) is not None:
            if "setup" in (state := fit.unloaded_state or {}) and not self._cursor.is_loaded:
                self.load_state_dict(state)
                self._cursor.ask(asked)
            if fit.done >= fit.limit:  # with max_steps, Lightning re-enters an epoch that is over
                return
        self._follow_lightnings_seed(may_ask_rank_0=False, warns=True)
        plan = self._current_plan()
        plan.limit_to(math.inf if fit is None else fit.limit)
        # Otherwise one rank may be iterating alone, and would wait for ever for the others.
        if self._given_share[0] is None and plan.is_split_by_user():
            plan.compare_with_other_ranks()
        saved = self._begin(plan, fit)
        cursor = self._cursor
        running = self._running = object()
        turns = self._epoch().turns
        streams = plan.open(cursor.epoch, cursor.lap, cursor.position, saved)
        used = plan.used
        for position in range(cursor.position, len(turns)):
            if self._running is not running:
                raise RuntimeError(
                    "A TaskMixer serves one loop at a time. Found that it was restarted or given "
                    "another epoch or state in mid-epoch: use one mixer for each loop."
                )
            turn = turns.item(position)
            batch = next(streams[turn])
            used[turn] += 1
            cursor.position = position + 1
            yield batch

    def _begin(self, plan: EpochPlan, fit: FitProgress | None) -> dict[int, Any]:
        """Move the cursor to the first batch. Returns the loaders' states."""
        cursor, saved = self._cursor, self._saved
        is_loaded = cursor.is_loaded
        if is_loaded and saved["position"] == saved["length"] != plan.length:
            # The epoch is over, whatever its length would now be.
            cursor.position = plan.length
            if fit is not None and fit.done:
                fit = fit._replace(done=(cursor.lap + 1) * plan.length)
        place = cursor.epoch, cursor.position
        cursor.begin(plan.length, fit)
        if not is_loaded or not cursor.position:
            return {}
        if saved["setup"] != plan.description and cursor.position != plan.length:
            self.load_state_dict(saved)  # so that trying again fails again
            raise ValueError(
                "To resume in mid-epoch, a TaskMixer must be set up as it was when saved, "
                f"{saved['setup']}. Found {plan.description}."
            )
        return saved["loaders"] if (cursor.epoch, cursor.position) == place else {}


class _EpochSetter:
    """The mixer as a Trainer sees it."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """It has the seed only in its description, and began every loader anew in each epoch."""
    seed = re.findall(r"\}, seed (\d+), \d+ ranks", state["setup"])[0]
    return {**state, "version": STATE_VERSION, "seed": int(seed), "first_epoch": state["epoch"]}
