"""Fit Richardson-Lucy's parameters: `python -m training.richardson_lucy`.

The fit does not start from nothing. It starts from the defaults in `Parameters`, and a ridge holds
it near them. docs/richardson-lucy.md says where those came from.
"""

import numpy as np
import torch

from napari_delad.solvers import richardson_lucy
from training.choice import sparse_scene
from training.fit import fit, plane, stack
from training.scenes import general_scene

PLANES, STACKS = 36, 24
# These trade quality for time or for stability, which a fit to the error alone cannot weigh.
LEFT = {"iterations", "iterations_by_norm", "iterations_by_photons", "reweight_every"}
LEFT |= {"longest_step", "friction", "most_momentum", "largest_weight", "smooth_steps"}
LEFT |= {"iterations_saved", "brake", "braked_steps", "haze_frequency"}


def solved(problem, parameters):
    iterates = richardson_lucy.restore(problem, parameters=parameters)
    return next(step for step in iterates if step.progress == 1).estimate()


def main() -> None:
    torch.set_num_threads(1)
    rng, start = np.random.default_rng(0), richardson_lucy.Parameters()
    scenes = (sparse_scene(rng) if n % 3 else general_scene(rng, True) for n in range(PLANES))
    cases = [plane(scene, True, "rl", rng) for scene in scenes]
    cases += [stack("rl", rng) for _ in range(STACKS)]
    fit("richardson_lucy", start, LEFT, cases, solved)


if __name__ == "__main__":
    main()
