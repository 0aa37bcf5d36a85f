"""The prior of the fast solver, with its weights set from the measured noise.

    sum_F lambda_F sum_i a_i |F x|_i^p  +  lambda_0 sum_i |x_i - ground|^p

F runs over first and second differences. ``a`` falls where the neighbourhood is busy, so that
edges and texture are smoothed less than flat areas. The constants were fitted once, by gradient
descent through the solver; docs/methods.md says on what.
"""

from math import exp, log

import torch
from torch import Tensor

from napari_delad.model.differences import pairs
from napari_delad.model.noise import USUAL_SLOPE
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.problem import Problem

ROUNDING = 0.083  # |.|^p is rounded off below this share of the typical difference
CALM_FLOOR, CALM_EXPONENT = 0.01, 0.86
PIVOT = 0.2  # the difference at which every p gives the same weight
SPARSITY_WEIGHT = 0.07
VOLUME_SHARE = 0.25  # a volume has more filters than a plane, and sparser objects


class Prior:
    """The weights of the quadratic that touches the prior at a given image."""

    # How the solver converges soonest with it.
    data_rho, reweight_every = 0.11, 3

    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        statistics, ndim = problem.statistics, problem.observed.ndim
        self.exponent = recipe.fast.exponent
        steepness, softness = statistics.slope - USUAL_SLOPE, statistics.softness
        self.detail = statistics.detail * exp(steepness - 0.46 * softness)
        variance = statistics.noise**2 + statistics.misfit**2
        self.level = recipe.strength * variance / self.detail**2
        """The ratio of noise to detail, squared, which scales every weight."""
        unit = self.level * PIVOT ** (0.8 - self.exponent)
        self.sparse = SPARSITY_WEIGHT * recipe.sparsity * unit

        # Planes that lie further apart than pixels are less alike.
        closeness = [1 / max(problem.z_ratio, 0.5), 1, 1][-ndim:]
        share = VOLUME_SHARE if ndim == 3 else 1

        def per_filter(first: float, pure: float, mixed: float) -> list[float]:
            seconds = [
                (pure if a == b else mixed) * closeness[a] * closeness[b] for a, b in pairs(ndim)
            ]
            return [share * weight for weight in [first * c for c in closeness] + seconds]

        first = 0.069 * unit * exp(0.8 * steepness - 0.47 * softness) * statistics.cutoff**1.43
        pure = 0.051 * unit * exp(1.4 * steepness) * statistics.cutoff**0.28
        self.lambdas = per_filter(first, pure, 2.75 * pure)
        typical = self.level * exp(1.45 * steepness + 0.36 * softness)
        self.rho = per_filter(1.45 * typical, 1.9 * typical, 3.8 * typical)
        """About the weight that a typical pixel gets."""
        self.bound_rho = self.level
        self.wiener = per_filter(2.4 * self.level, 0, 0)[:ndim]
        """The weights of the linear filter that starts the solver."""

    def _log_slack(self, differences: Tensor, out: Tensor) -> Tensor:
        """Set `out` to ``log(lambda_F / weight)`` at the image that has these `differences`."""
        torch.abs(differences, out=out)
        busy = _neighbourhood(out.sum(0))
        busy.mul_(1 / (self.detail * len(out) * 3**busy.ndim)).add_(CALM_FLOOR).log_()
        busy.mul_(CALM_EXPONENT).add_((self.exponent - 2) * log(self.detail))
        out.add_(ROUNDING * self.detail).log_()
        return torch.add(busy, out, alpha=2 - self.exponent, out=out)

    def reflect(self, doubled: Tensor, out: Tensor) -> None:
        """Set `out` to ``(rho - weight) / (rho + weight)``. This spoils `doubled`, 2 F x."""
        slack = self._log_slack(doubled.mul_(0.5), out)
        for plane, rho, weight in zip(slack, self.rho, self.lambdas, strict=True):
            plane.add_(log(rho / weight))
        slack.sigmoid_().mul_(2).sub_(1)

    def sparse_weights(self, height: Tensor) -> Tensor:
        """The weights on the height above the ground."""
        size = height.abs().div_(self.detail).add_(ROUNDING)
        return size.log_().mul_(self.exponent - 2 - CALM_EXPONENT).exp_().mul_(self.sparse)


def _neighbourhood(x: Tensor) -> Tensor:
    """Sum each pixel and its neighbours on the periodic grid."""
    for axis in range(x.ndim):
        total = torch.empty_like(x)
        rows, out = x.movedim(axis, 0), total.movedim(axis, 0)
        torch.add(rows[:-1], rows[1:], out=out[:-1])
        torch.add(rows[-1], rows[0], out=out[-1])
        torch.add(out[1:], rows[:-1], out=out[1:])
        torch.add(out[0], rows[-1], out=out[0])
        x = total
    return x
