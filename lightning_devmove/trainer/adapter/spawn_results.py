"""Getting many scores back from a spawned process.

Lightning sends a worker's results through a pipe that the parent reads only once the worker has
exited. A few hundred keys fill the pipe, and both would wait for ever. So they go by file.
"""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


class _InFile:
    """Unpickles as the value that it was given."""

    def __init__(self, value: Any) -> None:
        with tempfile.NamedTemporaryFile(suffix=".results", delete=False) as file:
            pickle.dump(value, file)
        self._path = Path(file.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_once, (self._path,)


def by_file(collect: Callable[..., Any]) -> Callable[..., Any]:
    def collect_to_file(*args: Any) -> Any:
        results = collect(*args)
        return None if results is None else _InFile(results)

    return collect_to_file


def _read_once(path: Path) -> Any:
    results = pickle.loads(path.read_bytes())
    path.unlink()
    return results
