"""Choose the regularisation and the iteration count from what a channel's frames share."""

from dataclasses import dataclass
from math import sqrt

from napari_delad.engines.camera import photon_limited
from napari_delad.engines.problem import Problem
from napari_delad.settings.recipe import Recipe

CAP, TAU, ZW = 1.0, 0.02, 0.2


@dataclass(frozen=True)
class Plan:
    offset: float
    pedestal: float
    weight: float
    """The penalty's weight where the scene is calm."""
    knee: float
    axis_weights: tuple[float, ...]
    iterations: int


def make_plan(problem: Problem, recipe: Recipe) -> Plan:
    camera, statistics = problem.camera(), problem.statistics
    measured = photon_limited(camera) and recipe.noise is None
    variance = (camera.noise if measured else statistics.noise) ** 2 + statistics.misfit**2
    photon = variance / (camera.light + camera.pedestal)
    weight = CAP * recipe.strength**0.5
    knee = 8.8 * TAU * recipe.strength * sqrt(photon) / weight
    axis_weights = (ZW, 1.0, 1.0)[-problem.observed.ndim :]
    iterations = recipe.rl.rl_iterations or 60
    return Plan(camera.offset, camera.pedestal, weight, knee, axis_weights, iterations)
