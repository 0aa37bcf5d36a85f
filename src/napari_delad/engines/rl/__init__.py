"""Accelerated, regularised Richardson-Lucy for photon-limited data."""

from collections.abc import Iterator
from itertools import count

from napari_delad.engines.problem import Iterate, Problem
from napari_delad.engines.rl.plan import make_plan
from napari_delad.engines.rl.solver import Solver
from napari_delad.settings.recipe import Recipe

PHASE = "Richardson-Lucy"


def restore(problem: Problem, recipe: Recipe) -> Iterator[Iterate]:
    plan = make_plan(problem, recipe)
    solver = Solver(problem, plan, problem.dark_level())
    for done in count(1):
        solver.step(done)
        progress, stop_here = min(done / plan.iterations, 1), {"rl_iterations": done}
        yield Iterate(PHASE, progress, solver.loss, solver.estimate, stop_here=stop_here)
