"""Simulated sample images. `python -m napari_delad.samples` makes the shipped files again."""

from pathlib import Path
from typing import NamedTuple

from napari_delad.image import Array
from napari_delad.io.images import read_image
from napari_delad.io.recipes import load_recipe
from napari_delad.settings.recipe import Recipe

FOLDER = Path(__file__).resolve().parents[1] / "sample_images"


class Sample(NamedTuple):
    image: Array
    truth: Array
    recipe: Recipe
    """Its optics, pixel size and preset."""


def load_sample(name: str) -> Sample:
    """Read "plankton" or "fluorescence"."""
    image, truth = (read_image(FOLDER / f"{name}{part}.png").pixels for part in ("", "_truth"))
    return Sample(image, truth, load_recipe(FOLDER / f"{name}.toml"))
