"""Fit the blur and the strength once for a series of files, and keep them for a later run."""

from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from napari_delad.background.wavelet import polynomial_trend
from napari_delad.batch.inputs import in_natural_order
from napari_delad.batch.plan import Group, Source
from napari_delad.batch.shelf import Shelf, neighbour_count
from napari_delad.errors import InputError
from napari_delad.events import Step
from napari_delad.image import Array, StoredArray, binned, filled
from napari_delad.io.files import written_whole
from napari_delad.pipeline.calibration import Calibration, calibrate
from napari_delad.pipeline.channel import REFERENCE_FRAMES
from napari_delad.pipeline.gauge import Measures
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import around
from napari_delad.settings.base import Stored

CANDIDATES = 16
THUMBNAIL_SIDE = 256
PHASE = "Measuring the series"


class Saved(BaseModel):
    filled_in: dict[str, str | float]
    psf: Stored
    measures: tuple[Measures, ...]
    notes: tuple[str, ...]
    estimated: bool = False


class Series:
    """A group's images in the order of their names."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sources = sorted(group.sources, key=lambda s: (in_natural_order(s.path), s.series))
        self._places = {source: place for place, source in enumerate(self._sources)}

    def neighbours(self, source: Source) -> list[Source]:
        count = neighbour_count(self._group.recipe)
        return [self._sources[at] for at in around(self._places[source], len(self._sources), count)]

    def calibration(self, folder: Path) -> Generator[Step, None, Calibration | None]:
        """What the series was begun with, so that files added since are treated the same.

        None if the frames that were measured show no blur; the others may.
        """
        group = self._group
        path = folder / f".delad-series-{group.name}.json"
        if group.begun:
            with suppress(OSError, ValidationError):
                saved = Saved.model_validate_json(path.read_bytes())
                recipe = group.recipe.fitted(**saved.filled_in)
                psf = saved.psf.values.copy()
                return Calibration(recipe, psf, saved.measures, saved.notes, saved.estimated)
        found = yield from self._measure()
        if found.measures[0].sharp:
            return None
        before = group.recipe.flat()
        filled_in = {n: value for n, value in found.recipe.flat().items() if value != before[n]}
        saved = Saved(
            filled_in=filled_in,
            psf=StoredArray(found.psf),
            measures=found.measures,
            notes=found.notes,
            estimated=found.estimated,
        )
        with written_whole(path, overwrite=True) as scratch:
            scratch.write_text(saved.model_dump_json(), encoding="utf-8")
        return found

    def _measure(self) -> Generator[Step, None, Calibration]:
        """Most frames of a cruise are nearly empty, so the busiest of several are measured."""
        recipe, shelf = self._group.recipe, Shelf(self._group.recipe)
        places = np.unique(np.linspace(0, len(self._sources) - 1, CANDIDATES).round().astype(int))
        thumbnails: dict[Source, Array] = {}
        for source in (self._sources[place] for place in places):
            yield Step(PHASE, 0)
            try:
                thumbnails[source] = _thumbnail(shelf.scene(source, (), recipe)[0])
            except InputError as error:
                cause = error
        if not thumbnails:
            raise cause
        shared = np.median(list(thumbnails.values()), axis=0) if neighbour_count(recipe) else 0
        ranked = sorted(thumbnails, key=lambda s: -float(np.std(thumbnails[s] - shared)))
        chosen = sorted(ranked[:REFERENCE_FRAMES], key=self._places.__getitem__)
        scene, *others = (shelf.scene(each, self.neighbours(each), recipe)[0] for each in chosen)
        for number, channel in enumerate(scene.channels):
            alike = (other for other in others if len(other.channels) == len(scene.channels))
            channel.measure_with([other.channels[number] for other in alike])
        found = yield from calibrate(scene, recipe)
        note = "The blur and the strength are those of the series."
        return replace(found, notes=(*found.notes, note))


def _thumbnail(scene: Scene) -> Array:
    """A small plane of the image, less its overall lighting."""
    raw = scene.channels[0].first
    grey = filled(raw.read(raw.blocks()[len(raw.blocks()) // 2]))
    plane = grey.mean(0) if grey.ndim == 3 else grey
    small = binned(plane, max(min(plane.shape) // THUMBNAIL_SIDE, 1))
    return np.asarray(small - polynomial_trend(small, (2, 2)))
