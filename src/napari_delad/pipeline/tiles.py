"""Tiling, as plain geometry."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product
from math import log, prod
from typing import NamedTuple

from napari_delad.engines.blur import ALIGNMENT
from napari_delad.image import Box, box_shape

LEAST_CORE = 24
Shape = tuple[int, ...]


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
    """Below this, nearly all the work would go into margins."""
    return tuple(
        min(n, 2 * m + max(m // 2, LEAST_CORE)) for n, m in zip(shape, margins, strict=True)
    )


def split(
    tile: Tile, margins: Sequence[int], cost: Callable[[Shape], float], budget: float
) -> list[Tile]:
    """Cover `tile.core` with tiles of one shape, whose cost is within `budget` if any can be."""
    shape, ndim = box_shape(tile.outer), len(margins)
    least = smallest_tile(shape, margins)

    def sides(counts: Sequence[int]) -> Shape:
        parts = zip(shape, margins, counts, strict=True)
        # The spans between tiles' starts are then whole steps of the alignment.
        return tuple(
            n - (n - 2 * m) * (count - 1) // (count * ALIGNMENT) * ALIGNMENT if n > 2 * m else n
            for n, m, count in parts
        )

    def gain(more: list[int]) -> float:
        """How much smaller a tile gets, for the work that is added."""
        saved = log(cost(sides(counts)) / cost(sides(more)))
        return saved / log(prod(more) / prod(counts))

    counts = [1] * ndim
    while cost(sides(counts)) > budget:
        options = [
            [count + (1 + count // 16) * (axis == cut) for axis, count in enumerate(counts)]
            for cut in range(ndim)
            if sides(counts)[cut] > least[cut]
        ]
        if not options:
            break
        counts = max(options, key=gain)
    cuts = map(_along, tile.core, tile.outer, sides(counts), counts)
    return [Tile(*zip(*parts, strict=True)) for parts in product(*cuts)]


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
    sides = block_shape(shape, most)
    cuts = (
        [slice(start, min(start + side, n)) for start in range(0, n, side)]
        for n, side in zip(shape, sides, strict=True)
    )
    return list(product(*cuts))


def block_shape(shape: Shape, most: int) -> Shape:
    """Files are stored by planes, so a volume's blocks are wider than deep."""
    sides, stretch = list(shape), (8, 1, 1)[-len(shape) :]
    while prod(sides) > most:
        axis = max(range(len(sides)), key=lambda axis: (sides[axis] - 1) * stretch[axis])
        sides[axis] = 1 << (sides[axis] - 1).bit_length() - 1
    return tuple(sides)
