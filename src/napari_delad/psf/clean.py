"""Bring a PSF as users have it into the form that the engines expect."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from napari_delad.errors import InputError
from napari_delad.image import Array, as_array, check_psf_size
from napari_delad.psf.measure import robust_sigma

SMALLEST_BEAD_IMAGE = 9


def as_psf(data: ArrayLike) -> Array:
    """Return `data` as a finite 2D or 3D array with something in it."""
    check_psf_size(getattr(data, "shape", ()))
    psf = as_array(data, "PSF")
    check_psf_size(psf.shape)
    while psf.ndim > 2 and len(psf) == 1:
        psf = psf[0]
    colour = psf.ndim == 3 and psf.shape[2] in (3, 4) and min(psf.shape[:2]) > 4
    if colour and np.all(psf[..., 1:3] == psf[..., :1]):
        psf = psf[..., 0]
    if psf.ndim > 3:
        raise InputError(f"The PSF has shape {psf.shape}. It must be one 2D or 3D grey image.")
    if not np.isfinite(psf).all():
        raise InputError("The PSF holds NaN or infinite values. Replace them, or crop them away.")
    if psf.max() <= 0:
        raise InputError("The PSF has no positive value. Choose an image of a bright point.")
    return psf


def clean_psf(data: ArrayLike) -> tuple[Array, list[str]]:
    """Return the PSF centred, trimmed, without offset and summing to 1, and what was done."""
    psf, notes = as_psf(data).astype(np.float64), []
    if _has_corner_origin(psf):
        psf = np.fft.fftshift(psf)
        notes.append("The PSF had its origin in the corner and was centred.")
    elif (bead := _without_offset(psf)) is not None:
        psf = bead
        notes.append("A camera offset was subtracted from the PSF.")
    psf = np.maximum(psf, 0)
    origin = np.array(psf.shape) // 2
    if (centre := _stray_centre(psf, origin)) is not None:
        notes.append(f"The PSF lay {np.linalg.norm(centre - origin):.0f} px off and was centred.")
        origin = centre
    if abs(psf.sum() - 1) > 1e-3:
        notes.append("The PSF was scaled to sum to 1.")
    return (_trimmed(psf, origin) / psf.sum()).astype(np.float32), notes


def resample_psf(psf: Array, spacing: Sequence[float], target: Sequence[float]) -> Array:
    """Share out each voxel's light among the voxels of another size that it overlaps."""
    ratios = np.divide(target, spacing)
    reaches = np.ceil(np.array(psf.shape) / 2 / ratios - 0.5).astype(int)
    check_psf_size(tuple(2 * reaches + 1))
    # Imported here because it takes a fifth of a second and few runs need it.
    from scipy.interpolate import PchipInterpolator

    for axis, (ratio, reach) in enumerate(zip(ratios, reaches, strict=True)):
        edges = np.arange(psf.shape[axis] + 1) - psf.shape[axis] // 2 - 0.5
        light = np.insert(np.cumsum(psf, axis, dtype=np.float64), 0, 0, axis)
        new_edges = np.clip((np.arange(-reach, reach + 2) - 0.5) * ratio, edges[0], edges[-1])
        psf = np.diff(PchipInterpolator(edges, light, axis)(new_edges), axis=axis)
    return np.asarray(np.maximum(psf, 0) / psf.sum(), np.float32)


def _spread(psf: Array, centre: Array) -> float:
    """The root mean square distance of the light from `centre`."""
    marginals = _marginals(psf)
    squares = [m @ (np.arange(len(m)) - c) ** 2 for m, c in zip(marginals, centre, strict=True)]
    return float(np.sqrt(sum(squares)))


def _marginals(psf: Array) -> list[Array]:
    axes = set(range(psf.ndim))
    return [psf.sum(tuple(axes - {axis})) / psf.sum() for axis in range(psf.ndim)]


def _has_corner_origin(psf: Array) -> bool:
    """True if the first pixel is bright and the light wraps around every edge from there."""
    if psf.flat[0] < 0.5 * psf.max() or min(psf.shape) < 3:
        return False
    light, middle = np.maximum(psf, 0), np.array(psf.shape) // 2
    symmetric = np.abs(light - np.roll(np.flip(light), 1, range(psf.ndim))).sum() < light.sum()
    return symmetric and _spread(np.fft.fftshift(light), middle) < 0.8 * _spread(light, middle)


def _without_offset(psf: Array) -> Array | None:
    """Return a bead without the level plateau and noise around it, or None if there are none."""
    if min(psf.shape[-2:]) < SMALLEST_BEAD_IMAGE:
        return None
    rim = np.concatenate([psf[..., [0, -1]].ravel(), psf[..., [0, -1], :].ravel()])
    level, noise = np.median(rim), robust_sigma(rim)
    raised = level > 4 * noise and level * psf.size > 0.2 * psf.sum()
    sunk = noise > 0 and np.mean(rim < 0) > 0.2
    level_throughout = np.median(psf) - level <= noise + 0.02 * abs(level)
    if not ((raised or sunk) and level_throughout and psf.max() > 1.02 * level + 10 * noise):
        return None
    bead = psf - level
    smooth = ndimage.uniform_filter(bead, 3)
    parts, _ = ndimage.label(smooth > 3 * noise / np.sqrt(3**psf.ndim) + 1e-6 * smooth.max())
    return np.where(parts == parts.flat[smooth.argmax()], bead, 0)


def _stray_centre(psf: Array, origin: Array) -> Array | None:
    """Return the centre of a symmetric blob that lies off the origin. Camera shake is left be."""
    core = np.where(psf > 0.25 * psf.max(), psf, 0)
    exact = np.array([m @ np.arange(len(m)) for m in _marginals(core)])
    centre = np.rint(exact).astype(int)
    width = _spread(core, exact)
    if width == 0 or np.linalg.norm(exact - origin) < max(1.5, width):
        return None
    offsets = np.argwhere(core) - exact
    mirrored = ndimage.map_coordinates(psf, (exact - offsets).T, order=1)
    lopsided = np.abs(mirrored - psf[core > 0]).sum() / core.sum()
    lateral = np.linalg.eigvalsh(offsets[:, -2:].T @ offsets[:, -2:])
    return centre if lopsided < 0.3 and lateral[0] > 0.2 * lateral[1] else None


def _trimmed(psf: Array, origin: Array) -> Array:
    """The smallest odd-sided array that holds all the light and has `origin` in its middle."""
    lit = [np.flatnonzero(marginal)[[0, -1]] for marginal in _marginals(psf)]
    margins = [
        (max(last - at, at - first) - (at - first), max(last - at, at - first) - (last - at))
        for (first, last), at in zip(lit, origin, strict=True)
    ]
    return np.pad(psf[tuple(slice(first, last + 1) for first, last in lit)], margins)
