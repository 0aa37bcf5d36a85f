"""The fast solver: ``min |M (H x - y)|^2 / 2 + prior(x)`` by reweighted ADMM.

As in Almeida and Figueiredo (2013), H x and each F x get a variable of their own, so that the mask
M of observed pixels costs nothing and an iteration takes two FFT pairs. With full over-relaxation
(Peaceman-Rachford) each split keeps one array w, and its update is a reflection:

    w <- reflect(2 A x - w)        x <- argmin sum_A rho_A |A x - w_A|^2
"""

from collections.abc import Iterator
from math import inf, log

import torch
from torch import Tensor

from napari_delad.engines.differences import Differences
from napari_delad.engines.prior import Prior
from napari_delad.engines.problem import Iterate, Problem
from napari_delad.settings.recipe import Recipe

PHASE = "Fast solver"
DATA_RHO = 0.11
REWEIGHT_EVERY = 3
BOUND_RHO = 1.0
EDGE = 18  # pixels in which the slope at an edge is measured


def restore(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    solver, total = Solver(problem, recipe), recipe.fast.iterations
    for done in range(1, total + 1):
        solver.step(reweight=done % REWEIGHT_EVERY == 1)
        stop_here = {"iterations": done}
        yield Iterate(PHASE, done / total, solver.loss, solver.estimate, stop_here=stop_here)


def _continued(problem: Problem) -> tuple[Tensor, Tensor]:
    """A scene that carries each edge on to the end of the grid, and data to go with it.

    No edge then depends on the opposite one, so a tile starts as its whole frame would.
    """
    blur = problem.blur
    scene = blur.held(problem.observed)
    for axis, part in enumerate(blur.window):
        rows, frame = scene.movedim(axis, -1), problem.observed.movedim(axis, -1)
        steps = torch.arange(rows.shape[-1], device=scene.device)
        rows[..., : part.start] += _slope(frame[..., :EDGE]) * (steps[: part.start] - part.start)
        rows[..., part.stop :] += _slope(frame[..., -EDGE:]) * (steps[part.stop :] + 1 - part.stop)
    blurred = blur(scene)
    return scene, blurred.add_(blur.faded(problem.observed - blurred[blur.window]))


def _slope(edge: Tensor) -> Tensor:
    """The rise along the last axis as far as all of `edge` shares it, as it does on a ramp."""
    apart = max(edge.shape[-1] // 3, 1)
    rises = edge[..., apart:] - edge[..., :-apart]
    mean, power = rises.mean(), rises.square().mean()
    return (mean / apart * (mean**2 / power) ** 2).nan_to_num_()


class Solver:
    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        self.problem, blur = problem, problem.blur
        self.prior = prior = Prior(problem, recipe)
        scene, y = _continued(problem)
        self.differences = differences = Differences(y)
        self.rho = prior.typical
        self.log_ratio = differences.column(
            [log(rho / weight) for rho, weight in zip(self.rho, prior.lambdas, strict=True)]
        )
        bounded = prior.sparse > 0 or problem.floor > -inf or problem.ceiling < inf
        self.bound_rho = BOUND_RHO * prior.level * bounded

        share = problem.weights().mul_(2 / (1 + DATA_RHO))
        self.data_pull, self.data_reflection = share * y, 1 - share
        self.saturated = None
        if problem.saturated is not None:
            self.saturated = blur.padded(problem.saturated).view(-1).nonzero()[:, 0]

        power = torch.view_as_real(blur.otf).square().sum(-1)
        wiener = power + differences.power(prior.wiener)
        jumps = torch.zeros_like(scene)
        for axis in range(y.ndim):
            jump = (scene.select(axis, -1) - scene.select(axis, 0)) * prior.wiener[axis]
            jumps.select(axis, -1).add_(jump)
            jumps.select(axis, 0).sub_(jump)
        start = blur.forward(jumps).addcmul_(blur.forward(y), blur.otf.conj())
        self._move_to(start.mul_(2 / wiener))
        gain = 2 / (DATA_RHO * power + differences.power(self.rho) + self.bound_rho)
        self.data_gain, self.gain = blur.otf.conj() * (DATA_RHO * gain), gain.to(blur.otf.dtype)

        self.w_bound, self.w_data = self.x2 / 2, self.blurred2 / 2
        self.total = torch.empty_like(y)
        """The sum of rho A' w over the splits other than the data's."""
        self.w = differences(self.w_bound).clone()
        self.reflection = torch.empty_like(self.w)
        self.kept_height: Tensor | None = None

    def step(self, reweight: bool) -> None:
        x2, blurred2, w_data, total = self.x2, self.blurred2, self.w_data, self.total
        problem, differences = self.problem, self.differences

        mirrored = blurred2.sub_(w_data)
        torch.addcmul(self.data_pull, mirrored, self.data_reflection, out=w_data)
        if (at := self.saturated) is not None:
            beyond = torch.minimum if problem.clipped_below else torch.maximum
            w_data.view(-1)[at] = beyond(w_data.view(-1)[at], mirrored.view(-1)[at])

        if self.bound_rho:
            mirrored = torch.sub(x2, self.w_bound, out=self.w_bound)
            if reweight and self.prior.sparse:
                weights = self.prior.sparse_weights(x2.mul(0.5).sub_(problem.ground))
                self.kept_height = weights.div_(self.bound_rho).add_(1).reciprocal_()
            nearest = mirrored
            if self.kept_height is not None:
                ground = mirrored.new_full((), problem.ground)
                nearest = torch.lerp(ground, mirrored, self.kept_height, out=total)
            mirrored.lerp_(torch.clamp(nearest, problem.floor, problem.ceiling, out=total), 2)
            torch.mul(self.w_bound, self.bound_rho, out=total)
        else:
            total.zero_()

        torch.sub(differences(x2), self.w, out=self.w)
        if reweight:
            slack = self.prior.log_slack(differences.values.mul_(0.5), self.reflection)
            slack.add_(self.log_ratio).sigmoid_().mul_(2).sub_(1)
            differences.fill_seams(slack, 1)
        differences.add_adjoint(total, self.w.mul_(self.reflection), self.rho)

        spectrum = problem.blur.forward(w_data).mul_(self.data_gain)
        self._move_to(spectrum.addcmul_(problem.blur.forward(total), self.gain))

    def _move_to(self, spectrum: Tensor) -> None:
        """Set 2 x and 2 H x. One FFT at a time, as a batch of large ones is twice as slow."""
        blur = self.problem.blur
        self.x2 = blur.inverse(spectrum)
        self.blurred2 = blur.inverse(spectrum.mul_(blur.otf))

    def estimate(self) -> Tensor:
        return (self.x2 / 2).clamp_(self.problem.floor, self.problem.ceiling)

    def loss(self) -> float:
        return self.problem.residual(self.blurred2[self.problem.blur.window] / 2)
