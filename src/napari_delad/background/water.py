"""The light that clear water would let through, under shadows that a focus sweep has blurred.

In a bloom the halos overlap, so that light lies above every pixel. It shows again between the
objects once the frame is roughly restored, as the level that most bright pixels share.
"""

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import fft, ndimage

from napari_delad.background.wavelet import lowest_band
from napari_delad.image import Array, binned

BIN = 4
SMOOTHING = 0.7  # bins
SAMPLES_PER_SIDE = 96
BRIGHTEST_SHARE = 0.1  # of the frame, which at least must be clear
# The degree of each surface in turn, and within what share of the last one a pixel counts as clear.
SURFACES = ((2, 0.04),) * 4 + ((2, 0.025), (4, 0.025), (4, 0.02), (4, 0.015), (4, 0.015))
LOCAL_TOLERANCE = 0.025
DEEP_SHADOW, LARGEST_DIRT = 0.08, 600  # a share of the light; pixels


def clear_water(
    coarse: Array, psf: Array, factor: int, levels: int, rounds: int, seen: Array | None = None
) -> Array:
    """The ground under a plane that has been binned by `factor`. Only `seen` bins count."""
    return _ground(_restored(coarse, psf, factor), levels, rounds, seen)


def large_shadows(common: Array, psf: Array, levels: int, rounds: int) -> tuple[Array, Array]:
    """Find large shadows in what neighbouring frames have in `common`, since they are no dirt.

    Return, binned by `BIN`, the clear water and the share to which it should take their place.
    """
    sharp = _restored(binned(common, BIN), psf, BIN)
    water = _ground(sharp, levels, rounds, None)
    labels = ndimage.label(sharp < (1 - DEEP_SHADOW) * water)[0]
    large = np.bincount(labels.ravel(), minlength=1) * BIN**2 > LARGEST_DIRT
    large[0] = False
    if not large.any():
        return water, np.zeros_like(water)
    near = ndimage.maximum_filter(large[labels], 2 * (len(psf) // BIN) + 9)
    return water, ndimage.uniform_filter(near.astype(np.float32), 7)


def _restored(coarse: Array, psf: Array, factor: int) -> Array:
    """Inverse-filter the plane, taking it to be mirrored at its edges."""
    frequencies = [np.pi * np.arange(n, dtype=np.float32) / n for n in coarse.shape]
    down, across = (
        np.cos(np.outer(f / factor, np.arange(n, dtype=np.float32) - n // 2))
        for f, n in zip(frequencies, psf.shape, strict=True)
    )
    smoothing = np.outer(*(np.exp(-0.5 * (SMOOTHING * f) ** 2) for f in frequencies))
    spectrum = fft.dctn(coarse) * smoothing / np.maximum(down @ psf @ across.T, 0.01)
    return np.asarray(fft.idctn(spectrum), np.float32)


def _ground(sharp: Array, levels: int, rounds: int, seen: Array | None) -> Array:
    seen = np.ones(sharp.shape, bool) if seen is None or not seen.any() else seen
    light = max(float(np.quantile(sharp[::3, ::3], 0.9)), 1e-12)
    noise = 1.05 * float(np.median(np.abs(np.diff(sharp[::4, ::2])))) / light
    ground = trend = light * _upper_surface(sharp / light, seen, noise)
    for _ in range(rounds):
        residual = sharp - ground
        clear = _closeness(residual / light, max(LOCAL_TOLERANCE, 1.5 * noise)) * seen
        ground = trend + lowest_band(ground - trend + clear * residual, levels)
    return np.asarray(ground, np.float32)


def _upper_surface(plane: Array, seen: Array, noise: float) -> Array:
    """Start from a plane through the brightest pixels, and bend it along those that lie near it."""
    picks = [np.unique(np.linspace(0, n - 1, SAMPLES_PER_SIDE).astype(int)) for n in plane.shape]
    down, across = (legvander(np.linspace(-1, 1, n), 4) for n in plane.shape)
    degrees = np.add.outer(range(5), range(5)).ravel()
    counted = seen[np.ix_(*picks)].ravel() | (not seen[np.ix_(*picks)].any())
    basis = np.kron(down[picks[0]], across[picks[1]])[counted]
    residual, terms = plane[np.ix_(*picks)].ravel()[counted] - 1.0, np.zeros(25)
    bases = {degree: basis[:, degrees <= degree] for degree in (1, 2, 4)}

    def move(degree: int, weights: Array) -> Array:
        # The ridge leaves the surface as it was under large objects, where nothing holds it.
        weighted = bases[degree].T * weights
        normal = weighted @ bases[degree] + (1e-3 * weights.sum() + 1e-9) * np.eye(len(weighted))
        terms[degrees <= degree] += (step := np.linalg.solve(normal, weighted @ residual))
        return np.asarray(residual - bases[degree] @ step)

    for _ in range(8):
        side = np.where(residual > 0, 1 - BRIGHTEST_SHARE, BRIGHTEST_SHARE)
        residual = move(1, side / np.maximum(np.abs(residual), 0.005))
    for degree, tolerance in SURFACES:
        residual = move(degree, _closeness(residual, max(tolerance, noise)))
    return np.asarray(1 + down @ terms.reshape(5, 5) @ across.T, np.float32)


def _closeness(residual: Array, tolerance: float) -> Array:
    return np.asarray(np.exp(-0.5 * np.minimum(np.square(residual / tolerance), 60)))
