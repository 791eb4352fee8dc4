"""A run's folder and its manifest. docs/predictions.md describes the format."""

from __future__ import annotations

import json
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from .parquet import FORMAT_VERSION, PartReader, persist
from .results import Results
from .table import Table

MANIFEST = "manifest.json"
_RUN = re.compile(r"(\d+)-(val|test|predict)")


def require_writable(output_dir: Path) -> None:
    trial = output_dir / f".{uuid.uuid4().hex}.trial"
    try:
        trial.mkdir(parents=True)
        with open(trial / MANIFEST, "xb") as stream:
            stream.write(b"{}")
            persist(stream)
    except OSError as error:
        raise OSError(
            f"PredictionCollector's output_dir must be a folder that it can write to. Found "
            f"{output_dir}, which gives: {error}"
        ) from error
    finally:
        with suppress(OSError):
            (trial / MANIFEST).unlink(missing_ok=True)
            trial.rmdir()


def start_run(output_dir: Path) -> str:
    """Make a folder that no reader takes for a result, and return its name."""
    name = f".{uuid.uuid4().hex}.unfinished"
    (output_dir / name).mkdir(parents=True)
    return name


def finish_run(folder: Path, stage: str, manifest: dict[str, Any]) -> Path:
    """One rename makes the run visible, under a number that no earlier run has."""
    _write_manifest(folder, {"format_version": FORMAT_VERSION, "stage": stage, **manifest})
    while True:
        number = max((number for number, _ in _numbered_runs(folder.parent)), default=0) + 1
        target = folder.parent / f"{number:04d}-{stage}"
        try:
            return folder.rename(target)
        except OSError as error:
            if _is_of_another_job(target, manifest["run"]):
                continue
            # A mounted bucket renames file by file, and so may stop halfway.
            first = f"Move back the files that reached {target}. " if target.exists() else ""
            raise OSError(
                f"The predictions are complete, but their folder could not be renamed: {error}. "
                f"They are kept in {folder}. {first}"
                f"PredictionCollector.load({str(folder)!r}) reads them."
            ) from error


def discard_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def finished_runs(output_dir: Path) -> list[Path]:
    """The latest first."""
    runs = sorted(_numbered_runs(output_dir), reverse=True)
    return [path for _, path in runs if (path / MANIFEST).is_file()]


def read_manifest(run: Path) -> dict[str, Any]:
    manifest = json.loads((run / MANIFEST).read_bytes())
    if manifest.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"This release reads predictions up to format version {FORMAT_VERSION}. Found "
            f"{manifest.get('format_version')!r} in {run}: upgrade lightning_devmove."
        )
    return manifest


def load(path: Path, stage: str | None) -> Results:
    # The manifest is written last, so a run that has one is whole, whatever its folder's name.
    runs = [path] if (path / MANIFEST).is_file() else finished_runs(path)
    run = next((run for run in runs if stage in (None, read_manifest(run)["stage"])), None)
    if run is None:
        raise FileNotFoundError(f"{path} holds no finished {stage or 'prediction'} run.")
    manifest = read_manifest(run)
    return Results(manifest, _Reader(run.absolute(), manifest))


class _Reader:
    """Reads a name's tables."""

    def __init__(self, run: Path, manifest: dict[str, Any]) -> None:
        self._parts = PartReader(run)
        self._places: dict[str, list[tuple[str, int | None]]] = {
            name: [(file, None) for file in output.get("files", ())]  # as version 1 has them
            for name, output in manifest["outputs"].items()
        }
        for file, names in manifest.get("files", {}).items():
            for row_group, name in enumerate(names):
                self._places[name].append((file, row_group))

    def __call__(self, name: str) -> list[Table]:
        return [table for place in self._places[name] for table in self._parts.read(*place)]


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    try:
        with open(folder / MANIFEST, "w", encoding="utf-8") as stream:
            json.dump(manifest, stream)
            persist(stream)
    except OSError as error:
        with suppress(OSError):
            (folder / MANIFEST).unlink()
        raise OSError(
            f"The predictions' manifest could not be written: {error}. Their Parquet files are "
            f"kept in {folder}, where pandas.read_parquet reads each."
        ) from error


def _is_of_another_job(target: Path, run_id: str) -> bool:
    try:
        return read_manifest(target).get("run") != run_id
    except (OSError, ValueError):
        return False


def _numbered_runs(output_dir: Path) -> list[tuple[int, Path]]:
    matches = ((_RUN.fullmatch(path.name), path) for path in output_dir.glob("*"))
    return [(int(match[1]), path) for match, path in matches if match]
