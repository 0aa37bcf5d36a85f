"""Linear interpolation from a coarser periodic grid, and its adjoint."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Coarse:
    """The grid that is left of `x` once each axis in `halvings` has been halved in turn.

    It is a view of `x`, and all work is done in place.
    """

    def __init__(self, x: Tensor, halvings: Sequence[int]) -> None:
        self._fine = x
        self._between: list[tuple[Tensor, Tensor, Tensor]] = []
        """Odd rows, with the even rows before and after them."""
        for axis in halvings:
            rows = x.movedim(axis, 0)
            even, odd = rows[::2], rows[1::2]
            self._between.append((odd[: len(even) - 1], even[:-1], even[1:]))
            if len(even) == len(odd):
                self._between.append((odd[-1], even[-1], even[0]))
            x = even.movedim(0, axis)
        self._coarse = x

    def gathered(self) -> Tensor:
        """Share every odd row between its neighbours, and return the coarse grid."""
        for odd, before, after in self._between:
            before.add_(odd, alpha=0.5)
            after.add_(odd, alpha=0.5)
        return self._coarse

    def interpolated(self) -> Tensor:
        """Fill `x` from the coarse grid, and return it."""
        for odd, before, after in reversed(self._between):
            torch.lerp(before, after, 0.5, out=odd)
        return self._fine
