"""A simulated extended-depth-of-field shadowgraph of plankton."""

import numpy as np
from scipy.signal import fftconvolve

from napari_delad.image import Array
from napari_delad.psf.geometric import swept_disc
from napari_delad.samples import Sample
from napari_delad.samples.organisms import KINDS, Sketch
from napari_delad.settings.presets import with_preset
from napari_delad.settings.recipe import Recipe

PIXEL_UM = 22.5
LIGHT, VIGNETTING = 215, 0.25
DEPTH_SPREAD = 0.25  # how far from the middle of the sweep an organism lies, of half its range


def simulate_plankton(
    seed: int, side: int = 1024, radius_px: float = 30, noise: float = 1
) -> Sample:
    """Return an 8-bit frame with vignetting and noise, and its evenly lit, sharp truth."""
    rng = np.random.default_rng(seed)
    reach = int(radius_px * (1 + DEPTH_SPREAD)) + 2
    margin = reach + max(largest for _, _, (_, largest) in KINDS)
    sharp, blurred = np.ones((2, side + 2 * margin, side + 2 * margin), np.float32)
    placed: list[tuple[Array, int]] = []
    for draw, per_megapixel, sizes in KINDS:
        for _ in range(max(1, round(per_megapixel * side**2 / 2**20))):
            size = int(rng.integers(*sizes))
            centre = max(
                rng.uniform(0.06, 0.94, (6, 2)) * side,
                key=lambda at: min((np.hypot(*(at - p)) - s / 2 for p, s in placed), default=0),
            )
            placed.append((centre, size))
            sketch = Sketch(size, rng.uniform(0, 2 * np.pi))
            draw(sketch, rng)
            shadow = np.pad(sketch.absorption(), reach)
            top, left = centre.astype(int) + margin - len(shadow) // 2
            area = np.s_[top : top + len(shadow), left : left + len(shadow)]
            sharp[area] *= 1 - shadow
            psf = _psf_at(rng.uniform(0, DEPTH_SPREAD), radius_px)
            blurred[area] *= 1 - fftconvolve(shadow, psf, "same")

    frame = np.s_[margin:-margin, margin:-margin]
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    light = 1 - VIGNETTING * ((x - 0.1) ** 2 + (y + 0.05) ** 2) / 2
    image = LIGHT * light * blurred[frame]
    image += rng.normal(size=image.shape) * noise * np.sqrt(np.maximum(image, 0) / LIGHT)
    truth = LIGHT * np.median(light) * sharp[frame]
    recipe = with_preset(Recipe(), "edof").changed(radius_px=radius_px, pixel_um=PIXEL_UM)
    return Sample(_eight_bit(image), _eight_bit(truth), recipe)


def _psf_at(depth: float, radius_px: float) -> Array:
    """Off the middle of the sweep, the focus runs further past on one side than on the other."""
    far, near = (swept_disc(radius_px * (1 + sign * depth), "sinusoidal") for sign in (1, -1))
    near = np.pad(near, (len(far) - len(near)) // 2)
    return np.asarray((1 + depth) / 2 * far / far.sum() + (1 - depth) / 2 * near / near.sum())


def _eight_bit(image: Array) -> Array:
    return np.asarray(np.clip(np.rint(image), 0, 255), np.uint8)
