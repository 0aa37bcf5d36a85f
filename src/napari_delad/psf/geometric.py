"""PSFs given by one width in pixels, for those who know no optics. None is normalised."""

from collections.abc import Callable
from math import ceil

import numpy as np

from napari_delad.image import Array
from napari_delad.psf.radial import pixel_average

SUBDIVISIONS = 8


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


def _round(radius_px: float, profile: Callable[[Array, float], Array]) -> Array:
    """The pixels of a `profile`, a function of the distance and the radius at which it ends."""
    radius = max(radius_px, 0.25)
    side = 2 * ceil(radius) + 1
    planes = pixel_average(lambda r: profile(r[:, None], radius), (side, side), SUBDIVISIONS)
    return np.asarray(planes[0])
