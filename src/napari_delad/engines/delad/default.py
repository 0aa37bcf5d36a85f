"""The default schedule: start at the fast solver's answer and take a few preconditioned steps."""

import torch
from torch import Tensor

from napari_delad.engines.delad.loss import Loss, Terms
from napari_delad.engines.delad.network import OUTPUT_GAIN, Network, as_output
from napari_delad.engines.differences import Differences
from napari_delad.engines.fast import splitting_weights
from napari_delad.engines.prior import ROUNDING, Prior
from napari_delad.engines.problem import Problem
from napari_delad.settings.recipe import Recipe

HEADROOM = 0.15  # of the last sigmoid's range, on either side of the start
T = dict(rate=0.3, momentum=0.6, layer=0.02, ssim=0.5, sq=0.7, c2=30.0, prior=1.0, round=3.0, pre=1.0, mis=0.0, steps=20, floor=0.1)


class DefaultSchedule:
    def __init__(self, problem: Problem, recipe: Recipe, start: Tensor) -> None:
        self.steps = int(T["steps"])
        self._problem, blur, statistics = problem, problem.blur, problem.statistics
        prior = Prior(statistics, recipe.strength, recipe.sparsity, recipe.fast.exponent)
        y, observed = blur(start), problem.weights()
        if problem.saturated is not None:
            explained = problem.explained_by_clipping(y[blur.window])
            observed[blur.window].masked_fill_(explained, 0)
        y.lerp_(blur.padded(problem.observed), observed)

        low, high = torch.stack([torch.minimum(start, y).min(), torch.maximum(start, y).max()]).tolist()
        self._span = max(high - low, 1e-3) / (1 - 2 * HEADROOM)
        self._low = low - HEADROOM * self._span
        first, last = ((image - self._low) / self._span for image in (y, start))
        self.network = Network(blur, first)
        self.network.start_at(first, last)

        # Weighted so that the priors pull on the start exactly as they did in the fast solver.
        differences = Differences(y)
        rounding = T["round"] * ROUNDING * prior.detail
        local = prior.log_slack(differences(start), torch.empty_like(differences.values))
        local.neg_().exp_().mul_(differences.values.abs_().clamp_(min=rounding))
        height = start - problem.ground
        sparse = None
        if prior.sparse:
            sparse = prior.sparse_weights(height).mul_(height.abs_().clamp_(min=rounding))
        hessian = recipe.delad.hessian * T["prior"]
        filters = differences.per_filter(prior.first * T["prior"], hessian * prior.pure, hessian * prior.mixed)
        c2 = T["c2"] * (statistics.noise**2 + statistics.misfit**2)
        doubt = statistics.misfit**2 / (statistics.misfit**2 + statistics.noise**2)
        squared = T["sq"] * (1 - T["mis"] * doubt)
        ssim = T["ssim"] + T.get("smis", 0) * doubt
        terms = Terms(
            ssim=ssim * c2 / 2,
            c1=1,
            c2=c2,
            squared=squared,
            filters=filters,
            local=local,
            sparse=sparse,
            ground=problem.ground,
            rounding=rounding,
        )
        self.loss = Loss(blur, differences, y, observed, terms)

        curvature = differences.power(splitting_weights(prior, differences)) * T["pre"]
        self._preconditioner = (1 / (blur.otf.abs().square() * (squared + ssim) + T["floor"] + curvature + prior.sparse * T.get("sp", 10))).to(blur.otf.dtype)
        self._free = (start > problem.floor) & (start < problem.ceiling)
        self._step_sizes = (OUTPUT_GAIN * last * (1 - last)).square_().reciprocal_()
        self._step_sizes.mul_(self._free).div_(self._span)
        self._velocity = torch.zeros_like(self.network.images)

    def output(self) -> Tensor:
        return self.scene(self.network.forward())

    def learn(self, gradient: Tensor, step: int) -> None:
        direction = self._problem.blur.filtered(gradient.mul_(self._free), self._preconditioner)
        self.network.backward(direction.mul_(self._step_sizes))
        images, layers = self.network.gradients
        torch.add(images, self._velocity, alpha=T["momentum"], out=self._velocity)
        self.network.images.sub_(self._velocity, alpha=T["rate"])
        self.network.layers.sub_(layers, alpha=T["layer"] / (layers.numel() * direction.numel()))

    def scene(self, output: Tensor) -> Tensor:
        scene = (output * self._span).add_(self._low)
        return scene.clamp_(self._problem.floor, self._problem.ceiling)

    def stage(self, stage: Tensor) -> Tensor:
        return self.scene(as_output(stage))
