"""Simulate the PSF that settings describe."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, check_psf_size
from napari_delad.psf.optics import optical_psf
from napari_delad.psf.pupil import Pupil
from napari_delad.psf.shapes import disc, gaussian, swept_disc, with_sharp_share
from napari_delad.settings.psf import FITTED_SETTING, PsfSettings

WIDEST_VOLUME_PSF = 127
DEEPEST_VOLUME_PSF = 63
SWEEP_VIEW_PLANES = 7  # each is a whole sweep to compute, and they barely differ


def gibson_lanni(shape: Sequence[int], spacing_um: float | Sequence[float], **optics: Any) -> Array:
    """Simulate a widefield PSF on a given grid, by the model of Gibson and Lanni.

    Parameters
    ----------
    shape : sequence of int
        The sizes along YX or ZYX.
    spacing_um : float or sequence of float
        The voxel's size on each axis.
    **optics
        `na`, `wavelength_nm`, `n_immersion` and the other PSF settings in docs/settings.md. The
        model is scalar unless `vectorial` is true.

    Returns
    -------
    ndarray
        The PSF as float32, with its focus at index ``n // 2`` and a sum of 1. A later plane is
        focused deeper in the sample.

    References
    ----------
    Gibson and Lanni, J. Opt. Soc. Am. A 9, 154 (1992).

    Examples
    --------
    >>> psf = gibson_lanni((31, 63, 63), (0.2, 0.08, 0.08), na=1.4, wavelength_nm=520)
    >>> bool(psf[15, 31, 31] == psf.max())
    True
    """
    sides, spacing = np.ravel(shape), np.ravel(spacing_um)
    numbers = sides.dtype.kind in "iu" and spacing.dtype.kind in "iuf"
    if not (
        numbers and len(sides) in (2, 3) and min(sides) > 0 and len(spacing) in (1, len(sides))
    ):
        raise InputError(
            f"A PSF of shape {shape} and spacing {spacing_um} cannot be made. Give two or "
            "three positive whole sizes, and a spacing for each."
        )
    if not np.all(np.isfinite(spacing) & (spacing > 0)):
        raise InputError(f"The spacing must be positive, not {spacing_um}.")
    settings = PsfSettings.checked({"psf_model": "gibson-lanni", "vectorial": False, **optics})
    return psf_on_grid(settings, tuple(sides.tolist()), np.full(len(sides), spacing, float))


def simulate_psf(model: str, planes: int | None = None, **settings: Any) -> Array:
    """Simulate the PSF of a named model, on a grid that just holds it.

    Parameters
    ----------
    model : str
        A value of the setting `psf_model`, such as "confocal" or "edof".
    planes : int, optional
        The number of planes in the stack that the PSF is for. Without it, the PSF is 2D.
    **settings
        The model's settings, as in docs/settings.md.

    Returns
    -------
    ndarray
        The PSF as float32, with its focus at index ``n // 2`` and a sum of 1.

    Examples
    --------
    >>> simulate_psf("gaussian", sigma_px=2).shape
    (17, 17)
    """
    if planes is not None and planes < 1:
        raise InputError(f"A volume has at least one plane, not {planes}.")
    return build_psf(PsfSettings.checked({"psf_model": model, **settings}), planes)


def build_psf(settings: PsfSettings, planes: int | None = None) -> Array:
    """Simulate the PSF that `settings` describe: 2D, or 3D for a stack of so many `planes`."""
    model = settings.psf_model
    if model == "given":
        raise InputError("Choose a PSF model to simulate.")
    if model in FITTED_SETTING:
        width = getattr(settings, FITTED_SETTING[model])
        if width is None:
            raise InputError(f"This PSF needs {FITTED_SETTING[model]}, or an image to fit it to.")
        if model == "edof":
            halo = _normalised(swept_disc(width, settings.sweep))
            share = settings.sharp_share
            return with_sharp_share(halo, share) if share else halo
        return _normalised((gaussian if model == "gaussian" else disc)(width))

    if settings.pixel_um is None:
        raise InputError("Simulating this PSF needs the size of a pixel in µm (pixel_um).")
    pupil = Pupil(settings, settings.laser_nm if model == "two-photon" else settings.wavelength_nm)
    sweep = (settings.sweep_um or 0) / 2 if model == "focus-sweep" else 0
    if planes is None:
        side = 2 * ceil(pupil.reach(sweep) / settings.pixel_um) + 1
        return psf_on_grid(settings, (side, side), np.full(2, settings.pixel_um))
    if settings.z_step_um is None:
        raise InputError("A PSF for a volume needs the distance between planes in µm (z_step_um).")
    depth = min(2 * planes - 1, DEEPEST_VOLUME_PSF)
    cone = depth // 2 * settings.z_step_um
    if model in ("confocal", "two-photon"):  # they reject the light from out of focus
        cone = 0
    elif model == "light-sheet":
        cone = min(cone, settings.sheet_um)
    side = min(2 * ceil(pupil.reach(sweep + cone) / settings.pixel_um) + 1, WIDEST_VOLUME_PSF)
    spacing = np.array([settings.z_step_um, settings.pixel_um, settings.pixel_um])
    return psf_on_grid(settings, (depth, side, side), spacing)


def side_view(settings: PsfSettings, width: int) -> tuple[Array, float]:
    """A cut along the axis through a few depths of field, and its z step in µm."""
    assert settings.na is not None and settings.pixel_um is not None
    step = settings.n_immersion * settings.wavelength_nm / 1000 / settings.na**2 / 6
    planes = SWEEP_VIEW_PLANES if settings.psf_model == "focus-sweep" else DEEPEST_VOLUME_PSF
    spacing = np.array([step, settings.pixel_um, settings.pixel_um])
    return psf_on_grid(settings, (planes, 1, width), spacing)[:, 0], step


def psf_on_grid(
    settings: PsfSettings, shape: tuple[int, ...], spacing: Array, smooth: bool = False
) -> Array:
    """Simulate an optical PSF on a given grid. For `smooth`, see `optical_psf`."""
    check_psf_size(shape)
    z = (np.arange(shape[0]) - shape[0] // 2) * spacing[0] if len(shape) == 3 else np.zeros(1)
    psf = optical_psf(settings, z, (shape[-2], shape[-1]), spacing[-2:], smooth)
    return _normalised(psf.reshape(shape))


def _normalised(psf: Array) -> Array:
    return np.asarray(psf / psf.sum(dtype=np.float64), np.float32)
