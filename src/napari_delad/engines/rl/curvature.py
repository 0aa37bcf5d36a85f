"""The penalty on the Laplacian of the scene's square root."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Curvature:
    """``sum rho(|L u|)``, where rho is quadratic below `knee` and grows more slowly above it.

    It is minimised through the quadratic ``sum w (L u)^2 / 2`` that touches it at a recent u. L is
    scaled so that its largest eigenvalue is 1, and w lies in 0..1.
    """

    def __init__(self, like: Tensor, axis_weights: Sequence[float], knee: float) -> None:
        self._sides = [-weight / (4 * sum(axis_weights)) for weight in axis_weights]
        self._knee = knee
        self._weights = torch.empty_like(like)

    def add_gradient(self, total: Tensor, u: Tensor, factor: float, scratch: Tensor) -> None:
        """Add `factor` times ``L w L u`` to `total`."""
        bend = self._laplacian(u, scratch).mul_(self._weights)
        total.add_(bend, alpha=factor / 2)
        for axis, side in enumerate(self._sides):
            _add_neighbours(total, bend, axis, factor * side)

    def reweight(self, u: Tensor, scratch: Tensor) -> None:
        # Pooled over neighbours, or the zero crossings on every object's flank would count as calm.
        energy, spare = (self._weights, scratch) if u.ndim % 2 == 0 else (scratch, self._weights)
        self._laplacian(u, energy).square_()
        for axis in range(u.ndim):
            _add_neighbours(spare.copy_(energy), energy, axis, 1)
            energy, spare = spare, energy
        energy.sqrt_().div_(3 ** (u.ndim / 2) * self._knee).add_(1).reciprocal_()

    def _laplacian(self, u: Tensor, out: Tensor) -> Tensor:
        torch.mul(u, 0.5, out=out)
        for axis, side in enumerate(self._sides):
            _add_neighbours(out, u, axis, side)
        return out


def _add_neighbours(out: Tensor, x: Tensor, axis: int, weight: float) -> None:
    """Add both neighbours along an axis of the periodic grid."""
    target, source = out.movedim(axis, 0), x.movedim(axis, 0)
    target[1:].add_(source[:-1], alpha=weight)
    target[:-1].add_(source[1:], alpha=weight)
    target[0].add_(source[-1], alpha=weight)
    target[-1].add_(source[0], alpha=weight)
