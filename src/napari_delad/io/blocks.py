"""Cut an array into boxes, so that it can be copied in bounded memory."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

from napari_delad.image import Box, Shape

BLOCK_BYTES = 2**26


def blocks(
    shape: Shape, order: Sequence[int], grain: Sequence[int], itemsize: int
) -> Iterator[Box]:
    """Boxes of whole grains, as large as allowed. The last axis in `order` is covered first."""
    sides = list(map(min, grain, shape))
    for axis in reversed(order):
        room = max(BLOCK_BYTES // (itemsize * prod(sides)), 1)
        if sides[axis] * room < shape[axis]:
            sides[axis] *= 2 ** (room.bit_length() - 1)  # a source's chunks are often powers of 2
            break
        sides[axis] = shape[axis]
    cuts = [_cuts(slice(0, shape[axis]), sides[axis]) for axis in order]
    for box in product(*cuts):
        yield tuple(box[order.index(axis)] for axis in range(len(shape)))


def shared_grain(source: Any, sides: Sequence[int]) -> Sequence[int]:
    """Multiples of `sides` that span a chunk of a dask or zarr `source`, if memory allows.

    A chunk is computed or decoded whole for each block that touches it.
    """
    chunk = getattr(source, "chunksize", None) or getattr(source, "chunks", None) or sides
    if not all(isinstance(n, int) for n in chunk):
        return sides
    grain = [-(-n // side) * side for n, side in zip(chunk, sides, strict=True)]
    return grain if prod(grain) * source.dtype.itemsize <= 4 * BLOCK_BYTES else sides


def cells(box: Box, sides: Sequence[int]) -> Iterator[Box]:
    """The parts of `box` in each cell of a grid that starts at the origin."""
    return product(*map(_cuts, box, sides))


def _cuts(span: slice, side: int) -> list[slice]:
    starts = range(span.start - span.start % side, span.stop, side)
    return [slice(max(start, span.start), min(start + side, span.stop)) for start in starts]
