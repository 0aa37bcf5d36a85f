"""The fast solver: reweighted ADMM with a hyper-Laplacian prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import exp, inf, log

import torch
from torch import Tensor

from napari_delad.model.data_terms import Gaussian
from napari_delad.model.differences import Differences, pairs, power, seam_correction
from napari_delad.model.noise import USUAL_SLOPE
from napari_delad.model.operators import Operator
from napari_delad.model.priors import (
    SAMPLED_PIXELS,
    Bounds,
    HyperLaplacian,
    Prior,
    ReweightedSparsity,
)
from napari_delad.solvers.problem import Problem, fitted

USUAL_EXPONENT = 0.8
BAND_PIXELS = 400_000  # a CPU works on this many at a time, to stay in its cache
FEWEST_ROWS, HALO = 48, 3  # of a band, and beyond it: the rows on which its own depend


@dataclass(frozen=True)
class Parameters:
    """``a_by_b`` is the exponent with which a grows with b. docs/methods.md gives their origin.

    Weights are relative to the squared ratio of noise to detail, times the strength.
    """

    detail_by_slope: float = 1
    detail_by_softness: float = -0.46
    first: float = 0.069
    """The weight of first differences. `second` is that of pure second ones."""
    first_by_slope: float = 0.8
    first_by_softness: float = -0.47
    first_by_cutoff: float = 1.43
    second: float = 0.051
    second_by_slope: float = 1.4
    second_by_cutoff: float = 0.28
    mixed_over_second: float = 2.75
    volume_share: float = 0.25
    """Scales the weights in a volume, which has more differences and sparser objects."""
    rounding: float = 0.083
    calm: float = 0.01
    relief: float = 0.86
    pivot: float = 0.2
    """The difference, over the detail, at which every exponent p gives the same weight."""
    sparsity: float = 0.07
    wiener: float = 2.4
    """The weight of first differences in the linear filter that gives the start."""
    rho_data: float = 0.11
    rho_first: float = 1.45
    rho_second: float = 1.9
    rho_mixed: float = 3.8
    rho_by_slope: float = 1.45
    rho_by_softness: float = 0.36
    reweight_every: int = 3


PARAMETERS = Parameters(**fitted("admm"))


class ADMM:
    """Minimise ``f(H x) + sum R(x)`` for a Gaussian f, from the start `x`.

    As in Almeida and Figueiredo (2013), H x is split off, so that f's mask costs nothing. So is the
    ``A x`` in each prior ``R(x) = g(A x)``. With full over-relaxation (Peaceman-Rachford), a split
    keeps one array w, and ``reflect = 2 prox - 1``:

        w   <- reflect_f(2 H x - w)
        w_A <- reflect_g(2 A x - w_A)
        x   <- (rho H'H + sum rho_A A'A)^-1 (rho H'w + sum rho_A A'w_A)

    For a convolution this takes two FFT pairs. A prior with no split of its own is `Linearised`.
    """

    def __init__(
        self,
        blur: Operator,
        data: Gaussian,
        priors: Sequence[Prior],
        x: Tensor,
        parameters: Parameters = PARAMETERS,
    ) -> None:
        self.blur, self.data, self.parameters, self.x = blur, data, parameters, x
        self._blurred: Callable[[], Tensor] = cache(partial(blur.forward, x))
        self._splits, self._done = _splits(blur, priors, x), 0
        penalty = sum((split.curvature() for split in self._splits), x.new_zeros(()))
        self._solve = blur.least_squares(penalty, parameters.rho_data)
        self._w, self._b = torch.empty_like(x), torch.empty_like(x)

    def step(self) -> None:
        first, reweight = self._done == 0, self._done % self.parameters.reweight_every == 0
        w, b = _mirror(self._blurred(), self._w, first), self._b.zero_()
        del self._blurred  # which frees two arrays for the solve
        self.data.reflect(w[self.blur.window], self.parameters.rho_data)
        for split in self._splits:
            split.add_to(b, self.x, first, reweight)
        self.x, self._blurred = self._solve(w, b, self.x)
        self._done += 1

    def residual(self) -> float:
        """The root mean square of ``M (H x - y)``. In a large frame, some rows stand for all."""
        blurred = self._blurred()[self.blur.window]
        rows = slice(None, None, 1 + blurred.numel() // SAMPLED_PIXELS)
        return float(self.data.observation.excess(blurred[rows], rows).square_().mean().sqrt())


def solver_for(problem: Problem, c: Parameters = PARAMETERS) -> ADMM:
    """Weigh the priors by the measured noise and spectrum, and start from a Wiener estimate."""
    statistics, blur, y, axes = (
        problem.statistics,
        problem.blur,
        problem.observed,
        problem.axis_weights,
    )
    slope, softness, cutoff = statistics.slope - USUAL_SLOPE, statistics.softness, statistics.cutoff
    detail, level, unit = _scales(problem, c)

    def per_filter(first: float, second: float, mixed: float) -> list[float]:
        weights = [first * weight for weight in axes]
        weights += [(second if a == b else mixed) * axes[a] * axes[b] for a, b in pairs(y.ndim)]
        return [weight * (c.volume_share if y.ndim == 3 else 1) for weight in weights]

    first = c.first * unit * cutoff**c.first_by_cutoff
    first *= exp(c.first_by_slope * slope + c.first_by_softness * softness)
    second = c.second * unit * cutoff**c.second_by_cutoff * exp(c.second_by_slope * slope)
    lambdas = per_filter(first, second, c.mixed_over_second * second)
    rho = level * exp(c.rho_by_slope * slope + c.rho_by_softness * softness)
    typical = per_filter(c.rho_first * rho, c.rho_second * rho, c.rho_mixed * rho)
    p = problem.regularisation.exponent
    priors: list[Prior] = [
        HyperLaplacian(lambdas, typical, p, detail, c.rounding, c.calm, c.relief)
    ]
    if problem.regularisation.sparsity:
        priors.append(sparsity_for(problem, c))
    if problem.regularisation.sparsity or problem.floor > -inf or problem.ceiling < inf:
        priors.append(Bounds(level, y.new_full((), problem.floor), y.new_full((), problem.ceiling)))

    wiener, (scene, data) = per_filter(c.wiener * level, 0, 0)[: y.ndim], blur.continued(y)
    x = blur.least_squares(power(blur.grid, wiener, y))(data, seam_correction(scene, wiener))[0]
    del scene, data
    return ADMM(blur, Gaussian(problem.observation), priors, x, c)


def sparsity_for(problem: Problem, c: Parameters = PARAMETERS) -> ReweightedSparsity:
    (detail, _, unit), settings = _scales(problem, c), problem.regularisation
    weight, exponent = c.sparsity * settings.sparsity * unit, settings.exponent - 2 - c.relief
    return ReweightedSparsity(weight, problem.empty_level, detail, c.rounding, exponent)


def _scales(problem: Problem, c: Parameters) -> tuple[float, float, float]:
    """Return the scene's detail, the unit of quadratic weights, and that of the priors' weights."""
    statistics, settings = problem.statistics, problem.regularisation
    detail = statistics.detail * exp(c.detail_by_slope * (statistics.slope - USUAL_SLOPE))
    detail *= exp(c.detail_by_softness * statistics.softness)
    level = settings.strength * problem.variance / detail**2
    return detail, level, level * c.pivot ** (USUAL_EXPONENT - settings.exponent)


class Linearised:
    """Any prior, replaced at each step by the quadratic with its gradient and its `curvature` C.

    Each split has these two methods. They give its ``rho A'A`` and add its ``rho A'w`` to b, which
    here are C and ``C x - grad R(x)``.
    """

    def __init__(self, blur: Operator, prior: Prior, x: Tensor) -> None:
        self._blur, self._prior = blur, prior
        self._curvature = x.new_zeros(()) + prior.curvature(x)

    def curvature(self) -> Tensor:
        return self._curvature

    def add_to(self, b: Tensor, x: Tensor, first: bool, reweight: bool) -> None:
        if reweight:
            self._prior.reweight(x)
        self._prior.add_gradient(b.add_(self._blur.filtered(x, self._curvature)), x, -1)


class DifferenceSplit:
    """The split of a `HyperLaplacian`, in bands of rows. Each band has its own w for its halo."""

    def __init__(self, prior: HyperLaplacian, x: Tensor) -> None:
        self._prior, self._grid, depth = prior, x.shape, len(x)
        count = min(x.numel() // BAND_PIXELS, depth // FEWEST_ROWS) if x.is_cpu else 1
        self._rows, self._halo = (-(-depth // count), HALO) if count > 1 else (depth, 0)
        self._starts = [min(at, depth - self._rows) for at in range(0, depth, self._rows)]
        self._band = x.new_empty(self._rows + 2 * self._halo, *x.shape[1:])
        self._f = Differences(self._band)
        self._w, self._reflection = x.new_empty(2, len(self._starts), *self._f.values.shape)
        self._seams = []
        for start, reflection in zip(self._starts, self._reflection, strict=True):
            rows = [(start - self._halo + row) % depth for row in range(len(self._band))]
            self._seams.append(self._f.seams(reflection, rows, depth))

    def curvature(self) -> Tensor:
        return power(self._grid, self._prior.typical, self._band)

    def add_to(self, b: Tensor, x: Tensor, first: bool, reweight: bool) -> None:
        if not self._halo:
            self._add_band(0, b, x, first, reweight)
            return
        for number, start in enumerate(self._starts):
            top, end = start - HALO, start + self._rows
            band = x[max(top, 0) : end + HALO]
            if top < 0 or end + HALO > len(x):
                band = torch.cat(
                    [x[len(x) + min(top, 0) :], band, x[: max(end + HALO - len(x), 0)]]
                )
            self._add_band(number, self._band.zero_(), band, first, reweight)
            new = number * self._rows  # the last band overlaps the one before
            b[new:end].add_(self._band[new - top : -HALO])

    def _add_band(self, number: int, b: Tensor, x: Tensor, first: bool, reweight: bool) -> None:
        prior, f, reflection = self._prior, self._f, self._reflection[number]
        w = _mirror(f(x), self._w[number], first)
        if reweight:  # a weighted square reflects by the factor (rho - weight) / (rho + weight)
            prior.log_relief(f.values, reflection)
            for plane, rho, weight in zip(reflection, prior.typical, prior.lambdas, strict=True):
                plane.add_(log(rho / weight))
            reflection.sigmoid_().mul_(2).sub_(1)
            for seam in self._seams[number]:
                seam.fill_(1)
        f.add_adjoint(b, w.mul_(reflection), prior.typical)


class PixelSplit:
    """The split of `Bounds` and any sparsity. It keeps the bounds exactly, with rho = firmness."""

    def __init__(self, bounds: Bounds, sparsity: ReweightedSparsity | None, x: Tensor) -> None:
        self._bounds, self._sparsity = bounds, sparsity
        self._rows = max(BAND_PIXELS * len(x) // x.numel(), 1) if x.is_cpu else len(x)
        self._w, self._nearest = torch.empty_like(x), torch.empty_like(x[: self._rows])
        self._shrink = torch.empty_like(x) if sparsity else self._w
        self._level = x.new_full((), sparsity.empty_level if sparsity else 0)

    def curvature(self) -> Tensor:
        return self._w.new_full((), self._bounds.firmness)

    def add_to(self, b: Tensor, x: Tensor, first: bool, reweight: bool) -> None:
        rho, floor, ceiling = self._bounds.firmness, self._bounds.floor, self._bounds.ceiling
        bands = (torch.split(array, self._rows) for array in (b, x, self._w, self._shrink))
        for out, scene, w, shrink in zip(*bands, strict=True):
            nearest, spare = _mirror(scene, w, first), self._nearest[: len(w)]
            if self._sparsity:
                if reweight:
                    torch.reciprocal(self._sparsity.weights(scene).div_(rho).add_(1), out=shrink)
                nearest = torch.lerp(self._level, w, shrink, out=spare)
            out.add_(w.lerp_(torch.clamp(nearest, floor, ceiling, out=spare), 2), alpha=rho)


Split = Linearised | DifferenceSplit | PixelSplit


def _splits(blur: Operator, priors: Sequence[Prior], x: Tensor) -> list[Split]:
    splits: list[Split] = []
    bounds = next((p for p in priors if isinstance(p, Bounds) and not p.floor.ndim), None)
    sparsity = next((p for p in priors if bounds and isinstance(p, ReweightedSparsity)), None)
    for prior in priors:
        if isinstance(prior, HyperLaplacian):
            splits.append(DifferenceSplit(prior, x))
        elif prior is bounds:
            splits.append(PixelSplit(bounds, sparsity, x))
        elif prior is not sparsity:
            splits.append(Linearised(blur, prior, x))
    return splits


def _mirror(ax: Tensor, w: Tensor, first: bool) -> Tensor:
    """Set w to ``2 A x - w``, where w is A x at first."""
    return w.copy_(ax) if first else w.lerp_(ax, 2)
