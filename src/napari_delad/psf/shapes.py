"""Round 2D PSFs that one width in pixels describes. They have odd sides and are not normalised."""

from collections.abc import Callable
from math import ceil

import numpy as np
from scipy.special import j1

from napari_delad.image import Array

SUBDIVISIONS = 8  # samples along a pixel's side where the profile is steep
CORE_PX, RIM_PX = 6, 1.5  # it is steep this near to the centre and to the rim
AIRY_ZERO = 3.8317  # the first zero of the Bessel function J1


def gaussian(sigma_px: float) -> Array:
    """A Gaussian sampled at the pixel centres, out to four sigmas."""
    reach = ceil(4 * sigma_px)
    bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma_px) ** 2)
    return np.outer(bell, bell)


def disc(radius_px: float) -> Array:
    """The blur of a lens far from focus."""
    return _round(radius_px, lambda r, radius: np.clip((radius - r) * SUBDIVISIONS + 0.5, 0, 1))


def airy(first_zero_px: float) -> Array:
    """The diffraction pattern of a round aperture, out to three times its first dark ring."""

    def profile(r: Array, _: float) -> Array:
        v = np.maximum(AIRY_ZERO * r / first_zero_px, 1e-6)
        return np.asarray((j1(v) / v) ** 2)

    return _round(3 * first_zero_px, profile)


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
    """Mix `psf` with a point that holds a `share` of the light. The result sums to 1."""
    mixed = psf * np.float32((1 - share) / psf.sum())
    mixed[len(psf) // 2, psf.shape[1] // 2] += share
    return np.asarray(mixed)


def _round(radius_px: float, profile: Callable[[Array, float], Array]) -> Array:
    """Average ``profile(r, radius)`` over each pixel of a square that just holds the radius."""
    radius = max(radius_px, 0.25)
    reach = ceil(radius)
    radii = np.arange(0, 1.5 * (reach + 1), 0.25 / SUBDIVISIONS)
    table = profile(radii, radius)

    def mean(y: Array, x: Array, offsets: Array) -> Array:
        squares = np.add.outer(offsets, y)[:, None] ** 2 + np.add.outer(offsets, x) ** 2
        return np.asarray(np.interp(np.sqrt(squares), radii, table).mean((0, 1)))

    # By symmetry one octant is enough. Where the profile is smooth, so are 2x2 samples a pixel.
    y, x = np.tril_indices(reach + 1)
    fine = (np.arange(SUBDIVISIONS) + 0.5) / SUBDIVISIONS - 0.5
    values, r = mean(y, x, fine.std() * np.array([-1, 1])), np.sqrt(y**2 + x**2)
    steep = (r < CORE_PX) | (np.abs(r - radius) < RIM_PX)
    values[steep] = mean(y[steep], x[steep], fine)
    quadrant = np.empty((reach + 1, reach + 1), np.float32)
    quadrant[y, x] = quadrant[x, y] = values
    return np.pad(quadrant, (reach, 0), "reflect")
