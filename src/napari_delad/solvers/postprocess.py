"""All that is done to a result after its solver, outside the objective.

| step              | follows                                                    |
|-------------------|------------------------------------------------------------|
| `keep_flux`       | ADMM, the descent and DELAD's general network, in `finish` |
| `restore_photons` | Richardson-Lucy                                            |
| `clip_to_bounds`  | every solver                                               |
| `match_contrast`  | the stages of DELAD's published schedule                   |
| `clip_rims`       | every solver, on the way back to grey levels               |
| `keep_unmeasured` | every solver, last                                         |

Each works in place unless it says otherwise.
"""

from math import inf

import numpy as np
from torch import Tensor

from napari_delad.image import Array
from napari_delad.model.operators import Operator
from napari_delad.solvers.problem import Problem

LEAST_LIGHT = 0.01  # of the noise; no gain could brighten an exact zero
SMOOTHINGS = 2
LARGEST_GAIN = 1000  # the FFT's rounding of a larger one would show all over the frame
MOST_PHOTON_GAIN = 2


def finish(problem: Problem, scene: Tensor) -> Tensor:
    """Bring a scene on the grid within its bounds, with each object's light kept."""
    return clip_to_bounds(problem, keep_flux(problem, scene))


def clip_to_bounds(problem: Problem, scene: Tensor) -> Tensor:
    return scene.clamp_(problem.floor, problem.ceiling)


def keep_flux(problem: Problem, scene: Tensor) -> Tensor:
    """Raise a scene that comes near its floor onto it, and take back the light that this adds."""
    blur, floor, noise = problem.blur, problem.floor, problem.statistics.noise
    if problem.keep_flux and floor > -inf and scene[blur.window].min() < floor + noise:
        blurred = blur.forward(scene.clamp_(min=floor + LEAST_LIGHT * noise))[blur.window]
        gain = local_gain(blur, problem.observation.excess(blurred), blurred - floor)
        scene.sub_(floor).mul_(gain).add_(floor)
    return scene


def restore_photons(light: Tensor, excess: Tensor, blurred: Tensor) -> Tensor:
    """Scale `light` up if, summed over the frame, its `blurred` image has a negative `excess`.

    Single photons are sharper than any blurred scene, and Richardson-Lucy leaves some of them out.
    """
    return light.mul_((1 - excess / blurred).nan_to_num_(1).clamp_(1, MOST_PHOTON_GAIN))


def match_contrast(problem: Problem, stage: Tensor) -> Tensor:
    """Return a copy of a stage that has no grey scale, with the input's mean, contrast and sign."""
    y, inside = problem.observed, stage[problem.blur.window]
    sign = ((inside - inside.mean()) * y).sum().sign()
    gain = sign * y.std(correction=0) / inside.std(correction=0).clamp(min=1e-9)
    return (stage - inside.mean()).mul_(gain).add_(y.mean())


def clip_rims(problem: Problem, scene: Tensor) -> Tensor:
    """Return a copy in which nothing overshoots an even background, as rims around objects do."""
    return scene.clamp(min=problem.empty_level if problem.even_background else -inf)


def keep_unmeasured(result: Array, original: Array, unmeasured: Array) -> None:
    """Give zero fill, and what lies outside the lit field, the grey levels that they came with."""
    np.copyto(result, original, where=unmeasured)


def local_gain(blur: Operator, excess: Tensor, light: Tensor) -> Tensor:
    """The factor on a scene that takes away the `excess` of its blurred `light` over the observed.

    It is a Richardson-Lucy step, on smoothed data so that the noise does not come back.
    """
    ratio = _smoothed(excess).div_(_smoothed(light).clamp_(min=1e-7)).clamp_(-LARGEST_GAIN, 1)
    return blur.adjoint(blur.held(_smoothed(ratio))).neg_().add_(1)


def _smoothed(x: Tensor) -> Tensor:
    """Let each pixel give a quarter to either neighbour, in place. No light leaves at the edges."""
    for axis in list(range(x.ndim)) * SMOOTHINGS:
        flow = x.diff(dim=axis)
        x.narrow(axis, 0, flow.shape[axis]).add_(flow, alpha=0.25)
        x.narrow(axis, 1, flow.shape[axis]).sub_(flow, alpha=0.25)
    return x
