"""The fast solver's work between its FFTs, a band of rows at a time, to stay in the cache."""

from math import inf

import torch
from torch import Tensor

from napari_delad.engines.differences import Differences
from napari_delad.engines.prior import Prior
from napari_delad.engines.problem import Problem

HALO = 3  # rows on which a band's own depend
BAND_PIXELS = 400_000
FEWEST_ROWS = 48


class Bands:
    """The splits of the differences and the bounds.

    Each band keeps them for its halo too, so that bands share nothing but the scene.
    """

    def __init__(self, problem: Problem, prior: Prior, x2: Tensor) -> None:
        self._problem, self._prior, depth = problem, prior, len(x2)
        bounded = prior.sparse > 0 or problem.floor > -inf or problem.ceiling < inf
        self.bound_rho = prior.bound_rho * bounded
        count = min(x2.numel() // BAND_PIXELS, depth // FEWEST_ROWS) if x2.is_cpu else 1
        self._rows, self._halo = (-(-depth // count), HALO) if count > 1 else (depth, 0)
        self._starts = [min(at, depth - self._rows) for at in range(0, depth, self._rows)]
        shape = (self._rows + 2 * self._halo, *x2.shape[1:])

        self._total, self._ground = x2.new_empty(shape), x2.new_full((), problem.ground)
        self._differences = differences = Differences(self._total)
        stacks = (len(self._starts), *differences.values.shape)
        self._w, self._reflection = x2.new_empty(stacks), x2.new_empty(stacks)
        self._w_bound = x2.new_empty(len(self._starts) * bounded, *shape)
        self._kept_height = x2.new_empty(len(self._starts) * (prior.sparse > 0), *shape)
        self._seams = []
        for number, start in enumerate(self._starts):
            rows = [(start - self._halo + row) % depth for row in range(shape[0])]
            self._seams.append(differences.seams(self._reflection[number], rows, depth))

    def step(self, x2: Tensor, out: Tensor, first: bool, reweight: bool) -> Tensor:
        """Update every w for the scene ``x2 / 2``, and return the sum of ``rho A' w``."""
        if not self._halo:
            return self._step(0, x2, first, reweight)
        for number, start in enumerate(self._starts):
            top, bottom = start - HALO, start + self._rows + HALO
            band = x2[max(top, 0) : bottom]
            if top < 0 or bottom > len(x2):
                band = torch.cat(
                    [x2[len(x2) + min(top, 0) :], band, x2[: max(bottom - len(x2), 0)]]
                )
            out[start : start + self._rows] = self._step(number, band, first, reweight)[HALO:-HALO]
        return out

    def _step(self, number: int, x2: Tensor, first: bool, reweight: bool) -> Tensor:
        problem, prior, total, differences = (
            self._problem,
            self._prior,
            self._total,
            self._differences,
        )
        if self.bound_rho:
            mirrored = _mirror(x2, self._w_bound[number], first)
            nearest = mirrored
            if prior.sparse:
                kept = self._kept_height[number]
                if reweight:
                    weights = prior.sparse_weights(
                        torch.add(-self._ground, x2, alpha=0.5, out=total)
                    )
                    torch.reciprocal(weights.div_(self.bound_rho).add_(1), out=kept)
                nearest = torch.lerp(self._ground, mirrored, kept, out=total)
            mirrored.lerp_(torch.clamp(nearest, problem.floor, problem.ceiling, out=total), 2)
            torch.mul(mirrored, self.bound_rho, out=total)
        else:
            total.zero_()

        w, reflection = _mirror(differences(x2), self._w[number], first), self._reflection[number]
        if reweight:
            prior.reflect(differences.values, reflection)
            for seam in self._seams[number]:
                seam.fill_(1)  # no weight, so that the two ends of the grid are free of each other
        differences.add_adjoint(total, w.mul_(reflection), prior.rho)
        return total


def _mirror(doubled: Tensor, w: Tensor, first: bool) -> Tensor:
    """Set w to ``2 A x - w``, where w is A x at first."""
    return torch.mul(doubled, 0.5, out=w) if first else torch.sub(doubled, w, out=w)
