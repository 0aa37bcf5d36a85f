"""One pass over a frame, a block at a time, for what must be known before any part is restored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from napari_delad.image import Array, Box
from napari_delad.pipeline.stack import Index, Stack
from napari_delad.pipeline.tiles import block_shape, blocks

HELD_PIXELS = 2**24
"""A frame up to this size is held and measured whole, and a larger one through samples."""
SAMPLES = 4
SATURATED_PILE = 5  # fewer pixels than this at the maximum are just the brightest ones


@dataclass(frozen=True)
class Survey:
    low: float
    high: float
    damaged: bool
    """Whether any pixel is NaN or infinite."""
    saturated: bool
    samples: tuple[Box, ...]
    """The whole frame, or parts of one shape that stand for it, the liveliest first."""

    @property
    def blank(self) -> bool:
        return not self.low < self.high


class Block(NamedTuple):
    low: float
    high: float
    damaged: bool
    at_top: int
    near_top: int
    sample: Box


class RawFrame:
    """A frame as it came in. Nothing is read until needed, and pickling leaves pixels behind."""

    def __init__(self, stack: Stack, index: Index) -> None:
        self.stack, self.index, self.shape = stack, index, stack.frame_shape
        self.held = prod(self.shape) <= HELD_PIXELS
        self._blocks: list[Block] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: kept for name, kept in vars(self).items() if name != "_pixels"}

    def read(self, box: Box) -> Array:
        return self._pixels[box] if self.held else self.stack.grey(self.index, box)

    def blocks(self) -> list[Box]:
        return blocks(self.shape, HELD_PIXELS)

    def look_over(self) -> Iterator[None]:
        """Take the survey in steps, between which a run can be stopped."""
        for box in self.blocks()[len(self._blocks) :]:
            self._blocks.append(_looked_over(self.read(box), box, self.shape))
            if not self.held:
                yield

    @cached_property
    def survey(self) -> Survey:
        list(self.look_over())
        return _summed_up(self._blocks, prod(self.shape))

    @cached_property
    def _pixels(self) -> Array:
        return self.stack.grey(self.index)


def _looked_over(grey: Array, box: Box, shape: tuple[int, ...]) -> Block:
    values, low, high = grey, grey.min(), grey.max()
    if damaged := not np.isfinite([low, high]).all():
        values = grey[np.isfinite(grey)]
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    at_top = near_top = 0
    if low < high:
        at_top = int(np.count_nonzero(values == high))
    if at_top >= SATURATED_PILE:
        near_top = int(np.count_nonzero(values > high - (high - low) / 128)) - at_top
    sample = _sample(grey, box, shape) if grey.shape != shape and low < high else box
    return Block(float(low), float(high), damaged, at_top, near_top, sample)


def _summed_up(found: list[Block], pixels: int) -> Survey:
    low, high = min(block.low for block in found), max(block.high for block in found)
    # A sensor that clips piles pixels up at the maximum, whatever type they are stored in.
    at_top = sum(block.at_top for block in found if block.high == high)
    near_top = sum(block.near_top for block in found if block.high == high)
    saturated = max(SATURATED_PILE, near_top + 1) <= at_top <= pixels / 2
    lit = sorted((b for b in found if b.low < b.high), key=lambda b: b.low - b.high) or found[:1]
    picks = sorted({len(lit) * number // SAMPLES for number in range(SAMPLES)})
    samples = tuple(lit[pick].sample for pick in picks)
    return Survey(low, high, any(block.damaged for block in found), saturated, samples)


def _sample(grey: Array, box: Box, shape: tuple[int, ...]) -> Box:
    """A box around what stands out most in a block, since much of a large frame may be empty."""
    sparse = np.nan_to_num(grey[..., ::4, ::4], posinf=0, neginf=0)
    peak = np.unravel_index(np.abs(sparse - sparse.mean()).argmax(), sparse.shape)
    sides, strides = block_shape(shape, HELD_PIXELS // SAMPLES), (1, 4, 4)[-len(shape) :]
    starts = (
        min(max(part.start + int(at) * stride - side // 2, 0), n - side)
        for part, at, stride, side, n in zip(box, peak, strides, sides, shape, strict=True)
    )
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))
