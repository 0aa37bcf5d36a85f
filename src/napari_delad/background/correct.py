"""Take a background out of a frame."""

import numpy as np

from napari_delad.background.wavelet import wavelet_background
from napari_delad.errors import InputError
from napari_delad.image import Array
from napari_delad.settings.methods import BackgroundSettings
from napari_delad.settings.recipe import Objects

DIMMEST_LIGHT = 0.02  # of the usual level; dividing by less would only show noise


def without_background(frame: Array, dark: bool, settings: BackgroundSettings) -> Array:
    objects: Objects = "dark" if dark else "bright"
    if frame.ndim == 2:
        return without(frame, wavelet_background(frame, objects, settings), dark)
    return without(frame, np.stack([wavelet_background(p, objects, settings) for p in frame]), dark)


def without(frame: Array, ground: Array, dark: bool) -> Array:
    """Put bright objects on a ground of zero, and dark objects on an evenly lit one."""
    if not dark:
        return np.asarray(frame - ground)
    if frame.min() >= 0 and usual_level(ground) > 0:
        # Dark objects absorb a share of the light that reaches them, so the ground divides.
        return flat_fielded(frame, ground)
    return np.asarray(frame - ground + usual_level(ground))


def flat_fielded(frame: Array, flat: Array) -> Array:
    """Divide by an image of the empty field, keeping its usual grey level."""
    if flat.shape != frame.shape[-flat.ndim :]:
        raise InputError(
            f"The flat field has shape {flat.shape}, but the image's frames have {frame.shape}. "
            "Take it with the same camera settings."
        )
    level = usual_level(flat)
    if not level > 0:
        raise InputError("The flat field is mostly zero or negative. Use the lit, empty field.")
    gain = np.maximum(flat, np.float32(DIMMEST_LIGHT * level))
    np.divide(np.float32(level), gain, out=gain)
    return np.asarray(np.multiply(frame, gain, out=gain if gain.shape == frame.shape else None))


def usual_level(frame: Array) -> float:
    stride = max(1, min(frame.shape[-2:]) // 256)
    return float(np.median(frame[..., ::stride, ::stride]))
