"""Choose the penalty, the step and the iteration count from what a channel's frames share.

The exponents were fitted once, to the best settings for simulated stacks and frames with random
optics, object sizes and photon counts.
"""

from dataclasses import dataclass
from math import exp, sqrt

from napari_delad.engines.camera import Camera, photon_limited
from napari_delad.engines.core import Core
from napari_delad.engines.noise import USUAL_SLOPE, Statistics
from napari_delad.engines.problem import Problem
from napari_delad.settings.recipe import Recipe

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


def _pull(camera: Camera, statistics: Statistics, photons: float) -> float:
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
