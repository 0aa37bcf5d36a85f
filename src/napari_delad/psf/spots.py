"""Find the bright spots in an image of beads, and measure them."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from napari_delad.image import Array, filled
from napari_delad.psf.measure import fwhm, robust_sigma

SIGMAS_ABOVE_NOISE = 8
WIDEST_CORE_PX = 64
HALO_FWHMS = 16
"""How far from a bead its rings and out-of-focus cones are looked for."""
FAINT = 0.1
"""Beside a bead, anything below this share of its height is taken for its halo."""


class Spot(NamedTuple):
    centre: Array
    """Along z, y and x, to a fraction of a voxel."""
    height: float
    width: float
    """The lateral FWHM in pixels, averaged over directions."""
    length: float
    """The lateral FWHM along the longest direction."""
    depth: float
    """The axial FWHM in planes."""
    core: tuple[slice, ...]


def levelled(stack: Array) -> tuple[Array, float]:
    """Return the volume less its median and its hot pixels, and the noise of one voxel."""
    volume = filled(stack.astype(np.float32))
    volume -= np.median(volume)
    cross = np.array([[[0, 1, 0], [1, 0, 1], [0, 1, 0]]], np.float32) / 4
    around = ndimage.correlate(volume, cross, mode="mirror")
    # Where most pixels count nothing, the spread is zero and yet a single count is noise.
    noise = max(robust_sigma(volume - around), 0.5 * (stack.dtype.kind in "ui"))
    hot = volume > 12 * np.abs(around) + SIGMAS_ABOVE_NOISE * noise
    return np.where(hot, around, volume), noise


def find_spots(volume: Array, noise: float) -> list[Spot]:
    """Peaks, brightest first, that fall to half their height before meeting a brighter one."""
    smooth = ndimage.gaussian_filter(volume, 1)
    top = smooth.max(0)
    # Smoothing leaves 0.28 of the noise of a plane, and less of a volume's.
    floor = SIGMAS_ABOVE_NOISE * max(robust_sigma(smooth), 0.28 * noise)
    peaks = np.argwhere(
        (top == ndimage.maximum_filter(top, 5)) & (top > max(floor, top.max() / 500))
    )
    claimed = np.zeros(top.shape, bool)
    spots: list[Spot] = []
    for y, x in peaks[np.argsort(-top[tuple(peaks.T)], kind="stable")]:
        if claimed[y, x]:
            continue
        near = tuple(slice(max(at - WIDEST_CORE_PX, 0), at + WIDEST_CORE_PX + 1) for at in (y, x))
        parts, _ = ndimage.label(top[near] > top[y, x] / 2)
        part = parts == parts[y - near[0].start, x - near[1].start]
        on_a_slope = claimed[near][part].any() or top[near][part].max() > top[y, x]
        if on_a_slope or any(_is_halo(spot, y, x, top[y, x]) for spot in spots):
            continue
        claimed[near] |= part
        corner = np.array([side.start for side in near])
        spots.append(_measured(smooth, np.argwhere(part) + corner))
    return spots


def _is_halo(spot: Spot, y: int, x: int, height: float) -> bool:
    return bool(
        height < FAINT * spot.height
        and np.hypot(y - spot.centre[1], x - spot.centre[2]) < HALO_FWHMS * spot.width
    )


def _measured(smooth: Array, pixels: Array) -> Spot:
    """Measure the spot whose projection is above half its height at `pixels`."""
    first, last = pixels.min(0), pixels.max(0)
    core = (slice(None), *map(slice, first, last + 1))
    box = smooth[core]
    height = float(box.max())
    cap = np.maximum(box - height / 2, 0)
    moments = np.cov(pixels.T, aweights=cap.max(0)[tuple((pixels - first).T)], bias=True)
    # The cap of a Gaussian above half its height has a deviation of 0.196 of the FWHM.
    short, long = np.sqrt(np.maximum(np.linalg.eigvalsh(moments), 0.1)) / 0.196
    centre = np.add(ndimage.center_of_mass(cap), (0, *first))
    return Spot(centre, height, float(np.sqrt(short * long)), float(long), fwhm(box)[0], core)
