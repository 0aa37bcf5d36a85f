"""Grey levels along a line, and the width of a peak in them."""

from collections.abc import Sequence

import numpy as np

from napari_delad.image import Array, luma
from napari_delad.psf.measure import robust_sigma

LEAST_PEAK = 5  # in deviations of the noise


def line_profile(plane: Array, vertices: Array) -> Array:
    """Sample a grey or colour plane once a pixel along (row, column) vertices; NaN outside it."""
    along = _lengths(vertices)
    samples = np.arange(min(along[-1], 4 * sum(plane.shape)) + 0.5)
    points = np.array([np.interp(samples, along, coordinate) for coordinate in vertices.T])
    last = np.array(plane.shape[:2])[:, None] - 1
    inside = np.all((points >= -0.5) & (points <= last + 0.5), axis=0)
    points = np.clip(points, 0, last)
    levels = np.zeros(len(samples))
    for corner in np.ndindex(2, 2):
        at = np.floor(points).astype(int) + np.array(corner)[:, None]
        values = plane[tuple(np.minimum(at, last))]
        levels += np.prod(1 - np.abs(points - at), 0) * (
            luma(values) if plane.ndim == 3 else values
        )
    return np.where(inside, levels, np.nan)


def distances(vertices: Array, steps: Sequence[float], count: int) -> Array:
    """Return how far along the line each of its samples lies, if pixels are `steps` apart."""
    scaled = _lengths(vertices * np.array(steps))
    return np.asarray(np.interp(np.arange(count), _lengths(vertices), scaled))


def _lengths(vertices: Array) -> Array:
    return np.insert(np.cumsum(np.hypot(*np.diff(vertices, axis=0).T)), 0, 0)


def profile_fwhm(along: Array, levels: Array) -> float | None:
    """Return the full width at half maximum of a profile's main peak or dip, in `along`'s unit.

    The base is the mean of the profile's two ends. Return None if those differ by half the peak's
    height, or if the peak does not stand clear of the noise.
    """
    along, levels = along[np.isfinite(levels)], levels[np.isfinite(levels)]
    if len(levels) < 5:
        return None
    end = max(len(levels) // 10, 1)
    first, last = levels[:end].mean(), levels[-end:].mean()
    heights = levels - (first + last) / 2
    peak = int(np.abs(heights).argmax())
    noise = robust_sigma(np.diff(levels, 2)) / 6**0.5
    if abs(heights[peak]) <= max(LEAST_PEAK * noise, 2 * abs(first - last)):
        return None
    edges = []
    for side in (np.s_[peak:], np.s_[peak::-1]):
        shares = heights[side] / heights[peak]
        if not (below := int((shares < 0.5).argmax())):
            return None
        edges.append(np.interp(0.5, shares[[below, below - 1]], along[side][[below, below - 1]]))
    return float(edges[0] - edges[1])
