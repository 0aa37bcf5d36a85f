"""The default schedule: start at the fast solver's answer and take a few preconditioned steps."""

import torch
from torch import Tensor

from napari_delad.engines.delad.loss import Loss, Terms
from napari_delad.engines.delad.network import OUTPUT_GAIN, Network, as_output
from napari_delad.engines.differences import Differences
from napari_delad.engines.prior import ROUNDING, Prior
from napari_delad.engines.problem import Problem
from napari_delad.settings.recipe import Recipe

HEADROOM = 0.15  # of the last sigmoid's range, on either side of the start
STEPS, RATE, LAYER_RATE, MOMENTUM = 12, 0.15, 0.02, 0.6
# SSIM ignores errors that vary slowly, so it leads when the errors are correlated like that.
SQUARED_SHARE, SSIM_SHARE, SSIM_SHARE_OF_MISFIT = 0.7, 0.25, 4.5
C2_IN_VARIANCES = 20
LEAST_CURVATURE = (
    0.1  # bounds the preconditioner, which the sigmoids and bounds do not commute with
)


class DefaultSchedule:
    def __init__(self, problem: Problem, recipe: Recipe, start: Tensor) -> None:
        self.steps = STEPS
        self._problem, blur, statistics = problem, problem.blur, problem.statistics
        prior = Prior(problem, recipe)
        y, observed = blur(start), problem.weights()
        if problem.saturated is not None:
            explained = problem.explained_by_clipping(y[blur.window])
            observed[blur.window].masked_fill_(explained, 0)
        y.lerp_(blur.padded(problem.observed), observed)

        low, high = torch.stack(
            [torch.minimum(start, y).min(), torch.maximum(start, y).max()]
        ).tolist()
        self._span = max(high - low, 1e-3) / (1 - 2 * HEADROOM)
        self._low = low - HEADROOM * self._span
        first, last = ((image - self._low) / self._span for image in (y, start))
        self.network = Network(blur, first)
        self.network.start_at(first, last)

        # Weighted so that the priors pull on the start exactly as they did in the fast solver.
        differences = Differences(y)
        rounding = 3 * ROUNDING * prior.detail
        local = prior.log_slack(differences(start), torch.empty_like(differences.values))
        local.neg_().exp_().mul_(differences.values.abs_().clamp_(min=rounding))
        height = start - problem.ground
        sparse = None
        if prior.sparse:
            sparse = prior.sparse_weights(height).mul_(height.abs_().clamp_(min=rounding))
        hessian = recipe.delad.hessian
        filters = prior.lambdas[: y.ndim] + [hessian * weight for weight in prior.lambdas[y.ndim :]]
        variance = statistics.noise**2 + statistics.misfit**2
        ssim = SSIM_SHARE + SSIM_SHARE_OF_MISFIT * statistics.misfit**2 / variance
        c2 = C2_IN_VARIANCES * variance
        terms = Terms(
            ssim=ssim * c2 / 2,
            c1=1,
            c2=c2,
            squared=SQUARED_SHARE,
            filters=filters,
            local=local,
            sparse=sparse,
            ground=problem.ground,
            rounding=rounding,
        )
        self.loss = Loss(blur, differences, y, observed, terms)

        curvature = blur.otf.abs().square() * (SQUARED_SHARE + ssim) + LEAST_CURVATURE
        curvature += differences.power(filters) * (prior.heaviest / 3)
        curvature += prior.sparse * prior.heaviest / 3
        self._preconditioner = curvature.reciprocal_().to(blur.otf.dtype)
        self._step_sizes = (OUTPUT_GAIN * last * (1 - last)).square_().reciprocal_()
        self._step_sizes.div_(self._span)
        self._velocity = torch.zeros_like(self.network.images)

    def output(self) -> Tensor:
        scene = (self.network.forward() * self._span).add_(self._low)
        bounded = scene.clamp(self._problem.floor, self._problem.ceiling)
        self._free = scene.eq_(bounded)  # the slope of the clamp
        return bounded

    def learn(self, gradient: Tensor, step: int) -> None:
        direction = self._problem.blur.filtered(gradient.mul_(self._free), self._preconditioner)
        self.network.backward(direction.mul_(self._step_sizes).mul_(self._free))
        images, layers = self.network.gradients
        torch.add(images, self._velocity, alpha=MOMENTUM, out=self._velocity)
        self.network.images.sub_(self._velocity, alpha=RATE)
        self.network.layers.sub_(layers, alpha=LAYER_RATE / (layers.numel() * direction.numel()))

    def scene(self, output: Tensor) -> Tensor:
        scene = (output * self._span).add_(self._low)
        return scene.clamp_(self._problem.floor, self._problem.ceiling)

    def stage(self, stage: Tensor) -> Tensor:
        return self.scene(as_output(stage))
