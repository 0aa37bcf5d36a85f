"""Preconditioned descent on DELAD's self-supervised loss, from a start that is already close."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf, pi

import torch
from torch import Tensor

from napari_delad.model.data_terms import SSIM
from napari_delad.model.noise import USUAL_SLOPE
from napari_delad.model.operators import Operator
from napari_delad.model.priors import Bounds, Patches, Prior, Sparsity, Tether
from napari_delad.solvers.admm import sparsity_for
from napari_delad.solvers.problem import Problem, fitted

STEPS = 9
PATCH_SIDE = {2: 4, 3: 3}
LEAST_VARIANCE = 0.5  # of a dark pixel, over that at the mean level
LEAST_CURVATURE = 0.01


@dataclass(frozen=True)
class Parameters:
    """``a_by_b`` is the exponent with which a grows with b. docs/methods.md gives their origin.

    ``tilt`` is an exponent of the squared frequency, and ``misfit`` is the share of the variance
    that is correlated. SSIM ignores what varies slowly, so it gains on the squares with misfit.
    """

    rate: float = 2.3
    momentum: float = 0.6
    squares: float = 1.4
    squares_by_misfit: float = -4.6052
    ssim: float = 0.27
    ssim_by_misfit: float = 2.6177
    c2: float = 400
    """SSIM's constant for contrast, in variances of the noise."""
    c1_over_c2: float = 1000
    plane_weight: float = 0.625
    """The weight of the patch prior in a plane."""
    volume_weight: float = 0.3
    weight_by_cutoff: float = 0.71
    weight_by_misfit: float = -0.38
    weight_by_roughness: float = -0.6
    """A scene with a flat spectrum is texture throughout, and far from sparse."""
    sparse_extra: float = 2
    """Added with sparsity, since an inexact PSF rings where the scene presses on its floor."""
    first_order: float = 0.43
    first_order_by_misfit: float = 0.64
    weight_tilt: float = 0.05
    weight_tilt_by_misfit: float = -0.55
    tilt_by_softness: float = 0.58
    calm: float = 0.095
    """The size, over the detail, up to which a patch's term is held down quadratically."""
    calm_by_misfit: float = 0.77
    calm_by_softness: float = -0.42
    calm_tilt_by_misfit: float = -0.75
    neighbours: float = 0.12
    """The share of neighbouring frequencies in the pooled power of a patch's term."""
    neighbours_by_misfit: float = 2
    flat_share: float = 0.85
    """How much of the patch prior's greatest curvature the preconditioner allows for."""
    bounds_share: float = 0.08


PARAMETERS = Parameters(**fitted("descent"))


class Objective:
    """``J(x) = f(H x) + sum R(x)``. It sums over pixels, so no weight depends on the size."""

    def __init__(self, blur: Operator, data: SSIM, priors: Sequence[Prior]) -> None:
        self._blur, self._data, self._priors = blur, data, priors
        self._data_value = data.y.new_zeros(())

    def gradient(self, x: Tensor) -> Tensor:
        self._data_value, gradient = self._data.value_and_gradient(self._blur.forward(x))
        gradient = self._blur.adjoint(gradient)
        for prior in self._priors:
            prior.reweight(x)
            prior.add_gradient(gradient, x)
        return gradient

    def value(self, x: Tensor) -> Tensor:
        """J at the `x` whose gradient was taken last."""
        return sum((prior.value(x) for prior in self._priors), self._data_value)


class Descent:
    """Minimise ``J(x) = f(H x) + sum R(x)`` for an SSIM f, by descent with a heavy ball.

        v <- momentum v + grad J(x) / C        x <- x - rate v

    C is the curvature of J at each frequency, for weights in f of up to `heaviest`. A `tether`
    adds the prior ``tether (x - start)' C (x - start) / 2``.
    """

    def __init__(
        self,
        blur: Operator,
        data: SSIM,
        priors: Sequence[Prior],
        start: Tensor,
        parameters: Parameters = PARAMETERS,
        heaviest: float = 1,
        tether: float = 0,
    ) -> None:
        self.blur, self.parameters = blur, parameters
        curvature = data.curvature(blur).mul_(blur.normal_diagonal).mul_(heaviest)
        for prior in priors:
            share = parameters.flat_share if isinstance(prior, Patches) else 1
            curvature.add_(prior.curvature(start), alpha=share)
        curvature.clamp_(min=LEAST_CURVATURE)
        if tether:
            priors = [*priors, Tether(blur, tether * curvature, start)]
        self._objective = Objective(blur, data, priors)
        # Complex, since torch would otherwise convert it at every step.
        self._inverse = curvature.mul_(1 + tether).reciprocal_().to(start.dtype.to_complex())
        self.x, self._v = start.clone(), torch.zeros_like(start)
        self._known_gradient: Tensor | None = None

    def step(self) -> None:
        direction = self.blur.filtered(self._gradient(), self._inverse)
        self._v = direction.add_(self._v, alpha=self.parameters.momentum)
        self.x.sub_(self._v, alpha=self.parameters.rate)
        self._known_gradient = None

    def loss(self) -> float:
        """J(x) for each pixel of the frame."""
        self._gradient()  # the next step needs it anyway, so asking for the loss costs little
        return float(self._objective.value(self.x)) / self.x[self.blur.window].numel()

    def _gradient(self) -> Tensor:
        if self._known_gradient is None:
            self._known_gradient = self._objective.gradient(self.x)
        return self._known_gradient


def solver_for(
    problem: Problem, start: Tensor, c: Parameters = PARAMETERS, tether: float = 0
) -> Descent:
    """Weigh the data term and the priors by the measured noise and spectrum."""
    blur, camera = problem.blur, problem.camera
    blurred, misfit = blur.forward(start), problem.statistics.misfit**2 / problem.variance
    weights, heaviest = problem.observation.mask(blur, blurred[blur.window]), 1.0
    y = blurred.lerp(blur.padded(problem.observed), weights)
    if camera.gain:
        weights /= camera.relative_variance(blurred).clamp_(min=LEAST_VARIANCE)
        heaviest /= LEAST_VARIANCE
    del blurred
    c2, squares = c.c2 * problem.variance, c.squares * exp(c.squares_by_misfit * misfit)
    ssim = c.ssim * exp(c.ssim_by_misfit * misfit) * c2 / 2
    data = SSIM(y, weights, c.c1_over_c2 * c2, c2, ssim, squares)

    priors: list[Prior] = [patches := _patches(problem, c, misfit)]
    if problem.floor > -inf or problem.ceiling < inf:
        # Around the frame, the start may lie beyond the bounds, as it must to continue a ramp.
        floor, ceiling = start.clamp(max=problem.floor), start.clamp(min=problem.ceiling)
        floor[blur.window], ceiling[blur.window] = problem.floor, problem.ceiling
        # Clamping instead would scatter the long steps of fine detail into the low frequencies.
        priors.append(Bounds(c.bounds_share * float(patches.curvature(y).mean()), floor, ceiling))
    if problem.regularisation.sparsity:
        # Weighted so that it pulls on the start exactly as the fast solver's sparsity does.
        sparsity = sparsity_for(problem)
        rounding = 3 * sparsity.rounding * sparsity.detail
        height = (start - problem.empty_level).abs_().clamp_(min=rounding)
        priors.append(Sparsity(height.mul_(sparsity.weights(start)), problem.empty_level, rounding))
    return Descent(blur, data, priors, start, c, heaviest, tether)


def _patches(problem: Problem, c: Parameters, misfit: float) -> Patches:
    statistics, settings, ndim = problem.statistics, problem.regularisation, problem.observed.ndim
    # A soft scene has no fine detail to spare, unless it is the misfit that makes it seem soft.
    soft, rough = statistics.softness * (1 - misfit), max(USUAL_SLOPE - statistics.slope, 0)
    orders = Patches.orders(side := PATCH_SIDE[ndim], problem.observed)
    k2 = (2 * torch.sin(orders * (pi / 2 / side))).square().sum(1)

    weight = (c.plane_weight if ndim == 2 else c.volume_weight) * settings.strength / side**ndim
    weight *= problem.variance * (1 + c.sparse_extra * min(settings.sparsity, 1))
    weight *= exp(c.weight_by_misfit * misfit + c.weight_by_roughness * rough)
    lambdas = k2 ** (c.weight_tilt + c.tilt_by_softness * soft + c.weight_tilt_by_misfit * misfit)
    lambdas *= weight * statistics.cutoff**c.weight_by_cutoff
    first_order = exp(c.first_order + c.first_order_by_misfit * misfit)
    lambdas *= torch.where(orders.sum(1) == 1, first_order, settings.hessian)
    calm = k2 ** (c.tilt_by_softness * soft + c.calm_tilt_by_misfit * misfit)
    calm *= c.calm * statistics.detail * exp(c.calm_by_misfit * misfit + c.calm_by_softness * soft)

    # An edge or a texture frees its own frequencies and their neighbours, but no others.
    apart = (orders[:, None] - orders).abs().sum(2)
    shares = (apart == 0) + c.neighbours * exp(c.neighbours_by_misfit * misfit) * (apart == 1)
    # A scene's power falls as 1 / k2, so that is how a neighbour's is carried over.
    return Patches(problem.blur.grid, side, lambdas, shares * k2 / (k2 * calm.square())[:, None])
