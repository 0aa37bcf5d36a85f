"""Where finished frames and tiles go: into memory, or into an OME-Zarr that fills in.

Grey levels as integers, never rescaled and never wrapped.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from napari_delad.errors import InputError, WriteError
from napari_delad.image import Array, Box, check_size
from napari_delad.io.header import Header
from napari_delad.pipeline.metadata import HEADER_LISTS
from napari_delad.pipeline.stack import Stack
from napari_delad.settings.psf import BY_CHANNEL
from napari_delad.settings.recipe import CHOSEN, Recipe

JOURNAL = ".finished"


class Rounding:
    """Converts the parts of a result to a type, and counts the pixels that had to be clipped."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.clipped = np.dtype(dtype), 0

    def __call__(self, pixels: Array) -> Array:
        if self.dtype.kind == "f":
            return pixels
        top, levels = np.iinfo(self.dtype).max, np.rint(pixels)
        if not (levels.min() >= 0 and levels.max() <= top):
            self.clipped += int(np.count_nonzero((levels < 0) | (levels > top)))
            np.nan_to_num(levels, copy=False).clip(0, top, out=levels)
        return levels.astype(self.dtype)

    def check(self, low: float, high: float, source: np.dtype[Any]) -> None:
        """Refuse an input whose own grey levels the type could not hold."""
        if self.dtype.kind == "f" or not low < high:
            return
        top = np.iinfo(self.dtype).max
        if low < -0.5 or high > top + 0.5 or (high <= 2 and source.kind == "f"):
            raise InputError(
                f"Its grey levels run from {low:g} to {high:g}, which {self.dtype} cannot hold "
                f"as they are (whole numbers from 0 to {top}). Choose float32."
            )

    def notes(self) -> tuple[str, ...]:
        said = f"{self.clipped:,} pixels were clipped to the range of {self.dtype}."
        return (said,) if self.clipped else ()


class Store(Protocol):
    live: bool
    """Whether it can also hold a part that is still being worked on."""
    rounding: Rounding

    def begin(self, stack: Stack, recipe: Recipe) -> None: ...

    def has(self, place: Box) -> bool:
        """Whether an earlier, interrupted run has finished this part."""

    def put(self, place: Box, pixels: Array, stages: Callable[[], list[Array]]) -> None: ...

    def images(self, finished: bool) -> list[Any]:
        """The result, and then any stages."""


class MemoryStore:
    """Parts that are not yet restored are as they came in."""

    live = True

    def __init__(self, stages: bool = True, dtype: str = "float32") -> None:
        self._stages, self.rounding = stages, Rounding(dtype)
        self._images: list[Array] = []

    def begin(self, stack: Stack, recipe: Recipe) -> None:
        self._source = stack.image

    def has(self, place: Box) -> bool:
        return False

    def put(self, place: Box, pixels: Array, stages: Callable[[], list[Array]]) -> None:
        parts = [self.rounding(pixels), *(stages() if self._stages else ())]
        if pixels.shape == self._source.shape:
            self._images = parts
            return
        while len(self._images) < len(parts):
            self._images.append(np.asarray(self._source).astype(self.rounding.dtype))
        for image, part in zip(self._images, parts, strict=False):
            image[place] = part

    def images(self, finished: bool) -> list[Any]:
        return self._images if finished else [image.copy() for image in self._images]


class DiskStore:
    """A journal of finished parts lies in it until the end, so that a run can go on with it."""

    live = False

    def __init__(self, path: Path, header: Header, dtype: str = "float32") -> None:
        self.path, self._header, self.rounding = path, header, Rounding(dtype)
        self._finished: set[str] = set()

    def begin(self, stack: Stack, recipe: Recipe) -> None:
        # Imported here so that a run in memory does not wait for zarr.
        from napari_delad.io.ome_zarr import OmeZarrWriter

        self._header = result_header(self._header, recipe, stack.shape)
        if (self.path / JOURNAL).exists():
            self.canvas = OmeZarrWriter.reopen(self.path)
            self._finished = set((self.path / JOURNAL).read_text("ascii").splitlines())
        else:
            self.canvas = OmeZarrWriter(self.path, stack.shape, self.rounding.dtype, self._header)
        self._record("")

    def has(self, place: Box) -> bool:
        return _line(place) in self._finished

    def put(self, place: Box, pixels: Array, stages: Callable[[], list[Array]]) -> None:
        self.canvas[place] = self.rounding(pixels)
        self._record(_line(place))

    def images(self, finished: bool) -> list[Any]:
        if finished:
            self.canvas.describe(self._header)
        return [self.canvas.levels[0]]

    def _record(self, line: str) -> None:
        try:
            with (self.path / JOURNAL).open("a", encoding="ascii") as journal:
                journal.write(f"{line}\n")
        except OSError as error:
            raise WriteError(f"{self.path} could not be written: {error.strerror}.") from error

    def close(self) -> None:
        """Drop the journal, once nothing can call for going on."""
        (self.path / JOURNAL).unlink()


def has_finished_parts(path: Path) -> bool:
    return (path / JOURNAL).exists() and "." in (path / JOURNAL).read_text("ascii")


def check_fits_in_memory(shape: tuple[int, ...]) -> None:
    try:
        check_size(shape, "image")
    except InputError as error:
        raise InputError(
            f"{error} Or have the result written as it is made, with `delad run` or `out=`."
        ) from None


def result_header(header: Header, recipe: Recipe, shape: tuple[int, ...]) -> Header:
    """Return the input's header with the recipe, and the optics that were used in its own place."""
    psf, origins = recipe.psf, recipe.origins
    typed = {n: v for n, v in recipe.flat().items() if origins.get(n) in CHOSEN}
    count = prod(n for axis, n in zip(recipe.axes or "", shape, strict=False) if axis == "C")
    optics: dict[str, Any] = {name: typed[name] for name in ("na", "n_immersion") if name in typed}
    for name, field in HEADER_LISTS.items():
        if BY_CHANNEL[name] in typed or name in typed:
            optics[field] = typed.get(BY_CHANNEL[name]) or (typed[name],) * count
    if "channel_modes" in typed:
        header = header.with_modes(typed["channel_modes"])
    if psf.pixel_um is not None:
        optics["oblong_pixel_um"] = None
    steps: dict[str, Any] = {"pixel_um": psf.pixel_um, "z_step_um": psf.z_step_um}
    return replace(header, axes=recipe.axes, recipe=recipe, **steps | optics)


def _line(place: Box) -> str:
    """It ends in a full stop, so that a line cut short by a kill matches no part."""
    return " ".join(f"{part.start}:{part.stop}" for part in place) + "."
