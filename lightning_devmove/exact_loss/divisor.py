"""What the gradients of an unfinished step are divided by.

They are always the gradient of the summed losses so far, over a divisor. At a step's last batch
that is the true count. Before, it is a guess at the count that the step is heading for, so that
gradients are about as large as Lightning's own, and float16's loss scale stays where it would be.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .totals import Number, is_known_to_be


def first_guess(held: Number, expected: Number) -> Number:
    """Where the range is wide, any divisor will do, which spares a pass over the gradients."""
    return torch.where(held == 0, expected, held) if isinstance(held, Tensor) else held or expected


def better_guess(held: Number, expected: Number) -> Number:
    """`held` times the power of two that brings it within a factor of two of `expected`.

    That is mostly 1, which spares a pass over the gradients, and no other rounds them either.
    """
    if is_known_to_be(held, 0):
        return expected
    ratio = expected / held
    if not isinstance(ratio, Tensor):
        return held * 2.0 ** math.trunc(math.log2(ratio))
    divisor = held * ratio.log2().trunc().exp2()
    return torch.where(held == 0, expected, divisor) if isinstance(held, Tensor) else divisor
