"""Linear interpolation from a coarser periodic grid, and its adjoint."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gathered(x: Tensor, halvings: Sequence[int]) -> Tensor:
    """Halve each axis in `halvings` in turn, sharing every odd row between its neighbours.

    This works in place: the result is a view of `x`, and the odd rows keep their values.
    """
    for axis in halvings:
        rows = x.movedim(axis, 0)
        even, odd = rows[::2], rows[1::2]
        even[: len(odd)].add_(odd, alpha=0.5)
        even[1:].add_(odd[: len(even) - 1], alpha=0.5)
        if len(even) == len(odd):
            even[0].add_(odd[-1], alpha=0.5)
        x = even.movedim(0, axis)
    return x


def interpolate_(x: Tensor, halvings: Sequence[int]) -> Tensor:
    """Fill `x` from the rows that `gathered` returns."""
    if not halvings:
        return x
    rows = x.movedim(halvings[0], 0)
    even, odd = rows[::2], rows[1::2]
    interpolate_(even.movedim(0, halvings[0]), halvings[1:])
    inner = len(even) - 1
    torch.lerp(even[:-1], even[1:], 0.5, out=odd[:inner])
    if len(even) == len(odd):
        torch.lerp(even[-1], even[0], 0.5, out=odd[-1])
    return x
