"""Simulated sample images. `python -m napari_delad.samples` makes the shipped files again."""

from pathlib import Path
from typing import NamedTuple

from napari_delad.image import Array
from napari_delad.io.images import read_image
from napari_delad.io.recipes import load_recipe
from napari_delad.settings.recipe import Recipe

FOLDER = Path(__file__).resolve().parents[1] / "sample_images"


class Sample(NamedTuple):
    """A simulated image, the sharp truth behind it, and the recipe that restores it."""

    image: Array
    truth: Array
    recipe: Recipe


def load_sample(name: str) -> Sample:
    """Read a simulated sample that is shipped with the package.

    Parameters
    ----------
    name : {"plankton", "fluorescence"}

    Returns
    -------
    Sample
        The image, its truth and its recipe.

    Examples
    --------
    >>> load_sample("fluorescence").image.shape
    (512, 512)
    """
    image, truth = (read_image(FOLDER / f"{name}{part}.png").pixels for part in ("", "_truth"))
    return Sample(image, truth, load_recipe(FOLDER / f"{name}.toml"))
