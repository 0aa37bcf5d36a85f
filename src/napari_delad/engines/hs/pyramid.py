"""Estimate a kernel of any shape, coarse to fine."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, log, sqrt

from torch import Tensor

from napari_delad.engines.hs.kernels import extent, middle, odd, pruned, resampled
from napari_delad.engines.hs.refine import REFINEMENTS, refined_kernels
from napari_delad.engines.hs.regions import Regions
from napari_delad.engines.hs.variational import ROUNDS, annealed_rounds, paper_rounds

RATIO = sqrt(2)
COARSEST = 5  # the kernel's side on the first level
ROOM = 4  # pixels by which the kernel can outgrow its extent on one level


@dataclass(frozen=True)
class Draft:
    """The kernel so far, on a level whose pixels are `zoom` times those of the image."""

    kernel: Tensor
    zoom: float
    progress: float
    loss: Tensor
    level_done: bool


def drafts(
    regions: Regions, noise: float, bound: int, start: Tensor | None, paper: bool
) -> Iterator[Draft]:
    """Yield after each round. The frame follows the kernel's extent, up to `bound`."""
    if start is None:
        depth = max(0, ceil(log(bound / COARSEST, RATIO) - 0.3))
        size = odd(ceil(bound / RATIO**depth))
        kernel = regions.pixels.new_zeros(size, size)
        kernel[size // 2 : size // 2 + 2, size // 2 : size // 2 + 2] = 0.25
    else:
        depth = 1
        kernel = _reframed(start, 1 / RATIO, odd(ceil(bound / RATIO)))
    zooms = [RATIO**level for level in range(depth, -1, -1)]
    total = ROUNDS * sum(1 / zoom for zoom in zooms) + (0 if paper else REFINEMENTS / 2)
    done = 0.0

    for zoom in zooms:
        if done:
            kernel = _reframed(kernel, RATIO, odd(ceil(bound / zoom)))
        level = regions.shrunk(1 / zoom)
        rounds = (
            paper_rounds(level, kernel) if paper else annealed_rounds(level, kernel, noise / zoom)
        )
        for kernel, loss in rounds:
            done += 1 / zoom
            yield Draft(kernel, zoom, done / total, loss, False)
        kernel = pruned(kernel)
        yield Draft(kernel, zoom, done / total, loss, True)

    if not paper:
        for refined in refined_kernels(regions, _reframed(kernel, 1, bound), noise):
            done += 0.5
            yield Draft(refined, 1, done / total, loss, False)


def _reframed(kernel: Tensor, zoom: float, bound: int) -> Tensor:
    size = min(bound, odd(extent(kernel) * zoom + ROOM + 2 * (zoom == 1)))
    return resampled(kernel, size, zoom, middle(kernel))
