"""One loop's predictions on their way from each batch to rank 0 or the disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from ..batches.paths import Parts, parse
from ..data.mixer import TaskMixer
from ..tasks.alignment import outputs_by_key
from ..tasks.uids import read_uids
from ..trainer.adapter import loops
from ..trainer.loaders import loader_names
from ..trainer.task_run import TaskRun
from . import parquet
from .extract import all_rows, extra_column, labelled_rows
from .results import Results
from .row_indices import drawn_indices, shares_rows_with_other_ranks
from .stores import DiskStore, MemoryStore
from .table import Table, take_rows

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Collection:
    def __init__(
        self, trainer: Trainer, output_dir: Path | None, keep: Sequence[str], order: str
    ) -> None:
        run = TaskRun.find(trainer)
        assert run is not None
        self._run, self._keep, self._order = run, keep, order
        self._stage, self._loader_names = loops.stage_of(trainer), loader_names(trainer)
        self._loaders = loops.active_loaders(trainer).flattened
        if len(self._loaders) > len(self._loader_names):
            raise ValueError(
                "PredictionCollector needs loaders that take turns. Found a CombinedLoader that "
                "merges their batches: use mode='sequential'."
            )
        if any(isinstance(loader, TaskMixer) for loader in self._loaders):
            raise ValueError(
                "PredictionCollector needs to know each row's place in its data set. Found a "
                "TaskMixer: pass the dict of loaders itself."
            )
        self._columns = {task.name: task.columns for task in run.tasks.tasks if task._has_labels}
        if clash := set(keep) & self._columns.keys():
            raise ValueError(f"keep is for outputs that are no task's name. Found {min(clash)!r}.")
        self._columns |= dict.fromkeys(keep)
        self._own_uids = {task.name: task.uid for task in run.tasks.tasks if task.uid}
        self._rows_seen: Counter[int] = Counter()
        self._store = MemoryStore() if output_dir is None else self._disk_store(output_dir)

    def add(self, step_output: Any, batch: Any) -> None:
        prepared, gathered = self._run.prepared, self._run.gathered
        assert prepared is not None
        indices = drawn_indices(self._loaders[prepared.loader], prepared.index)
        if prepared.padding:
            return
        batch = batch if gathered is None else gathered.batch  # the step may have reordered it
        ids_by_path: dict[Parts | None, Table] = {}
        for name, is_active, table in self._extract(step_output, batch):
            count = len(next(iter(table.values())) if is_active is None else is_active)
            path = self._own_uids.get(name)
            if path not in ids_by_path:
                ids_by_path[path] = self._identify(name, batch, prepared.loader, indices, count)
            ids = ids_by_path[path]
            if count != len(ids["row"]):
                raise _other_rows(name, len(ids["row"]), count)
            own = ids if is_active is None else take_rows(ids, np.flatnonzero(is_active))
            if len(own["row"]):
                self._store.add(name, own | table)

    def finish(self, collector_id: str) -> Results:
        ranks, store = self._run.ranks, self._store
        by_rank = ranks.gather(store.close()) or []
        parts = {n: [part for rank in by_rank for part in rank.get(n, ())] for n in self._columns}
        parts = {name: found for name, found in parts.items() if found}
        if by_rank and (missing := [key for key in self._keep if key not in parts]):
            rank_zero_warn(f"PredictionCollector was to keep {missing}, but no output has them.")
        if not isinstance(store, DiskStore):
            columns = {name: self._columns[name] for name in parts}
            return Results(columns, parts.__getitem__, self._loader_names, self._order)
        manifest = {
            "collector": collector_id,
            "order": self._order,
            "loaders": self._loader_names,
            "outputs": {n: {"columns": self._columns[n], "files": f} for n, f in parts.items()},
        }
        run = ranks.from_first(lambda: parquet.finish_run(store.folder, self._stage, manifest).name)
        return parquet.load(store.folder.parent / run, None)

    def abandon(self) -> None:
        if isinstance(self._store, DiskStore) and self._run.ranks.own == 0:
            parquet.discard_run(self._store.folder)

    def _extract(
        self, step_output: Any, batch: Any
    ) -> Iterator[tuple[str, np.ndarray | None, Table]]:
        tasks, gathered = self._run.tasks, self._run.gathered
        if self._stage == "predict":
            outputs = outputs_by_key(tasks, step_output)
            for task in tasks.tasks:
                if task._has_labels and outputs.get(task.output) is not None:
                    yield task.name, None, all_rows(task, outputs[task.output], batch)
        elif gathered is None:
            return
        else:
            outputs = gathered.outputs
            for number, task in enumerate(tasks.tasks):
                if (found := labelled_rows(gathered, number)) is not None:
                    yield task.name, *found
        for key in self._keep:
            if outputs.get(key) is not None:
                yield key, None, {"values": extra_column(key, outputs[key])}

    def _identify(
        self, name: str, batch: Any, loader: int, indices: np.ndarray | None, count: int
    ) -> Table:
        ranks, uid = self._run.ranks, self._own_uids.get(name, self._run.module.uid)
        has_indices = indices is not None
        if name in self._own_uids or (indices is not None and len(indices) != count):
            if indices is not None and name not in self._own_uids and self._order != "uid":
                raise _other_rows(name, len(indices), count)
            indices = np.full(count, -1)
        elif indices is None:
            # Without indices, number the rows as if they had been dealt to the ranks in turn.
            indices = (self._rows_seen[loader] + np.arange(count)) * ranks.count + ranks.own
            self._rows_seen[loader] += count
        uids = indices if uid is None else _as_array(read_uids(batch, parse(uid), count))
        if uid is None and has_indices and not shares_rows_with_other_ranks(self._loaders[loader]):
            # Another rank's row of the same index is another row, and no uid would show that.
            indices = np.where(indices < 0, indices, indices * ranks.count + ranks.own)
        return {"loader": np.full(count, loader, dtype=np.int32), "row": indices, "uid": uids}

    def _disk_store(self, output_dir: Path) -> DiskStore:
        ranks = self._run.ranks
        folder = output_dir / ranks.from_first(lambda: parquet.start_run(output_dir))
        if not folder.is_dir():
            raise ValueError(
                f"output_dir must be shared by all nodes. Rank {ranks.own} lacks {folder}."
            )
        return DiskStore(folder, ranks.own, {name: n for n, name in enumerate(self._columns)})


def _other_rows(name: str, expected: int, found: int) -> ValueError:
    return ValueError(
        f"{name!r} must have one entry for each of the batch's {expected} rows. Found {found}. A "
        "task whose rows are nodes or boxes takes a uid= of its own. If the collate function "
        "drops or adds rows, set the module's `uid` and pass order='uid'."
    )


def _as_array(uids: list[Any]) -> np.ndarray:
    if all(isinstance(uid, str) for uid in uids):
        return np.array(uids, dtype=object)
    array = np.array(uids)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"Uids must be all strings or all integers. Found {uids[:5]}.")
    return array
