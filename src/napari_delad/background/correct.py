"""Correct a frame for its background, and estimate the background that a series has in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, Box, filled

DIMMEST_LIGHT = 0.02  # of the median level; dividing by less would only show noise
STRIP = 2**15  # pixels of each frame that are sorted together, within the processor's cache
# The ranks that the rolling background averages, counted from the objects' side, which it avoids.
KEPT_RANKS = (0.4, 0.85)


@dataclass(frozen=True)
class Correction:
    """A subtraction or division that is set for a whole frame, and can be applied to any box."""

    background: Callable[[Box], Array]
    level: float  # the grey level that the background has afterwards
    divides: bool

    def applied(self, grey: Array, box: Box) -> Array:
        background = self.background(box)
        if not self.divides:
            return np.asarray(grey - background + np.float32(self.level))
        gain = np.maximum(background, np.float32(DIMMEST_LIGHT * self.level))
        np.divide(np.float32(self.level), gain, out=gain)
        return np.asarray(np.multiply(grey, gain, out=gain if gain.shape == grey.shape else None))


def background_correction(
    background: Callable[[Box], Array], level: float, dark: bool, low: float
) -> Correction:
    """Put bright objects on a background of zero, and dark objects on an evenly lit one.

    Dark objects absorb a share of the light that reaches them, so the frame is divided by its
    background, unless its lowest value, `low`, is negative and shows an earlier subtraction.
    """
    return Correction(background, level if dark else 0, dark and low >= 0 and level > 0)


def flat_field_correction(flat: Array, shape: tuple[int, ...]) -> Correction:
    """Divide by an image of the empty field, keeping its median grey level."""
    if flat.shape != shape[-flat.ndim :]:
        raise InputError(
            f"The flat field has shape {flat.shape}, but the image's frames have {shape}. "
            "Take it with the same camera settings."
        )
    level = median_level(flat)
    if not level > 0:
        raise InputError("The flat field is mostly zero or negative. Use the lit, empty field.")
    return Correction(partial(part_of, flat), level, divides=True)


def part_of(array: Array, box: Box) -> Array:
    return array[box[-array.ndim :]]


def median_level(frame: Array, missing: Array | None = None) -> float:
    """The median of a finite frame without its `missing` pixels, from a sample if it is large."""
    values = thinned(frame).flatten()
    if missing is not None and not thinned(missing).all():
        values = values[~thinned(missing).ravel()]
    # NumPy's median selects several ranks at once, which is much slower than selecting one.
    values.partition(middle := values.size // 2)
    return (float(values[: (values.size + 1) // 2].max()) + float(values[middle])) / 2


def thinned(frame: Array) -> Array:
    """Every nth row and column, so that at least 256 of each remain."""
    stride = max(1, min(frame.shape[-2:]) // 256)
    return frame[..., ::stride, ::stride]


def illumination_level(frame: Array, dark: bool) -> float:
    """A level that scales with the light, even if a dark object covers most of the frame."""
    return float(np.quantile(thinned(frame), 0.9)) if dark else median_level(frame)


def flicker_gain(frame: Array, level: float, dark: bool) -> float | None:
    """The factor that brings the frame's `illumination_level` to `level`; None if it is blank."""
    sparse = filled(thinned(frame).astype(np.float32))
    if np.ptp(sparse) == 0:
        return None
    own = illumination_level(sparse, dark)
    return level / own if dark and own > 0 and level > 0 else 1.0


def rolling_background(frames: Sequence[Array], gains: Sequence[float], dark: bool) -> Array:
    """The uneven light and the dust that frames share: at each pixel, their trimmed mean.

    Each frame is multiplied by its gain first.
    """
    count, shape = len(frames), frames[0].shape
    first, last = (round(share * count) for share in KEPT_RANKS)
    kept = range(first, max(last, first + 1))
    lower, higher = (np.fmin, np.fmax) if dark else (np.fmax, np.fmin)
    flat = [frame.reshape(-1) for frame in frames]
    background = np.empty(flat[0].size, np.float32)
    buffer = np.empty((count + 1, min(STRIP, background.size)), np.float32)
    for start in range(0, background.size, STRIP):
        out = background[start : start + STRIP]
        spare, *rows = buffer[:, : len(out)]
        for row, frame, gain in zip(rows, flat, gains, strict=True):
            np.multiply(frame[start : start + STRIP], np.float32(gain), out=row, casting="unsafe")
        for a, b in _comparisons(count):
            lower(rows[a], rows[b], out=spare)
            higher(rows[a], rows[b], out=rows[b])
            rows[a], spare = spare, rows[a]
        out[:] = rows[kept[0]]
        with np.errstate(invalid="ignore"):
            for rank in kept[1:]:
                out += rows[rank]
        out /= len(kept)
    return filled(background.reshape(shape))


@cache
def _comparisons(count: int) -> list[tuple[int, int]]:
    """The pairs of Batcher's sorting network, which sorts all pixels with whole-array steps."""

    def pairs() -> Iterator[tuple[int, int]]:
        top = (count - 1).bit_length() - 1
        for bit in (1 << power for power in range(top, -1, -1)):
            limit, wanted, distance = 1 << top, 0, bit
            while distance:
                yield from ((i, i + distance) for i in range(count - distance) if i & bit == wanted)
                limit, wanted, distance = limit >> 1, bit, limit - bit

    return list(pairs())
