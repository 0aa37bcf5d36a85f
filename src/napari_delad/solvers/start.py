"""Where the solvers start: a Wiener estimate in which no edge depends on the opposite one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from napari_delad.model.differences import power
from napari_delad.solvers.problem import Problem

EDGE = 18  # pixels in which the slope at an edge is measured


def continued(problem: Problem) -> tuple[Tensor, Tensor]:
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
    blurred = blur.forward(scene)
    return scene, blurred.add_(blur.faded(problem.observed - blurred[blur.window]))


def _slope(edge: Tensor) -> Tensor:
    """The rise along the last axis as far as all of `edge` shares it, as it does on a ramp."""
    apart = max(edge.shape[-1] // 3, 1)
    rises = edge[..., apart:] - edge[..., :-apart]
    mean, power = rises.mean(), rises.square().mean()
    return (mean / apart * (mean**2 / power) ** 2).nan_to_num_()


def seam_forces(scene: Tensor, weights: Sequence[float]) -> Tensor:
    """What cancels the pull of first differences with these `weights` across the grid's ends.

    This spoils `scene`.
    """
    jumps = [w * (scene.select(axis, -1) - scene.select(axis, 0)) for axis, w in enumerate(weights)]
    scene.zero_()
    for axis, jump in enumerate(jumps):
        scene.select(axis, -1).add_(jump)
        scene.select(axis, 0).sub_(jump)
    return scene


def smooth_part(scene: Tensor) -> Tensor:
    """The smoothest array that jumps across the grid's ends as `scene` does (Moisan 2011).

    This spoils `scene`.
    """
    ones = [1] * scene.ndim
    spectrum = torch.fft.rfftn(seam_forces(scene, ones))
    spectrum /= power(scene.shape, ones, scene).clamp_(min=1e-9)
    spectrum[(0,) * scene.ndim] = 0
    smooth: Tensor = torch.fft.irfftn(spectrum, scene.shape)
    return smooth
