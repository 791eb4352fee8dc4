"""One loop's predictions on their way from each batch to rank 0 or the disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from ..batches.paths import Parts, parse, show
from ..data.mixer import TaskMixer
from ..tasks.alignment import outputs_by_key
from ..trainer.adapter import loops
from ..trainer.loaders import loader_names
from ..trainer.pipeline import Pipeline
from ..trainer.ranks import Meeting
from ..trainer.task_run import TaskRun
from . import runs
from .extract import all_rows, extra_column, labelled_rows
from .results import Results
from .row_ids import RowIds, other_rows
from .row_watch import RowWatch
from .stores import DiskStore, MemoryStore
from .table import Table, take_rows

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Collection:
    def __init__(
        self,
        trainer: Trainer,
        output_dir: Path | None,
        keep: Sequence[str],
        order: str,
        probs: bool,
    ) -> None:
        run, pipeline = TaskRun.find(trainer), Pipeline.find(trainer)
        assert run is not None and pipeline is not None
        self._watch = RowWatch.of(pipeline)
        self._run, self._keep, self._order, self._probs = run, keep, order, probs
        self._stage, self._loader_names = loops.stage_of(trainer), loader_names(trainer)
        loaders = loops.active_loaders(trainer).flattened
        if len(loaders) > len(self._loader_names):
            raise ValueError(
                "PredictionCollector needs loaders that take turns. Found a CombinedLoader that "
                "merges their batches: use mode='sequential'."
            )
        if any(isinstance(loader, TaskMixer) for loader in loaders):
            raise ValueError(
                "PredictionCollector needs to know each row's place in its data set. Found a "
                "TaskMixer: pass the dict of loaders itself."
            )
        self._columns = {task.name: task.columns for task in run.tasks.tasks if task._has_labels}
        if clash := set(keep) & self._columns.keys():
            raise ValueError(f"keep is for outputs that are no task's name. Found {min(clash)!r}.")
        self._columns |= dict.fromkeys(keep)
        self._uid = None if run.module.uid is None else parse(run.module.uid)
        self._own_uids = {t.name: t.uid for t in run.tasks.tasks if t.uid and t.uid != self._uid}
        self._ids = [RowIds(loader, n, run.ranks, order) for n, loader in enumerate(loaders)]
        self._store = MemoryStore() if output_dir is None else self._disk_store(output_dir)

    def add(self, step_output: Any, batch: Any) -> None:
        prepared, gathered = self._run.prepared, self._run.gathered
        assert prepared is not None
        if prepared.padding:
            return
        batch = batch if gathered is None else gathered.batch  # the step may have reordered it
        self._watch.require_same_order(prepared.batch, batch)
        row_ids = self._ids[prepared.loader]
        row_ids.begin_batch(batch, prepared.index, prepared.has_lost_repeat)
        ids_by_path: dict[Parts | None, Table] = {}
        for name, is_active, table in self._extract(step_output, batch):
            count = len(next(iter(table.values())) if is_active is None else is_active)
            path = self._own_uids.get(name)
            if path not in ids_by_path:
                ids_by_path[path] = self._identify(row_ids, name, count)
            ids = ids_by_path[path]
            if count != len(ids["row"]):
                raise other_rows(name, len(ids["row"]), count)
            own = ids if is_active is None else take_rows(ids, np.flatnonzero(is_active))
            if len(own["row"]):
                self._store.add(name, own | table)
        row_ids.end_batch(self._rows_of_labels())

    def finish(self, collector_id: str) -> Results:
        results = self._results(collector_id)  # first, so that no file is lost
        for name, ids in zip(self._loader_names, self._ids):
            ids.require_every_row(name)
            if ids.is_ranks_own and self._uid is None:
                rank_zero_warn(
                    f"Each rank has a loader {name!r} of its own, so an id is an index on its rank "
                    "and occurs once for each. Rows that several ranks load are kept as often. Set "
                    "the module's `uid` to tell rows apart."
                )
        return results

    def _results(self, collector_id: str) -> Results:
        ranks, store = self._run.ranks, self._store
        if not isinstance(store, DiskStore):
            by_rank = ranks.gather(Meeting.PREDICTIONS, store.join()) or []
            tables = {n: [rank[n] for rank in by_rank if n in rank] for n in self._columns}
            return Results(self._manifest({n for n in tables if tables[n]}), tables.__getitem__)
        store.write()
        files = {
            f: names
            for rank in ranks.gather(Meeting.PREDICTIONS, store.files) or []
            for f, names in rank.items()
        }
        manifest = self._manifest({name for names in files.values() for name in names})
        manifest |= {"collector": collector_id, "run": store.folder.stem[1:], "files": files}
        run = self._from_first(lambda: runs.finish_run(store.folder, self._stage, manifest).name)
        return runs.load(store.folder.parent / run, None)

    def abandon(self) -> None:
        if isinstance(self._store, DiskStore) and self._run.ranks.own == 0:
            runs.discard_if_empty(self._store.folder)

    def _manifest(self, found: set[str]) -> dict[str, Any]:
        missing = [key for key in self._keep if key not in found]
        if missing and self._run.ranks.own == 0:
            rank_zero_warn(f"PredictionCollector was to keep {missing}, but no output has them.")
        paths = {
            name: self._own_uids.get(name, self._uid) for name in self._columns if name in found
        }
        return {
            "order": self._order,
            "loaders": self._loader_names,
            "streams": [n for n, ids in enumerate(self._ids) if ids.may_replay_rows],
            "ranks_own": [n for n, ids in enumerate(self._ids) if ids.is_ranks_own],
            "outputs": {
                name: {"columns": self._columns[name], "uid": path and show(path)}
                for name, path in paths.items()
            },
        }

    def _extract(
        self, step_output: Any, batch: Any
    ) -> Iterator[tuple[str, np.ndarray | None, Table]]:
        tasks, gathered = self._run.tasks, self._run.gathered
        if self._stage == "predict":
            outputs = outputs_by_key(tasks, step_output)
            for task in tasks.tasks:
                if task._has_labels and outputs.get(task.output) is not None:
                    yield task.name, None, all_rows(task, outputs[task.output], batch, self._probs)
        elif gathered is None:
            return
        else:
            outputs = gathered.outputs
            for number, task in enumerate(tasks.tasks):
                if (found := labelled_rows(gathered, number, self._probs)) is not None:
                    yield task.name, *found
        for key in self._keep:
            if outputs.get(key) is not None:
                yield key, None, {"values": extra_column(key, outputs[key])}

    def _identify(self, row_ids: RowIds, name: str, count: int) -> Table:
        if name in self._own_uids:
            return row_ids.of_own_rows(self._own_uids[name], count)
        return row_ids.of_batch(name, self._uid, count)

    def _rows_of_labels(self) -> int | None:
        """How many rows the batch has, to go by labels that are there but all missing."""
        if (gathered := self._run.gathered) is not None:
            for number, task in enumerate(self._run.tasks.tasks):
                if (
                    task.name not in self._own_uids
                    and (labels := gathered.counts.of(number)) is not None
                ):
                    return labels.shape[0]
        return None

    def _disk_store(self, output_dir: Path) -> DiskStore:
        rank = self._run.ranks.own
        folder = output_dir / self._from_first(lambda: runs.start_run(output_dir))
        if not folder.is_dir():
            raise ValueError(f"output_dir must be shared by all nodes. Rank {rank} lacks {folder}.")
        return DiskStore(folder, rank)

    def _from_first(self, make: Callable[[], str]) -> str:
        """What rank 0 makes. If the disk fails it, all ranks raise, and none is left waiting."""

        def attempt() -> str | OSError:
            try:
                return make()
            except OSError as error:
                return error

        if isinstance(
            outcome := self._run.ranks.from_rank(Meeting.PREDICTIONS, 0, attempt), OSError
        ):
            raise outcome
        return outcome
