"""Fetch the flat field that settings name."""

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, as_array, filled, guess_axes
from napari_delad.io.images import read_image
from napari_delad.pipeline.stack import luma
from napari_delad.settings.methods import BackgroundSettings


def read_flat(settings: BackgroundSettings) -> Array | None:
    if settings.background != "flat-field":
        return None
    if settings.flat_pixels is not None:
        flat = as_array(settings.flat_pixels.values, "flat field")
    elif settings.flat_file is not None:
        flat = as_array(read_image(settings.flat_file).pixels, "flat field")
    else:
        raise InputError("Flat-field correction needs an image of the empty field. Choose one.")
    return filled(
        luma(flat) if guess_axes(flat.shape, 2).endswith("S") else flat.astype(np.float32)
    )
