"""The published schedule: a random start, RMSprop, and fixed weights."""

import torch
from torch import Tensor

from napari_delad.engines.delad.network import Network
from napari_delad.engines.problem import Problem
from napari_delad.engines.refinement.loss import Loss, Penalty
from napari_delad.engines.refinement.penalties import Hessian, Sparsity
from napari_delad.engines.refinement.ssim import Dissimilarity
from napari_delad.settings.recipe import Recipe

# The scene levels that the last sigmoid spans. The paper is silent on this; keeping the data off
# its flat ends, and off zero where SSIM's luminance term is stiff, is worth about 2 dB.
LOW, SPAN = -1.5, 3.0
PIXELS_IN_THE_PAPER = 255**2  # its Hessian is a sum over these, beside a mean SSIM
ROUNDING = 1e-6
DECAY, MEMORY, EPSILON = 0.2, 0.99, 1e-8


class PaperSchedule:
    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        # The paper has one schedule for its benchmarks, and one with sparsity for EDOF images.
        self.steps, self._rate, self._milestones, psi1 = (
            (1000, 5e-3, [700], 3e-6) if recipe.sparsity else (2000, 0.05, [1000, 1500], 1e-6)
        )
        self._problem, blur = problem, problem.blur
        y = (blur.extended(problem.observed) - LOW) / SPAN
        self.network = Network(blur, y)
        self.network.start_at_random()
        hessian = psi1 * PIXELS_IN_THE_PAPER * recipe.strength * recipe.delad.hessian
        penalties: list[Penalty] = [Hessian(y, hessian, ROUNDING)]
        if psi2 := 0.2 * recipe.strength * recipe.sparsity:
            penalties.append(Sparsity(psi2, (problem.ground - LOW) / SPAN, ROUNDING))
        observed = problem.weights()
        if problem.saturated is not None:
            observed[blur.window].masked_fill_(problem.saturated, 0)
        self.loss = Loss(blur, Dissimilarity(blur, y, observed, 0.01**2, 0.03**2), penalties)
        self._parameters = [self.network.images, self.network.layers]
        self._mean_squares = [torch.zeros_like(p) for p in self._parameters]

    def learn(self, gradient: Tensor, step: int) -> None:
        self.network.backward(gradient.div_(self._problem.observed.numel()))
        rate = self._rate * DECAY ** sum(step >= milestone for milestone in self._milestones)
        for parameter, grad, mean_square in zip(
            self._parameters, self.network.gradients, self._mean_squares, strict=True
        ):
            mean_square.mul_(MEMORY).addcmul_(grad, grad, value=1 - MEMORY)
            parameter.addcdiv_(grad, mean_square.sqrt().add_(EPSILON), value=-rate)

    def scene(self) -> Tensor:
        scene = (self.network.output * SPAN).add_(LOW)
        return scene.clamp_(self._problem.floor, self._problem.ceiling)

    def stages(self) -> list[Tensor]:
        """A stage has no grey scale of its own, so it gets the input's mean, contrast and sign."""
        observed, shown = self._problem.observed, []
        for stage in self.network.stages:
            inside = stage[self._problem.blur.window]
            sign = ((inside - inside.mean()) * observed).sum().sign()
            gain = sign * observed.std(correction=0) / inside.std(correction=0).clamp(min=1e-9)
            shown.append((stage - inside.mean()).mul_(gain).add_(observed.mean()))
        return shown
