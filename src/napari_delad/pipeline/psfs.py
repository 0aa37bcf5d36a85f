"""Read or simulate the PSFs that a recipe names, matched to the voxel size and the channels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, StoredArray, as_array, check_psf_size
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.psf.build import build_psf
from napari_delad.psf.clean import as_psf, clean_psf, resample_psf
from napari_delad.psf.depth import at_planes
from napari_delad.settings.psf import PsfSettings


class GivenPsf(NamedTuple):
    raw: Array
    psfs: list[Array]
    """One, or one for each channel if the file has channels."""
    notes: list[str]
    spacing: tuple[float | None, ...]
    """The voxel size of `psfs` along Z, Y and X, as far as it is known."""


def stored_psf(pixels: Any, channel_axis: int | None) -> StoredArray:
    """Check a PSF that was given as an array, and make it a recipe's value."""
    check_psf_size(getattr(pixels, "shape", ()))
    if channel_axis is None:
        return StoredArray(as_psf(pixels))
    return StoredArray(np.moveaxis(as_array(pixels, "PSF"), channel_axis, 0))


def read_given(settings: PsfSettings, planewise: bool = False) -> GivenPsf | None:
    """Return the PSF as a run takes it; with `planewise`, only the focal plane of a volume."""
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
    axes = (header.axes or "") if settings.psf_axes == "auto" else settings.psf_axes
    if "C" in axes and len(axes) != pixels.ndim:
        raise InputError(f"psf_axes = {axes} does not fit a PSF of shape {pixels.shape}.")
    raws = [
        as_psf(each)
        for each in (np.moveaxis(pixels, axes.index("C"), 0) if "C" in axes else [pixels])
    ]
    psfs, remarks = zip(*map(clean_psf, raws), strict=True)
    notes = list(dict.fromkeys(note for own in remarks for note in own))
    if (spacings := _spacings(settings, header, raws[0].ndim)) is not None:
        notes.append("The PSF was resampled to the image's voxel size.")
        psfs = tuple(resample_psf(psf, *spacings) for psf in psfs)
    if planewise and psfs[0].ndim == 3:
        notes.append("The focal plane of the 3D PSF was used for every plane.")
        focal = [psf[psf.max((1, 2)).argmax()] for psf in psfs]
        psfs = tuple(plane / plane.sum() for plane in focal)
    spacing = (
        settings.z_step_um or header.z_step_um,
        *[settings.pixel_um or header.pixel_um] * 2,
    )
    return GivenPsf(raws[0], list(psfs), notes, spacing)


def simulated_by_channel(settings: PsfSettings, planes: int | None) -> Array:
    """Simulate the PSF, or a stack with one for each channel if the settings list their optics."""
    counts = {len(values) for values in settings.channel_lists().values()} or {1}
    if len(counts) > 1:
        raise InputError(f"The lists {', '.join(settings.channel_lists())} differ in length.")
    owns = [settings.of_channel(number) for number in range(counts.pop())]
    restored = {own for number, own in enumerate(owns) if not settings.passes_through(number)}
    built = {own: build_psf(at_planes(own, planes), planes) for own in restored}
    point = identity_psf(2 if planes is None else 3)
    psfs = [point if settings.passes_through(n) else built[own] for n, own in enumerate(owns)]
    alike = len(built) == 1 and "transmitted" not in (settings.channel_modes or ())
    listed = settings.channel_wavelengths_nm is not None
    return psfs[0] if len(psfs) == 1 or (alike and not listed) else stack_psfs(psfs)


def identity_psf(ndim: int) -> Array:
    """Return the PSF that leaves an image as it is."""
    return np.ones([1] * ndim, np.float32)


def stack_psfs(psfs: Sequence[Array]) -> Array:
    """Stack the channels' PSFs, padded to one shape with their origins aligned."""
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
    """Return the PSF's voxel size and the image's, if they differ on an axis that both state."""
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
