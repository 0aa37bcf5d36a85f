"""One pass over a frame, a block at a time, for what must be known before any part is restored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from napari_delad.image import Array, Box, whole_box
from napari_delad.model.validity import fill_votes, mixed_with_fill, spikes, zero_runs
from napari_delad.pipeline.stack import Index, Stack
from napari_delad.pipeline.tiling import block_shape, blocks

HELD_PIXELS = 2**24
"""A frame up to this size is held and measured whole, and a larger one through samples."""
SAMPLES = 4
SATURATED_PILE = 5  # fewer pixels than this at the maximum are just the brightest ones


@dataclass(frozen=True)
class Survey:
    low: float
    high: float
    """The range of the pixels that are measurements."""
    damaged: bool
    """Whether any pixel is NaN or infinite."""
    saturated: bool
    fill: bool
    """Whether runs of zeros are fill, and not darkness."""
    spikes: Array
    """The position of each hot pixel, dead pixel and pixel of a ray, one to a row."""
    samples: tuple[Box, ...]
    """The whole frame, or parts of one shape that stand for it, the liveliest first."""

    @property
    def blank(self) -> bool:
        return not self.low < self.high

    @property
    def complete(self) -> bool:
        """Whether every pixel is a measurement."""
        return not (self.damaged or self.fill or len(self.spikes))


class Block(NamedTuple):
    low: float
    high: float
    """The range without runs of zeros."""
    damaged: bool
    at_top: int
    near_top: int
    fill_votes: int | None
    """None if there is no run of zeros."""
    spikes: Array
    sample: Box


class RawFrame:
    """A frame as it came in. Nothing is read until needed, and pickling leaves pixels behind."""

    def __init__(self, stack: Stack, index: Index, shoulder: float) -> None:
        """`shoulder` describes the sharpest spot that the optics can make; see `least_shoulder`."""
        self.stack, self.index, self.shape = stack, index, stack.frame_shape
        self.held, self.shoulder = prod(self.shape) <= HELD_PIXELS, shoulder
        self._blocks: list[Block] = []

    def __getstate__(self) -> dict[str, Any]:
        return {n: kept for n, kept in vars(self).items() if n not in ("_pixels", "_measured")}

    def read(self, box: Box) -> Array:
        """The grey levels, with NaN wherever they are no measurement."""
        return self._measured[box] if self.held else self._masked(self._grey(box), box)

    def fill(self, box: Box) -> Array | None:
        """True on the zeros of the fill."""
        return (self._grey(box) == 0) & np.isnan(self.read(box)) if self.survey.fill else None

    def blocks(self) -> list[Box]:
        return blocks(self.shape, HELD_PIXELS)

    def look_over(self) -> Iterator[None]:
        """Take the survey in steps, between which a run can be stopped."""
        for box in self.blocks()[len(self._blocks) :]:
            self._blocks.append(_looked_over(self._grey(box), box, self.shape, self.shoulder))
            if not self.held:
                yield

    @cached_property
    def survey(self) -> Survey:
        list(self.look_over())
        return _summed_up(self._blocks, prod(self.shape))

    def _grey(self, box: Box) -> Array:
        return self._pixels[box] if self.held else self.stack.grey(self.index, box)

    @cached_property
    def _pixels(self) -> Array:
        return self.stack.grey(self.index)

    @cached_property
    def _measured(self) -> Array:
        return self._masked(self._pixels, whole_box(self.shape))

    def _masked(self, grey: Array, box: Box) -> Array:
        survey = self.survey
        if not survey.fill and not len(survey.spikes):
            return grey
        masked = grey.copy()
        if survey.fill and (fill := zero_runs(grey)) is not None:
            masked[fill | mixed_with_fill(grey, fill)] = np.nan
        within = survey.spikes - [part.start for part in box]
        masked[tuple(within[((within >= 0) & (within < grey.shape)).all(1)].T)] = np.nan
        return masked


def _looked_over(grey: Array, box: Box, shape: tuple[int, ...], shoulder: float) -> Block:
    low, high = grey.min(), grey.max()
    damaged = not np.isfinite([low, high]).all()
    runs = zero_runs(grey) if damaged or low <= 0 <= high else None
    spiked = spikes(grey, shoulder if damaged or low < high else 0)
    if runs is not None:
        spiked = tuple(index[~runs[spiked]] for index in spiked)
    values = grey
    if damaged or runs is not None or len(spiked[0]):
        valid = np.isfinite(grey) if runs is None else np.isfinite(grey) & ~runs
        valid[spiked] = False
        values = grey[valid]
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    at_top = near_top = 0
    if low < high:
        at_top = int(np.count_nonzero(values == high))
    if at_top >= SATURATED_PILE:
        # Counts of a few photons have wide steps, so the next level down always counts as near.
        near = min(high - (high - low) / 128, values.max(where=values < high, initial=low))
        near_top = int(np.count_nonzero(values >= near)) - at_top
    sample = _sample(grey, box, shape) if grey.shape != shape and values.size else box
    votes = None if runs is None else fill_votes(grey, runs)
    places = np.stack(spiked, axis=1) + [part.start for part in box]
    return Block(float(low), float(high), damaged, at_top, near_top, votes, places, sample)


def _summed_up(found: list[Block], pixels: int) -> Survey:
    votes = [block.fill_votes for block in found if block.fill_votes is not None]
    # Whole blocks of zeros beside blocks without any have no crossing to vote on.
    apart = len(votes) < len(found) and all(b.low > b.high for b in found if b.fill_votes == 0)
    fill = sum(votes) > 0 or (bool(votes) and not any(votes) and apart)
    if not fill:
        found = [
            b if b.fill_votes is None else b._replace(low=min(b.low, 0), high=max(b.high, 0))
            for b in found
        ]
    low, high = min(block.low for block in found), max(block.high for block in found)
    # A sensor that clips piles pixels up at the maximum, whatever type they are stored in.
    at_top = sum(block.at_top for block in found if block.high == high)
    near_top = sum(block.near_top for block in found if block.high == high)
    saturated = max(SATURATED_PILE, near_top + 1) <= at_top <= pixels / 2
    lit = sorted((b for b in found if b.low < b.high), key=lambda b: b.low - b.high) or found[:1]
    picks = sorted({len(lit) * number // SAMPLES for number in range(SAMPLES)})
    samples = tuple(lit[pick].sample for pick in picks)
    damaged = any(block.damaged for block in found)
    spiked = np.concatenate([block.spikes for block in found])
    return Survey(low, high, damaged, saturated, fill, spiked, samples)


def _sample(grey: Array, box: Box, shape: tuple[int, ...]) -> Box:
    """A box around what stands out most in a block, since much of a large frame may be empty."""
    sparse = np.nan_to_num(grey[..., ::4, ::4], posinf=0, neginf=0)
    # Zeros, which may be fill, never stand out.
    standing = np.abs(sparse - sparse.mean()) * (sparse != 0)
    peak = np.unravel_index(standing.argmax(), sparse.shape)
    sides, strides = block_shape(shape, HELD_PIXELS // SAMPLES), (1, 4, 4)[-len(shape) :]
    starts = (
        min(max(part.start + int(at) * stride - side // 2, 0), n - side)
        for part, at, stride, side, n in zip(box, peak, strides, sides, shape, strict=True)
    )
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))
