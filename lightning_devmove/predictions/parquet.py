"""Tables in Parquet files. A file holds tables of one layout, each as a row group."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .table import Column, Ragged, Table

FORMAT_VERSION = 2
_PAGE_BYTES = 1 << 20


def require_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError("Predictions on disk need pyarrow: pip install pyarrow") from error
    return pyarrow


def by_layout(tables: Mapping[str, Table]) -> Iterator[dict[str, Any]]:
    """Arrow's tables by name, in groups that can share a file."""
    groups: dict[Any, dict[str, Any]] = {}
    for name, table in tables.items():
        converted = _arrow_table(name, table)
        groups.setdefault(converted.schema, {})[name] = converted
    return iter(groups.values())


def write_part(file: Path, tables: Mapping[str, Any]) -> None:
    arrow = require_pyarrow()
    schema = next(iter(tables.values())).schema
    schema = schema.with_metadata({"format_version": str(FORMAT_VERSION)})
    # Pages end only between write batches, and one of 2 GB cannot be read.
    row_bytes = max(table.nbytes // len(table) for table in tables.values())
    options = {
        "use_dictionary": ["name", "loader"],
        "write_statistics": ["name"],
        "write_batch_size": 1024 if row_bytes < 1024 else max(1, _PAGE_BYTES // row_bytes),
    }
    with open(file, "xb") as stream:
        with arrow.parquet.ParquetWriter(stream, schema, **options) as writer:
            for table in tables.values():
                writer.write_table(table, row_group_size=len(table))
        persist(stream)


class PartReader:
    """Reads a run's files. It keeps their footers, since hundreds of tasks may share each."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._footers: dict[str, Any] = {}

    def read(self, file: str, row_group: int | None) -> list[Table]:
        """A row group, or the whole file."""
        parquet = require_pyarrow().parquet
        with parquet.ParquetFile(self._run / file, metadata=self._footers.get(file)) as part:
            self._footers[file] = part.metadata
            keys = [key for key in part.schema_arrow.names if key != "name"]
            groups = None if row_group is None else [row_group]
            # In batches, since Arrow's plain strings cannot exceed 2 GB in all.
            batches = part.iter_batches(row_groups=groups, columns=keys, use_threads=False)
            return [{key: _from_arrow(batch[key]) for key in keys} for batch in batches]


def persist(stream: Any) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _arrow_table(name: str, table: Table) -> Any:
    arrow = require_pyarrow()
    codes = np.zeros(len(table["row"]), np.int8)
    columns = {"name": arrow.DictionaryArray.from_arrays(codes, [name])}
    for key, column in table.items():
        try:
            columns[key] = _to_arrow(column)
        except (arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise ValueError(
                f"To go to output_dir, the {key!r} column of {name!r} must hold only valid "
                "strings, or only numbers that fit one 64-bit type. Make strings of any others. "
                f"Arrow says: {error}"
            ) from error
    return arrow.table(columns)


def _to_arrow(column: Column) -> Any:
    """A row's first dimension is a list, whether or not this part's rows happen to be alike."""
    arrow = require_pyarrow()
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return _flat_to_arrow(column)
    ragged = Ragged.of(column)
    values = _flat_to_arrow(ragged.values.reshape(-1))
    for size in reversed(ragged.values.shape[1:]):
        values = arrow.FixedSizeListArray.from_arrays(values, size)
    return arrow.LargeListArray.from_arrays(np.r_[0, ragged.lengths.cumsum()], values)


def _flat_to_arrow(values: np.ndarray) -> Any:
    arrow = require_pyarrow()
    is_text = values.dtype.hasobject and any(isinstance(value, str) for value in values)
    return arrow.array(values, arrow.large_string() if is_text else None)


def _from_arrow(array: Any) -> Column:
    types = require_pyarrow().types
    if not types.is_large_list(array.type):
        return _flat_from_arrow(array)
    values, shape = array.flatten(), []
    while types.is_fixed_size_list(values.type):
        shape.append(values.type.list_size)
        values = values.flatten()
    lengths = np.diff(array.offsets.to_numpy())
    return Ragged(_flat_from_arrow(values).reshape(-1, *shape), lengths)


def _flat_from_arrow(array: Any) -> np.ndarray:
    if array.null_count or require_pyarrow().types.is_nested(array.type):
        # Arrow would make floats of integers that have a None among them.
        return np.fromiter(array.to_pylist(), object, len(array))
    return array.to_numpy(zero_copy_only=False)
