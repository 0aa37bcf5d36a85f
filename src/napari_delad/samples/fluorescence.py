"""A simulated widefield image of a cell's microtubules and vesicles."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.signal import fftconvolve

from napari_delad.psf.build import build_psf
from napari_delad.samples import Sample
from napari_delad.settings.recipe import Recipe, with_preset

OPTICS = {"pixel_um": 0.05, "na": 1.2, "wavelength_nm": 600, "n_immersion": 1.333}
CAMERA_OFFSET, READ_NOISE = 100, 2


def simulate_fluorescence(seed: int, side: int = 512, peak_photons: float = 1500) -> Sample:
    """Return a 16-bit frame with photon and read noise, and its sharp truth."""
    rng = np.random.default_rng(seed)
    recipe = with_preset(Recipe(), "widefield").changed(**OPTICS)
    centre = side * (0.45 + 0.5j)
    points, brightness = [], []
    for angle in rng.uniform(0, 2 * np.pi, 70):
        curvature = np.cumsum(rng.normal(0, 1.5e-4, int(side * rng.uniform(0.4, 1))))
        path = np.cumsum(0.5 * np.exp(1j * (angle + rng.normal(0, 0.5) + np.cumsum(curvature))))
        points.append(centre + side * rng.uniform(0.08, 0.16) * np.exp(1j * angle) + path)
        brightness.append(np.full(len(path), rng.uniform(0.5, 1)))
    points.append(centre + side * 0.2 * (rng.normal(size=90) + 1j * rng.normal(size=90)))
    brightness.append(rng.uniform(8, 20, 90))

    at = np.concatenate(points)
    fine = np.histogram2d(
        at.imag, at.real, 2 * side, [(0, side)] * 2, weights=np.concatenate(brightness)
    )[0]
    sharp = gaussian_filter(fine, 2.2).reshape(side, 2, side, 2).sum((1, 3))
    blurred = np.maximum(fftconvolve(sharp, build_psf(recipe.psf), "same"), 0)
    gain = peak_photons / blurred.max()
    image = rng.poisson(gain * blurred) + rng.normal(CAMERA_OFFSET, READ_NOISE, blurred.shape)
    truth = gain * sharp + CAMERA_OFFSET
    return Sample(np.rint(image).astype(np.uint16), np.rint(truth).astype(np.uint16), recipe)
