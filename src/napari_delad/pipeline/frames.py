"""Read the frames of an image. A frame is one grey plane or volume, which a solver restores.

`Stack` finds the frames on the image's axes. `RawFrame` reads one and marks the pixels that are not
measurements. `Frame` corrects its background. Each reads pixels only when they are needed, and can
serve any part of a frame that is too large for memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from napari_delad.background.correct import (
    DIMMEST_LIGHT,
    Correction,
    background_correction,
    flat_field_correction,
    flicker_gain,
    illumination_level,
    median_level,
    part_of,
    rolling_background,
)
from napari_delad.background.water import BIN, clear_water, large_shadows
from napari_delad.background.wavelet import binned_background, binning, enlarged, wavelet_levels
from napari_delad.errors import InputError
from napari_delad.image import (
    Array,
    Box,
    Shape,
    as_array,
    binned,
    filled,
    guess_axes,
    luma,
    nearest_positions,
    whole_box,
)
from napari_delad.io.images import read_image
from napari_delad.io.lazy import cells
from napari_delad.model.validity import (
    FIELD_BIN,
    Patch,
    fill_votes,
    mixed_with_fill,
    spikes,
    unlit_corners,
    zero_runs,
)
from napari_delad.pipeline.measurements import NoiseEstimator
from napari_delad.settings.methods import BackgroundSettings

IN_MEMORY_PIXELS = 2**24  # a larger frame is read in blocks, and measured on samples
SAMPLES = 4
FEWEST_SATURATED = 5  # fewer pixels than this at the maximum are just the brightest ones
FEWEST_NEIGHBOURS = 2
CROWDED = 0.975  # a frame whose median transmission is lower than this is dense with objects

Index = tuple[int, ...]
"""A frame's position on the axes that are not its own, channels first."""


@dataclass(frozen=True, eq=False)
class Stack:
    """An array, which may be lazy, seen as channels of frames."""

    image: Any
    axes: str
    volumes: bool
    """Whether a frame is a volume and not a plane."""
    dyes: bool = False
    """Whether each colour of an RGB image is a channel. Otherwise its luma is the frame."""

    @property
    def shape(self) -> Shape:
        return tuple(self.image.shape)

    @property
    def colour(self) -> bool:
        """Whether a frame is the luma of a colour picture."""
        return "S" in self.axes and not self.dyes

    @cached_property
    def frame_shape(self) -> Shape:
        return self._sizes[-2 - self.volumes :]

    @property
    def count(self) -> int:
        """The number of frames in all channels together."""
        return prod(self._counts)

    def channels(self) -> Iterator[tuple[Index, ...]]:
        """Yield the indices of each channel's frames."""
        split = self._channel_axes
        for channel in np.ndindex(self._counts[:split]):
            yield tuple(channel + frame for frame in np.ndindex(self._counts[split:]))

    def neighbours(self, index: Index, count: int) -> list[Index]:
        """Return the `count` frames that are nearest to one in time."""
        if "T" not in self.axes:
            return []
        axis = self._channel_axes + self.axes.count("T") - 1
        times = nearest_positions(index[axis], self._counts[axis], count)
        return [(*index[:axis], time, *index[axis + 1 :]) for time in times]

    def index_of(self, position: tuple[int, ...]) -> Index:
        """Return the frame at a position on the image's own axes, without the colour axis."""
        if self.dyes:
            position = (*position[: self.axes.index("S")], 0, *position[self.axes.index("S") :])
        return tuple(position[axis] for axis in self._order[: len(self._counts)])

    def colours_of(self, index: Index) -> list[Index]:
        """Return the frames of all the dyes in the same RGB picture, or else just this frame."""
        if not self.dyes:
            return [index]
        at = self._channel_axes - 1
        return [(*index[:at], dye, *index[at + 1 :]) for dye in range(self._counts[at])]

    def place(self, index: Index, box: Box = ()) -> Box:
        """Return the slices of the image that hold a box of a frame."""
        parts = [slice(at, at + 1) for at in index]
        parts += [slice(None)] * (len(self.frame_shape) - len(box))
        parts += [*box, slice(None)]
        return tuple(parts[self._order.index(axis)] for axis in range(len(self.shape)))

    def to_image_axes(self, frame: Array) -> Array:
        """Give a frame, or a box of one, all the axes of the image in their order."""
        return np.ascontiguousarray(
            frame[(None,) * len(self._counts)].transpose(np.argsort(self._order))
        )

    def to_frame_axes(self, block: Array) -> Array:
        """Undo `to_image_axes`."""
        return np.asarray(block.transpose(self._order)[(0,) * len(self._counts)])

    def pixels(self, index: Index, box: Box = ()) -> Array:
        """Read a frame as it is stored, with any colour axis last."""
        return self.to_frame_axes(np.asarray(self.image[self.place(index, box)]))

    def stored_grey(self, index: Index, box: Box = ()) -> Array:
        """Read a frame's grey levels without converting their type."""
        pixels = self.pixels(index, box)
        return luma(pixels) if self.colour else pixels

    def grey(self, index: Index, box: Box = ()) -> Array:
        return self.stored_grey(index, box).astype(np.float32, copy=False)

    def coloured(self, grey: Array, index: Index, box: Box = ()) -> Array:
        """Give a restored luma the chroma and alpha of the input."""
        if not self.colour:
            return grey
        pixels = self.pixels(index, box).astype(np.float32)
        chroma = pixels[..., :3] - luma(pixels)[..., None]
        pixels[..., :3] = np.nan_to_num(chroma, copy=False, posinf=0, neginf=0) + grey[..., None]
        return pixels

    @cached_property
    def _order(self) -> list[int]:
        """The image's axes, sorted so that channels come first and a frame's own axes last."""
        roles = "CSTZYX" if self.dyes else "CTZYXS"
        return sorted(range(len(self.axes)), key=lambda axis: roles.index(self.axes[axis]))

    @cached_property
    def _sizes(self) -> Shape:
        return tuple(self.shape[axis] for axis in self._order)[: len(self.axes) - self.colour]

    @property
    def _counts(self) -> Shape:
        return self._sizes[: -2 - self.volumes]

    @property
    def _channel_axes(self) -> int:
        return self.axes.count("C") + self.dyes


@dataclass(frozen=True)
class FrameSummary:
    """What one pass over a frame finds, and must be known before any part of it is restored."""

    low: float
    high: float
    """The range of the pixels that are measurements."""
    damaged: bool
    """Whether any pixel is NaN or infinite."""
    saturated: bool
    fill: bool
    """Whether runs of zeros are padding, as from registration, and not darkness."""
    spikes: Array
    """The position of each hot pixel, dead pixel and pixel of a cosmic ray, one to a row."""
    samples: tuple[Box, ...]
    """The whole frame, or else a few equal boxes in it, the one with the widest range first."""

    @property
    def blank(self) -> bool:
        return not self.low < self.high

    @property
    def complete(self) -> bool:
        """Whether every pixel is a measurement."""
        return not (self.damaged or self.fill or len(self.spikes))


class _BlockSummary(NamedTuple):
    low: float
    high: float
    """The range without runs of zeros."""
    damaged: bool
    at_top: int
    near_top: int
    """How many pixels lie at the maximum, and how many just below it."""
    fill_votes: int | None
    """Positive if its runs of zeros look like padding; None if it has none."""
    spikes: Array
    sample: Box


@dataclass(frozen=True, eq=False)
class RawFrame:
    """A frame before background correction. It is pickled without its pixels."""

    stack: Stack
    index: Index
    shoulder: float
    """How sharp a spot the optics can make; a sharper one is a spike. See `least_shoulder`."""
    _scanned: list[_BlockSummary] = field(default_factory=list, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {n: value for n, value in vars(self).items() if n not in ("_pixels", "_measured")}

    @property
    def shape(self) -> Shape:
        return self.stack.frame_shape

    @cached_property
    def in_memory(self) -> bool:
        return prod(self.shape) <= IN_MEMORY_PIXELS

    def read(self, box: Box) -> Array:
        """Return the grey levels, with NaN wherever a pixel is not a measurement."""
        return self._measured[box] if self.in_memory else self._masked(self._grey(box), box)

    def fill(self, box: Box) -> Array | None:
        """Return a mask of the zeros that are padding, or None if the frame has none."""
        return (self._grey(box) == 0) & np.isnan(self.read(box)) if self.summary.fill else None

    def blocks(self) -> list[Box]:
        """Cut the frame into boxes that fit in memory."""
        return list(cells(whole_box(self.shape), _block_shape(self.shape, IN_MEMORY_PIXELS)))

    def scan(self) -> Iterator[None]:
        """Work towards the `summary`, yielding after each block so that a run can be stopped."""
        for box in self.blocks()[len(self._scanned) :]:
            self._scanned.append(_summarise_block(self._grey(box), box, self.shape, self.shoulder))
            if not self.in_memory:
                yield

    @cached_property
    def summary(self) -> FrameSummary:
        list(self.scan())
        return _combine_blocks(self._scanned, prod(self.shape))

    def _grey(self, box: Box) -> Array:
        return self._pixels[box] if self.in_memory else self.stack.grey(self.index, box)

    @cached_property
    def _pixels(self) -> Array:
        return self.stack.grey(self.index)

    @cached_property
    def _measured(self) -> Array:
        return self._masked(self._pixels, whole_box(self.shape))

    def _masked(self, grey: Array, box: Box) -> Array:
        summary = self.summary
        if not summary.fill and not len(summary.spikes):
            return grey
        masked = grey.copy()
        if summary.fill and (fill := zero_runs(grey)) is not None:
            masked[fill | mixed_with_fill(grey, fill)] = np.nan
        within = summary.spikes - [part.start for part in box]
        masked[tuple(within[((within >= 0) & (within < grey.shape)).all(1)].T)] = np.nan
        return masked


def _summarise_block(
    grey: Array, box: Box, shape: tuple[int, ...], shoulder: float
) -> _BlockSummary:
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
    if at_top >= FEWEST_SATURATED:
        # Counts of a few photons have wide steps, so the next level down always counts as near.
        near = min(high - (high - low) / 128, values.max(where=values < high, initial=low))
        near_top = int(np.count_nonzero(values >= near)) - at_top
    sample = _sample_box(grey, box, shape) if grey.shape != shape and values.size else box
    votes = None if runs is None else fill_votes(grey, runs)
    places = np.stack(spiked, axis=1) + [part.start for part in box]
    return _BlockSummary(float(low), float(high), damaged, at_top, near_top, votes, places, sample)


def _combine_blocks(found: list[_BlockSummary], pixels: int) -> FrameSummary:
    votes = [block.fill_votes for block in found if block.fill_votes is not None]
    # Padding that fills whole blocks has no edge within a block, and so gets no votes.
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
    saturated = max(FEWEST_SATURATED, near_top + 1) <= at_top <= pixels / 2
    varied = sorted((b for b in found if b.low < b.high), key=lambda b: b.low - b.high) or found[:1]
    picks = sorted({len(varied) * number // SAMPLES for number in range(SAMPLES)})
    samples = tuple(varied[pick].sample for pick in picks)
    damaged = any(block.damaged for block in found)
    spiked = np.concatenate([block.spikes for block in found])
    return FrameSummary(low, high, damaged, saturated, fill, spiked, samples)


def _sample_box(grey: Array, box: Box, shape: tuple[int, ...]) -> Box:
    """Return a box around a block's most extreme pixel, since most of a frame may be empty."""
    sparse = np.nan_to_num(grey[..., ::4, ::4], posinf=0, neginf=0)
    # Zeros, which may be fill, do not count.
    deviation = np.abs(sparse - sparse.mean()) * (sparse != 0)
    peak = np.unravel_index(deviation.argmax(), sparse.shape)
    sides, strides = _block_shape(shape, IN_MEMORY_PIXELS // SAMPLES), (1, 4, 4)[-len(shape) :]
    starts = (
        min(max(part.start + int(at) * stride - side // 2, 0), n - side)
        for part, at, stride, side, n in zip(box, peak, strides, sides, shape, strict=True)
    )
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))


def _block_shape(shape: Shape, most: int) -> Shape:
    """Cut sides to powers of two. Files are stored by planes, so blocks are wider than deep."""
    sides, stretch = list(shape), (8, 1, 1)[-len(shape) :]
    while prod(sides) > most:
        axis = max(range(len(sides)), key=lambda axis: (sides[axis] - 1) * stretch[axis])
        sides[axis] = 1 << (sides[axis] - 1).bit_length() - 1
    return tuple(sides)


@dataclass(frozen=True, eq=False)
class FrameOptions:
    """How the background of a channel's frames is corrected."""

    background: BackgroundSettings
    flat: Array | None
    neighbours: Sequence[Stack]
    """Other files of a series, for a rolling background."""
    sparse: bool
    """Whether the recipe takes the objects to be sparse."""
    sweep_psf: Array | None = None
    """The PSF, if the frames show shadows through a focus sweep. Their halos are not background."""


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame as a solver sees it. It is pickled without its pixels.

    The background is estimated once on the whole frame, so any part can be corrected by itself.
    """

    raw: RawFrame
    options: FrameOptions
    dark: bool
    """Whether the objects are darker than the background."""

    def __getstate__(self) -> dict[str, Any]:
        return {n: value for n, value in vars(self).items() if n not in ("samples", "noise")}

    @property
    def stack(self) -> Stack:
        return self.raw.stack

    @property
    def index(self) -> Index:
        return self.raw.index

    @property
    def shape(self) -> Shape:
        return self.raw.shape

    @property
    def summary(self) -> FrameSummary:
        return self.raw.summary

    def read(self, box: Box) -> Patch:
        """Return the corrected grey levels of a box, and its masks."""
        if not self.raw.in_memory:
            return self._corrected(box)
        grey, *masks = self.samples[0]
        return Patch(grey[box], *(None if mask is None else mask[box] for mask in masks))

    def uncorrected(self, box: Box) -> Array:
        """Return finite grey levels that still hold their background."""
        return self._finite(self.raw.read(box), box)

    def unmeasured(self, box: Box) -> Array | None:
        """Return a mask of padding and unlit corners, which the result takes from the input."""
        masks = [mask for mask in (self.raw.fill(box), self._outside(box)) if mask is not None]
        return np.logical_or.reduce(masks) if masks else None

    def prepare(self) -> None:
        """Do the slow part of reading now."""
        _ = self.samples if self.raw.in_memory else self.correction

    @cached_property
    def samples(self) -> list[Patch]:
        """The whole corrected frame if it fits in memory, or else a few parts of it."""
        return [self._corrected(box) for box in self.summary.samples]

    @cached_property
    def noise(self) -> NoiseEstimator:
        return NoiseEstimator(self.samples, self.dark, self.options.sparse)

    @cached_property
    def background_level(self) -> float:
        """The grey level of the corrected frame where there are no objects."""
        estimated = self.options.background.background in ("wavelet", "rolling")
        if estimated and self._swept and self.correction is not None:
            return self.correction.level
        return float(np.median([median_level(patch.grey, patch.missing) for patch in self.samples]))

    @cached_property
    def correction(self) -> Correction | None:
        """The background and how it is taken out; None if the frame is left as it is."""
        settings, low = self.options.background, self.summary.low
        if self.summary.blank or settings.background == "none":
            return None
        if self.options.flat is not None:
            return flat_field_correction(self.options.flat, self.shape)
        if settings.background == "rolling":
            grey = self.uncorrected(probe := self.summary.samples[-1])
            common = self._rolling(probe, illumination_level(grey, self.dark))
            if self._swept and self.raw.in_memory:
                return self._swept_rolling(grey, common(probe))
            return background_correction(common, median_level(grey), self.dark, low)
        factor = binning(self.shape, settings)
        if self._swept and settings.background == "wavelet":
            factor, rounds = (
                BIN if self.raw.in_memory else max(BIN, factor),
                settings.wavelet_rounds,
            )
            light = self._swept_background(coarse := self._binned(factor), factor, rounds)
            if self.raw.in_memory and median_level(coarse / light.clip(1e-12)) < CROWDED:
                factor //= 2  # the gaps between the objects of a bloom are small
                light = self._swept_background(self._binned(factor), factor, rounds)
            return background_correction(
                partial(enlarged, light, factor), median_level(light), True, low
            )
        coarse = self._binned(factor)
        for plane in coarse.reshape(-1, *coarse.shape[-2:]):
            plane[:] = binned_background(plane, factor, self.dark, settings)
        return background_correction(
            partial(enlarged, coarse, factor), median_level(coarse), self.dark, low
        )

    def _corrected(self, box: Box) -> Patch:
        raw, missing = self.raw.read(box), self._outside(box)
        grey = self._finite(raw, box)
        if not self.summary.complete and not (finite := np.isfinite(raw)).all():
            missing = ~finite if missing is None else missing | ~finite
        saturated = raw == np.float32(self.summary.high) if self.summary.saturated else None
        if self.correction is not None:
            grey = self.correction.applied(grey, box)
        return Patch(grey, missing, saturated)

    def _finite(self, raw: Array, box: Box) -> Array:
        if self._round_field is not None and (outside := self._outside(box)) is not None:
            raw = np.where(outside, enlarged(self._round_field[1], FIELD_BIN, box), raw)
        if self.summary.complete:
            return raw
        finite = np.isfinite(raw).any() or self.summary.blank
        return filled(raw) if finite else np.full_like(raw, self.summary.low)

    @cached_property
    def _round_field(self) -> tuple[Array, Array] | None:
        """A binned mask of the corners outside a round field of view, and values to fill them."""
        if not (self.dark and self.options.sparse and self.raw.in_memory and len(self.shape) == 2):
            return None
        plane = self.raw.read(whole_box(self.shape))
        if (outside := unlit_corners(plane)) is None:
            return None
        return outside, filled(np.where(outside, np.nan, binned(plane, FIELD_BIN)))

    def _outside(self, box: Box) -> Array | None:
        if self._round_field is None:
            return None
        outside = self._round_field[0]
        for axis, part in enumerate(box):
            bins = np.arange(part.start, part.stop) // FIELD_BIN
            outside = outside.take(bins, axis, mode="clip")
        return outside

    def _binned(self, factor: int) -> Array:
        coarse = np.empty((*self.shape[:-2], *(n // factor for n in self.shape[-2:])), np.float32)
        for box in self.raw.blocks():
            bins = (slice(part.start // factor, part.stop // factor) for part in box[-2:])
            coarse[(*box[:-2], *bins)] = binned(self.uncorrected(box), factor)
        return coarse

    @property
    def _swept(self) -> bool:
        """Whether the background is estimated with the halos of a focus sweep taken out."""
        usable = self.summary.low >= 0 and min(self.shape) >= 8 * BIN
        return self.options.sweep_psf is not None and usable

    def _swept_background(self, coarse: Array, factor: int, rounds: int) -> Array:
        psf, seen = self.options.sweep_psf, None
        assert psf is not None
        if (outside := self._outside(whole_box(self.shape))) is not None:
            seen = ~outside[::factor, ::factor][: len(coarse), : coarse.shape[1]]
        return clear_water(coarse, psf, factor, self._wavelet_levels(factor), rounds, seen)

    def _wavelet_levels(self, factor: int) -> int:
        levels = wavelet_levels(self.shape, self.options.background)
        return max(levels - factor.bit_length() + 1, 1)

    def _swept_rolling(self, grey: Array, common: Array) -> Correction:
        """Divide by what the neighbours have in `common`, such as dust, and by this frame's light.

        An animal that stays in place is in `common` too, and is first taken out of it.
        """
        box, psf = whole_box(self.shape), self.options.sweep_psf
        assert psf is not None
        if (outside := self._outside(box)) is not None:
            common = np.where(outside, grey, common)
        light, share = large_shadows(common, psf, self._wavelet_levels(BIN), 1)
        if share.any():
            common += (enlarged(light, BIN, box) - common) * enlarged(share, BIN, box)
        ratio = binned(grey, BIN) / np.maximum(binned(common, BIN), DIMMEST_LIGHT * light.max())
        own = self._swept_background(ratio, BIN, rounds=0)
        common *= enlarged(own, BIN, box)
        return background_correction(
            partial(part_of, common), median_level(light * own), True, self.summary.low
        )

    def _rolling(self, probe: Box, level: float) -> "partial[Array]":
        """Return a function that gives a box of the background that the neighbours share.

        Each is scaled to `level` within `probe`, against flicker. Blank or unreadable ones are
        left out.
        """
        count, stack = self.options.background.rolling_frames, self.stack
        nearby = [(stack, index) for index in stack.neighbours(self.index, count)]
        others = []
        for other, index in nearby or [(each, self.index) for each in self.options.neighbours]:
            with suppress(InputError):
                if gain := flicker_gain(other.stored_grey(index, probe), level, self.dark):
                    others.append((other, index, gain))
        if len(others) < FEWEST_NEIGHBOURS:
            raise InputError(
                f"A rolling background needs at least {FEWEST_NEIGHBOURS} other frames of the same "
                "size: along T, or else in other files. For one frame, choose 'wavelet'."
            )
        return partial(_shared_background, others, self.dark)


def _shared_background(others: list[tuple[Stack, Index, float]], dark: bool, box: Box) -> Array:
    frames = [stack.stored_grey(index, box) for stack, index, _ in others]
    return rolling_background(frames, [gain for *_, gain in others], dark)


def read_flat(settings: BackgroundSettings) -> Array | None:
    """Return the flat field as finite grey levels, or None if the settings use none."""
    if settings.background != "flat-field":
        return None
    if settings.flat_pixels is not None:
        flat = as_array(settings.flat_pixels.values, "flat field")
    elif settings.flat_file is not None:
        flat = as_array(read_image(settings.flat_file).pixels, "flat field")
    else:
        raise InputError("Flat-field correction needs an image of the empty field. Choose one.")
    return filled(
        luma(flat) if guess_axes(flat.shape, 2).endswith("S") else flat.astype(np.float32)
    )
