"""Describe a PSF in numbers and words."""

import numpy as np

from napari_delad.image import Array
from napari_delad.settings.psf import MODEL_SETTINGS, PsfSettings

MAD_TO_SIGMA = 1.4826


def robust_sigma(values: Array) -> float:
    return float(MAD_TO_SIGMA * np.median(np.abs(values - np.median(values))))


def fwhm(psf: Array) -> tuple[float, ...]:
    """The full width at half maximum along each axis through the peak, in pixels."""
    peak = np.unravel_index(psf.argmax(), psf.shape)
    widths = []
    for axis in range(psf.ndim):
        line = np.pad(np.moveaxis(psf, axis, -1)[peak[:axis] + peak[axis + 1 :]] / psf.max(), 1)
        first, last = np.flatnonzero(line >= 0.5)[[0, -1]]
        left = (line[first] - 0.5) / (line[first] - line[first - 1])
        right = (line[last] - 0.5) / (line[last] - line[last + 1])
        widths.append(float(last - first + left + right))
    return tuple(widths)


def describe(psf: Array, settings: PsfSettings) -> str:
    """Give the PSF's width, and say whether the pixels sample it well enough."""
    widths = fwhm(psf)
    lateral = (widths[-1] + widths[-2]) / 2
    text = f"FWHM {lateral:.1f} px"
    if "na" not in MODEL_SETTINGS[settings.psf_model] or not (settings.na and settings.pixel_um):
        enough = "sample it well" if lateral >= 2 else "are wider than half its core"
        return f"{text}. The pixels {enough}."

    wavelength, index = settings.wavelength_nm / 1000, settings.n_immersion
    text += f" ({lateral * settings.pixel_um:.3g} µm)"
    limits = {"Pixels": (settings.pixel_um, wavelength / (4 * settings.na))}
    if psf.ndim == 3 and settings.z_step_um:
        text += f" across, {widths[0] * settings.z_step_um:.3g} µm along z"
        axial = wavelength / (2 * (index - np.sqrt(index**2 - settings.na**2)))
        limits["Z steps"] = (settings.z_step_um, axial)
    for name, (size, nyquist) in limits.items():
        nyquist /= 2 if settings.psf_model == "confocal" else 1
        verdict = "sample it well" if size <= nyquist else "are too coarse for its finest detail"
        text += f". {name} {verdict} (Nyquist: {nyquist:.3g} µm)"
    return text + "."
