"""Where a rank keeps its predictions while a loop runs."""

from __future__ import annotations

from pathlib import Path

from . import parquet
from .table import Table, bytes_of, join

MOST_PENDING_BYTES = 32 << 20
_BYTES_PER_TABLE = 1024  # its dict, and its arrays apart from their values


class MemoryStore:
    def __init__(self) -> None:
        self.tables: dict[str, list[Table]] = {}

    def add(self, name: str, table: Table) -> None:
        self.tables.setdefault(name, []).append(table)

    def join(self) -> dict[str, Table]:
        """Make one table of each name's."""
        for name, tables in self.tables.items():
            if len(tables) > 1:
                tables[:] = [join(name, tables)]
        return {name: tables[0] for name, tables in self.tables.items()}


class DiskStore(MemoryStore):
    """Writes whenever enough has gathered: one file for all names that have the same layout.

    Attributes:
        files: By file, the name of each of its row groups.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__()
        self.folder, self._rank = folder, rank
        self.files: dict[str, list[str]] = {}
        self._value_bytes = self._table_count = 0

    def add(self, name: str, table: Table) -> None:
        super().add(name, table)
        self._value_bytes += bytes_of(table)
        self._table_count += 1
        if self._value_bytes + self._table_count * _BYTES_PER_TABLE <= MOST_PENDING_BYTES:
            return
        # Small batches of many tasks are mostly overhead, which joining gets rid of.
        self._table_count = len(self.join())
        if self._value_bytes + self._table_count * _BYTES_PER_TABLE > MOST_PENDING_BYTES * 0.75:
            self.write()

    def write(self) -> None:
        for tables in parquet.by_layout(self.join()):
            file = f"rank{self._rank}-part{len(self.files):05d}.parquet"
            try:
                parquet.write_part(self.folder / file, tables)
            except OSError as error:
                raise OSError(
                    f"Predictions could not be written to {file}: {error}. The files before it "
                    f"are kept in {self.folder}."
                ) from error
            self.files[file] = list(tables)
        self.tables, self._value_bytes, self._table_count = {}, 0, 0
