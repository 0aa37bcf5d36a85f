"""PSFs given by one width in pixels, for those who know no optics. None is normalised."""

from collections.abc import Callable
from math import ceil

import numpy as np

from napari_delad.image import Array

SUBDIVISIONS = 8
CORE_PX, RIM_PX = 6, 1.5


def gaussian(sigma_px: float) -> Array:
    reach = ceil(4 * sigma_px)
    bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma_px) ** 2)
    return np.outer(bell, bell)


def disc(radius_px: float) -> Array:
    """The blur of a lens far from focus."""
    return _round(radius_px, lambda r, radius: np.clip((radius - r) * SUBDIVISIONS + 0.5, 0, 1))


def swept_disc(radius_px: float, sweep: str) -> Array:
    """The mean of discs whose radius sweeps from 0 to `radius_px`: a sharp core in a halo.

    A disc of radius a adds 1 / (pi a^2) at every r < a, and the mean over the sweep has a closed
    form: sqrt(R^2 - r^2) / r when a = R |sin t|, and (R - r) / r when a is uniform.
    """

    def profile(r: Array, radius: float) -> Array:
        r = np.clip(r, 0.25 / SUBDIVISIONS, radius)
        inside = radius - r
        return np.asarray((np.sqrt(inside * (radius + r)) if sweep == "sinusoidal" else inside) / r)

    return _round(radius_px, profile)


def with_sharp_share(psf: Array, share: float) -> Array:
    """A normalised `psf` that leaves a `share` of the light where it is."""
    mixed = psf * np.float32((1 - share) / psf.sum())
    mixed[len(psf) // 2, psf.shape[1] // 2] += share
    return np.asarray(mixed)


def _round(radius_px: float, profile: Callable[[Array, float], Array]) -> Array:
    """The pixels of a `profile`, a function of the distance and the radius at which it ends."""
    radius = max(radius_px, 0.25)
    reach = ceil(radius)
    radii = np.arange(0, radius + 1, 0.25 / SUBDIVISIONS)
    table = profile(radii, radius)

    def mean(y: Array, x: Array, offsets: Array) -> Array:
        squares = np.add.outer(offsets, y)[:, None] ** 2 + np.add.outer(offsets, x) ** 2
        return np.asarray(np.interp(np.sqrt(squares), radii, table).mean((0, 1)))

    # One octant is enough, and between core and rim so are two points a side of the same spread.
    y, x = np.tril_indices(reach + 1)
    fine = (np.arange(SUBDIVISIONS) + 0.5) / SUBDIVISIONS - 0.5
    values, r = mean(y, x, fine.std() * np.array([-1, 1])), np.sqrt(y**2 + x**2)
    steep = (r < CORE_PX) | (np.abs(r - radius) < RIM_PX)
    values[steep] = mean(y[steep], x[steep], fine)
    quadrant = np.empty((reach + 1, reach + 1), np.float32)
    quadrant[y, x] = quadrant[x, y] = values
    return np.pad(quadrant, (reach, 0), "reflect")
