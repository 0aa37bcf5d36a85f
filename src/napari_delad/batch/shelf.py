"""Open the images of a batch, decoding each small one once however many neighbours it serves."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from napari_delad.batch.plan import Source
from napari_delad.cache import Cache
from napari_delad.errors import InputError
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.survey import HELD_PIXELS
from napari_delad.settings.recipe import Recipe


def neighbour_count(recipe: Recipe) -> int:
    return recipe.ground.rolling_frames if recipe.ground.background == "rolling" else 0


class Shelf:
    def __init__(self, recipe: Recipe, lazy: bool = False) -> None:
        """With `lazy`, pixels stay in their files, for workers to read."""
        self.open = lru_cache(neighbour_count(recipe) + 1)(open_image if lazy else _read_if_small)
        self.lazy, self._kept = lazy, Cache()

    def scene(
        self, source: Source, neighbours: Sequence[Source], recipe: Recipe
    ) -> tuple[Scene, Header]:
        others = []
        for neighbour in neighbours:
            with suppress(InputError):  # it is reported when its own turn comes
                others.append(self.open(*neighbour)[0])
        pixels, header = self.open(*source)
        return Scene(pixels, recipe, others, self._kept), header


def _read_if_small(path: str, series: int) -> tuple[Any, Header]:
    pixels, header = open_image(path, series)
    stays_lazy = pixels.size > HELD_PIXELS and pixels.reads_in_part
    return pixels if stays_lazy else np.asarray(pixels), header
