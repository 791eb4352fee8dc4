"""What a user may give as `count`, and reading it from a batch."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, has_wildcards, parse, show
from ..batches.policy import LABEL_NAMES
from ..batches.walk import tensors_in
from .tensors import is_present, plain, to_host_array

CountLike = str | int | tuple[str | int, ...] | Callable[[Any], Any]

# Names under which a collate function stacks each row's total, and which are never labels.
_TOTALS = re.compile(r"(n|n_|num_)(tokens|items\w*)|sample_size|(\w+_)?lengths?")
# Names under which a 0 most likely marks a hole.
_MASKS = re.compile(r"(\w+_)?(observed|valid|visible)(_\w+)?|w|(\w+_)?weights?")


class Count:
    """The number that a batch's loss is a mean over.

    Args:
        owner: Whose count it is, to begin error messages with.
        given: The path of labels or of one number, a function of the batch, or None for its rows.
        shift: How many leading positions of the labels' dimension 1 are not counted.
        ignore_index: A value that marks a missing label, as NaN always does.

    Attributes:
        path: The path, if one was given.
        function: The function, if one was given.
    """

    def __init__(
        self, owner: str, given: CountLike | None, shift: int = 0, ignore_index: float | None = -100
    ) -> None:
        self._owner, self.shift, self._ignore_index = owner, shift, ignore_index
        self.function = given if callable(given) else None
        self.path: Parts | None = None
        self._has_looked_at_labels = False
        if isinstance(given, (str, int, tuple, list)) and not isinstance(given, bool):
            self.path = parse(given)
            if has_wildcards(given):
                raise self._error(
                    f"count must be one path, without wildcards. Found {given!r}. To count over a "
                    "list, pass a function of the batch."
                )
        elif given is not None and self.function is None:
            raise self._error(f"count must be a path or a function of the batch. Found {given!r}.")
        if type(shift) is not int or shift < 0:
            raise self._error(f"shift must be a whole number from 0 up. Found {shift!r}.")
        if shift and self.path is None:
            raise self._error("shift needs count to be the path of the labels.")
        if ignore_index is not None and not isinstance(ignore_index, Real):
            raise self._error(f"ignore_index must be one number or None. Found {ignore_index!r}.")

    def read(self, batch: Any) -> float | Tensor | None:
        """The count; None if the batch has nothing at the path.

        One that lies on a device stays there, as a tensor without dimensions, to spare the sync.
        """
        if self.function is not None:
            found = self.function(batch)
            return None if found is None else self.number(found, "what the count function returns")
        if self.path is None:
            return self._rows(batch)
        found = lookup(batch, self.path)
        return None if found is ABSENT or found is None else self.of_value(found)

    def of_value(self, found: Any) -> float | Tensor:
        """The count, given what a batch holds at the path."""
        if isinstance(found, np.ndarray) and found.dtype.kind in "biuf":
            found = torch.tensor(found)
        if isinstance(found, Tensor) and found.ndim:
            return self._labels_in(plain(found))
        where = show(self.path or ())
        if self.shift:
            raise self._error(f"shift needs labels at {where}. Found {found!r}.")
        return self.number(found, f"a count at {where} that is no tensor of labels")

    def number(self, value: Any, role: str) -> float | Tensor:
        """`value` as `read` would give it. An error calls it `role`."""
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu:
            return value.detach().reshape(())
        if isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            found = f"shape {list(value.shape)}" if getattr(value, "ndim", 0) else repr(value)
            raise self._error(f"{role} must be one finite number from 0 up. Found {found:.80}.")
        return float(value)

    def _labels_in(self, labels: Tensor) -> float | Tensor:
        if not self._has_looked_at_labels:
            self._check_name(labels)
            self._has_looked_at_labels = True
        if self.shift and labels.ndim < 2:
            raise self._error(
                f"shift needs labels of shape [rows, positions]. Found {list(labels.shape)}."
            )
        # Straight after a forward pass, torch takes three times as long as NumPy.
        values: Any = to_host_array(labels) if labels.is_cpu else labels
        if self.shift:
            values = values[:, self.shift :]
        is_counted = (
            values if labels.dtype is torch.bool else is_present(values, self._ignore_index)
        )
        return float(np.count_nonzero(is_counted)) if labels.is_cpu else is_counted.sum()

    def _check_name(self, labels: Tensor) -> None:
        """Only its name shows whether a tensor holds labels."""
        assert self.path is not None
        name, where = str(self.path[-1]), show(self.path)
        if _TOTALS.fullmatch(name):
            raise self._error(
                f"{where} has shape {list(labels.shape)}, so its entries would be counted and not "
                "added up. Pass a function of the batch that returns their sum."
            )
        if name.lower() in LABEL_NAMES and labels.dtype is torch.bool:
            raise self._error(
                f"{where} is bool, so only its True entries would be counted, as a mask's are. "
                "Pass a function of the batch that returns the count, such as its `numel()`."
            )
        if labels.dtype is torch.bool or self._ignore_index != -100:
            return
        if name.endswith("mask") or _MASKS.fullmatch(name):
            raise self._error(
                f"{where} is {labels.dtype}, so it may be a mask or labels. To count what is not "
                "0, make it bool or pass ignore_index=0. For labels, pass ignore_index=None or a "
                "function that counts them."
            )

    def _rows(self, batch: Any) -> float:
        paths = {t.size(0): trail.parts for t, trail in reversed(tensors_in(batch)) if t.ndim}
        if len(paths) != 1:
            lengths = ", ".join(f"{n} at {show(path)}" for n, path in list(paths.items())[:3])
            raise self._error(
                "without count, the loss is taken for a mean over the batch's rows, so its tensors "
                f"must be equally long. Found {lengths or 'no tensor'}. Pass count: the path of "
                "the labels, or a function of the batch."
            )
        (row_count,) = paths
        return float(row_count)

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{self._owner}: {message}")
