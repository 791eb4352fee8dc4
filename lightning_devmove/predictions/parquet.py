"""Predictions on disk. docs/predictions.md describes the format."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .results import Results
from .table import Column, Ragged, Table, join

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_RUN = re.compile(r"(\d+)-(val|test|predict)")
_UNFINISHED = ".unfinished"


def require_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError("Predictions on disk need pyarrow: pip install pyarrow") from error
    return pyarrow


def start_run(output_dir: Path) -> str:
    """Make a folder that no reader takes for a result, and return its name."""
    name = f".{uuid.uuid4().hex}{_UNFINISHED}"
    (output_dir / name).mkdir(parents=True)
    return name


def write_part(folder: Path, file: str, name: str, tables: Sequence[Table]) -> None:
    arrow = require_pyarrow()
    columns = {key: _to_arrow(column) for key, column in join(name, tables).items()}
    table = arrow.table(columns, metadata={"format_version": str(FORMAT_VERSION), "name": name})
    (folder / file).parent.mkdir(exist_ok=True)
    with open(folder / file, "xb") as stream:
        arrow.parquet.write_table(table, stream, use_dictionary=["loader"])
        _persist(stream)


def finish_run(folder: Path, stage: str, manifest: dict[str, Any]) -> Path:
    """One rename makes the run visible, under a number that no earlier run has."""
    with open(folder / MANIFEST, "w", encoding="utf-8") as stream:
        json.dump({"format_version": FORMAT_VERSION, "stage": stage, **manifest}, stream, indent=1)
        _persist(stream)
    while True:
        number = max((number for number, _ in _numbered_runs(folder.parent)), default=0) + 1
        target = folder.parent / f"{number:04d}-{stage}"
        try:
            return folder.rename(target)
        except OSError:
            if not target.exists():  # otherwise another job has just taken the number
                raise


def discard_run(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def finished_runs(output_dir: Path) -> list[Path]:
    """The latest first."""
    runs = sorted(_numbered_runs(output_dir), reverse=True)
    return [path for _, path in runs if (path / MANIFEST).is_file()]


def read_manifest(run: Path) -> dict[str, Any]:
    manifest = json.loads((run / MANIFEST).read_bytes())
    if manifest.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"This release reads predictions of format version {FORMAT_VERSION}. Found "
            f"{manifest.get('format_version')!r} in {run}: upgrade lightning_devmove."
        )
    return manifest


def load(path: Path, stage: str | None) -> Results:
    is_run = (path / MANIFEST).is_file() and path.suffix != _UNFINISHED
    runs = [path] if is_run else finished_runs(path)
    run = next((run for run in runs if stage in (None, read_manifest(run)["stage"])), None)
    if run is None:
        raise FileNotFoundError(f"{path} holds no finished {stage or 'prediction'} run.")
    manifest = read_manifest(run)
    columns = {name: output["columns"] for name, output in manifest["outputs"].items()}
    read = partial(_read_parts, run.absolute(), manifest["outputs"])
    return Results(columns, read, manifest["loaders"], manifest["order"])


def _read_parts(run: Path, outputs: dict[str, Any], name: str) -> list[Table]:
    parts = [require_pyarrow().parquet.read_table(run / file) for file in outputs[name]["files"]]
    return [{k: _from_arrow(part[k].combine_chunks()) for k in part.column_names} for part in parts]


def _numbered_runs(output_dir: Path) -> list[tuple[int, Path]]:
    matches = ((_RUN.fullmatch(path.name), path) for path in output_dir.glob("*"))
    return [(int(match[1]), path) for match, path in matches if match]


def _persist(stream: Any) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _to_arrow(column: Column) -> Any:
    """A row's first dimension is a list, whether or not this part's rows happen to be alike."""
    arrow = require_pyarrow()
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return arrow.array(column)
    ragged = Ragged.of(column)
    values = arrow.array(ragged.values.reshape(-1))
    for size in reversed(ragged.values.shape[1:]):
        values = arrow.FixedSizeListArray.from_arrays(values, size)
    return arrow.LargeListArray.from_arrays(np.r_[0, ragged.lengths.cumsum()], values)


def _from_arrow(array: Any) -> Column:
    types = require_pyarrow().types
    if not types.is_large_list(array.type):
        return array.to_numpy(zero_copy_only=False)
    values, shape = array.flatten(), []
    while types.is_fixed_size_list(values.type):
        shape.append(values.type.list_size)
        values = values.flatten()
    lengths = np.diff(array.offsets.to_numpy())
    return Ragged(values.to_numpy(zero_copy_only=False).reshape(-1, *shape), lengths)
