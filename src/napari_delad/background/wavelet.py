"""The iterative wavelet estimate: cut the objects out, keep the lowest db6 band, and repeat."""

import numpy as np
import pywt
from scipy.ndimage import uniform_filter

from napari_delad.background.trend import objects_are_dark, polynomial_trend, robust_spread
from napari_delad.image import Array, binned, filled
from napari_delad.settings.methods import BackgroundSettings
from napari_delad.settings.recipe import Objects

WAVELET = "db6"
WORKING_SIDE = 256
HAZE_WIDTH = 5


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
    coarse = binned(plane, 2**halvings)
    ground = trend = polynomial_trend(coarse)
    for _ in range(settings.wavelet_rounds):
        # Smoothing lets faint, wide haze stand out from the noise, so that it is cut out too.
        excess = uniform_filter(ground - coarse if dark else coarse - ground, HAZE_WIDTH)
        cleared = np.where(excess > robust_spread(excess[::2, ::2]), ground, coarse)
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


def _enlarged(plane: Array, shape: tuple[int, ...], factor: int) -> Array:
    """Interpolate linearly between the centres of the bins, and carry on past the outer ones."""
    if factor == 1:
        return plane
    for length in reversed(shape):
        plane = np.ascontiguousarray(plane.T)
        position = (np.arange(length, dtype=np.float32) + 0.5) / factor - 0.5
        below = np.clip(np.floor(position), 0, len(plane) - 2)
        rise = np.diff(plane, axis=0)[below.astype(int)]
        rise *= (position - below)[:, None]
        plane = np.add(rise, plane[below.astype(int)], out=rise)
    return plane
