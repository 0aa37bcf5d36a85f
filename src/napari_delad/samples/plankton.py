"""A simulated extended-depth-of-field (EDOF) shadowgraph of plankton, with dust on the sensor."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy import fft

from napari_delad.image import Array
from napari_delad.psf.sweep import sweep_transfer
from napari_delad.samples import Sample
from napari_delad.samples.organisms import KINDS, Sketch
from napari_delad.settings.recipe import Recipe, with_preset

PIXEL_UM = 22.5
LIGHT, VIGNETTING = 215, 0.25
DEPTHS = np.linspace(0.05, 0.9, 6)  # from the middle of the sweep, where 1 is either end
CORE_PX = 0.6
SPECKS_PER_MEGAPIXEL = 12


def simulate_plankton(
    seed: int, side: int = 1024, radius_px: float = 30, noise: float = 1
) -> Sample:
    """Return an 8-bit frame with vignetting, dust and noise, and its evenly lit, sharp truth."""
    rng, megapixels = np.random.default_rng(seed), side**2 / 2**20
    margin = int(radius_px) + max(largest for _, _, (_, largest) in KINDS) // 2
    grid = fft.next_fast_len(side + 2 * margin, real=True)
    layers = np.ones((len(DEPTHS), grid, grid), np.float32)
    placed: list[tuple[Array, int]] = []
    for draw, per_megapixel, sizes in KINDS:
        for _ in range(max(1, round(per_megapixel * megapixels))):
            size = int(rng.integers(*sizes))
            centre = max(
                rng.uniform(0.06, 0.94, (6, 2)) * side,
                key=lambda at: min((np.hypot(*(at - p)) - s / 2 for p, s in placed), default=0),
            )
            placed.append((centre, size))
            sketch = Sketch(size, rng.uniform(0, 2 * np.pi))
            draw(sketch, rng)
            cast(layers[rng.integers(len(DEPTHS))], sketch.absorption(), *centre.astype(int))

    k = frequencies(grid)
    core = np.exp(-0.5 * (CORE_PX * k) ** 2)
    transfers = [sweep_transfer(k, radius_px, depth) * core for depth in DEPTHS]
    sharp, blurred = shadowgraph(list(layers), transfers)
    for place in rng.integers(side, size=(round(SPECKS_PER_MEGAPIXEL * megapixels), 2)):
        cast(blurred, dust_shadow(rng, rng.uniform(2.5, 4.5), rng.uniform(0.08, 0.25)), *place)

    frame = np.s_[:side, :side]
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    light = 1 - VIGNETTING * ((x - 0.1) ** 2 + (y + 0.05) ** 2) / 2
    image = LIGHT * light * blurred[frame]
    image += rng.normal(size=image.shape) * noise * np.sqrt(np.maximum(image, 0) / LIGHT)
    truth = LIGHT * np.median(light) * sharp[frame]
    recipe = with_preset(Recipe(), "edof").changed(radius_px=radius_px, pixel_um=PIXEL_UM)
    return Sample(_eight_bit(image), _eight_bit(truth), recipe)


def _eight_bit(image: Array) -> Array:
    return np.asarray(np.clip(np.rint(image), 0, 255), np.uint8)


def frequencies(side: int) -> Array:
    """Return the radial frequency on a square's real FFT grid, in radians a pixel."""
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
