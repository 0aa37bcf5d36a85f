"""Decide what a batch has to do: which outputs are done, which cannot be made, and the rest."""

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from napari_delad.batch import resume
from napari_delad.batch.paths import OutputPaths
from napari_delad.batch.report import Outcome, failure
from napari_delad.device import choose_device
from napari_delad.errors import InputError, is_warning
from napari_delad.io.atomic import scratch_path, scratch_paths
from napari_delad.io.header import Header
from napari_delad.io.images import files_of, open_images
from napari_delad.pipeline.calibrate import Calibration
from napari_delad.pipeline.checks import Excerpt
from napari_delad.pipeline.frames import IN_MEMORY_PIXELS
from napari_delad.pipeline.outputs import has_finished_parts
from napari_delad.pipeline.resolve import Resolver
from napari_delad.settings.batch import BatchSettings
from napari_delad.settings.recipe import Recipe

UNFINISHED = ".delad-unfinished"  # a file in the output folder, from a batch's start to its end


class Source(NamedTuple):
    path: Path
    series: int


@dataclass(frozen=True, eq=False)
class Group:
    """What the images of one folder share if they have the same shape, type and metadata."""

    name: str
    recipe: Recipe
    notes: tuple[str, ...]
    recipe_hash: str
    dtype: str
    pixels: int
    fit_once: bool
    shares_aberrations: bool
    """Whether its stacks share a fit of the aberrations, and nothing else."""


class Task(NamedTuple):
    """All that a process needs to restore one image. The plan fills in the first six fields."""

    source: Source
    target: Path
    stamp: str
    group: Group
    overwrite: bool
    done_since: float
    """An output with this stamp counts as done if it was written at or after this time."""
    neighbours: Sequence[Source] = ()
    calibration: Calibration | None = None
    budget: float | None = None
    """The bytes that the process may use, unless the recipe says."""

    def is_done(self, earlier: Header) -> bool:
        """Tell whether the output, whose header is `earlier`, needs no more work."""
        return earlier.stamp == self.stamp and self.target.stat().st_mtime >= self.done_since

    def failure(self, error: BaseException) -> Outcome:
        return failure(self.source.path, self.target, error)


class Plan:
    """The work of a batch, as `scan` finds it.

    `kept` has the tasks that an earlier run has done, `failed` the outcomes of those that cannot
    be, and `pending` the rest. `sources` lists all the images of each group, and `resumed` the
    groups of which an earlier run finished some.
    """

    def __init__(
        self,
        inputs: Sequence[str | Path],
        output: str | Path,
        recipe: Recipe,
        options: BatchSettings,
        overwrite_name: str,
    ) -> None:
        self._recipe, self._options, self._overwrite_name = recipe, options, overwrite_name
        self._outputs = OutputPaths(inputs, output, recipe, options)
        self.folder = self._outputs.folder
        if not options.scheduler:  # whose workers may have a GPU that this machine lacks
            choose_device(recipe.device)
        self._files_hash = resume.files_hash(recipe)
        self._groups: dict[tuple[object, ...], Group] = {}
        self.kept: list[Task] = []
        self.failed: list[Outcome] = []
        self.pending: list[Task] = []
        self.sources: dict[Group, list[Source]] = {}
        self.resumed: set[Group] = set()

    def scan(self) -> Generator[None, None, None]:
        """Open each input and any earlier output, and sort them by what is left to do."""
        since = self._done_since()
        seen: set[Path] = set()
        for path, first in self._outputs.first.items():
            yield
            if path in seen:  # with an earlier file of the same OME-TIFF
                continue
            seen |= (files := files_of(path))
            try:
                images, hashed = open_images(path), resume.input_hash(files)
            except (InputError, OSError) as error:
                self.failed.append(failure(path, first, InputError(error)))
                continue
            for series, (pixels, header) in enumerate(images if self.folder else images[:1]):
                source, target = Source(path, series), self._outputs.of(path, series)
                try:
                    group = self._group(path.parent, pixels, header, target, len(images))
                    stamp = f"{group.recipe_hash}-{resume.digest(hashed, series)}"
                except (InputError, OSError) as error:
                    self.failed.append(failure(path, target, InputError(error)))
                    continue
                self.sources.setdefault(group, []).append(source)
                self._classify(Task(source, target, stamp, group, self._options.overwrite, since))

    def _done_since(self) -> float:
        """Return the time from which outputs are kept. `overwrite` keeps only a stopped run's."""
        if not self._options.overwrite:
            return -inf
        if self.folder is None or not (self.folder / UNFINISHED).exists():
            return inf
        return (self.folder / UNFINISHED).stat().st_mtime

    def warnings(self) -> list[str]:
        """Return the warnings on the settings of the pending tasks."""
        groups = dict.fromkeys(task.group for task in self.pending)
        return list(dict.fromkeys(n for group in groups for n in group.notes if is_warning(n)))

    def _group(self, folder: Path, pixels: Any, header: Header, target: Path, count: int) -> Group:
        """Return the group of an image, one of `count` in its file. A new group is resolved."""
        present = None if header.recipe is None else Recipe()  # its values do not split a group
        header = replace(
            header, recipe=present, stamp=None, origin=None, stage_um=None, time_step_s=None
        )
        key = (folder, pixels.shape, pixels.dtype, header)
        if key not in self._groups:
            # The pixels of a single image are checked now, and those of several in their turn.
            single = len(self._outputs.first) == 1 and (count == 1 or self.folder is None)
            cheap = pixels.reads_in_part or pixels.size <= IN_MEMORY_PIXELS
            excerpt = Excerpt(pixels) if single and (cheap or self._recipe.image) else None
            resolved = Resolver(self._recipe, pixels.shape, header, excerpt).resolved()
            recipe, notes = resolved.recipe, tuple(resolved.notes)
            if self.folder is None and count > 1:
                notes += (
                    f"This is the first of {count} images in the file. With a folder as the "
                    "output, all are restored.",
                )
            series = recipe.psf.psf_model == "edof" or recipe.ground.background == "rolling"
            once = self._options.fit == "once" or (self._options.fit == "auto" and series)
            optics = recipe.psf
            unknown = optics.is_optical and optics.z_step_um and optics.aberrations == "auto"
            shares = self._options.fit == "auto" and not once and bool(unknown)
            dtype = _output_type(self._options.dtype, pixels, target)
            hashed = resume.recipe_hash(recipe, self._files_hash, dtype, once, shares)
            name = resume.digest(key, hashed)
            self._groups[key] = Group(name, recipe, notes, hashed, dtype, pixels.size, once, shares)
        return self._groups[key]

    def _classify(self, task: Task) -> None:
        """Add `task` to one of the lists, by what is already there under its output name."""
        path, target = task.source.path, task.target
        earlier = resume.header_of_output(target)
        made_with, _, made_from = (earlier.stamp or "").partition("-")
        if task.is_done(earlier):
            self.resumed.add(task.group)
            self.kept.append(task)
        elif self._options.overwrite:
            self.pending.append(task)
        elif made_from and made_with != task.group.recipe_hash:
            raise self._recipe_changed(f"{target} was made", earlier.recipe, task.group.recipe)
        elif os.path.lexists(target):
            why = ", from another input or an earlier state of this one" if made_from else ""
            advice = f"Choose another name, or overwrite it ({self._overwrite_name})."
            message = f"{target} already exists{why}. {advice}"
            self.failed.append(Outcome(path, target, "failed", message=message))
        else:
            for begun in scratch_paths(target) if task.group.pixels > IN_MEMORY_PIXELS else ():
                if begun != scratch_path(target, task.stamp) and has_finished_parts(begun):
                    raise self._recipe_changed(f"{target} was begun", None, task.group.recipe)
            self.pending.append(task)

    def _recipe_changed(self, since: str, old: Recipe | None, new: Recipe) -> InputError:
        what = resume.differences(old, new) or (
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
