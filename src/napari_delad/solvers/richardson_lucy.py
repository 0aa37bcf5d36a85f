"""Choose the penalty, the step and the iteration count from what a channel's frames share.

The exponents were fitted once, to the best settings for simulated stacks and frames with random
optics, object sizes and photon counts.

Linear interpolation from a coarser periodic grid, and its adjoint.

The penalty on the Laplacian of the scene's square root.

Richardson-Lucy as gradient descent on the scene's square root, with a heavy ball.

With the scene ``u^2 + b``, the pedestal p and the mask M of observed pixels:

    g = H'(M (y - b - H u^2) / (H u^2 + p)) / H'M
    f = u g / 2 - lambda L w L u
    v <- mu v + omega (fine (f - C f) + coarse C f)        u <- u + v

With no momentum or penalty and steps of 1, this is the classic ``x <- x (1 + g)`` to first order.
Its Hessian has no eigenvalue above 1, so a heavy ball is stable up to ``omega = 2 (1 + mu)``. Only
changes that scale whole neighbourhoods of u come near that bound. C picks those out, and the rest
can take a longer step.

Accelerated, regularised Richardson-Lucy for photon-limited data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import exp, sqrt

import torch
from torch import Tensor

from napari_delad.model.noise import USUAL_SLOPE, Camera, SpectrumStatistics, photon_limited
from napari_delad.model.operators import SlabBlur
from napari_delad.psf.measure import Core
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.problem import Iterate, Problem

USUAL_PHOTONS, MOST_PHOTONS = 300, 1e5
USUAL_NORM, USUAL_WIDTH, WIDEST = 0.03, 3, 8
STEEPEST_SLOPE = 2.5
LARGEST_MISFIT = 5  # noise deviations; a regular pattern in the scene can pass for far more
LARGEST_WEIGHT = 8
LONGEST_FINE_STEP = 30
FEWEST_ITERATIONS, MOST_ITERATIONS = 30, 120
AXIAL_STRETCH = 2.3  # about how much longer than wide a PSF's core is in the specimen


@dataclass(frozen=True)
class Plan:
    weight: float
    """The penalty's weight where the scene is calm."""
    knee: float
    """The curvature of the scene's square root at which that weight has halved."""
    axis_weights: tuple[float, ...]
    halvings: tuple[int, ...]
    """The axes to halve, in turn, to reach the grid that parts coarse changes from fine ones."""
    fine_step: float
    coarse_step: float
    iterations: int


def make_plan(problem: Problem, recipe: Recipe) -> Plan:
    camera, statistics = problem.camera(), problem.statistics
    core = camera.core
    variance = statistics.noise**2 + statistics.misfit**2
    if photon_limited(camera) and recipe.noise is None:
        variance = camera.noise**2 + min(statistics.misfit, LARGEST_MISFIT * camera.noise) ** 2
    photon = variance / (camera.light + camera.pedestal)
    photons = min(camera.peak / photon, MOST_PHOTONS) / USUAL_PHOTONS

    pull = sqrt(photon) * _pull(camera, statistics, photons)
    usual_knee = 0.04 * statistics.detail / sqrt(statistics.detail + camera.peak)
    knee = max(usual_knee, pull / LARGEST_WEIGHT)
    weight = recipe.strength * pull / knee

    fine_step = _fine_step(core, weight)
    iterations = 38 * (core.norm / USUAL_NORM) ** -0.08 * photons**0.17
    iterations = min(max(iterations, FEWEST_ITERATIONS), MOST_ITERATIONS)
    return Plan(
        weight=weight,
        knee=knee,
        axis_weights=_axis_weights(core),
        halvings=tuple(axis for axis, count in enumerate(core.halvings) for _ in range(count)),
        fine_step=fine_step,
        coarse_step=1 / (1 + weight / 4),
        iterations=recipe.rl.rl_iterations or round(iterations),
    )


def _pull(camera: Camera, statistics: SpectrumStatistics, photons: float) -> float:
    """The penalty's greatest slope, its weight times its knee, where a photon counts as 1."""
    widths = camera.core.widths
    width = min(widths[-1], WIDEST) / USUAL_WIDTH
    elongation = min(max(widths[0] / widths[-1], 0.5), 2)
    smoothness = min(statistics.slope, STEEPEST_SLOPE) - USUAL_SLOPE
    sharpness = max(statistics.detail / camera.peak, 0.1)
    scene: float = photons**-0.38 * sharpness**-0.26 * exp(1.42 * smoothness)
    optics: float = width**0.87 * elongation**-1.08
    return 0.285 * scene * optics


def _fine_step(core: Core, weight: float) -> float:
    """The inverse of the largest curvature that the data and the penalty give a fine change.

    Their stiffest changes are the same ones only as far as the PSF is sharp.
    """
    data = max(core.contrast / (2 - core.contrast), 1 / LONGEST_FINE_STEP)
    return 1 / (max(data, weight) + core.contrast * min(data, weight))


def _axis_weights(core: Core) -> tuple[float, ...]:
    """Weigh the axes as if voxels were cubes. The PSF tells their shape when nothing else does."""
    if len(core.widths) == 2:
        return 1, 1
    return min((core.widths[0] / core.widths[2] / AXIAL_STRETCH) ** 2, 1), 1, 1


class Coarse:
    """The grid that is left of `x` once each axis in `halvings` has been halved in turn.

    It is a view of `x`, and all work is done in place.
    """

    def __init__(self, x: Tensor, halvings: Sequence[int]) -> None:
        self._fine = x
        self._between: list[tuple[Tensor, Tensor, Tensor]] = []
        """Odd rows, with the even rows before and after them."""
        for axis in halvings:
            rows = x.movedim(axis, 0)
            even, odd = rows[::2], rows[1::2]
            self._between.append((odd[: len(even) - 1], even[:-1], even[1:]))
            if len(even) == len(odd):
                self._between.append((odd[-1], even[-1], even[0]))
            x = even.movedim(0, axis)
        self._coarse = x

    def gathered(self) -> Tensor:
        """Share every odd row between its neighbours, and return the coarse grid."""
        for odd, before, after in self._between:
            before.add_(odd, alpha=0.5)
            after.add_(odd, alpha=0.5)
        return self._coarse

    def interpolated(self) -> Tensor:
        """Fill `x` from the coarse grid, and return it."""
        for odd, before, after in reversed(self._between):
            torch.lerp(before, after, 0.5, out=odd)
        return self._fine


class Curvature:
    """``sum rho(|L u|)``, where rho is quadratic below `knee` and grows more slowly above it.

    It is minimised through the quadratic ``sum w (L u)^2 / 2`` that touches it at a recent u. L is
    scaled so that its largest eigenvalue is 1, and w lies in 0..1.
    """

    def __init__(
        self, u: Tensor, total: Tensor, scratch: Tensor, axis_weights: Sequence[float], knee: float
    ) -> None:
        """The arrays are fixed, since making their views takes as long as a small frame's sums."""
        self._u, self._total, self._scratch, self._knee = u, total, scratch, knee
        self._weights = torch.empty_like(u)
        sides = [-weight / (4 * sum(axis_weights)) for weight in axis_weights]
        self._bend, self._unbend = (
            [(*pair, side) for axis, side in enumerate(sides) for pair in _neighbours(out, x, axis)]
            for out, x in ((scratch, u), (total, scratch))
        )

    def add_gradient(self, factor: float) -> None:
        """Add `factor` times ``L w L u`` to the total."""
        self._total.add_(self._laplacian().mul_(self._weights), alpha=factor / 2)
        for target, source, side in self._unbend:
            target.add_(source, alpha=factor * side)

    def reweight(self) -> None:
        # Pooled over neighbours, or the zero crossings on every object's flank would count as calm.
        energy, spare = self._laplacian().square_(), self._weights
        for axis in range(energy.ndim):
            for target, source in _neighbours(spare.copy_(energy), energy, axis):
                target.add_(source)
            energy, spare = spare, energy
        size = torch.sqrt(energy, out=self._weights)
        size.div_(3 ** (size.ndim / 2) * self._knee).add_(1).reciprocal_()

    def _laplacian(self) -> Tensor:
        torch.mul(self._u, 0.5, out=self._scratch)
        for target, source, side in self._bend:
            target.add_(source, alpha=side)
        return self._scratch


def _neighbours(out: Tensor, x: Tensor, axis: int) -> list[tuple[Tensor, Tensor]]:
    """The views that pair `out` with both neighbours in `x`, along an axis of the periodic grid."""
    to, of = out.movedim(axis, 0), x.movedim(axis, 0)
    return [(to[1:], of[:-1]), (to[:-1], of[1:]), (to[0], of[-1]), (to[-1], of[0])]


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


PHASE = "Richardson-Lucy"


def restore(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    plan = make_plan(problem, recipe)
    solver = Solver(problem, plan, problem.dark_level())
    for done in count(1):
        solver.step(done)
        progress, stop_here = min(done / plan.iterations, 1), {"rl_iterations": done}
        yield Iterate(PHASE, progress, solver.loss, solver.estimate, stop_here=stop_here)
