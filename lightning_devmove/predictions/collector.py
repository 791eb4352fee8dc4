"""The callback that collects predictions."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..trainer.adapter import loops
from ..trainer.adapter.namespaces import Callback
from ..trainer.multitask_mixin import MultiTaskMixin
from ..trainer.pipeline import Pipeline
from . import runs
from .collection import Collection
from .parquet import require_pyarrow
from .results import Results
from .row_watch import RowWatch

if TYPE_CHECKING:
    import pandas as pd
    from lightning.pytorch import LightningModule, Trainer

_NOTHING = Results({"outputs": {}, "loaders": [], "order": "dataset"}, lambda name: [])


class PredictionCollector(Callback):
    """A callback that collects the labelled rows in validate and test, and all rows in predict.

    Each row appears once, in the data set's order, on one process or many. The module must have
    `MultiTaskMixin`.

    Args:
        output_dir: A folder to stream the results to as Parquet, in place of keeping them in
            memory. Each loop gets a numbered folder within it. This needs pyarrow.
        keep: The keys of other outputs of `forward` to collect, such as embeddings.
        order: "dataset", or "uid" to sort by the module's `uid`, as for a collate function that
            reorders or drops rows.
        probs: False to keep predictions without their probabilities, as for a large vocabulary.

    Example:
        >>> import lightning as L, torch
        >>> from lightning_devmove import BinaryTask, MultiTaskMixin, PredictionCollector
        >>> class Net(MultiTaskMixin, L.LightningModule):
        ...     uid = "name"
        ...     def configure_tasks(self):
        ...         return [BinaryTask("tox")]
        ...     def forward(self, batch):
        ...         return batch["x"]
        >>> rows = [{"name": "aspirin", "x": -2.0}, {"name": "estradiol", "x": 1.0}]
        >>> collector = PredictionCollector()
        >>> trainer = L.Trainer(accelerator="cpu", barebones=True, callbacks=[collector])
        >>> _ = trainer.predict(Net(), torch.utils.data.DataLoader(rows))
        >>> tox = collector.results["tox"]
        >>> tox.uids, tox.preds
        (['aspirin', 'estradiol'], tensor([0, 1]))
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        keep: str | Sequence[str] = (),
        order: Literal["dataset", "uid"] = "dataset",
        probs: bool = True,
    ) -> None:
        if order not in ("dataset", "uid"):
            raise ValueError(f"order must be 'dataset' or 'uid'. Found {order!r}.")
        if "://" in str(output_dir):
            raise ValueError(f"output_dir must be a local or mounted folder. Found {output_dir!r}.")
        self.output_dir = None if output_dir is None else Path(output_dir).expanduser().absolute()
        self.keep = [keep] if isinstance(keep, str) else list(keep)
        self.order, self.probs = order, probs
        self._id = uuid.uuid4().hex
        self._collection: Collection | None = None
        self._results: Results | None = None

    @property
    def results(self) -> Results:
        """The latest loop's predictions by name. Without `output_dir`, only rank 0 has them."""
        if self._results is not None or self.output_dir is None:
            return _NOTHING if self._results is None else self._results
        # Under ddp_spawn this copy of the callback saw no run, but its twins signed their files.
        for run in runs.finished_runs(self.output_dir):
            if runs.read_manifest(run)["collector"] == self._id:
                return self.load(run)
        return _NOTHING

    @staticmethod
    def load(path: str | os.PathLike[str], stage: str | None = None) -> Results:
        """Open results that a collector has written.

        Args:
            path: A run's folder, or an `output_dir`, of which the latest run is read.
            stage: "val", "test" or "predict", to read the latest run of that stage.

        Returns:
            The run's results. Each name is read from disk when it is first asked for.
        """
        return runs.load(Path(path).expanduser(), stage)

    def to_pandas(self) -> pd.DataFrame:
        """Return `results` as a long table, as `Results.to_pandas` does."""
        return self.results.to_pandas()

    def to_wide_pandas(
        self,
        field: Literal["probs", "preds", "golds"] | None = None,
        names: str | Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """Return `results` as a wide table, as `Results.to_wide_pandas` does.

        Args:
            field: What a task's cells hold. By default its `preds`, but a binary task's `probs`.
            names: The tasks, columns and kept outputs to show. By default, all.
        """
        return self.results.to_wide_pandas(field, names)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, MultiTaskMixin):
            raise TypeError(
                f"PredictionCollector needs a MultiTaskMixin. Found {type(pl_module).__name__}."
            )
        if self.order == "uid" and pl_module.uid is None:
            raise ValueError("order='uid' needs the module's `uid` to name the ids. Found None.")
        if self.output_dir is not None:
            require_pyarrow()
            runs.require_writable(self.output_dir)
        elif loops.spawns_processes(trainer):
            raise ValueError(
                "Results in memory are lost with a spawned process. Give PredictionCollector an "
                "output_dir, or use strategy='ddp'."
            )
        pipeline = Pipeline.find(trainer)
        assert pipeline is not None
        RowWatch.of(pipeline).keeps_outputs |= bool(self.keep)
        pipeline.patches.on_undo(self._abandon)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._results = _NOTHING
            self._collection = Collection(
                trainer, self.output_dir, self.keep, self.order, self.probs
            )

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        if self._collection is not None:
            self._collection.add(outputs, batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._collection is not None:
            self._results, self._collection = self._collection.finish(self._id), None

    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_collection": None, "_results": None}

    def _abandon(self) -> None:
        if self._collection is not None:
            self._collection.abandon()
            self._collection = None
