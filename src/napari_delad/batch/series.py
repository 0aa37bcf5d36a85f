"""Files that are frames of one series: the neighbours of each, and one calibration for all.

The calibration (the blur and the strength) is saved among the outputs, so that a rerun or a frame
that is added later is treated alike.
"""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from napari_delad.background.wavelet import polynomial_trend
from napari_delad.batch.paths import in_natural_order
from napari_delad.batch.plan import Group, Source
from napari_delad.cache import Cache
from napari_delad.errors import InputError
from napari_delad.events import Step
from napari_delad.image import Array, StoredArray, binned, filled
from napari_delad.io.atomic import atomic_write
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.pipeline.calibration import Calibration, calibrate
from napari_delad.pipeline.channel import REFERENCE_FRAMES
from napari_delad.pipeline.gauge import Measures
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import around
from napari_delad.pipeline.survey import HELD_PIXELS
from napari_delad.settings.base import Stored
from napari_delad.settings.recipe import Recipe


def neighbour_count(recipe: Recipe) -> int:
    return recipe.ground.rolling_frames if recipe.ground.background == "rolling" else 0


class ImageCache:
    """Opens images, and decodes a small one once however many frames have it as a neighbour.

    With `lazy`, the pixels stay in their files for the workers to read.
    """

    def __init__(self, recipe: Recipe, lazy: bool = False) -> None:
        self.open = lru_cache(neighbour_count(recipe) + 1)(open_image if lazy else _read_if_small)
        self.lazy, self._shared = lazy, Cache()

    def scene(
        self, source: Source, neighbours: Sequence[Source], recipe: Recipe
    ) -> tuple[Scene, Header]:
        others = []
        for neighbour in neighbours:
            with suppress(InputError):  # it is reported when its own turn comes
                others.append(self.open(*neighbour)[0])
        pixels, header = self.open(*source)
        return Scene(pixels, recipe, others, self._shared), header


def _read_if_small(path: str, series: int) -> tuple[Any, Header]:
    pixels, header = open_image(path, series)
    stays_lazy = pixels.size > HELD_PIXELS and pixels.reads_in_part
    return pixels if stays_lazy else np.asarray(pixels), header


CANDIDATES = 16
THUMBNAIL_SIDE = 256
PHASE = "Measuring the series"


class SavedCalibration(BaseModel):
    filled_in: dict[str, str | float]
    psf: Stored
    measures: tuple[Measures, ...]
    notes: tuple[str, ...]
    estimated: bool = False


class Series:
    """A group's images in the order of their names."""

    def __init__(self, group: Group, sources: Sequence[Source]) -> None:
        self._group = group
        self._sources = sorted(sources, key=lambda s: (in_natural_order(s.path), s.series))
        self._places = {source: place for place, source in enumerate(self._sources)}

    def neighbours(self, source: Source) -> list[Source]:
        count = neighbour_count(self._group.recipe)
        return [self._sources[at] for at in around(self._places[source], len(self._sources), count)]

    def calibration(self, folder: Path, resumed: bool) -> Generator[Step, None, Calibration | None]:
        """Measure the series, or load the calibration of the run that is `resumed`.

        Return None if the sampled frames show no blur. Each file is then calibrated alone.
        """
        group = self._group
        path = folder / f".delad-series-{group.name}.json"
        if resumed:
            with suppress(OSError, ValidationError):
                saved = SavedCalibration.model_validate_json(path.read_bytes())
                recipe = group.recipe.fitted(**saved.filled_in)
                psf = saved.psf.values.copy()
                return Calibration(recipe, psf, saved.measures, saved.notes, saved.estimated)
        found = yield from self._measure()
        if found.measures[0].sharp:
            return None
        before = group.recipe.flat()
        filled_in = {n: value for n, value in found.recipe.flat().items() if value != before[n]}
        saved = SavedCalibration(
            filled_in=filled_in,
            psf=StoredArray(found.psf),
            measures=found.measures,
            notes=found.notes,
            estimated=found.estimated,
        )
        with atomic_write(path, overwrite=True) as scratch:
            scratch.write_text(saved.model_dump_json(), encoding="utf-8")
        return found

    def _measure(self) -> Generator[Step, None, Calibration]:
        """Most frames of a cruise are nearly empty, so the busiest of several are measured."""
        recipe, cache = self._group.recipe, ImageCache(self._group.recipe)
        places = np.unique(np.linspace(0, len(self._sources) - 1, CANDIDATES).round().astype(int))
        thumbnails: dict[Source, Array] = {}
        for source in (self._sources[place] for place in places):
            yield Step(PHASE, 0)
            try:
                thumbnails[source] = _thumbnail(cache.scene(source, (), recipe)[0])
            except InputError as error:
                cause = error
        if not thumbnails:
            raise cause
        shared = np.median(list(thumbnails.values()), axis=0) if neighbour_count(recipe) else 0
        ranked = sorted(thumbnails, key=lambda s: -float(np.std(thumbnails[s] - shared)))
        chosen = sorted(ranked[:REFERENCE_FRAMES], key=self._places.__getitem__)
        scene, *others = (cache.scene(each, self.neighbours(each), recipe)[0] for each in chosen)
        for number, channel in enumerate(scene.channels):
            alike = (other for other in others if len(other.channels) == len(scene.channels))
            channel.measure_with([other.channels[number] for other in alike])
        found = yield from calibrate(scene, recipe)
        note = "The blur and the strength are those of the series."
        return replace(found, notes=(*found.notes, note))


def _thumbnail(scene: Scene) -> Array:
    """Return a binned plane of the image, with its uneven lighting subtracted."""
    raw = scene.channels[0].first
    grey = filled(raw.read(raw.blocks()[len(raw.blocks()) // 2]))
    plane = grey.mean(0) if grey.ndim == 3 else grey
    small = binned(plane, max(min(plane.shape) // THUMBNAIL_SIDE, 1))
    return np.asarray(small - polynomial_trend(small, (2, 2)))
