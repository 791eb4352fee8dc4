"""One training stream from several loaders."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

from .cursor import Cursor, FitProgress
from .epoch_plan import Epoch, EpochPlan, check_loaders, own_share
from .schedule import Schedule, require_count, require_known

STATE_VERSION = 1
_ADD_A_CALLBACK = (
    "Add BatchTransfer() to the Trainer's callbacks, or a mixin to the module: either tells the "
    "mixer where the Trainer is."
)
_REENTERED = "with max_steps, Lightning goes back into an epoch that is over"


class TaskMixer:
    """Takes each batch, unchanged, from one of several loaders.

    The order of the loaders, the order of their rows and what their data sets draw at random all
    follow from `seed` and the epoch. Under `torch.distributed`, each rank gets its own share of
    every loader's rows, and all ranks take the loaders in the same order.

    Args:
        loaders: DataLoaders, or other iterables of batches, by name.
        schedule: "proportional" interleaves all batches at random, "round_robin" takes the
            loaders in turn, and "sequential" one after the other.
        seed: It must be the same on all ranks.
        weights: By name, each loader's share of the batches. Loaders are refilled as needed.
        temperature: Shares in proportion to `length ** (1 / temperature)`, in place of weights.
        batches_per_epoch: With weights or a temperature. By default, the sum of the lengths.
        refill: Go through shorter loaders again, until each has given as much as the longest.
        max_batches: The most that a loader gives in an epoch: one number for each, or by name.
        already_sharded: The names of loaders that hold only this rank's rows. A loader with a
            DistributedSampler need not be named.
        num_replicas: The number of shares, if it is not the size of the default process group.
        rank: This process's share, with `num_replicas`.
    """

    batch_sampler = None  # Lightning reads it of any evaluation loader that has a `sampler`

    def __init__(
        self,
        loaders: Mapping[str, Iterable[Any]],
        schedule: Literal["proportional", "round_robin", "sequential"] = "proportional",
        seed: int = 0,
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
        require_count("seed", seed, least=0)
        self._seed = int(seed)
        self._sharded = [already_sharded] if isinstance(already_sharded, str) else already_sharded
        require_known("already_sharded", self._sharded, names)
        self._given_share = num_replicas, rank
        own_share(num_replicas, rank)
        self._cursor = Cursor()
        self._saved: dict[str, Any] = {}
        self._plan: EpochPlan | None = None
        self._running: object | None = None
        self._fit_progress: Callable[[], FitProgress] | None = None
        self._is_in_a_trainer = self._may_have_reentered = False

    @property
    def sampler(self) -> _EpochSetter:
        """Lightning looks here for `set_epoch`."""
        return _EpochSetter(self._set_epoch_from_trainer)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without it, each iteration is the next epoch."""
        require_count("epoch", epoch, least=0)
        self._cursor.ask(int(epoch))
        self._running, self._is_in_a_trainer = None, False

    def __len__(self) -> int:
        return self._current_plan().length

    def __iter__(self) -> Iterator[Any]:
        # All else waits for the first batch, since Lightning calls `set_epoch` after `iter`.
        self._current_plan().measure()
        return self._batches()

    @property
    def loader_names(self) -> list[str]:
        return list(self.loaders)

    def loader_name(self, batch_index: int) -> str:
        """The loader of that batch of the current epoch."""
        return self.loader_names[self._epoch().turns[batch_index]]

    def is_repeat(self, batch_index: int) -> bool:
        """Whether that batch only keeps this rank in step with the others, and must not count."""
        return batch_index in self._epoch().repeats

    def state_dict(self) -> dict[str, Any]:
        cursor, plan = self._cursor, self._current_plan()
        if cursor.is_loaded:
            return self._saved
        if self._lacks_trainer_progress and 0 < cursor.position < plan.length:
            warnings.warn(
                "A TaskMixer was saved in mid-epoch. Lightning does not always hand that state "
                f"back, and the mixer cannot notice. {_ADD_A_CALLBACK}",
                stacklevel=2,
            )
        return {
            "version": STATE_VERSION,
            "setup": plan.description,
            "length": plan.length,
            "epoch": cursor.epoch,
            "lap": cursor.lap,
            "position": cursor.position,
            "shift": cursor.shift,
            "loaders": plan.states() if cursor.position else {},
            "is_interrupted": sys.exc_info()[0] is not None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION or "setup" not in state:
            found = sorted(state) if version is None and isinstance(state, Mapping) else version
            raise ValueError(
                f"TaskMixer needs the state of a TaskMixer, in format version {STATE_VERSION}. "
                f"Found {found!r}."
            )
        self._saved, self._running = dict(state), None
        place = {key: state[key] for key in ("epoch", "lap", "position", "shift")}
        self._cursor = Cursor(**place, is_loaded=True, is_told_epochs=self._cursor.is_told_epochs)

    def __getstate__(self) -> dict[str, Any]:
        """Workers and open iterators stay behind."""
        return {**vars(self), "_plan": None, "_running": None, "_fit_progress": None}

    def __repr__(self) -> str:
        return f"TaskMixer({list(self.loaders)}, schedule={self._schedule.kind!r})"

    def _join_fit(self, progress: Callable[[], FitProgress], injects_samplers: bool) -> None:
        """Called on every rank, when a fit with our callback or a mixin takes up this mixer."""
        self._fit_progress = progress
        if self._given_share[0] is None:
            if not injects_samplers:
                self._current_plan().require_split_by_user()
            self._current_plan().compare_with_other_ranks()

    def _leave_fit(self) -> None:
        self._fit_progress, self._is_in_a_trainer = None, False

    @property
    def _lacks_trainer_progress(self) -> bool:
        return self._is_in_a_trainer and self._fit_progress is None

    def _current_plan(self) -> EpochPlan:
        """Made late, since a mixer is often built before the process group is."""
        share = own_share(*self._given_share)
        if self._plan is None or self._plan.share != share:
            self._plan = EpochPlan(self.loaders, self._schedule, self._seed, self._sharded, share)
        return self._plan

    def _epoch(self) -> Epoch:
        return self._current_plan().epoch(self._cursor.epoch)

    def _batches(self) -> Iterator[Any]:
        plan = self._current_plan()
        fit = None if self._fit_progress is None else self._fit_progress()
        # Elsewhere one rank may be iterating alone, and would wait for ever for the others.
        if self._given_share[0] is None and (self._is_in_a_trainer or plan.is_split_by_user()):
            plan.compare_with_other_ranks()
        if (saved := self._begin(plan, fit)) is None:
            return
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
            turn = turns[position]
            batch = next(streams[turn])
            used[turn] += 1
            cursor.position = position + 1
            yield batch

    def _begin(self, plan: EpochPlan, fit: FitProgress | None) -> dict[int, Any] | None:
        """Move the cursor to the first batch. Returns the loaders' states; None if none is due."""
        asked = self._cursor.asked
        if fit is not None and asked is not None:
            if "setup" in (state := fit.unloaded_state or {}) and not self._cursor.is_loaded:
                self.load_state_dict(state)
                self._cursor.ask(asked)
            if fit.done >= fit.limit:  # with max_steps, Lightning re-enters an epoch that is over
                return None
        cursor, saved = self._cursor, self._saved
        is_loaded = cursor.is_loaded
        was_over = is_loaded and saved["position"] == saved["length"]
        if was_over:
            cursor.position = plan.length  # which may have changed
        if is_loaded and self._lacks_trainer_progress:
            self._refuse_to_guess(was_over)
        place = cursor.epoch, cursor.position
        cursor.begin(plan.length, fit)
        if not is_loaded or not cursor.position:
            return {}
        if saved["setup"] != plan.description and not was_over:
            self.load_state_dict(saved)  # so that trying again fails again
            raise ValueError(
                "To resume in mid-epoch, a TaskMixer must be set up as it was when saved, "
                f"{saved['setup']}. Found {plan.description}."
            )
        return saved["loaders"] if (cursor.epoch, cursor.position) == place else {}

    def _refuse_to_guess(self, was_over: bool) -> None:
        """Just after a load, with no word from the Trainer but the epoch's number."""
        cursor = self._cursor
        epochs_ahead = (cursor.asked or 0) - cursor.epoch - cursor.shift
        if self._saved.get("is_interrupted") and cursor.position:
            raise _in_doubt("an exception may have struck a batch that is then due again")
        if cursor.position and not was_over and epochs_ahead:
            raise _in_doubt("max_steps or limit_train_batches broke off an epoch, which may go on")
        if was_over and epochs_ahead > 1:
            raise _in_doubt(_REENTERED)
        self._may_have_reentered = was_over

    def _set_epoch_from_trainer(self, epoch: int) -> None:
        may_have_reentered, self._may_have_reentered = self._may_have_reentered, False
        if may_have_reentered and self._cursor.position == 1 < len(self):
            raise _in_doubt(_REENTERED)  # which shows only now, in an epoch of a single batch
        self.set_epoch(epoch)
        self._is_in_a_trainer = True


class _EpochSetter:
    """The mixer as a Trainer sees it. An epoch that is set here shows that there is one."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


def _in_doubt(cause: str) -> RuntimeError:
    return RuntimeError(
        f"A TaskMixer cannot tell where to resume, since {cause}. {_ADD_A_CALLBACK}"
    )
