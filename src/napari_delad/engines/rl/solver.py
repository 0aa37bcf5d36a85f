"""Richardson-Lucy as gradient descent on the scene's square root, with a heavy ball.

With the scene ``u^2 + b``, the pedestal p and the mask M of observed pixels:

    g = H'(M (y - b - H u^2) / (H u^2 + p)) / H'M
    f = u g / 2 - lambda L w L u
    v <- mu v + omega (fine (f - C f) + coarse C f)        u <- u + v

With no momentum or penalty and steps of 1, this is the classic ``x <- x (1 + g)`` to first order.
Its Hessian has no eigenvalue above 1, so a heavy ball is stable up to ``omega = 2 (1 + mu)``. Only
changes that scale whole neighbourhoods of u come near that bound. C picks those out, and the rest
can take a longer step.
"""

import torch
from torch import Tensor

from napari_delad.engines.problem import Problem
from napari_delad.engines.rl.coarse import gathered, interpolate_
from napari_delad.engines.rl.curvature import Curvature
from napari_delad.engines.rl.plan import Plan
from napari_delad.engines.rl.slabs import SlabBlur

LONGEST_STEP = 3.3
FRICTION = 3
MOST_MOMENTUM = 0.93
LEAST_SEEN = 0.005  # keeps the step finite where the frame sees next to none of a voxel's light
LEAST_ROOT = 1e-5  # a root of zero could never grow again
DIMMEST_START = 0.01  # of the mean light
REWEIGHT_EVERY = 5


class Solver:
    def __init__(self, problem: Problem, plan: Plan, ground: Tensor) -> None:
        self.problem, self.plan, self.ground = problem, plan, ground
        camera = problem.camera()
        self.pedestal = (ground.mean() - camera.offset).clamp_(min=0).add_(camera.pedestal)
        self.blur = blur = SlabBlur(problem.blur)

        light = problem.blur.extended(problem.observed - ground)[blur.planes]
        least = light[blur.window].mean().mul_(DIMMEST_START).clamp_(min=LEAST_ROOT**2)
        self.u = u = torch.maximum(light, least).sqrt_()
        del light
        self.inverse_seen = blur.spread_(problem.weights()[blur.planes].clone())
        self.inverse_seen.add_(LEAST_SEEN).reciprocal_()
        self.v, self.work = torch.zeros_like(u), torch.empty_like(u)
        self.curvature = Curvature(u, plan.axis_weights, plan.knee)
        self.half_least_root = u.new_full((), LEAST_ROOT / 2)
        self.unexplained = u.new_zeros(())

    def step(self, number: int) -> None:
        u, v, plan, scratch = self.u, self.v, self.plan, self.blur.scratch(self.blur.shape)
        if number % REWEIGHT_EVERY == 1:
            self.curvature.reweight(u, scratch)
        force = self._correction().mul_(u)  # 2 f
        # The penalty falls when the whole scene dims. That part of its pull would cost flux.
        brightening = _dot(u, force)
        self.curvature.add_gradient(force, u, -2 * plan.weight, scratch)
        force.addcmul_(u, (brightening - _dot(u, force)) / _dot(u, u))

        mu = min((number - 1) / (number - 1 + FRICTION), MOST_MOMENTUM)
        omega = 1 + (LONGEST_STEP - 1) * mu
        v.mul_(mu).add_(force, alpha=omega * plan.fine_step / 2)
        light = gathered(torch.mul(u, u, out=scratch), plan.halvings)
        gathered(force.mul_(u), plan.halvings).div_(light)
        scaling = interpolate_(force, plan.halvings)
        v.addcmul_(u, scaling, value=omega * (plan.coarse_step - plan.fine_step) / 2)

        halfway_down = torch.add(self.half_least_root, u, alpha=-0.5, out=scratch)
        u.add_(torch.maximum(v, halfway_down, out=v))

    def _correction(self) -> Tensor:
        """Return g."""
        problem = self.problem
        blurred = self.blur.observe_(torch.mul(self.u, self.u, out=self.work)).clamp_(min=0)
        left = self.blur.scratch(blurred.shape)
        torch.sub(problem.observed, blurred, out=left).sub_(self.ground)
        if problem.saturated is not None:
            left.masked_fill_(problem.explained_by_clipping(blurred + self.ground), 0)
        if problem.missing is not None:
            left.masked_fill_(problem.missing, 0)
        self.unexplained = _dot(left, left) / left.numel()
        torch.div(left, blurred.add_(self.pedestal), out=blurred)
        return self.blur.spread_(self.work).mul_(self.inverse_seen).clamp_(-1, 1)

    def estimate(self) -> Tensor:
        """The scene in the window, on a grid of zeros."""
        problem, u = self.problem, self.u[self.blur.window]
        scene = self.blur.scratch(problem.blur.grid).zero_()
        frame = torch.addcmul(self.ground, u, u, out=scene[problem.blur.window])
        frame.clamp_(problem.floor, problem.ceiling)
        return scene

    def loss(self) -> float:
        """The residual before the last step, in noise deviations."""
        return float(self.unexplained.sqrt()) / self.problem.statistics.noise


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a.view(-1).dot(b.view(-1))
