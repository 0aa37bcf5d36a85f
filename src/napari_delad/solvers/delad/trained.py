"""Give a problem to the trained network that suits it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf, sqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from napari_delad.model.differences import power
from napari_delad.model.operators import Convolution, squared
from napari_delad.psf.measure import is_halo
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.delad.network import (
    OUTLINE_STEP,
    Inputs,
    edof_conditions,
    edof_noise_power,
    general_conditions,
    trained_network,
)
from napari_delad.solvers.problem import Problem
from napari_delad.solvers.start import continued, smooth_part

FIRST_FILL_STEPS, LATER_FILL_STEPS = 9, 2
FILL_RATE, FILL_MOMENTUM = 1.3, 0.5


def suits_edof_network(problem: Problem, recipe: Recipe) -> bool:
    """Whether these are shadows on an evenly lit ground, seen through a focus sweep."""
    lit = problem.ground < problem.ceiling < inf and recipe.empty_ground
    return lit and is_halo(problem.blur.psf.cpu().numpy())


def general_stages(problem: Problem, recipe: Recipe) -> Iterator[Tensor]:
    blur, like, scale = problem.blur, problem.observed, sqrt(recipe.strength)
    noise, misfit = problem.statistics.noise * scale, problem.statistics.misfit * scale
    statistics, variance = (
        replace(problem.statistics, noise=noise, misfit=misfit),
        noise**2 + misfit**2,
    )
    scene, data = continued(problem)
    level = F.avg_pool2d(data.view(-1, 1, *blur.grid[-2:]), 2)
    level = F.avg_pool2d(level, 3, 1, 1, count_include_pad=False)
    relative = problem.camera().relative_variance(level).clamp_(min=0.05)
    closeness = [1 / max(problem.z_ratio, 0.5), 1, 1][-like.ndim :]
    inputs = Inputs(
        start=smooth_part(scene)[None],
        step=_MaskedStep(problem, data),
        passed=squared(blur.otf),
        k2=power(blur.grid, closeness, like),
        noise_power=like.new_full((), variance / statistics.detail**2),
        detail=like.new_full((), statistics.detail),
        guide=relative.mul_(noise**2)
        .add_(misfit**2)
        .div_(variance)
        .sqrt_()
        .view(*blur.grid[:-2], *level.shape[2:]),
        conditions=like.new_tensor([general_conditions(statistics, problem.camera().core.norm)]),
    )
    del scene, data
    return (x[0] for x in trained_network("general", like.device)(inputs))


def edof_stages(problem: Problem, recipe: Recipe) -> Iterator[Tensor]:
    light = problem.ceiling - problem.ground
    bands = [sqrt(recipe.strength) * band / light for band in problem.statistics.bands]
    stages = absorption_stages((problem.observed - problem.ground).div_(light), problem.blur, bands)
    return (x.mul_(light).add_(problem.ground) for x in stages)


def absorption_stages(
    absorbed: Tensor, blur: Convolution, bands: Sequence[float]
) -> Iterator[Tensor]:
    """Restore the share of the light that is `absorbed`, taking it to be mirrored at the edges."""
    y = blur.mirrored(absorbed)
    like = y.new_empty(())

    def spectra() -> tuple[Tensor, ...]:
        k2, conditions = (
            power(blur.grid, (1, 1), like),
            edof_conditions(bands, blur.psf.cpu().numpy()),
        )
        return squared(blur.otf), k2, edof_noise_power(bands, k2), like.new_tensor([conditions])

    passed, k2, noise_power, conditions = blur.kept.get("EDOF spectra", bands, spectra)
    data = blur.fft(y).mul_(blur.otf.conj())

    def step(x: Tensor, damping: Tensor) -> Tensor:
        pull = torch.addcmul(data, blur.fft(x), passed, value=-1)
        torch.view_as_real(pull).div_(damping.add_(passed)[..., None])
        return blur.ifft(pull)

    guide, detail = F.avg_pool2d(y[None], 2), like.new_full((), OUTLINE_STEP)
    inputs = Inputs(y.zero_()[None], step, passed, k2, noise_power, detail, guide, conditions)
    stages = trained_network("edof", like.device)(inputs)
    return (x[0].clamp(0, 1) for x in stages)


class _MaskedStep:
    """The Landweber step when only part of the grid is observed.

    With ``S = H G``, the step ``G r`` minimises the damped misfit if the residual ``r`` on the
    unobserved pixels minimises ``r' (1 - S) r``. A few steps with momentum approach it. Unlike
    conjugate gradients, they act alike on a tile and on its whole frame.
    """

    def __init__(self, problem: Problem, data: Tensor) -> None:
        self._problem, self._unobserved = problem, problem.weights().neg_().add_(1)
        self._first_guess: Tensor | None = data

    def __call__(self, x: Tensor, damping: Tensor) -> Tensor:
        problem, blur, free = self._problem, self._problem.blur, self._unobserved
        blurred, guess, self._first_guess = blur.forward(x[0]), self._first_guess, None
        if problem.saturated is not None:
            free = free.clone()
            clipped = problem.explained_by_clipping(blurred[blur.window])
            free[blur.window].masked_fill_(clipped if guess is None else problem.saturated, 1)
        if guess is None:
            residual = blur.padded(problem.excess(blurred[blur.window]).neg_())
        else:
            residual = guess.sub_(blurred)
        inverse = squared(blur.otf).add_(damping[0]).reciprocal_()
        rejected = (damping[0] * inverse).to(blur.otf.dtype)

        velocity = torch.zeros_like(residual)
        for _ in range(LATER_FILL_STEPS if guess is None else FIRST_FILL_STEPS):
            slope = blur.filtered(residual, rejected)
            residual += velocity.mul_(FILL_MOMENTUM).addcmul_(slope, free, value=-FILL_RATE)
        return blur.filtered(residual, blur.otf.conj() * inverse)[None]
