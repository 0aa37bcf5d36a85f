"""Tiling, as plain geometry.

How far the edge of a tile disturbs its restoration.
"""

from collections.abc import Callable, Sequence
from itertools import combinations, pairwise, product
from math import log, prod
from typing import NamedTuple

import numpy as np
from scipy import fft

from napari_delad.image import Array, Box, Shape, box_shape, whole_box
from napari_delad.io.lazy import cells
from napari_delad.model.noise import SpectrumStatistics
from napari_delad.model.operators import ALIGNMENT

LEAST_CORE = 16


class Tile(NamedTuple):
    core: Box
    """What is kept. The cores of a frame's tiles cover it once."""
    outer: Box
    """What the engine sees: the core and a margin."""

    @property
    def inner(self) -> Box:
        """Where the core lies within `outer`."""
        return tuple(
            slice(core.start - outer.start, core.stop - outer.start)
            for core, outer in zip(self.core, self.outer, strict=True)
        )


def widened(core: Box, margins: Sequence[int], shape: Shape) -> Tile:
    parts = zip(core, margins, shape, strict=True)
    return Tile(core, tuple(slice(max(c.start - m, 0), min(c.stop + m, n)) for c, m, n in parts))


def smallest_tile(shape: Shape, margins: Sequence[int]) -> Shape:
    return tuple(_cuts(n, margin)[-1][0] for n, margin in zip(shape, margins, strict=True))


def split(
    tile: Tile, margins: Sequence[int], cost: Callable[[Shape], float], budget: float
) -> list[Tile]:
    """Cover `tile.core` with tiles of one shape, whose cost is within `budget` if any can be."""
    cuts = list(map(_cuts, box_shape(tile.outer), margins))

    def chosen(cuts: Sequence[list[tuple[int, int]]]) -> tuple[Shape, Shape]:
        sides, counts = zip(*(options[0] for options in cuts), strict=True)
        return sides, counts

    def gain(finer: Sequence[list[tuple[int, int]]]) -> float:
        """How much smaller a tile gets, for the tiles that are added."""
        (sides, counts), (less, more) = chosen(cuts), chosen(finer)
        return log(cost(sides) / cost(less)) / log(prod(more) / prod(counts))

    while cost(chosen(cuts)[0]) > budget and any(len(options) > 1 for options in cuts):
        finer = (
            [*cuts[:axis], options[1:], *cuts[axis + 1 :]]
            for axis, options in enumerate(cuts)
            if len(options) > 1
        )
        cuts = max(finer, key=gain)
    spans = map(_along, tile.core, tile.outer, *chosen(cuts))
    return [Tile(*zip(*parts, strict=True)) for parts in product(*spans)]


def _cuts(length: int, margin: int) -> list[tuple[int, int]]:
    """The ways to cut an axis, as a side and a count, until margins would take nearly all."""
    cuts, count = [(length, 1)], 1
    while (length - 2 * margin) / (count := count + 1 + count // 16) >= max(margin / 2, LEAST_CORE):
        stride = -(-(length - 2 * margin) // (count * ALIGNMENT)) * ALIGNMENT
        side = stride + 2 * margin + (length - 2 * margin) % ALIGNMENT
        if side < cuts[-1][0]:
            cuts.append((side, count))
    return cuts


def _along(core: slice, outer: slice, side: int, count: int) -> list[tuple[slice, slice]]:
    """Evenly spread spans of `side`, whose cores meet in the middle of each overlap."""
    room = (outer.stop - outer.start - side) // ALIGNMENT
    steps = {room * number // max(count - 1, 1) for number in range(count)}
    starts = [outer.start + ALIGNMENT * step for step in sorted(steps)]
    seams = [outer.start, *((a + side + b) // 2 for a, b in pairwise(starts)), outer.stop]
    seams = [min(max(seam, core.start), core.stop) for seam in seams]
    return [
        (slice(*ends), slice(start, start + side))
        for ends, start in zip(pairwise(seams), starts, strict=True)
        if ends[0] < ends[1]
    ]


def blocks(shape: Shape, most: int) -> list[Box]:
    """Cut a frame into blocks of at most `most` pixels, with sides that are powers of two."""
    return list(cells(whole_box(shape), block_shape(shape, most)))


def block_shape(shape: Shape, most: int) -> Shape:
    """Files are stored by planes, so a volume's blocks are wider than deep."""
    sides, stretch = list(shape), (8, 1, 1)[-len(shape) :]
    while prod(sides) > most:
        axis = max(range(len(sides)), key=lambda axis: (sides[axis] - 1) * stretch[axis])
        sides[axis] = 1 << (sides[axis] - 1).bit_length() - 1
    return tuple(sides)


FADED = 0.01  # of the filter's peak
SPARE = 8
FARTHEST = 256


def least_reach(psf: Array) -> list[int]:
    """The blur's own: light from any further off does not arrive at all."""
    return [k // 2 + SPARE for k in psf.shape]


def reach(psf: Array, statistics: SpectrumStatistics) -> list[int]:
    """On each axis, how far the Wiener filter rings. A blur with zeros rings for many widths.

    A volume's filter is looked at from three sides.
    """
    margins = least_reach(psf)
    for axes in combinations(range(psf.ndim), 2):
        flat = psf.sum(tuple(set(range(psf.ndim)) - set(axes)))
        shape = [fft.next_fast_len(2 * max(FARTHEST, k), real=True) for k in flat.shape]
        down, across = (
            np.sin(np.pi * f) ** 2 for f in (fft.fftfreq(shape[0]), fft.rfftfreq(shape[1]))
        )
        roughness = 10 * (statistics.noise**2 + statistics.misfit**2) / statistics.detail**2
        otf = fft.rfft2(flat, shape)
        wiener = fft.irfft2(
            otf.conj() / (abs(otf) ** 2 + roughness * np.add.outer(down, across)), shape
        )
        for side, axis in enumerate(axes):
            energy = np.roll(np.square(wiener).sum(1 - side), flat.shape[side] // 2)
            distances = np.abs(fft.fftfreq(len(energy), 1 / len(energy)))
            far = int(distances[energy >= FADED**2 * energy.max()].max()) + SPARE
            margins[axis] = max(margins[axis], min(far, FARTHEST))
    return margins
