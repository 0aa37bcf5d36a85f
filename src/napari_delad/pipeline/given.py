"""Match PSFs to an image: a given one to its voxel size, and one to each of its channels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, check_psf_size
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.psf.build import build_psf
from napari_delad.psf.clean import as_psf, clean_psf, resample_psf
from napari_delad.settings.psf import PsfSettings
from napari_delad.settings.recipe import Recipe


class GivenPsf(NamedTuple):
    raw: Array
    psfs: list[Array]
    """One, or one for each channel if the file has channels."""
    notes: list[str]


def read_given(settings: PsfSettings) -> GivenPsf | None:
    if settings.psf_model != "given":
        return None
    if settings.psf_pixels is not None:
        pixels, header = settings.psf_pixels.values, Header()
    elif settings.psf_file is not None:
        lazy, header = open_image(settings.psf_file)
        check_psf_size(lazy.shape)
        pixels = np.asarray(lazy)
    else:
        return None
    axes = header.axes or ""
    raws = [
        as_psf(each)
        for each in (np.moveaxis(pixels, axes.index("C"), 0) if "C" in axes else [pixels])
    ]
    psfs, remarks = zip(*map(clean_psf, raws), strict=True)
    notes = list(dict.fromkeys(note for own in remarks for note in own))
    if (spacings := _spacings(settings, header, raws[0].ndim)) is not None:
        notes.append("The PSF was resampled to the image's voxel size.")
        psfs = tuple(resample_psf(psf, *spacings) for psf in psfs)
    return GivenPsf(raws[0], list(psfs), notes)


def by_wavelength(recipe: Recipe, wavelengths: Sequence[float], planes: int | None) -> Array:
    """Simulate a PSF for each channel."""
    each = {nm: build_psf(recipe.changed(wavelength_nm=nm).psf, planes) for nm in set(wavelengths)}
    return by_channel([each[nm] for nm in wavelengths])


def by_channel(psfs: Sequence[Array]) -> Array:
    """Stack the channels' PSFs about their origins."""
    widest = np.max([psf.shape for psf in psfs], axis=0)
    pads = (
        [
            (w // 2 - n // 2, w - n - (w // 2 - n // 2))
            for w, n in zip(widest, psf.shape, strict=True)
        ]
        for psf in psfs
    )
    return np.stack(list(map(np.pad, psfs, pads)))


def _spacings(
    settings: PsfSettings, header: Header, ndim: int
) -> tuple[list[float], list[float]] | None:
    """The PSF's voxel size and the image's, if they differ on an axis that both state."""
    image = [settings.z_step_um, settings.pixel_um, settings.pixel_um][-ndim:]
    own = settings.psf_spacing_um or [header.z_step_um, header.pixel_um, header.pixel_um][-ndim:]
    if settings.psf_spacing_um is not None and (len(own) != ndim or None in image):
        raise InputError(
            f"Resampling this PSF needs {ndim} values in psf_spacing_um, and the image's "
            "pixel_um and, for a volume, z_step_um."
        )
    pairs = [(a, b) if a and b else (1.0, 1.0) for a, b in zip(own, image, strict=True)]
    before, after = map(list, zip(*pairs, strict=True))
    return None if np.allclose(before, after, rtol=0.005) else (before, after)
