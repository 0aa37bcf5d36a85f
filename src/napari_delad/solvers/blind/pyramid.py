"""Estimate a kernel of any shape, coarse to fine."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, log, sqrt
from typing import Literal

from torch import Tensor

from napari_delad.solvers.blind.edges import cartoon_rounds, has_background
from napari_delad.solvers.blind.kernels import centroid, extent, middle, odd, pruned, resampled
from napari_delad.solvers.blind.optical import gaussian
from napari_delad.solvers.blind.refine import refined_rounds, robust_rounds
from napari_delad.solvers.blind.regions import Regions
from napari_delad.solvers.blind.variational import annealed_rounds, paper_rounds

RATIO = sqrt(2)
COARSEST = {"annealed": 5, "cartoon": 9, "paper": 5}  # the kernel's side on the first level
ROBUST_ROUNDS = {2.0: 40, RATIO: 20, 1.0: 20}  # by zoom
ROBUST_START = 3.0  # the sigma of the first kernel, in pixels of the image
ROOM = 5  # pixels by which the kernel can outgrow its extent on one level
SLACK = 2  # beyond the bound, since a coarse kernel is thicker than the true one
COARSE_REFINEMENTS = 12
FINAL_REFINEMENTS = (16, 16)
LEVEL_COST = 0.3  # however small a level is, over the time for the pixels of the finest

Method = Literal["annealed", "cartoon", "robust", "paper"]


@dataclass(frozen=True)
class Draft:
    """The kernel so far, on a level whose pixels are `zoom` times those of the image."""

    kernel: Tensor
    zoom: float
    progress: float
    loss: Tensor
    level_done: bool


def drafts(
    regions: Regions, noise: float, bound: int, start: Tensor | None, method: Method
) -> Iterator[Draft]:
    """Yield after each round. The frame follows the kernel's extent, up to `bound`."""
    if method == "robust":
        yield from _robust_drafts(regions, noise, bound)
        return
    if start is None:
        depth = max(0, ceil(log(bound / COARSEST[method], RATIO) - 0.3))
        size = odd(ceil(bound / RATIO**depth))
        kernel = regions.pixels.new_zeros(size, size)
        kernel[size // 2 : size // 2 + 2, size // 2 : size // 2 + 2] = 0.25
    else:
        depth = 1
        kernel = _reframed(start, 1 / RATIO, bound / RATIO)
    zooms = [RATIO**level for level in range(depth, -1, -1)]
    passes = () if method == "paper" else FINAL_REFINEMENTS
    done, total = 0.0, sum(LEVEL_COST + 1 / zoom for zoom in zooms) + len(passes) / 2

    on_background = method == "cartoon" and has_background(regions)
    for zoom in zooms:
        if done:
            kernel = _reframed(kernel, RATIO, bound / zoom)
        rounds = _rounds(regions.shrunk(1 / zoom), kernel, noise, zoom, method, on_background)
        for kernel, loss in rounds:
            yield Draft(kernel, zoom, done / total, loss, False)
        kernel, done = pruned(kernel), done + LEVEL_COST + 1 / zoom
        yield Draft(kernel, zoom, done / total, loss, True)

    for count in passes:
        for refined in refined_rounds(regions, _on_grid(kernel, bound), noise, 1, count):
            done += 1 / (2 * count)
            yield Draft(refined, 1, min(done / total, 1), loss, False)
        kernel = refined


def _robust_drafts(regions: Regions, noise: float, bound: int) -> Iterator[Draft]:
    """Refine a blob on the finest levels. On coarser ones a pattern's lines merge into waves."""
    before = max(ROBUST_ROUNDS)
    kernel, loss = (
        gaussian(ROBUST_START / before, bound).to(regions.pixels),
        regions.pixels.new_zeros(()),
    )
    done, total = 0.0, sum(count / zoom**2 for zoom, count in ROBUST_ROUNDS.items())
    for zoom, count in ROBUST_ROUNDS.items():
        first = resampled(kernel, odd(bound / zoom), before / zoom, middle(kernel))
        for kernel in robust_rounds(regions.shrunk(1 / zoom), first, noise, zoom, count):
            done += 1 / zoom**2
            yield Draft(kernel, zoom, min(done / total, 1), loss, False)
        before = zoom


def _rounds(
    level: Regions, kernel: Tensor, noise: float, zoom: float, method: Method, on_background: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    if method == "paper":
        yield from paper_rounds(level, kernel)
    elif method == "cartoon":
        yield from cartoon_rounds(level, kernel, on_background)
    else:
        for estimate, loss in annealed_rounds(level, kernel, noise / zoom):
            yield estimate, loss
        if zoom > 1:
            for refined in refined_rounds(level, estimate, noise, zoom, COARSE_REFINEMENTS):
                yield refined, loss


def _frame(kernel: Tensor, zoom: float, bound: float) -> int:
    return odd(min(ceil(bound) + SLACK, extent(kernel) * zoom + ROOM))


def _reframed(kernel: Tensor, zoom: float, bound: float) -> Tensor:
    return resampled(kernel, _frame(kernel, zoom, bound), zoom, middle(kernel))


def _on_grid(kernel: Tensor, bound: int) -> Tensor:
    """Put the centroid on a pixel now, while the blur that this adds can still be refined away."""
    origin = centroid(kernel)
    origin = origin + (middle(kernel) - origin).round()
    return resampled(kernel, _frame(kernel, 1, bound), 1, origin)
