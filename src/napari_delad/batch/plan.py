"""Pair each image with its output, and refuse a plan in which any file would be lost."""

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from napari_delad.batch import stamps
from napari_delad.batch.report import Outcome, failure
from napari_delad.batch.targets import Targets
from napari_delad.device import choose_device
from napari_delad.errors import InputError, is_warning
from napari_delad.io.files import scratch_path, scratch_paths
from napari_delad.io.header import Header
from napari_delad.io.images import open_images
from napari_delad.pipeline.excerpt import Excerpt
from napari_delad.pipeline.outputs import has_finished_parts
from napari_delad.pipeline.resolve import Resolver
from napari_delad.pipeline.survey import HELD_PIXELS
from napari_delad.settings.batch import BatchSettings
from napari_delad.settings.recipe import Recipe

UNFINISHED = ".delad-unfinished"


class Source(NamedTuple):
    path: Path
    series: int


@dataclass(eq=False)
class Group:
    """The images of one folder that have the same shape, type and settings."""

    name: str
    recipe: Recipe
    notes: list[str]
    stamp: str
    dtype: str
    pixels: int
    fit_once: bool
    sources: list[Source] = field(default_factory=list)
    begun: bool = False
    """Whether an earlier run has finished any of them."""


class Entry(NamedTuple):
    source: Source
    target: Path
    stamp: str
    group: Group


class Plan:
    def __init__(
        self,
        inputs: Sequence[str | Path],
        output: str | Path,
        recipe: Recipe,
        options: BatchSettings,
        overwrite_name: str,
    ) -> None:
        """`overwrite_name` is what messages call the option to overwrite."""
        self._recipe, self._options, self._overwrite_name = recipe, options, overwrite_name
        self._targets = Targets(inputs, output, recipe, options)
        self.folder = self._targets.folder
        choose_device(recipe.device)
        self._files_stamp = stamps.files_stamp(recipe)
        self._groups: dict[tuple[object, ...], Group] = {}
        self.settled: list[Outcome] = []
        self.pending: list[Entry] = []

    def look(self) -> Generator[None, None, None]:
        """Open each input and any earlier output, to sort them into `settled` and `pending`."""
        for path, first in self._targets.first.items():
            yield
            try:
                images = open_images(path)
            except InputError as error:
                self.settled.append(failure(path, first, error))
                continue
            for series, (pixels, header) in enumerate(images if self.folder else images[:1]):
                source, target = Source(path, series), self._targets.of(path, series)
                try:
                    group = self._group(path.parent, pixels, header, target, len(images))
                    stamp = f"{group.stamp}-{stamps.input_stamp(*source)}"
                except (InputError, OSError) as error:
                    self.settled.append(failure(path, target, InputError(error)))
                    continue
                if self.folder is None and len(images) > 1:
                    group.notes.append(
                        f"This is the first of {len(images)} images in the file. With a folder as "
                        "the output, all are restored."
                    )
                group.sources.append(source)
                self._sort(Entry(source, target, stamp, group))

    def since(self) -> float:
        """From when outputs count as done: for one who overwrites, only an unfinished run's do."""
        if not self._options.overwrite:
            return -inf
        if self.folder is None or not (self.folder / UNFINISHED).exists():
            return inf
        return (self.folder / UNFINISHED).stat().st_mtime

    def warnings(self) -> list[str]:
        """Return those of the images that are still to be restored."""
        groups = dict.fromkeys(entry.group for entry in self.pending)
        return list(dict.fromkeys(n for group in groups for n in group.notes if is_warning(n)))

    def _group(self, folder: Path, pixels: Any, header: Header, target: Path, count: int) -> Group:
        ours = None if header.recipe is None else Recipe()  # any recipe marks a result alike
        header = replace(header, recipe=ours, stamp=None, origin=None, time_step_s=None)
        key = (folder, pixels.shape, pixels.dtype, header)
        if key not in self._groups:
            # A lone image may be the recipe's own. Of several, each is looked at in its turn.
            lone = len(self._targets.first) == 1 and (count == 1 or self.folder is None)
            cheap = pixels.reads_in_part or pixels.size <= HELD_PIXELS
            excerpt = Excerpt(pixels) if lone and (cheap or self._recipe.image) else None
            resolved = Resolver(self._recipe, pixels.shape, header, excerpt).resolved()
            recipe, notes = resolved.recipe, list(resolved.notes)
            series = recipe.psf.psf_model == "edof" or recipe.ground.background == "rolling"
            once = self._options.fit == "once" or (self._options.fit == "auto" and series)
            dtype = _output_type(self._options.dtype, pixels, target)
            stamp = stamps.recipe_stamp(recipe, self._files_stamp, dtype, once)
            self._groups[key] = Group(
                stamps.digest(key, stamp), recipe, notes, stamp, dtype, pixels.size, once
            )
        return self._groups[key]

    def _sort(self, entry: Entry) -> None:
        path, target = entry.source.path, entry.target
        earlier = stamps.header_of_output(target)
        made_with, _, made_from = (earlier.stamp or "").partition("-")
        if earlier.stamp == entry.stamp and target.stat().st_mtime >= self.since():
            entry.group.begun = True
            self.settled.append(Outcome(path, target, "kept"))
        elif self._options.overwrite:
            self.pending.append(entry)
        elif made_from and made_with != entry.group.stamp:
            raise self._changed(f"{target} was made", earlier.recipe, entry.group.recipe)
        elif os.path.lexists(target):
            why = ", from another input or an earlier state of this one" if made_from else ""
            advice = f"Choose another name, or overwrite it ({self._overwrite_name})."
            message = f"{target} already exists{why}. {advice}"
            self.settled.append(Outcome(path, target, "failed", message=message))
        else:
            for begun in scratch_paths(target) if entry.group.pixels > HELD_PIXELS else ():
                if begun != scratch_path(target, entry.stamp) and has_finished_parts(begun):
                    raise self._changed(f"{target} was begun", None, entry.group.recipe)
            self.pending.append(entry)

    def _changed(self, since: str, old: Recipe | None, new: Recipe) -> InputError:
        what = stamps.differences(old, new) or (
            "a setting, the PSF or flat field, the output's type, the kind of fit, or the release"
        )
        return InputError(
            f"The recipe has changed since {since}: {what}. Choose another output, or ask to "
            f"overwrite the earlier ones ({self._overwrite_name})."
        )


def _output_type(asked: str, pixels: Any, target: Path) -> str:
    if target.suffix.lower() != ".png":
        return "float32" if asked == "auto" else asked
    if asked == "float32" or pixels.ndim > 2 + (pixels.shape[-1] in (3, 4)):
        raise InputError("A PNG holds one plane of 8 or 16 bits. Choose the format tif or zarr.")
    return asked if asked != "auto" else "uint8" if pixels.dtype.itemsize == 1 else "uint16"
