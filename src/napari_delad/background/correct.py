"""Take a background out of a frame."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, Box

DIMMEST_LIGHT = 0.02  # of the usual level; dividing by less would only show noise


@dataclass(frozen=True)
class Correction:
    """What is done to a frame, fixed on all of it so that any part can be corrected alone."""

    ground: Callable[[Box], Array]
    level: float
    """Where the ground is put."""
    divides: bool

    def applied(self, grey: Array, box: Box) -> Array:
        ground = self.ground(box)
        if not self.divides:
            return np.asarray(grey - ground + np.float32(self.level))
        gain = np.maximum(ground, np.float32(DIMMEST_LIGHT * self.level))
        np.divide(np.float32(self.level), gain, out=gain)
        return np.asarray(np.multiply(grey, gain, out=gain if gain.shape == grey.shape else None))


def evening(ground: Callable[[Box], Array], level: float, dark: bool, low: float) -> Correction:
    """Put bright objects on a ground of zero, and dark objects on an evenly lit one.

    Dark objects absorb a share of the light that reaches them, so the ground divides, unless the
    frame's `low` end shows that something was subtracted from it.
    """
    return Correction(ground, level if dark else 0, dark and low >= 0 and level > 0)


def flat_fielding(flat: Array, shape: tuple[int, ...]) -> Correction:
    """Divide by an image of the empty field, keeping its usual grey level."""
    if flat.shape != shape[-flat.ndim :]:
        raise InputError(
            f"The flat field has shape {flat.shape}, but the image's frames have {shape}. "
            "Take it with the same camera settings."
        )
    level = usual_level(flat)
    if not level > 0:
        raise InputError("The flat field is mostly zero or negative. Use the lit, empty field.")
    return Correction(partial(part_of, flat), level, divides=True)


def part_of(array: Array, box: Box) -> Array:
    return array[box[-array.ndim :]]


def usual_level(frame: Array, missing: Array | None = None) -> float:
    """The median of a finite frame, thinned, without its `missing` pixels."""
    values = thinned(frame).flatten()
    if missing is not None and not thinned(missing).all():
        values = values[~thinned(missing).ravel()]
    # NumPy's median selects several ranks at once, which is much slower than selecting one.
    values.partition(middle := values.size // 2)
    return (float(values[: (values.size + 1) // 2].max()) + float(values[middle])) / 2


def thinned(frame: Array) -> Array:
    stride = max(1, min(frame.shape[-2:]) // 256)
    return frame[..., ::stride, ::stride]
