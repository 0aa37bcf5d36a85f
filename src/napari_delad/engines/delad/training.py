"""The loop that both schedules share."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count

from torch import Tensor

from napari_delad.engines import fast
from napari_delad.engines.delad.default import DefaultSchedule
from napari_delad.engines.delad.paper import PaperSchedule
from napari_delad.engines.problem import Iterate, Problem
from napari_delad.settings.recipe import Recipe

PHASE = "DELAD"
START_SHARE = 0.5  # of the progress bar
SHORT_PSF, LONGEST_START = 11, 3  # pixels; times the solver's own iterations


def restore(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    """Yield iterates for as long as asked; the planned end is the first with a progress of 1."""
    schedule: PaperSchedule | DefaultSchedule
    if recipe.delad.schedule == "paper":
        schedule, before = PaperSchedule(problem, recipe), 0.0
    else:
        schedule = DefaultSchedule(problem, recipe, (yield from _start(problem, recipe)))
        before = START_SHARE
    steps = schedule.steps if recipe.delad.steps is None else recipe.delad.steps

    def loss() -> float:
        gradient()
        return float(schedule.loss.value(output)) / problem.observed.numel()

    def estimate() -> Tensor:
        return schedule.scene(schedule.network.output)

    def stages() -> list[Tensor]:
        return [schedule.stage(stage) for stage in schedule.network.stages]

    for step in count():
        output = schedule.output()
        gradient = cache(partial(schedule.loss.gradient, output))
        progress = 1.0 if step >= steps else before + (1 - before) * step / steps
        if progress < 1:
            gradient()  # the next step needs it anyway, so asking for the loss costs little
        yield Iterate(PHASE, progress, loss, estimate, stages, {"steps": step})
        schedule.learn(gradient(), step)


def _start_iterations(problem: Problem, recipe: Recipe) -> int:
    """A long PSF leaves a wide border unobserved, which the solver settles more cheaply than DELAD.

    Sparse scenes get no more, as a long run wears their faint objects away.
    """
    extra = 0 if recipe.sparsity else max(max(problem.blur.psf.shape) - SHORT_PSF, 0) / 4
    return round(recipe.fast.iterations * min(1 + extra, LONGEST_START))


def _start(problem: Problem, recipe: Recipe) -> Generator[Iterate, None, Tensor]:
    longer = recipe.fast.model_copy(update={"iterations": _start_iterations(problem, recipe)})
    for iterate in fast.restore(problem, recipe.model_copy(update={"fast": longer})):
        stop_here = {"method": "fast", **iterate.stop_here}
        yield replace(iterate, progress=START_SHARE * iterate.progress, stop_here=stop_here)
    start = iterate.estimate()
    # Whoever still holds the last iterate would keep the solver's buffers while DELAD's are made.
    yield Iterate(iterate.phase, START_SHARE, None, lambda: start, stop_here=stop_here)
    return start
