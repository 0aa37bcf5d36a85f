"""The default schedule: start at the fast solver's answer and take a few preconditioned steps."""

from math import inf

import torch
from torch import Tensor

from napari_delad.engines.blur import squared
from napari_delad.engines.camera import Camera
from napari_delad.engines.delad.loss import Loss, Penalty
from napari_delad.engines.delad.network import OUTPUT_GAIN, Network, as_output
from napari_delad.engines.delad.patches import Patches
from napari_delad.engines.delad.penalties import Bounds, Sparsity
from napari_delad.engines.delad.ssim import Dissimilarity
from napari_delad.engines.prior import ROUNDING, prior_for
from napari_delad.engines.problem import Problem
from napari_delad.settings.recipe import Recipe

HEADROOM = 0.3  # of the last sigmoid's range, on either side of the start
STEPS, RATE, LAYER_RATE, MOMENTUM = 9, 2.3, 0.02, 0.6
# Each term's share where the errors are white, and where they are all correlated. SSIM ignores what
# varies slowly, so it leads in the second case.
SQUARED, SSIM = (1.4, 0.014), (0.27, 3.7)
C2_IN_VARIANCES, C1_OVER_C2 = 400, 1000
LEAST_VARIANCE = 0.5  # of a dark pixel, over that at the mean level
FLAT_SHARE, BOUND_SHARE = 0.85, 0.08
LEAST_CURVATURE = 0.01  # bounds the preconditioner, which the sigmoids do not commute with


def _relative_variance(y: Tensor, camera: Camera) -> Tensor:
    """Photon noise grows with the light, so bright pixels are believed less."""
    rise = (y - (camera.offset + camera.light)).mul_(camera.gain / camera.noise**2)
    return rise.add_(1).clamp_(min=LEAST_VARIANCE)


class DefaultSchedule:
    def __init__(self, problem: Problem, recipe: Recipe, start: Tensor) -> None:
        self.steps = STEPS
        self._problem, blur, statistics = problem, problem.blur, problem.statistics
        blurred, observed = blur(start), problem.weights()
        if problem.saturated is not None:
            explained = problem.explained_by_clipping(blurred[blur.window])
            observed[blur.window].masked_fill_(explained, 0)
        y = blurred.lerp(blur.padded(problem.observed), observed)

        low, high = torch.stack(
            [torch.minimum(start, y).min(), torch.maximum(start, y).max()]
        ).tolist()
        self._span = max(high - low, 1e-3) / (1 - 2 * HEADROOM)
        self._low = low - HEADROOM * self._span
        first, last = ((image - self._low) / self._span for image in (y, start))
        self.network = Network(blur, first)
        self.network.start_at(first, last)

        variance = statistics.noise**2 + statistics.misfit**2
        correlated = statistics.misfit**2 / variance
        by_squares, ssim = (white * (all_ / white) ** correlated for white, all_ in (SQUARED, SSIM))
        c2 = C2_IN_VARIANCES * variance
        camera = problem.camera()
        weights, heaviest = observed, 1.0
        if camera.gain:
            weights /= _relative_variance(blurred, camera)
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
            penalties.append(Bounds(firmness, problem.floor, problem.ceiling))
            curvature += firmness
        if recipe.sparsity:
            # Weighted so that it pulls on the start exactly as it did in the fast solver.
            prior, height = prior_for(problem, recipe), start - problem.ground
            rounding = 3 * ROUNDING * prior.detail
            sparse = prior.sparse_weights(height).mul_(height.abs_().clamp_(min=rounding))
            penalties.append(Sparsity(sparse, problem.ground, rounding))
            curvature += prior.sparse_weights(start.new_zeros(()))
        self.loss = Loss(blur, dissimilarity, penalties, ssim * c2 / 2, by_squares)

        curvature.clamp_(min=LEAST_CURVATURE).mul_(self.network.step_gain())
        self._preconditioner = curvature.reciprocal_().to(blur.otf.dtype)
        self._step_sizes = (OUTPUT_GAIN * last * (1 - last)).square_().reciprocal_()
        self._step_sizes.div_(self._span)
        self._velocity = torch.zeros_like(self.network.images)

    def output(self) -> Tensor:
        return (self.network.forward() * self._span).add_(self._low)

    def learn(self, gradient: Tensor, step: int) -> None:
        direction = self._problem.blur.filtered(gradient, self._preconditioner)
        self.network.backward(direction.mul_(self._step_sizes))
        images, layers = self.network.gradients
        torch.add(images, self._velocity, alpha=MOMENTUM, out=self._velocity)
        self.network.images.sub_(self._velocity, alpha=RATE)
        self.network.layers.sub_(layers, alpha=LAYER_RATE / (layers.numel() * direction.numel()))

    def scene(self, output: Tensor) -> Tensor:
        scene = (output * self._span).add_(self._low)
        return self._problem.bounded(scene)

    def stage(self, stage: Tensor) -> Tensor:
        scene = (as_output(stage) * self._span).add_(self._low)
        return scene.clamp_(self._problem.floor, self._problem.ceiling)
