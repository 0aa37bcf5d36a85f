"""Preconditioned descent on the self-supervised loss, from a start that is already close."""

from math import inf

import torch
from torch import Tensor

from napari_delad.model.operators import squared
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.loss import Bounds, Dissimilarity, Loss, Penalty, Sparsity, Tether
from napari_delad.solvers.patches import Patches
from napari_delad.solvers.prior import ROUNDING, Prior
from napari_delad.solvers.problem import Problem

STEPS, RATE, MOMENTUM = 9, 2.3, 0.6
# Each term's share where the errors are white, and where they are all correlated. SSIM ignores what
# varies slowly, so it leads in the second case.
SQUARED, SSIM = (1.4, 0.014), (0.27, 3.7)
C2_IN_VARIANCES, C1_OVER_C2 = 400, 1000
LEAST_VARIANCE = 0.5  # of a dark pixel, over that at the mean level
FLAT_SHARE, BOUND_SHARE = 0.85, 0.08
LEAST_CURVATURE = 0.01


class Descent:
    def __init__(self, problem: Problem, recipe: Recipe, start: Tensor, tether: float = 0) -> None:
        """`tether` is the price of leaving the `start`, over the curvature of the other terms."""
        self._problem, blur, statistics = problem, problem.blur, problem.statistics
        blurred, observed = blur.forward(start), problem.weights()
        if problem.saturated is not None:
            explained = problem.explained_by_clipping(blurred[blur.window])
            observed[blur.window].masked_fill_(explained, 0)
        y = blurred.lerp(blur.padded(problem.observed), observed)

        variance = statistics.noise**2 + statistics.misfit**2
        correlated = statistics.misfit**2 / variance
        by_squares, ssim = (white * (all_ / white) ** correlated for white, all_ in (SQUARED, SSIM))
        c2 = C2_IN_VARIANCES * variance
        camera = problem.camera()
        weights, heaviest = observed, 1.0
        if camera.gain:
            weights /= camera.relative_variance(blurred).clamp_(min=LEAST_VARIANCE)
            heaviest /= LEAST_VARIANCE
        del blurred
        dissimilarity = Dissimilarity(blur, y, weights, C1_OVER_C2 * c2, c2)
        curvature = (1 - squared(dissimilarity.window)).mul_(ssim).add_(by_squares)
        curvature *= heaviest * squared(blur.otf)

        patches = Patches(blur, statistics, recipe)
        penalties: list[Penalty] = [patches]
        stiffness = patches.stiffness()
        curvature.add_(stiffness, alpha=FLAT_SHARE)
        if problem.floor > -inf or problem.ceiling < inf:
            # Clamping would scatter the long steps of fine detail into the stiff low frequencies.
            firmness = BOUND_SHARE * float(stiffness.mean())
            # Around the frame, the start may lie beyond the bounds, as it must to continue a ramp.
            floor, ceiling = start.clamp(max=problem.floor), start.clamp(min=problem.ceiling)
            floor[blur.window], ceiling[blur.window] = problem.floor, problem.ceiling
            penalties.append(Bounds(firmness, floor, ceiling))
            curvature += firmness
        if recipe.sparsity:
            # Weighted so that it pulls on the start exactly as it did in the fast solver.
            prior, height = Prior(problem, recipe), start - problem.ground
            rounding = 3 * ROUNDING * prior.detail
            sparse = prior.sparse_weights(height).mul_(height.abs_().clamp_(min=rounding))
            penalties.append(Sparsity(sparse, problem.ground, rounding))
            curvature += prior.sparse_weights(start.new_zeros(()))
        curvature.clamp_(min=LEAST_CURVATURE)
        if tether:
            penalties.append(Tether(blur, tether * curvature, start))
        self._loss = Loss(blur, dissimilarity, penalties, ssim * c2 / 2, by_squares)
        self._preconditioner = curvature.mul_(1 + tether).reciprocal_().to(blur.otf.dtype)
        self._x, self._velocity = start.clone(), torch.zeros_like(start)
        self._gradient: Tensor | None = None

    def step(self) -> None:
        direction = self._problem.blur.filtered(self._slope(), self._preconditioner)
        self._velocity = direction.add_(self._velocity, alpha=MOMENTUM)
        self._x.sub_(self._velocity, alpha=RATE)
        self._gradient = None

    def loss(self) -> float:
        self._slope()  # the next step needs it anyway, so asking for the loss costs little
        return float(self._loss.value(self._x)) / self._problem.observed.numel()

    def estimate(self) -> Tensor:
        return self._problem.bounded(self._x.clone())

    def _slope(self) -> Tensor:
        if self._gradient is None:
            self._gradient = self._loss.gradient(self._x)
        return self._gradient
