"""Richardson-Lucy as gradient descent on the scene's square root, with a heavy ball.

With the scene ``x = u^2 + b``, ``m = H u^2 + p`` and the mask M of observed pixels:

    g = H'(M (y - b - H u^2) / m) / H'M
    v <- mu v + omega (u g / 2 - lambda L w L u)        u <- u + v

To first order, mu = lambda = 0 and omega = 1 is the classic ``x <- x (1 + g)``, whose Hessian has
no eigenvalue above 1. A heavy ball is then stable up to ``omega = 2 (1 + mu)``: three times the
step that Nesterov's extrapolation allows.
"""

import torch
from torch import Tensor

from napari_delad.engines.problem import Problem
from napari_delad.engines.rl.curvature import Curvature
from napari_delad.engines.rl.plan import Plan
from napari_delad.engines.rl.slabs import SlabBlur

LONGEST_STEP = 3.3
FRICTION = 3
MOST_MOMENTUM = 0.98
LEAST_SEEN = 0.02  # keeps the step finite where the frame sees next to none of a voxel's light
LEAST_ROOT = 1e-5  # a root of zero could never grow again
REWEIGHT_EVERY = 4
START = 0


class Solver:
    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan, self.blur = problem, plan, SlabBlur(problem.blur)
        self.reach = self.blur.spread_(problem.weights()).add_(LEAST_SEEN).reciprocal_()
        self.u = self._start()
        self.v, self.work = torch.zeros_like(self.u), torch.empty_like(self.u)
        self.curvature = Curvature(self.u, plan.axis_weights, plan.knee)
        self.unexplained = self.u.new_zeros(())

    def _start(self) -> Tensor:
        blur = self.problem.blur
        light = blur.extended(self.problem.observed).sub_(self.plan.offset)
        mean = light[blur.window].mean().clamp_(min=LEAST_ROOT**2)
        if START == 0:
            return light.copy_(mean.sqrt())
        if START == 2:
            light = blur(light)
        return torch.maximum(light, mean / 100, out=light).sqrt_()

    def step(self, number: int) -> None:
        u, v, plan = self.u, self.v, self.plan
        mu = min((number - 1) / (number - 1 + FRICTION), MOST_MOMENTUM)
        omega = (1 + (LONGEST_STEP - 1) * mu) / max(1, plan.weight)
        v.mul_(mu).addcmul_(u, self._correction(), value=omega / 2)

        reweight = number % REWEIGHT_EVERY == 1
        pull = self.curvature.gradient(u, self.work, self.blur.scratch, reweight)
        v.sub_(pull, alpha=omega * plan.weight)
        # The penalty falls when the whole scene dims. That part of its pull would cost flux.
        flat = u.view(-1)
        v.addcmul_(u, flat.dot(pull.view(-1)) / flat.dot(flat), value=omega * plan.weight)

        least = torch.mul(u, -0.5, out=self.work).add_(LEAST_ROOT / 2)
        u.add_(torch.maximum(v, least, out=v))

    def _correction(self) -> Tensor:
        """Return g."""
        problem, plan = self.problem, self.plan
        blurred = self.blur.observe_(torch.mul(self.u, self.u, out=self.work)).clamp_(min=0)
        left = self.blur.scratch.view(-1)[: blurred.numel()].view(blurred.shape)
        torch.sub(problem.observed, blurred, out=left).sub_(plan.offset)
        if problem.saturated is not None:
            left.masked_fill_(problem.explained_by_clipping(blurred + plan.offset), 0)
        if problem.missing is not None:
            left.masked_fill_(problem.missing, 0)
        self.unexplained = left.view(-1).dot(left.view(-1)) / left.numel()
        torch.div(left, blurred.add_(plan.pedestal), out=blurred)
        return self.blur.spread_(self.work).mul_(self.reach).clamp_(-1, 1)

    def estimate(self) -> Tensor:
        scene = torch.mul(self.u, self.u, out=self.work).add_(self.plan.offset)
        return scene.clamp(self.problem.floor, self.problem.ceiling)

    def loss(self) -> float:
        """The residual before the last step, in noise deviations."""
        return float(self.unexplained.sqrt()) / self.problem.statistics.noise
