"""The iterates of both schedules. Each goes on for as long as asked.

DELAD: an unrolled Landweber network, from trained weights or as its paper has it.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import count, islice

import torch
from torch import Tensor

from napari_delad.psf.measure import SHAKEN, lopsidedness
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.delad.paper import PaperSchedule
from napari_delad.solvers.delad.trained import edof_stages, general_stages, suits_edof_network
from napari_delad.solvers.descent import STEPS, Descent
from napari_delad.solvers.empty import on_occupied_parts
from napari_delad.solvers.problem import Iterate, Problem

STAGE_PHASE, PHASE = "Landweber stages", "DELAD"
SHOWN_STAGES = 3  # the last is the result itself
# One PSF describes no depth of a sweep well, so the data term must not undo what the layers did.
EDOF_TETHER = 4.0


def restore(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    """Yield iterates for as long as asked; the planned end is the first with a progress of 1."""
    if recipe.delad.schedule == "paper":
        return _as_published(problem, recipe)
    edof = suits_edof_network(problem, recipe)
    return on_occupied_parts(
        partial(_from_trained_weights, recipe=recipe, edof=edof), problem, edof
    )


def _from_trained_weights(problem: Problem, recipe: Recipe, edof: bool) -> Iterator[Iterate]:
    """The stages, and then steps that fit the last stage's correction ``m`` to the image."""
    settings, blur = recipe.delad, problem.blur
    steps = _helpful_steps(problem, recipe, edof) if settings.steps is None else settings.steps
    total, stages = settings.landweber_stages + steps / 2, list[Tensor]()

    def shown() -> list[Tensor]:
        return [stage.clamp(problem.floor, problem.ceiling) for stage in stages[:SHOWN_STAGES]]

    def latest() -> Tensor:
        return stages[-1] if edof else problem.bounded(stages[-1].clone())

    def change() -> float:
        """How far the last stage has moved the scene, in deviations of the noise."""
        before = stages[-2][blur.window] if len(stages) > 1 else problem.observed
        moved = torch.dist(stages[-1][blur.window], before) / before.numel() ** 0.5
        return float(moved) / problem.statistics.noise

    network = (edof_stages if edof else general_stages)(problem, recipe)
    for done, stage in enumerate(islice(network, settings.landweber_stages), 1):
        stages.append(stage)
        stop_here = {"landweber_stages": done, "steps": 0} if done < total else {"steps": 0}
        yield Iterate(STAGE_PHASE, done / total, change, latest, shown, stop_here)
    del network
    descent = Descent(problem, recipe, stages[-1], EDOF_TETHER * edof)
    for step in count(1):
        descent.step()
        progress = min((len(stages) + step / 2) / total, 1)
        yield Iterate(PHASE, progress, descent.loss, descent.estimate, shown, {"steps": step})


def _helpful_steps(problem: Problem, recipe: Recipe, edof: bool) -> int:
    """The layers were trained on periodic planes, and know nothing of the priors' settings."""
    if problem.observed.ndim == 2 and lopsidedness(problem.blur.psf.cpu().numpy()) > SHAKEN:
        return 2 * STEPS
    other_priors = recipe.delad.hessian != 1 or (recipe.sparsity > 0 and not edof)
    return STEPS * (problem.observed.ndim == 3 or other_priors)


def _as_published(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    schedule = PaperSchedule(problem, recipe)
    steps = schedule.steps if recipe.delad.steps is None else recipe.delad.steps

    def loss() -> float:
        gradient()
        return float(schedule.loss.value(output)) / problem.observed.numel()

    for step in count():
        output = schedule.network.forward()
        gradient = cache(partial(schedule.loss.gradient, output))
        progress = 1.0 if step >= steps else step / steps
        if progress < 1:
            gradient()  # the next step needs it anyway, so asking for the loss costs little
        yield Iterate(PHASE, progress, loss, schedule.scene, schedule.stages, {"steps": step})
        schedule.learn(gradient(), step)


__all__ = ["restore"]
