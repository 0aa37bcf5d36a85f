"""Accelerated, regularised Richardson-Lucy, for photon-limited data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import exp, sqrt
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from napari_delad.image import Box, box_shape, whole_box
from napari_delad.model.data_terms import Poisson
from napari_delad.model.differences import power
from napari_delad.model.noise import USUAL_SLOPE, Camera, photon_limited
from napari_delad.model.operators import Slabs, dot
from napari_delad.model.priors import Curvature, Prior
from napari_delad.psf.measure import Core
from napari_delad.solvers.postprocess import clip_to_bounds, restore_photons
from napari_delad.solvers.problem import Iterate, Problem, fitted

PHASE = "Richardson-Lucy"
# The rules are power laws in these ratios, each held within the range that it was fitted on.
USUAL_PHOTONS, MOST_PHOTONS = 300, 1e5
# A stack's PSF is never right to better than about 2%, which is the noise of so many photons. A
# brighter stack is weighted as if it had no more, or the PSF's error would be fitted as detail.
TRUSTED_PHOTONS = 2500
USUAL_NORM, USUAL_WIDTH, WIDEST, STEEPEST_SLOPE = 0.03, 3, 8, 2.5
LARGEST_MISFIT = 5  # noise deviations; a regular pattern in the scene can pass for far more
FEWEST_ITERATIONS, MOST_ITERATIONS = 30, 120
WIDEFIELD_HAZE = 0.85  # a PSF with more of its light out of focus is a widefield one
AXIAL_STRETCH = 2.3  # about how much longer than wide a PSF's core is in the specimen
LONGEST_FINE_STEP = 30
LEAST_SEEN = 0.005  # keeps the step finite where the frame sees next to none of a voxel's light
LEAST_ROOT = 1e-5  # a root of zero could never grow again
DIMMEST_START = 0.002  # of the mean light
POOL_SIDE = 3  # so that noise and dead pixels do not count as dark parts
TILT_GAIN = 2


@dataclass(frozen=True)
class Parameters:
    """``a_by_b`` is the exponent with which a grows with b.

    training/richardson_lucy.py starts from these defaults, and fitted.json overrides them.
    """

    pull: float = 0.285
    """The prior's greatest slope, its weight times its knee, in units of a photon's root."""
    pull_by_photons: float = -0.38
    pull_by_sharpness: float = -0.26
    pull_by_slope: float = 1.42
    pull_by_width: float = 0.87
    pull_by_elongation: float = -1.08
    knee: float = 0.04
    largest_weight: float = 8
    iterations: float = 38
    iterations_by_norm: float = -0.08
    iterations_by_photons: float = 0.17
    iterations_saved: float = 0.15
    """The share that a widefield stack saves, as its start leaves the haze out."""
    start_damping: float = 3
    """Of the Wiener filter that gives the start, over the PSF's root sum of squares."""
    start_share: float = 0.1
    """Of the observed light, which the start keeps where that filter rings."""
    haze_frequency: float = 0.26
    """In radians over the width of the PSF's core. Under it, the start leaves the haze out."""
    longest_step: float = 3.3
    friction: float = 3
    most_momentum: float = 0.93
    brake: float = 0.2
    """In widefield, bright points overshoot and swing for long, out of step in a tile and in the
    whole stack. So for the first `braked_steps`, a voxel that moves against its force keeps only
    ``(1 - brake) / (1 + brake)`` of its momentum."""
    braked_steps: int = 36
    reweight_every: int = 5
    smooth_steps: int = 7
    """Clipped pixels get no brighter than the dimmest of this many iterates makes them."""
    inside_cost: float = 4e-4
    """Even haze could come from inside a stack or from beyond it, and fitting the noise draws it
    in. This cost on the light inside holds it back during the first `costed_steps`."""
    costed_steps: int = 60


PARAMETERS = Parameters(**fitted("richardson_lucy"))


class RichardsonLucy:
    """Minimise ``f(H u^2) / 4 + sum R(u)`` for a Poisson f, by descent with a heavy ball.

        g = H'(M (y - d - H u^2) / (H u^2 + p)) / H'M
        F = u g / 2 - sum grad R(u)
        v <- mu v + omega (fine (F - C F) + coarse C F)
        u <- u + v

    With no momentum or prior and steps of 1, this is the classic ``x <- x (1 + g)`` for x = u^2, to
    first order. No eigenvalue of its Hessian exceeds 1, so it is stable to ``omega = 2 (1 + mu)``.
    Only changes that scale whole neighbourhoods of u come near that bound. C picks those out, and
    the rest take the longer step `fine`, which depends on the PSF's `core`. The start leaves out
    the share `haze` of a stack's coarse light.
    """

    def __init__(
        self,
        blur: Slabs,
        data: Poisson,
        priors: Sequence[Prior],
        core: Core,
        parameters: Parameters = PARAMETERS,
        haze: float = 0,
    ) -> None:
        self.blur, self.data, self.priors, self.parameters = blur, data, priors, parameters
        self.u = u = self._start(core, haze).sqrt_()
        self._inverse_seen = self._seen().add_(LEAST_SEEN).reciprocal_()
        self._v, self._force = torch.zeros_like(u), torch.empty_like(u)
        self._scratch, self._least_root = blur.scratch(blur.shape), u.new_full((), LEAST_ROOT)
        self._unit, self._done = 1.0, 0  # v is kept in a unit in which 2 F adds to it as it is
        self._braked_steps = parameters.braked_steps if haze > WIDEFIELD_HAZE else 0
        halvings = [axis for axis, times in enumerate(core.halvings) for _ in range(times)]
        self._light, self._scaling = Coarse(self._scratch, halvings), Coarse(self._force, halvings)

        # Each step is the inverse of the largest curvature that its kind of change can meet. The
        # stiffest changes of the data and the priors are the same only as far as the PSF is sharp.
        by_priors = sum(float(torch.as_tensor(prior.curvature(u)).max()) for prior in priors)
        by_data = max(core.contrast / (2 - core.contrast), 1 / LONGEST_FINE_STEP)
        self._fine = 1 / (max(by_data, by_priors) + core.contrast * min(by_data, by_priors))
        self._coarse = 1 / (1 + by_priors / 4)

    def step(self) -> None:
        u, v, force, scratch = self.u, self._v, self._force, self._scratch
        done, parameters = self._done, self.parameters
        if done % parameters.reweight_every == 0:
            for prior in self.priors:
                prior.reweight(u)
        brightening = self._data_force()
        if u.ndim == 3 and done < parameters.costed_steps:
            inside = u[self.blur.window[0]]
            force[self.blur.window[0]].sub_(inside, alpha=parameters.inside_cost)
            brightening -= parameters.inside_cost * dot(inside, inside)
        for prior in self.priors:
            prior.add_gradient(force, u, -2)  # which leaves 2 F

        mu = min(done / (done + parameters.friction), parameters.most_momentum)
        omega = 1 + (parameters.longest_step - 1) * mu
        unit, share = omega * self._fine / 2, self._coarse / self._fine
        if done < self._braked_steps:
            v.addcmul_(v, torch.mul(v, force, out=scratch).sign_(), value=parameters.brake)
            mu /= 1 + parameters.brake
        torch.add(force, v, alpha=mu * self._unit / unit, out=v)
        # C F = u interpolated(gathered(u F) / gathered(u^2))
        torch.mul(u, u, out=scratch)
        force.mul_(u)
        light, coarse = self._light.gathered(), self._scaling.gathered()
        # A prior falls when the whole scene dims. That part of its pull would cost flux.
        dimming = (coarse.sum() - brightening) / light.sum()
        coarse.div_(light).mul_(share - 1).sub_(dimming, alpha=share)
        v.addcmul_(u, self._scaling.interpolated())

        halfway_down = torch.add(self._least_root / (2 * unit), u, alpha=-0.5 / unit, out=scratch)
        u.add_(torch.maximum(v, halfway_down, out=v), alpha=unit)
        self._unit, self._done = unit, done + 1

    def _data_force(self) -> Tensor:
        """Set the force to u g, and return the sum of u^2 g."""
        blur, u, (planes, *sideways) = self.blur, self.u, self.blur.window
        for slab in blur.slabs:
            blur.put(slab, u[slab].square())
        blur.forward()
        self.data.sums.zero_()
        smooth = 0 < self._done < self.parameters.smooth_steps
        for slab in blur.seen_slabs:
            b, rows = blur.get(slab), slice(slab.start - planes.start, slab.stop - planes.start)
            self.data.relative_residual(b[(slice(None), *sideways)], rows, smooth)
            for axis, seen in enumerate(sideways, 1):
                b.movedim(axis, 0)[: seen.start], b.movedim(axis, 0)[seen.stop :] = 0, 0
            blur.put(slab, b)
        blur.adjoint()
        brightening = u.new_zeros(())
        for slab in blur.slabs:
            g = blur.get(slab).mul_(self._inverse_seen[slab]).clamp_(-1, 1)
            brightening += dot(u[slab], torch.mul(g, u[slab], out=self._force[slab]))
        return brightening

    def _start(self, core: Core, haze: float) -> Tensor:
        """A mild Wiener estimate without the haze.

        No filter can tell from which depth a widefield stack's coarse light comes. Left out of the
        start, it grows back on the structures, and need not first be cleared from between them.
        """
        blur, grid = self.blur, self.blur.operator
        light = grid.extended(self.data.observation.y - self.data.dark_level)
        least = light[grid.window].mean().mul_(DIMMEST_START).clamp_(min=LEAST_ROOT**2)
        frequency = self.parameters.haze_frequency / core.widths[-1]
        k2 = power(blur.shape[1:], [1] * (light.ndim - 1), light)
        lateral = k2.div_(-(frequency**2)).exp_().mul_(-haze).add_(1)
        blur.wiener(light, (self.parameters.start_damping * core.norm) ** 2, lateral)
        start = light[blur.planes].mul(self.parameters.start_share).clamp_(min=least)
        for slab in blur.slabs:
            start[slab].clamp_(min=blur.get(slab))
        return start

    def _seen(self) -> Tensor:
        """H'M, the share of each pixel's light that the frame sees."""
        blur, seen = self.blur, self.data.measured(self.blur.operator)[self.blur.planes].clone()
        for slab in blur.seen_slabs:
            blur.put(slab, seen[slab])
        blur.adjoint()
        for slab in blur.slabs:
            seen[slab] = blur.get(slab)
        return seen


class Coarse:
    """The grid that is left of `x` once each axis in `halvings` has been halved in turn.

    `interpolated` is linear and `gathered` is its adjoint. Both work in place, on views of `x`.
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


def restore(
    problem: Problem,
    iterations: int | None = None,
    noise_is_given: bool = False,
    parameters: Parameters = PARAMETERS,
) -> Iterator[Iterate]:
    """Yield iterates for as long as asked; the planned end is the first with a progress of 1."""
    camera, blur, dark_level = problem.camera, Slabs(problem.blur), problem.dark_level
    variance = problem.variance
    if photon_limited(camera) and not noise_is_given:
        misfit = min(problem.statistics.misfit, LARGEST_MISFIT * camera.noise)
        variance = camera.noise**2 + misfit**2
    photon = variance / (camera.light + camera.pedestal)  # the light that one photon stands for
    if problem.observed.ndim == 3 and not noise_is_given:
        photon = max(photon, camera.peak / TRUSTED_PHOTONS)
    photons = min(camera.peak / photon, MOST_PHOTONS) / USUAL_PHOTONS
    haze = _haze(problem.blur.psf, camera.core)
    if iterations is None:
        wanted = parameters.iterations * photons**parameters.iterations_by_photons
        wanted *= (camera.core.norm / USUAL_NORM) ** parameters.iterations_by_norm
        wanted = min(max(wanted, FEWEST_ITERATIONS), MOST_ITERATIONS)
        iterations = round(wanted * (1 - parameters.iterations_saved * (haze > WIDEFIELD_HAZE)))

    pedestal = (dark_level.mean() - camera.offset).clamp_(min=0).add_(camera.pedestal)
    data = Poisson(problem.observation, dark_level, pedestal)
    priors = [_curvature(problem, parameters, photon, photons, blur.scratch(blur.shape))]
    solver = RichardsonLucy(blur, data, priors, camera.core, parameters, haze)

    def estimate() -> Tensor:
        scene, u = blur.scratch(problem.blur.grid).zero_(), solver.u[blur.window]
        light = restore_photons(torch.mul(u, u, out=scene[problem.blur.window]), *data.sums[1:])
        clip_to_bounds(problem, light.add_(dark_level))
        return scene

    def loss() -> float:
        """The residual before the last step, in deviations of the noise."""
        return sqrt(float(data.sums[0]) / problem.observed.numel()) / problem.statistics.noise

    for done in count(1):
        solver.step()
        yield Iterate(
            PHASE, min(done / iterations, 1), loss, estimate, list, {"rl_iterations": done}
        )


def _haze(psf: Tensor, core: Core) -> float:
    """The share of a volume's PSF that lies beyond its core's depth: nearly 1 in widefield."""
    if psf.ndim == 2:
        return 0
    by_plane = psf.sum((1, 2))
    return max(1 - core.widths[0] * float(by_plane.max() / by_plane.sum()), 0)


def _curvature(
    problem: Problem, c: Parameters, photon: float, photons: float, scratch: Tensor
) -> Curvature:
    """The prior: stronger with fewer photons, a smoother scene and a PSF that is wider."""
    peak, widths, detail = (
        problem.camera.peak,
        problem.camera.core.widths,
        problem.statistics.detail,
    )
    pull = c.pull * sqrt(photon) * photons**c.pull_by_photons
    pull *= max(detail / peak, 0.1) ** c.pull_by_sharpness
    pull *= exp(c.pull_by_slope * (min(problem.statistics.slope, STEEPEST_SLOPE) - USUAL_SLOPE))
    pull *= (min(widths[-1], WIDEST) / USUAL_WIDTH) ** c.pull_by_width
    pull *= min(max(widths[0] / widths[-1], 0.5), 2) ** c.pull_by_elongation
    knee = max(c.knee * detail / sqrt(detail + peak), pull / c.largest_weight)
    # The axes are weighed as if voxels were cubes. The PSF tells their shape if nothing else does.
    axes = [min((widths[0] / widths[-1] / AXIAL_STRETCH) ** 2, 1), 1, 1][-len(widths) :]
    return Curvature(problem.regularisation.strength * pull / knee, knee, axes, scratch)


class Ramp(NamedTuple):
    """A linear function on a frame."""

    level: float
    """At the frame's first pixel."""
    slopes: tuple[float, ...] = ()

    def on(self, box: Box, device: torch.device) -> Tensor:
        if not self.slopes:
            return torch.full((), self.level, device=device)
        ramp = torch.full(box_shape(box), self.level, device=device)
        for axis, (part, slope) in enumerate(zip(box, self.slopes, strict=True)):
            ramp.movedim(axis, -1).add_(slope * torch.arange(part.start, part.stop, device=device))
        return ramp


def dark_level_under(samples: Sequence[Tensor], shape: tuple[int, ...], camera: Camera) -> Ramp:
    """The camera's offset, lowered for a frame with darker parts, which it would erase.

    `samples` are the frame itself, or parts of one that is too large to hold.

    Light that is mostly a linear gradient gets that as its dark level: a blur leaves a gradient as
    it is, yet it may need a negative scene beyond the frame.
    """
    darkest = min(map(_darkest, samples))
    if (frame := samples[0]).shape == shape:
        mean, tilt = float(frame.mean()), _tilt(frame)
        lowest = _darkest(tilt.on(whole_box(shape), frame.device).neg_().add_(frame))
        if TILT_GAIN * (mean - lowest) < mean - darkest:
            return tilt._replace(level=tilt.level + lowest - camera.noise)
    dark_noise = max(camera.noise**2 - camera.gain * camera.light, 0) ** 0.5
    return Ramp(camera.offset + 2 * min(darkest - (camera.offset - 2 * dark_noise), 0))


def _darkest(frame: Tensor) -> float:
    height, width = (min(n, POOL_SIDE) for n in frame.shape[-2:])
    return float(avg_pool2d(frame[None], (height, width), (height, width)).min())


def _tilt(frame: Tensor) -> Ramp:
    """The linear function with a mean of zero that fits `frame` best."""
    level, slopes = 0.0, []
    for axis, n in enumerate(frame.shape):
        position = torch.arange(n, device=frame.device) - (n - 1) / 2
        profile = frame.mean([other for other in range(frame.ndim) if other != axis])
        slopes.append(float(profile.dot(position) / position.dot(position)) if n > 1 else 0.0)
        level -= slopes[-1] * (n - 1) / 2
    return Ramp(level, tuple(slopes))
