"""Where a rank keeps its predictions while a loop runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from . import parquet
from .table import Table, join

MOST_PENDING_BYTES = 32 << 20
_BYTES_PER_TABLE = 2048
_BYTES_PER_UID = 64


class MemoryStore:
    def __init__(self) -> None:
        self.tables: dict[str, list[Table]] = {}

    def add(self, name: str, table: Table) -> None:
        self.tables.setdefault(name, []).append(table)

    def close(self) -> dict[str, list[Any]]:
        """By name, what rank 0 needs of this rank."""
        return {name: [join(name, tables)] for name, tables in self.tables.items()}


class DiskStore(MemoryStore):
    """Writes a file for each name whenever enough has gathered. `numbers` name their folders."""

    def __init__(self, folder: Path, rank: int, numbers: dict[str, int]) -> None:
        super().__init__()
        self.folder, self._rank, self._numbers = folder, rank, numbers
        self._files: dict[str, list[Any]] = {}
        self._pending_bytes = 0

    def add(self, name: str, table: Table) -> None:
        super().add(name, table)
        self._pending_bytes += _BYTES_PER_TABLE + _BYTES_PER_UID * len(table["uid"])
        self._pending_bytes += sum(column.nbytes for column in table.values())
        if self._pending_bytes > MOST_PENDING_BYTES:
            self.close()

    def close(self) -> dict[str, list[Any]]:
        for name, tables in self.tables.items():
            files = self._files.setdefault(name, [])
            files.append(f"{self._numbers[name]}/rank{self._rank}-part{len(files):05d}.parquet")
            parquet.write_part(self.folder, files[-1], name, tables)
        self.tables, self._pending_bytes = {}, 0
        return self._files
