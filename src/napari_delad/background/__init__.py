"""Estimate uneven light and haze, and take it out.

`wavelet` estimates it from one plane, and `water` from a focus sweep's shadowgraph. `correct`
applies an estimate or a flat field, and has the rolling estimate from neighbouring frames.
"""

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
    """Estimate the smooth background under the objects, in each plane and colour by itself.

    Parameters
    ----------
    image : array_like
        A plane, a colour image or a stack.
    objects : {"auto", "bright", "dark"}
        Whether the objects are brighter or darker than the background.
    levels : int
        Levels of the db6 wavelet transform. The background holds no detail finer than about
        ``2**levels`` pixels. Small images get fewer levels.
    rounds : int
        How often the objects are cut out and the rest is smoothed.
    paper : bool
        Follow the recipe in the DELAD paper exactly.

    Returns
    -------
    numpy.ndarray
        The background, as float32 of the image's shape and in its grey levels.

    Examples
    --------
    >>> import numpy as np
    >>> from napari_delad import estimate_background
    >>> image = np.full((128, 128), 100.0)
    >>> image[60:64, 60:64] += 500
    >>> round(float(estimate_background(image)[62, 62]))
    100
    """
    recipe = Recipe().changed(
        background="wavelet-paper" if paper else "wavelet",
        objects=objects,
        wavelet_levels=levels,
        wavelet_rounds=rounds,
    )
    array = as_array(image)
    background = np.empty(array.shape, np.float32)
    planes, out = array, background
    if guess_axes(array.shape, 2).endswith("S"):
        planes, out = np.moveaxis(array, -1, 0), np.moveaxis(background, -1, 0)
    for index in np.ndindex(planes.shape[:-2]):
        out[index] = wavelet_background(planes[index], recipe.objects, recipe.ground)
    return background
