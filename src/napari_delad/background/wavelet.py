"""The iterative wavelet estimate: cut the objects out, keep the lowest db6 band, and repeat."""

import numpy as np
import pywt

from napari_delad.background.trend import objects_are_dark, polynomial_trend, robust_spread
from napari_delad.image import Array, filled
from napari_delad.settings.methods import BackgroundSettings
from napari_delad.settings.recipe import Objects

WAVELET = "db6"
WORKING_SIDE = 256


def wavelet_background(plane: Array, objects: Objects, settings: BackgroundSettings) -> Array:
    plane = filled(plane.astype(np.float32, copy=False))
    dark = objects_are_dark(plane) if objects == "auto" else objects == "dark"
    if settings.background == "wavelet-paper":
        low, high = plane.min(), plane.max()
        origin, span = (high, low - high) if dark else (min(low, 0), high - min(low, 0))
        return np.asarray(origin + span * _as_published((plane - origin) / (span or 1), settings))

    # The lowest band is so smooth that binning changes nothing but the time taken.
    levels = max(1, min(settings.wavelet_levels, int(np.log2(max(plane.shape))) - 2))
    halvings = int(np.clip(np.log2(min(plane.shape) / WORKING_SIDE), 0, max(levels - 3, 0)))
    binned = _binned(plane, 2**halvings)
    ground = trend = polynomial_trend(binned)
    for _ in range(settings.wavelet_rounds):
        excess = ground - binned if dark else binned - ground
        cleared = np.where(excess > 3 * robust_spread(excess), ground, binned)
        ground = trend + lowest_band(cleared - trend, levels - halvings)
    return _enlarged(ground.astype(np.float32), plane.shape, 2**halvings)


def _as_published(plane: Array, settings: BackgroundSettings) -> Array:
    """The paper's recipe, for bright objects and data on 0..1."""
    levels = max(1, min(settings.wavelet_levels, pywt.dwt_max_level(min(plane.shape), WAVELET)))
    ground = np.where(plane > plane.mean(), 0, plane)
    for _ in range(settings.wavelet_rounds):
        ground = np.minimum(lowest_band(ground, levels), np.sqrt(plane) / 2)
    return ground


def lowest_band(plane: Array, levels: int) -> Array:
    """Decompose `levels` times and rebuild from the approximation alone."""
    for axis in (0, 1):
        lengths = []
        for _ in range(levels):
            lengths.append(plane.shape[axis])
            plane = pywt.dwt(plane, WAVELET, "symmetric", axis)[0]
        for length in reversed(lengths):
            plane = pywt.idwt(plane, None, WAVELET, "symmetric", axis).take(range(length), axis)
    return plane


def _binned(plane: Array, factor: int) -> Array:
    rows, columns = (n // factor for n in plane.shape)
    tall = plane[: rows * factor, : columns * factor].reshape(rows, factor, -1).mean(1)
    return np.asarray(tall.reshape(rows, columns, factor).mean(2))


def _enlarged(binned: Array, shape: tuple[int, ...], factor: int) -> Array:
    """Interpolate linearly between the centres of the bins, and carry on past the outer ones."""
    if factor == 1:
        return binned
    for length in reversed(shape):
        binned = np.ascontiguousarray(binned.T)
        position = (np.arange(length, dtype=np.float32) + 0.5) / factor - 0.5
        below = np.clip(np.floor(position), 0, len(binned) - 2)
        rise = np.diff(binned, axis=0)[below.astype(int)]
        rise *= (position - below)[:, None]
        binned = np.add(rise, binned[below.astype(int)], out=rise)
    return binned
