"""Files that are frames of one series: the neighbours of each, and one calibration for all.

The calibration (the blur and the strength) is saved among the outputs, so that a rerun or a frame
that is added later is treated alike. So are the aberrations, if like stacks share only those.
"""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from napari_delad.background.wavelet import polynomial_trend
from napari_delad.batch.paths import in_natural_order
from napari_delad.batch.plan import Group, Source
from napari_delad.cache import Cache
from napari_delad.errors import InputError
from napari_delad.events import Step
from napari_delad.image import Array, binned, filled, nearest_positions
from napari_delad.io.atomic import atomic_write
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.pipeline.calibrate import Calibration, calibrate
from napari_delad.pipeline.dataset import REFERENCE_FRAMES, Dataset, arrange, psf_without_search
from napari_delad.pipeline.frames import IN_MEMORY_PIXELS
from napari_delad.pipeline.self_calibration import SelfCalibration, self_calibrate
from napari_delad.settings.recipe import Recipe

CANDIDATES = 16  # frames, of which those with most contrast are measured
THUMBNAIL_SIDE = 256
PHASE = "Measuring the series"
_SAVED_FIT = TypeAdapter(SelfCalibration)


def neighbour_count(recipe: Recipe) -> int:
    return recipe.ground.rolling_frames if recipe.ground.background == "rolling" else 0


class ImageCache:
    """Opens images, and decodes a small one once however many frames have it as a neighbour.

    With `lazy`, the pixels stay in their files for the workers to read.
    """

    def __init__(self, recipe: Recipe, lazy: bool = False) -> None:
        self.open = lru_cache(neighbour_count(recipe) + 1)(open_image if lazy else _read_if_small)
        self.lazy, self._shared = lazy, Cache()

    def dataset(
        self, source: Source, neighbours: Sequence[Source], recipe: Recipe
    ) -> tuple[Dataset, Header]:
        others = []
        for neighbour in neighbours:
            with suppress(InputError):  # it is reported when its own turn comes
                others.append(self.open(*neighbour)[0])
        pixels, header = self.open(*source)
        return arrange(pixels, recipe, others, self._shared), header


def _read_if_small(path: str, series: int) -> tuple[Any, Header]:
    pixels, header = open_image(path, series)
    stays_lazy = pixels.size > IN_MEMORY_PIXELS and pixels.reads_in_part
    return pixels if stays_lazy else np.asarray(pixels), header


class Series:
    """A group's images in the order of their names."""

    def __init__(self, group: Group, sources: Sequence[Source]) -> None:
        self._group = group
        self._sources = sorted(sources, key=lambda s: (in_natural_order(s.path), s.series))
        self._places = {source: place for place, source in enumerate(self._sources)}

    def neighbours(self, source: Source) -> list[Source]:
        count = neighbour_count(self._group.recipe)
        places = nearest_positions(self._places[source], len(self._sources), count)
        return [self._sources[place] for place in places]

    def calibration(self, folder: Path, resumed: bool) -> Generator[Step, None, Calibration | None]:
        """Measure the series, or load the calibration of the run that is `resumed`.

        Return None if the sampled frames show no blur. Each file is then calibrated alone.
        """
        group = self._group
        path = folder / f".delad-series-{group.name}.json"
        if resumed:
            with suppress(OSError, ValueError):
                return Calibration.from_json(path.read_bytes(), group.recipe)
        found, _ = yield from calibrate((yield from self._references()), group.recipe)
        if not found.blurred:
            return None
        note = "The blur and the strength are those of the series."
        found = replace(found, notes=(*found.notes, note))
        with atomic_write(path, overwrite=True) as scratch:
            scratch.write_text(found.to_json(group.recipe), encoding="utf-8")
        return found

    def with_aberrations(self, folder: Path, resumed: bool) -> Generator[Step, None, Group]:
        """Return the group with aberrations fitted to a few stacks, or by the `resumed` run."""
        group, found = self._group, None
        path = folder / f".delad-aberrations-{group.name}.json"
        if resumed:
            with suppress(OSError, ValueError):
                found = _SAVED_FIT.validate_json(path.read_bytes())
        if found is None:
            dataset = yield from self._references()
            dataset = dataset.with_psf(psf_without_search(dataset, group.recipe))
            found = yield from self_calibrate(dataset, group.recipe)
            if not found.settings:
                return group
            with atomic_write(path, overwrite=True) as scratch:
                scratch.write_bytes(_SAVED_FIT.dump_json(found))
        notes = (*group.notes, *found.notes, "Like files share this fit of the aberrations.")
        return replace(group, recipe=group.recipe.fitted(**found.settings), notes=notes)

    def _references(self) -> Generator[Step, None, Dataset]:
        """Choose the frames with most contrast, since most of a plankton series is empty."""
        recipe, cache = self._group.recipe, ImageCache(self._group.recipe)
        places = np.unique(np.linspace(0, len(self._sources) - 1, CANDIDATES).round().astype(int))
        thumbnails: dict[Source, Array] = {}
        for source in (self._sources[place] for place in places):
            yield Step(PHASE, 0)
            try:
                thumbnails[source] = _thumbnail(cache.dataset(source, (), recipe)[0])
            except InputError as error:
                cause = error
        if not thumbnails:
            raise cause
        # What all frames share, such as dust, is removed by a rolling background.
        shared = np.median(list(thumbnails.values()), axis=0) if neighbour_count(recipe) else 0
        ranked = sorted(thumbnails, key=lambda s: -float(np.std(thumbnails[s] - shared)))
        chosen = sorted(ranked[:REFERENCE_FRAMES], key=self._places.__getitem__)
        dataset, *others = (
            cache.dataset(each, self.neighbours(each), recipe)[0] for each in chosen
        )
        return dataset.with_references(others)


def _thumbnail(dataset: Dataset) -> Array:
    """Return a binned plane of the image, with its uneven lighting subtracted."""
    raw = dataset.channels[0].raw.first
    grey = filled(raw.read(raw.blocks()[len(raw.blocks()) // 2]))
    plane = grey.mean(0) if grey.ndim == 3 else grey
    small = binned(plane, max(min(plane.shape) // THUMBNAIL_SIDE, 1))
    return np.asarray(small - polynomial_trend(small, (2, 2)))
