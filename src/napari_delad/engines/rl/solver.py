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

from math import sqrt

import torch
from torch import Tensor

from napari_delad.engines.problem import Problem
from napari_delad.engines.rl.coarse import Coarse
from napari_delad.engines.rl.curvature import Curvature
from napari_delad.engines.rl.plan import Plan
from napari_delad.engines.rl.slabs import SlabBlur

LONGEST_STEP = 3.3
FRICTION = 3
MOST_MOMENTUM = 0.93
LEAST_SEEN = 0.005  # keeps the step finite where the frame sees next to none of a voxel's light
LEAST_ROOT = 1e-5  # a root of zero could never grow again
DIMMEST_START = 0.002  # of the mean light
START_DAMPING = 3  # times the transfer's root mean square
START_SHARE = 0.1  # of the observed light, which the start keeps where its filter rings
REWEIGHT_EVERY = 5
MOST_GAIN = 2
# Without data to hold them, clipped pixels grow spikes. They get no brighter than these first,
# smooth iterates make them.
SMOOTH_STEPS = 7
# Even haze could come from inside a stack or from beyond it, and fitting the noise draws it in.
# A slight cost on the light inside, while the haze is being placed, holds it back.
INSIDE_COST, COSTED_STEPS = 4e-4, 60


class Solver:
    def __init__(self, problem: Problem, plan: Plan, ground: Tensor) -> None:
        self.problem, self.plan, self.ground = problem, plan, ground.expand(problem.observed.shape)
        camera = problem.camera()
        self.pedestal = (ground.mean() - camera.offset).clamp_(min=0).add_(camera.pedestal)
        self.blur = SlabBlur(problem.blur)

        self.u = u = self._start().sqrt_()
        self.inverse_seen = self._seen().add_(LEAST_SEEN).reciprocal_()
        self.v, self.force = torch.zeros_like(u), torch.empty_like(u)
        self.unit = 1.0
        """What `v` is kept in, so that the force can be added to it as it is."""
        self.scratch = self.blur.scratch(self.blur.shape)
        self.curvature = Curvature(u, self.force, self.scratch, plan.axis_weights, plan.knee)
        self.light, self.scaling = (Coarse(x, plan.halvings) for x in (self.scratch, self.force))
        self.least_root = u.new_full((), LEAST_ROOT)
        self.unexplained, self.surplus, self.modelled = u.new_zeros(3)
        """Over the frame: the squared excess of the blurred scene, that excess, and its light."""
        self.number = 0
        self.brightest = None if problem.saturated is None else problem.observed.clone()
        """The most light that a clipped pixel may have had."""

    def _start(self) -> Tensor:
        """A mild Wiener estimate, which saves the iterations that would clear the coarsest haze."""
        problem, blur = self.problem, self.blur
        light = problem.blur.extended(problem.observed - self.ground)
        least = light[problem.blur.window].mean().mul_(DIMMEST_START).clamp_(min=LEAST_ROOT**2)
        blur.sharpen(light, (START_DAMPING * problem.camera().core.norm) ** 2)
        start = light[blur.planes].mul(START_SHARE).clamp_(min=least)
        for slab in blur.slabs:
            start[slab].clamp_(min=blur.get(slab))
        return start

    def _seen(self) -> Tensor:
        """Return H'M."""
        blur, seen = self.blur, self.problem.weights()[self.blur.planes].clone()
        for slab in blur.seen_slabs:
            blur.put(slab, seen[slab])
        blur.spread()
        for slab in blur.slabs:
            seen[slab] = blur.get(slab)
        return seen

    def step(self, number: int) -> None:
        u, v, force, scratch, plan = self.u, self.v, self.force, self.scratch, self.plan
        self.number = number
        if number % REWEIGHT_EVERY == 1:
            self.curvature.reweight()
        brightening = self._pull_towards_the_data()
        if u.ndim == 3 and number <= COSTED_STEPS:
            inside = u[self.blur.window[0]]
            force[self.blur.window[0]].sub_(inside, alpha=INSIDE_COST)
            brightening -= INSIDE_COST * _dot(inside, inside)
        self.curvature.add_gradient(-2 * plan.weight)

        mu = min((number - 1) / (number - 1 + FRICTION), MOST_MOMENTUM)
        unit = (1 + (LONGEST_STEP - 1) * mu) * plan.fine_step / 2
        torch.add(force, v, alpha=mu * self.unit / unit, out=v)
        torch.mul(u, u, out=scratch)
        force.mul_(u)
        light, coarse = self.light.gathered(), self.scaling.gathered()
        share = plan.coarse_step / plan.fine_step
        # The penalty falls when the whole scene dims. That part of its pull would cost flux.
        dimming = (coarse.sum() - brightening) / light.sum()
        coarse.div_(light).mul_(share - 1).sub_(dimming, alpha=share)
        v.addcmul_(u, self.scaling.interpolated())

        halfway_down = torch.add(self.least_root / (2 * unit), u, alpha=-0.5 / unit, out=scratch)
        u.add_(torch.maximum(v, halfway_down, out=v), alpha=unit)
        self.unit = unit

    def _pull_towards_the_data(self) -> Tensor:
        """Set `force` to u g, and return the sum of u^2 g."""
        blur, u = self.blur, self.u
        for slab in blur.slabs:
            blur.put(slab, u[slab].square())
        blur.observe()
        for total in (self.unexplained, self.surplus, self.modelled):
            total.zero_()
        for slab in blur.seen_slabs:
            blur.put(slab, self._relative_residual(blur.get(slab), slab))
        blur.spread()
        brightening = u.new_zeros(())
        for slab in blur.slabs:
            g = blur.get(slab).mul_(self.inverse_seen[slab]).clamp_(-1, 1)
            brightening += _dot(u[slab], torch.mul(g, u[slab], out=self.force[slab]))
        return brightening

    def _relative_residual(self, light: Tensor, slab: slice) -> Tensor:
        """Turn a slab of H u^2 into M (y - b - H u^2) / (H u^2 + p), in place."""
        first, sideways = self.blur.window[0].start, self.blur.window[1:]
        part = slice(slab.start - first, slab.stop - first)
        blurred = light[(slice(None), *sideways)].clamp_(min=0)
        model = blurred + self.ground[part]
        excess = self.problem.excess(model, part)
        if self.brightest is not None and self.problem.saturated is not None:
            if self.number <= SMOOTH_STEPS:
                torch.maximum(model, self.problem.observed[part], out=self.brightest[part])
            excess += (
                model.sub_(self.brightest[part]).clamp_(min=0).mul_(self.problem.saturated[part])
            )
        self.unexplained += _dot(excess, excess)
        self.surplus += excess.sum()
        self.modelled += blurred.sum()
        torch.div(excess, torch.sub(-self.pedestal, blurred, out=blurred), out=blurred)
        for axis, seen in enumerate(sideways, 1):
            rows = light.movedim(axis, 0)
            rows[: seen.start], rows[seen.stop :] = 0, 0
        return light

    def estimate(self) -> Tensor:
        """The scene in the window, on a grid of zeros."""
        problem, u = self.problem, self.u[self.blur.window]
        scene = self.blur.scratch(problem.blur.grid).zero_()
        # Single photons are sharper than any blurred scene, and the steps leave some of them out.
        gain = (1 - self.surplus / self.modelled).nan_to_num_(1).clamp_(1, MOST_GAIN)
        frame = torch.mul(u, u, out=scene[problem.blur.window]).mul_(gain).add_(self.ground)
        frame.clamp_(problem.floor, problem.ceiling)
        return scene

    def loss(self) -> float:
        """The residual before the last step, in noise deviations."""
        mean = float(self.unexplained) / self.problem.observed.numel()
        return sqrt(mean) / self.problem.statistics.noise


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a.view(-1).dot(b.view(-1))
