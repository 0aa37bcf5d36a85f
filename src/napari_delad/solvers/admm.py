"""The fast solver: ``min |M (H x - y)|^2 / 2 + prior(x)`` by reweighted ADMM.

As in Almeida and Figueiredo (2013), H x and each F x get a variable of their own, so that the mask
M of observed pixels costs nothing and an iteration takes two FFT pairs. With full
over-relaxation (Peaceman-Rachford) each split keeps one array w,
and its update is a reflection:

    w <- reflect(2 A x - w)        x <- argmin sum_A rho_A |A x - w_A|^2

The fast solver's work between its FFTs, a band of rows at a time, to stay in the cache.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from math import inf

import torch
from torch import Tensor

from napari_delad.model.differences import Differences, power
from napari_delad.model.operators import squared
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.descent import STEPS, Descent
from napari_delad.solvers.empty import on_occupied_parts
from napari_delad.solvers.prior import Prior
from napari_delad.solvers.problem import Iterate, Problem
from napari_delad.solvers.start import continued, seam_forces

PHASE, REFINING = "Fast solver", "Refinement"
SHORT_PSF, LONGEST_START = 11, 3  # pixels; times the solver's own iterations


def restore(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    return on_occupied_parts(partial(_iterates, recipe=recipe), problem, recipe.empty_ground)


def _iterates(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    steps, total = recipe.fast.refinement, recipe.fast.iterations
    if steps is None:
        steps = STEPS if recipe.method == "fast" and problem.observed.ndim == 2 else 0
    if steps and not recipe.sparsity:  # a long run wears faint, sparse objects away
        # A long PSF leaves a wide border unobserved, which the solver settles more cheaply.
        extra = max(max(problem.blur.psf.shape) - SHORT_PSF, 0) / 4
        total = round(total * min(1 + extra, LONGEST_START))
    solver, share = Solver(problem, recipe), 0.5 if steps else 1
    for done in range(1, total + 1):
        solver.step(done - 1)
        stop_here = {"iterations": done, "refinement": 0}
        yield Iterate(PHASE, share * done / total, solver.loss, solver.estimate, list, stop_here)
    if steps:
        start = solver.estimate()
        # Whoever still holds the last iterate would keep the solver's buffers beside the next.
        del solver
        yield Iterate(PHASE, share, None, lambda: start, stop_here=stop_here)
        descent = Descent(problem, recipe, start)
        for done in range(1, steps + 1):
            descent.step()
            progress, loss = (1 + done / steps) / 2, descent.loss
            yield Iterate(REFINING, progress, loss, descent.estimate, list, {"refinement": done})


class Solver:
    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        self.problem, blur = problem, problem.blur
        self.prior = prior = Prior(problem, recipe)
        scene, self.w_data = continued(problem)
        self.bands = Bands(problem, prior, scene)
        weights = (prior.wiener, prior.rho, prior.data_rho, self.bands.bound_rho)
        self.start_gain, self.gain = blur.kept.get("gains", weights, self._gains)

        self.data = blur.fft(self.w_data).mul_(blur.otf.conj())
        """H' w_data, in the Fourier domain."""
        start = blur.fft(seam_forces(scene, prior.wiener)).add_(self.data)
        self.spare = scene
        self._move_to(_scaled(start, self.start_gain))

    def _gains(self) -> tuple[Tensor, Tensor]:
        prior, blur, like = self.prior, self.problem.blur, self.w_data
        passed = squared(blur.otf)
        start = 2 / (passed + power(blur.grid, prior.wiener, like))
        rest = power(blur.grid, prior.rho, like) + self.bands.bound_rho
        return start, 2 / passed.mul_(prior.data_rho).add_(rest)

    def step(self, done: int) -> None:
        prior, blur = self.prior, self.problem.blur
        self._reflect_data(first=done == 0)
        self.data = blur.fft(self.w_data).mul_(blur.otf.conj())
        total = self.bands.step(self.x2, self.spare, done == 0, done % prior.reweight_every == 0)
        self._move_to(_scaled(blur.fft(total).add_(self.data, alpha=prior.data_rho), self.gain))

    def _reflect_data(self, first: bool) -> None:
        """Where nothing was observed, w is left as it was mirrored."""
        problem, blurred2 = self.problem, self.blurred2
        mirrored = self.w_data = blurred2.mul_(0.5) if first else blurred2.sub_(self.w_data)
        seen, share = mirrored[problem.blur.window], 2 / (1 + self.prior.data_rho)
        if problem.missing is None and problem.saturated is None:
            seen.lerp_(problem.observed, share)
            return
        unobserved = problem.missing
        if problem.saturated is not None:
            clipped = problem.explained_by_clipping(seen)
            unobserved = clipped if unobserved is None else clipped.logical_or_(unobserved)
        assert unobserved is not None
        seen.lerp_(torch.where(unobserved, seen, problem.observed), share)

    def _move_to(self, spectrum: Tensor) -> None:
        """Set 2 x."""
        self.spectrum, self.x2 = spectrum, self.problem.blur.ifft(spectrum)
        vars(self).pop("blurred2", None)

    @cached_property
    def blurred2(self) -> Tensor:
        """2 H x."""
        return self.problem.blur.ifft(self.spectrum.mul_(self.problem.blur.otf))

    def estimate(self) -> Tensor:
        return self.problem.bounded(self.x2 / 2)

    def loss(self) -> float:
        return self.problem.residual(self.blurred2[self.problem.blur.window], 0.5)


def _scaled(spectrum: Tensor, gain: Tensor) -> Tensor:
    return spectrum.mul_(gain)


HALO = 3  # rows on which a band's own depend
BAND_PIXELS = 400_000
FEWEST_ROWS = 48


class Bands:
    """The splits of the differences and the bounds.

    Each band keeps them for its halo too, so that bands share nothing but the scene.
    """

    def __init__(self, problem: Problem, prior: Prior, x2: Tensor) -> None:
        self._problem, self._prior, depth = problem, prior, len(x2)
        bounded = prior.sparse > 0 or problem.floor > -inf or problem.ceiling < inf
        self.bound_rho = prior.bound_rho * bounded
        count = min(x2.numel() // BAND_PIXELS, depth // FEWEST_ROWS) if x2.is_cpu else 1
        self._rows, self._halo = (-(-depth // count), HALO) if count > 1 else (depth, 0)
        self._starts = [min(at, depth - self._rows) for at in range(0, depth, self._rows)]
        shape = (self._rows + 2 * self._halo, *x2.shape[1:])

        self._total, self._ground = x2.new_empty(shape), x2.new_full((), problem.ground)
        self._differences = differences = Differences(self._total)
        stacks = (len(self._starts), *differences.values.shape)
        self._w, self._reflection = x2.new_empty(stacks), x2.new_empty(stacks)
        self._w_bound = x2.new_empty(len(self._starts) * bounded, *shape)
        self._kept_height = x2.new_empty(len(self._starts) * (prior.sparse > 0), *shape)
        self._seams = []
        for number, start in enumerate(self._starts):
            rows = [(start - self._halo + row) % depth for row in range(shape[0])]
            self._seams.append(differences.seams(self._reflection[number], rows, depth))

    def step(self, x2: Tensor, out: Tensor, first: bool, reweight: bool) -> Tensor:
        """Update every w for the scene ``x2 / 2``, and return the sum of ``rho A' w``."""
        if not self._halo:
            return self._step(0, x2, first, reweight)
        for number, start in enumerate(self._starts):
            top, bottom = start - HALO, start + self._rows + HALO
            band = x2[max(top, 0) : bottom]
            if top < 0 or bottom > len(x2):
                band = torch.cat(
                    [x2[len(x2) + min(top, 0) :], band, x2[: max(bottom - len(x2), 0)]]
                )
            out[start : start + self._rows] = self._step(number, band, first, reweight)[HALO:-HALO]
        return out

    def _step(self, number: int, x2: Tensor, first: bool, reweight: bool) -> Tensor:
        problem, prior, total, differences = (
            self._problem,
            self._prior,
            self._total,
            self._differences,
        )
        if self.bound_rho:
            mirrored = _mirror(x2, self._w_bound[number], first)
            nearest = mirrored
            if prior.sparse:
                kept = self._kept_height[number]
                if reweight:
                    weights = prior.sparse_weights(
                        torch.add(-self._ground, x2, alpha=0.5, out=total)
                    )
                    torch.reciprocal(weights.div_(self.bound_rho).add_(1), out=kept)
                nearest = torch.lerp(self._ground, mirrored, kept, out=total)
            mirrored.lerp_(torch.clamp(nearest, problem.floor, problem.ceiling, out=total), 2)
            torch.mul(mirrored, self.bound_rho, out=total)
        else:
            total.zero_()

        w, reflection = _mirror(differences(x2), self._w[number], first), self._reflection[number]
        if reweight:
            prior.reflect(differences.values, reflection)
            for seam in self._seams[number]:
                seam.fill_(1)  # no weight, so that the two ends of the grid are free of each other
        differences.add_adjoint(total, w.mul_(reflection), prior.rho)
        return total


def _mirror(doubled: Tensor, w: Tensor, first: bool) -> Tensor:
    """Set w to ``2 A x - w``, where w is A x at first."""
    return torch.mul(doubled, 0.5, out=w) if first else torch.sub(doubled, w, out=w)
