"""The penalty on the Laplacian of the scene's square root."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Curvature:
    """``sum rho(|L u|)``, where rho is quadratic below `knee` and grows more slowly above it.

    It is minimised through the quadratic ``sum w (L u)^2 / 2`` that touches it at a recent u. L is
    scaled so that its largest eigenvalue is 1, and w lies in 0..1.
    """

    def __init__(
        self, u: Tensor, total: Tensor, scratch: Tensor, axis_weights: Sequence[float], knee: float
    ) -> None:
        """The arrays are fixed, since making their views takes as long as a small frame's sums."""
        self._u, self._total, self._scratch, self._knee = u, total, scratch, knee
        self._weights = torch.empty_like(u)
        sides = [-weight / (4 * sum(axis_weights)) for weight in axis_weights]
        self._bend, self._unbend = (
            [(*pair, side) for axis, side in enumerate(sides) for pair in _neighbours(out, x, axis)]
            for out, x in ((scratch, u), (total, scratch))
        )

    def add_gradient(self, factor: float) -> None:
        """Add `factor` times ``L w L u`` to the total."""
        self._total.add_(self._laplacian().mul_(self._weights), alpha=factor / 2)
        for target, source, side in self._unbend:
            target.add_(source, alpha=factor * side)

    def reweight(self) -> None:
        # Pooled over neighbours, or the zero crossings on every object's flank would count as calm.
        energy, spare = self._laplacian().square_(), self._weights
        for axis in range(energy.ndim):
            for target, source in _neighbours(spare.copy_(energy), energy, axis):
                target.add_(source)
            energy, spare = spare, energy
        size = torch.sqrt(energy, out=self._weights)
        size.div_(3 ** (size.ndim / 2) * self._knee).add_(1).reciprocal_()

    def _laplacian(self) -> Tensor:
        torch.mul(self._u, 0.5, out=self._scratch)
        for target, source, side in self._bend:
            target.add_(source, alpha=side)
        return self._scratch


def _neighbours(out: Tensor, x: Tensor, axis: int) -> list[tuple[Tensor, Tensor]]:
    """The views that pair `out` with both neighbours in `x`, along an axis of the periodic grid."""
    to, of = out.movedim(axis, 0), x.movedim(axis, 0)
    return [(to[1:], of[:-1]), (to[:-1], of[1:]), (to[0], of[-1]), (to[-1], of[0])]
