"""Simulated fluorescence samples: a cell in one plane, and a z-stack of filaments and spots."""

from typing import Any

import numpy as np
from scipy import fft
from scipy.ndimage import gaussian_filter
from scipy.signal import fftconvolve

from napari_delad.image import Array
from napari_delad.psf.build import build_psf
from napari_delad.samples import Sample
from napari_delad.settings.recipe import Recipe, with_preset

PLANE_OPTICS = {"pixel_um": 0.05, "na": 1.2, "wavelength_nm": 600, "n_immersion": 1.333}
CAMERA_OFFSET, READ_NOISE = 100, 2


def simulate_fluorescence(seed: int, side: int = 512, peak_photons: float = 1500) -> Sample:
    """Return a 16-bit frame with photon and read noise, and its sharp truth."""
    rng = np.random.default_rng(seed)
    recipe = with_preset(Recipe(), "widefield").changed(**PLANE_OPTICS)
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


VOLUME_OPTICS = {"pixel_um": 0.09, "z_step_um": 0.25, "na": 1.2, "n_immersion": 1.333}
MARGIN = np.array([6, 16, 16])  # voxels of specimen around the stack, whose light reaches into it
SPACING_UM = 0.04  # between the points that objects are drawn with


def simulate_volume(
    seed: int,
    shape: tuple[int, int, int] = (32, 160, 160),
    peak_photons: float = 1000,
    thickness_um: float = 0.22,
    **optics: Any,
) -> Sample:
    """Return a 16-bit stack with photon and read noise, and its sharp float32 truth.

    `thickness_um` is the full width at half maximum of the finest objects. `optics` are PSF
    settings such as `na`, `pixel_um` and `psf_model`.
    """
    rng = np.random.default_rng(seed)
    recipe = with_preset(Recipe(), "widefield").changed(axes="ZYX", **VOLUME_OPTICS | optics)
    voxel = np.array([recipe.psf.z_step_um, recipe.psf.pixel_um, recipe.psf.pixel_um])
    whole = shape + 2 * MARGIN
    extent = whole * voxel
    cubic_um = extent.prod()
    objects = [
        *(_filament(rng, extent) for _ in range(int(cubic_um / 90) + 2)),
        *(_shell(rng, extent) for _ in range(int(cubic_um / 700) + 1)),
        *(_spot(rng, extent) for _ in range(int(cubic_um / 15) + 3)),
    ]
    points = np.concatenate([at for at, _ in objects]) / voxel
    light = np.concatenate([np.full(len(at), each) for at, each in objects])
    sharp = gaussian_filter(_drawn(points, light, whole), thickness_um / 2.355 / voxel)

    stack = tuple(slice(m, m + n) for m, n in zip(MARGIN, shape, strict=True))
    blurred = np.maximum(_convolved(sharp, build_psf(recipe.psf, shape[0]))[stack], 0)
    gain = np.float32(peak_photons / blurred.max())
    image = rng.poisson(gain * blurred) + rng.normal(CAMERA_OFFSET, READ_NOISE, shape)
    image = np.rint(image).clip(0, 65535).astype(np.uint16)
    return Sample(image, gain * sharp[stack] + CAMERA_OFFSET, recipe)


def _filament(rng: np.random.Generator, extent: Array) -> tuple[Array, float]:
    """A gently bending line that lies mostly flat, as in an adherent cell."""
    count = int(extent[1:].mean() * rng.uniform(0.5, 1.2) / SPACING_UM)
    heading = rng.normal(size=3) + np.cumsum(rng.normal(0, 0.05, (count, 3)), 0)
    heading[:, 0] *= 0.3
    path = np.cumsum(SPACING_UM * heading / np.linalg.norm(heading, axis=1, keepdims=True), 0)
    return rng.uniform(0, extent) + path - path[count // 2], rng.uniform(0.4, 1)


def _shell(rng: np.random.Generator, extent: Array) -> tuple[Array, float]:
    """A sphere's surface, covered evenly by a Fibonacci lattice."""
    radius = min(rng.uniform(0.6, 1.5), extent.min() / 4)
    count = int(4 * np.pi * (radius / SPACING_UM) ** 2) + 1
    height = (2 * np.arange(count) + 1) / count - 1
    ring = np.sqrt(1 - height**2) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * np.arange(count))
    centre = rng.uniform(0.2 * extent, 0.8 * extent)
    surface = centre + radius * np.column_stack([height, ring.real, ring.imag])
    return surface, rng.uniform(0.03, 0.07)


def _spot(rng: np.random.Generator, extent: Array) -> tuple[Array, float]:
    return rng.uniform(0, extent)[None], rng.uniform(5, 18)


def _drawn(points: Array, light: Array, shape: Array) -> Array:
    """Share each point's light among the eight voxels around it."""
    inside = np.all((points >= 0) & (points < shape - 1), axis=1)
    light, (fraction, corner) = light[inside], np.modf(points[inside])
    volume = np.zeros(shape, np.float32)
    for step in np.ndindex(2, 2, 2):
        share = np.where(step, fraction, 1 - fraction).prod(1)
        np.add.at(volume, tuple((corner + step).astype(int).T), (light * share).astype(np.float32))
    return volume


def _convolved(volume: Array, psf: Array) -> Array:
    sides = list(zip(volume.shape, psf.shape, strict=True))
    size = [fft.next_fast_len(max(n + k // 2, k), real=True) for n, k in sides]
    whole = fft.irfftn(fft.rfftn(volume, size) * fft.rfftn(psf, size), size)
    return np.asarray(whole[tuple(slice(k // 2, k // 2 + n) for n, k in sides)])
