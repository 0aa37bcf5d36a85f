"""How far the edge of a tile disturbs its restoration."""

from itertools import combinations

import numpy as np
from scipy import fft

from napari_delad.engines.noise import Statistics
from napari_delad.image import Array

FADED = 0.01  # of the filter's peak
SPARE = 8
FARTHEST = 256


def least_reach(psf: Array) -> list[int]:
    """The blur's own: light from any further off does not arrive at all."""
    return [k // 2 + SPARE for k in psf.shape]


def reach(psf: Array, statistics: Statistics) -> list[int]:
    """On each axis, how far the Wiener filter rings. A blur with zeros rings for many widths.

    A volume's filter is looked at from three sides.
    """
    margins = least_reach(psf)
    for axes in combinations(range(psf.ndim), 2):
        flat = psf.sum(tuple(set(range(psf.ndim)) - set(axes)))
        shape = [fft.next_fast_len(2 * max(FARTHEST, k), real=True) for k in flat.shape]
        down, across = (
            np.sin(np.pi * f) ** 2 for f in (fft.fftfreq(shape[0]), fft.rfftfreq(shape[1]))
        )
        roughness = 10 * (statistics.noise**2 + statistics.misfit**2) / statistics.detail**2
        otf = fft.rfft2(flat, shape)
        wiener = fft.irfft2(
            otf.conj() / (abs(otf) ** 2 + roughness * np.add.outer(down, across)), shape
        )
        for side, axis in enumerate(axes):
            energy = np.roll(np.square(wiener).sum(1 - side), flat.shape[side] // 2)
            distances = np.abs(fft.fftfreq(len(energy), 1 / len(energy)))
            far = int(distances[energy >= FADED**2 * energy.max()].max()) + SPARE
            margins[axis] = max(margins[axis], min(far, FARTHEST))
    return margins
