"""Small simulated scenes, blurred by SciPy rather than by the code under test."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the evaluation data is not here")


def bell(shape, sigma, centre=None):
    centre = [n // 2 for n in shape] if centre is None else centre
    squares = sum((i - c) ** 2 for i, c in zip(np.indices(shape), centre, strict=True))
    psf = np.exp(-squares / (2 * sigma**2))
    return psf / psf.sum()


def blocks(shape=(96, 96), seed=0):
    """Overlapping boxes between 20 and 220."""
    rng, scene = np.random.default_rng(seed), np.full(shape, 60.0)
    for _ in range(int(np.prod(shape[-2:])) // 300 + 3):
        starts = [rng.integers(n) for n in shape]
        scene[tuple(slice(s, s + rng.integers(4, 24)) for s in starts)] = rng.uniform(20, 220)
    return scene


def blurred(scene, psf, noise=1.0, seed=0):
    psf = psf[(None,) * (scene.ndim - psf.ndim)]
    clean = ndimage.convolve(scene.astype(float), psf, mode="reflect")
    return clean + np.random.default_rng(seed).normal(0, noise, scene.shape)


def rms(a, b):
    return float(np.sqrt(np.mean((np.asarray(a, float) - b) ** 2)))


def gain_db(result, image, truth):
    return 20 * np.log10(rms(image, truth) / rms(result, truth))
