"""Fit the fast method's parameters: `python -m training.admm admm` or `... descent`.

The descent is fitted to refine the results of ADMM as it is shipped. Neither fit starts from
nothing: each starts from the defaults in its `Parameters`, and a ridge holds it near them.
docs/methods.md says where those came from, and why neither fit is shipped.
"""

import argparse

import numpy as np
import torch

from napari_delad.solvers import admm, descent
from napari_delad.solvers.methods import admm_then_descent
from napari_delad.solvers.postprocess import finish
from training.fit import fit, plane, stack
from training.scenes import general_scene

PLANES, STACKS, ITERATIONS = 96, 6, 16
# These act only with sparsity, with another exponent or on a refined volume, or trade for time.
LEFT = {"sparsity", "sparse_extra", "pivot", "volume_weight", "reweight_every"}


def fit_admm(planes, rng):
    def solved(problem, parameters):
        *_, last = admm_then_descent(problem, ITERATIONS, 0, parameters)
        return last.estimate()

    fit(
        "admm",
        admm.Parameters(),
        LEFT,
        planes + [stack("fast", rng) for _ in range(STACKS)],
        solved,
    )


def fit_descent(planes):
    starts = {}
    for problem, _ in planes:
        iterates = admm_then_descent(problem, ITERATIONS, 1)
        starts[id(problem)] = next(step for step in iterates if step.loss is None).estimate()

    def refined(problem, parameters):
        solver = descent.solver_for(problem, starts[id(problem)], parameters)
        for _ in range(descent.STEPS):
            solver.step()
        return finish(problem, solver.x)

    fit("descent", descent.Parameters(), LEFT, planes, refined)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solver", choices=["admm", "descent"])
    solver = parser.parse_args().solver
    torch.set_num_threads(1)
    rng, planes = np.random.default_rng(0), []
    for _ in range(PLANES):
        glowing = rng.random() < 0.5
        planes.append(plane(general_scene(rng, glowing), glowing, "fast", rng))
    if solver == "admm":
        fit_admm(planes, rng)
    else:
        fit_descent(planes)


if __name__ == "__main__":
    main()
