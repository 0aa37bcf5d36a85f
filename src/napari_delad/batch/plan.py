"""Pair each image with its output, and refuse a plan in which any file would be lost."""

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from napari_delad.batch import stamps
from napari_delad.batch.guard import Guard
from napari_delad.batch.inputs import absolute, find_inputs, is_one_image
from napari_delad.batch.reports import Outcome, failure
from napari_delad.errors import InputError
from napari_delad.io.header import Header
from napari_delad.io.images import WRITERS, check_output_name, open_images
from napari_delad.pipeline.metadata import with_header
from napari_delad.settings.batch import BatchSettings
from napari_delad.settings.recipe import Recipe

SUFFIXES = {"tif": ".ome.tif", "zarr": ".ome.zarr", "png": ".png"}


class Source(NamedTuple):
    path: Path
    series: int


@dataclass(eq=False)
class Group:
    """The images of one folder that have the same shape, type and settings."""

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
        typed: set[str],
    ) -> None:
        self._recipe, self._options, self._typed = recipe, options, typed
        output = absolute(output)
        aids = {absolute(name) for name in (recipe.psf.psf_file, recipe.ground.flat_file) if name}
        names = find_inputs(inputs, output, aids)
        named_file = len(inputs) == 1 and is_one_image(absolute(inputs[0]))
        to_file = named_file or (len(names) == 1 and output.suffix.lower() in WRITERS)
        self.folder: Path | None = output
        if to_file and (not output.is_dir() or output.suffix == ".zarr"):
            check_output_name(output)
            self.folder, self._targets = None, dict.fromkeys(names, output)
        else:
            self._targets = {source: self._named(name) for source, name in names.items()}
        for target, count in Counter(self._targets.values()).items():
            if count > 1:
                raise InputError(
                    f"{count} inputs would all be written to {target}. Run them apart."
                )
        self._guard = Guard([*names, *aids])
        for target in self._targets.values():
            self._guard.check(target)
        self._files_stamp = stamps.files_stamp(recipe)
        self._groups: dict[tuple[object, ...], Group] = {}
        self.settled: list[Outcome] = []
        self.pending: list[Entry] = []

    def look(self) -> Generator[float, None, None]:
        """Open each input and any earlier output, to sort them into `settled` and `pending`."""
        taken = set(self._targets.values())
        for number, (path, first) in enumerate(self._targets.items()):
            yield number / len(self._targets)
            try:
                entries = list(self._entries(path, first))
            except InputError as error:
                self.settled.append(failure(path, first, error))
                continue
            for entry in entries:
                if entry.source.series and entry.target in taken:
                    raise InputError(f"Two inputs would be written to {entry.target}. Rename one.")
                self._sort(entry)

    def _named(self, name: Path, series: int = 0) -> Path:
        assert self.folder is not None
        stem = name.stem.removesuffix(".ome") + f".series{series}" * bool(series)
        return self.folder / name.with_name(stem + SUFFIXES[self._options.format])

    def _entries(self, path: Path, first: Path) -> Generator[Entry, None, None]:
        images = open_images(path)
        for series, (pixels, header) in enumerate(images if self.folder else images[:1]):
            target = first
            if series:
                target = first.with_name(self._named(Path(path.name), series).name)
                self._guard.check(target)
            group = self._group(path.parent, pixels, header, target)
            if self.folder is None and len(images) > 1:
                group.notes.append(
                    f"This is the first of {len(images)} images in the file. With a folder as the "
                    "output, all are restored."
                )
            group.sources.append(source := Source(path, series))
            yield Entry(source, target, f"{group.stamp}-{stamps.input_stamp(*source)}", group)

    def _group(self, folder: Path, pixels: Any, header: Header, target: Path) -> Group:
        header = replace(header, recipe=None, stamp=None, origin=None, time_step_s=None)
        key = (folder, pixels.shape, pixels.dtype, header)
        if key not in self._groups:
            recipe, notes = with_header(self._recipe, header, self._typed)
            series = recipe.psf.psf_model == "edof" or recipe.ground.background == "rolling"
            once = self._options.fit == "once" or (self._options.fit == "auto" and series)
            dtype = _output_type(self._options.dtype, pixels, target)
            stamp = stamps.recipe_stamp(recipe, self._files_stamp, dtype, once)
            self._groups[key] = Group(recipe, notes, stamp, dtype, pixels.size, once)
        return self._groups[key]

    def _sort(self, entry: Entry) -> None:
        path, target = entry.source.path, entry.target
        earlier = stamps.header_of_output(target)
        made_with, _, made_from = (earlier.stamp or "").partition("-")
        if earlier.stamp == entry.stamp:
            entry.group.begun = True
            self.settled.append(Outcome(path, target, "kept"))
        elif self._options.overwrite or not target.exists():
            self.pending.append(entry)
        elif made_from and made_with != entry.group.stamp:
            changes = stamps.differences(earlier.recipe, entry.group.recipe)
            raise InputError(
                f"The recipe has changed since {target} was made"
                f" ({changes or 'or else its PSF, flat field, output type or release'}). "
                "Choose another output, or ask to overwrite the earlier ones (--overwrite)."
            )
        else:
            why = ", from an input that has since changed" if made_from else ""
            message = f"{target} already exists{why}. Choose another name, or add --overwrite."
            self.settled.append(Outcome(path, target, "failed", message=message))


def _output_type(asked: str, pixels: Any, target: Path) -> str:
    if target.suffix.lower() != ".png":
        return "float32" if asked == "auto" else asked
    if asked == "float32" or pixels.ndim > 2 + (pixels.shape[-1] in (3, 4)):
        raise InputError("A PNG holds one plane of 8 or 16 bits. Choose the format tif or zarr.")
    return asked if asked != "auto" else "uint8" if pixels.dtype.itemsize == 1 else "uint16"
