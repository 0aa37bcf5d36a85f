"""Simulate how a focus sweep images shadows at different depths, and dust near the sensor."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy import fft

from napari_delad.image import Array


def frequencies(side: int) -> Array:
    """The size of each frequency of a square's real FFT, in radians a pixel."""
    return np.asarray(2 * np.pi * np.hypot(fft.fftfreq(side)[:, None], fft.rfftfreq(side)), "f4")


def shadowgraph(layers: Sequence[Array], transfers: Sequence[Array]) -> tuple[Array, Array]:
    """The sharp and the blurred transmission of periodic layers, each with its own transfer."""
    sharp, absorbed = np.ones_like(layers[0]), np.zeros(transfers[0].shape, np.complex64)
    for layer, transfer in zip(layers, transfers, strict=True):
        absorbed += fft.rfft2(sharp - (sharp := sharp * layer)) * transfer
    return sharp, 1 - fft.irfft2(absorbed, sharp.shape)


def cast(layer: Array, shadow: Array, row: int, column: int) -> None:
    """Darken a periodic layer by a `shadow` that is centred on a pixel."""
    rows, columns = (
        (np.arange(n) + at - n // 2) % side
        for n, at, side in zip(shadow.shape, (row, column), layer.shape, strict=True)
    )
    layer[rows[:, None], columns] *= 1 - shadow


def dust_shadow(rng: Generator, width: float, depth: float) -> Array:
    """A speck near the sensor, which the sweep does not blur, with the rings of diffraction."""
    reach = int(5 * width) + 1
    y, x = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    r2 = ((y - rng.random()) ** 2 * rng.uniform(0.8, 1.25) + (x - rng.random()) ** 2) / width**2
    rings = np.cos(rng.uniform(0, 1) * r2 + rng.normal(0, 0.5))
    return np.asarray(depth * rings * np.exp(-r2 / rng.uniform(2, 5)), np.float32)
