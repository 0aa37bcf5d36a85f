"""Uneven light: estimating it, and taking it out."""

import numpy as np
from numpy.typing import ArrayLike

from napari_delad.background.wavelet import wavelet_background
from napari_delad.image import Array, as_array, guess_axes
from napari_delad.settings.recipe import Objects, Recipe


def estimate_background(
    image: ArrayLike,
    objects: Objects = "auto",
    levels: int = 7,
    rounds: int = 3,
    paper: bool = False,
) -> Array:
    """Return the smooth ground under the objects, as float32 of the image's shape.

    Each plane and colour is treated by itself. `paper` follows the DELAD paper to the letter.
    """
    recipe = Recipe().changed(
        background="wavelet-paper" if paper else "wavelet",
        objects=objects,
        wavelet_levels=levels,
        wavelet_rounds=rounds,
    )
    array = as_array(image)
    ground = np.empty(array.shape, np.float32)
    planes, out = array, ground
    if guess_axes(array.shape, 2).endswith("S"):
        planes, out = np.moveaxis(array, -1, 0), np.moveaxis(ground, -1, 0)
    for index in np.ndindex(planes.shape[:-2]):
        out[index] = wavelet_background(planes[index], recipe.objects, recipe.ground)
    return ground
