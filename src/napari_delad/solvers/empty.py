"""Find the few parts of a sparse plane that hold anything, so that the rest can be skipped."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import avg_pool2d

from napari_delad.image import Box, box_shape
from napari_delad.solvers.problem import Iterate, Problem

CELL = 16
SIGNIFICANT = 4.5  # deviations of the noise
FAINTEST_HAZE = 0.004  # of the range; an even haze is not darkened by restoring it
MARGIN = 2  # cells
OVERHEAD = 200**2  # pixels' worth of work in setting a part up
WORTHWHILE = 0.7
MOST_PARTS = 100


def on_occupied_parts(
    restore: Callable[[Problem], Iterator[Iterate]], problem: Problem, sparse: bool
) -> Iterator[Iterate]:
    """Run `restore` on the parts of a `sparse` plane in step, and put them on its ground."""
    boxes = occupied_parts(problem) if sparse else None
    if boxes is None:
        yield from restore(problem)
        return
    # Even a plane with nothing in it has iterates.
    parts = [problem.part(box) for box in boxes or [(slice(2 * CELL),) * 2]]

    def joined(scenes: Sequence[Tensor]) -> Tensor:
        whole = problem.observed.new_full(problem.blur.grid, problem.ground)
        for box, part, scene in zip(boxes, parts, scenes, strict=False):
            whole[problem.blur.window][box] = scene[part.blur.window]
        return whole

    def loss(steps: Sequence[Iterate]) -> float:
        return float(np.mean([step.loss() for step in steps if step.loss]))

    def estimate(steps: Sequence[Iterate]) -> Tensor:
        return joined([step.estimate() for step in steps])

    def stages(steps: Sequence[Iterate]) -> list[Tensor]:
        return [joined(same) for same in zip(*(step.stages() for step in steps), strict=True)]

    for steps in zip(*map(restore, parts), strict=True):
        yield replace(
            steps[0],
            loss=steps[0].loss and partial(loss, steps),
            estimate=partial(estimate, steps),
            stages=partial(stages, steps),
        )


def occupied_parts(problem: Problem) -> list[Box] | None:
    """Boxes that do not overlap, or None if solving them apart would save little."""
    shape, whole = problem.observed.shape, prod(problem.blur.grid)
    if len(shape) != 2 or whole < 16 * OVERHEAD or min(shape) < 4 * CELL:
        return None

    def cost(box: Box) -> int:
        sides = zip(box_shape(box), problem.blur.psf.shape, strict=True)
        return OVERHEAD + prod(CELL * n + k for n, k in sides)

    occupied = ndimage.maximum_filter(_occupied(problem), 2 * MARGIN + 1)
    boxes = ndimage.find_objects(ndimage.label(occupied)[0])
    if len(boxes) > MOST_PARTS:
        return None
    settled: list[Box] = []
    while boxes:
        box = boxes.pop()
        for other in settled:
            pairs = list(zip(box, other, strict=True))
            both = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
            overlap = all(a.start < b.stop and b.start < a.stop for a, b in pairs)
            if overlap or cost(both) <= cost(box) + cost(other):
                settled.remove(other)
                boxes.append(both)
                break
        else:
            settled.append(box)
    if sum(map(cost, settled)) > WORTHWHILE * whole:
        return None
    return [tuple(slice(CELL * part.start, CELL * part.stop) for part in box) for box in settled]


def _occupied(problem: Problem) -> np.ndarray:
    """The cells in which something stands out from its surroundings, or haze from the ground."""
    noise = (problem.statistics.noise**2 + problem.statistics.misfit**2) ** 0.5
    level, side, found = problem.observed[None], 1, []
    for factor in (4, 2, 2):
        level, side = avg_pool2d(level, factor, ceil_mode=True), side * factor
        around = avg_pool2d(level, 5, 1, 2, count_include_pad=False)
        standing = (level - around > SIGNIFICANT * noise / side).to(level.dtype)
        found.append(avg_pool2d(standing, CELL // side, ceil_mode=True) > 0)
    found.append(level - problem.ground > max(SIGNIFICANT * noise / CELL, FAINTEST_HAZE))
    return torch.cat(found).any(0).cpu().numpy()
