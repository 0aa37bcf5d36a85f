"""Measure the objects of each output, and gather them into one table and EcoTaxa's archives.

Whichever process has an output writes its objects to a record, a hidden file that appears whole
or not at all. The table and the archives are made anew from the records, so a kill, a rerun or a
cluster can neither lose a row nor double one.
"""

import hashlib
import json
import os
import re
from base64 import b64encode
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_delad.batch import ecotaxa
from napari_delad.batch.paths import in_natural_order
from napari_delad.batch.plan import Task
from napari_delad.batch.report import OBJECTS_NAME, as_text, write_rows
from napari_delad.batch.resume import header_of_output
from napari_delad.errors import InputError, warning
from napari_delad.image import MOST_FRAME_PIXELS, Array, check_size
from napari_delad.io.atomic import atomic_write, locked, make_folder, remove_leftovers
from napari_delad.io.images import open_image
from napari_delad.measure.objects import USUAL_CUT, Objects, find_objects, grey_plane, level_size
from napari_delad.settings.batch import BatchSettings, ObjectSettings

RECORDS = ".delad-objects"
FRAME_COLUMNS = ["file", "output", "time", "pressure_bar", "depth_m", "temperature_c"]
OBJECT_COLUMNS = [
    *("plane", "label", "y", "x", "area_px", "diameter_px", "major_axis_px", "minor_axis_px"),
    *("opacity", "area_um2", "diameter_um", "major_axis_um", "minor_axis_um"),
    *("top", "left", "bottom", "right", "background", "cut"),
]
DECIMALS = 4
# Such as 20241118-18081290_083.490bar_08.21C, whose time ends in hundredths of a second.
PISCO_NAME = re.compile(r"(\d{8}-\d{8})_(\d+\.\d+)bar_(-?\d+\.\d+)C")
AIR_BAR, METRES_PER_BAR = 1.013, 9.945  # in seawater of 1025 kg/m³


class Record(NamedTuple):
    """The first line of a record. Each further line is an object's values, and any crops."""

    stem: str
    """The output's path in its folder, without the suffix of its format."""
    file: str
    output: str
    sample: str
    """The name of the input's folder."""
    stamp: str
    settings: dict[str, Any]
    crops: bool


class ObjectRecords:
    """The records in an output folder. It is small, and is sent to the workers with their tasks."""

    def __init__(self, folder: Path, options: BatchSettings, overwrite_name: str) -> None:
        self._folder, self._hidden = folder, folder / RECORDS
        self._settings = options.model_dump(include=set(ObjectSettings.model_fields))
        self._crops, self._overwrite = options.ecotaxa, options.overwrite
        self._overwrite_name = overwrite_name

    def begin(self, tasks: Sequence[Task]) -> None:
        """Refuse a batch that would end by replacing a user's file, and clear up after a kill."""
        gathered = [self._folder / OBJECTS_NAME, *(self._archives() if self._crops else ())]
        for path in gathered:
            self._check_is_ours(path)
        make_folder(self._hidden)
        remove_leftovers(dict.fromkeys(map(self._path, tasks), ""))

    def has(self, task: Task) -> bool:
        """Whether this output has been measured with these settings."""
        record = _first_line(self._path(task))
        if record is None or not self._fits(record):
            return False
        return (record.output, record.stamp) == (self._record(task).output, task.stamp)

    def measure(self, task: Task, raw: Any = None, restored: Any = None) -> None:
        """Write the record of an output. Pixels that are not given are read from their files."""
        stored, header = open_image(task.target)
        raw = open_image(*task.source).pixels if raw is None else raw
        # Without this, a frame that the flash missed would pass for one on 0..1.
        eight_bit = {"cut": self._settings["cut"] or USUAL_CUT} if raw.dtype == np.uint8 else {}
        axes, path = header.axes or "YX", self._path(task)
        planes = _planes(stored if restored is None else restored, axes)
        raw_planes = _planes(raw, axes)
        with locked(path), atomic_write(path, True) as scratch, scratch.open("w") as file:
            print(json.dumps(self._record(task)), file=file)
            for number, plane in enumerate(planes):
                found = find_objects(plane, header.pixel_um, **self._settings | eight_bit)
                columns = [_values(found, number)]
                if self._crops:
                    level = 1 if eight_bit else level_size(found.background)
                    for image in (plane, next(raw_planes)):
                        crops = ecotaxa.crops(image, found.table, level)
                        columns.append(b64encode(crop).decode() for crop in crops)
                file.writelines("\t".join(cells) + "\n" for cells in zip(*columns, strict=True))

    def gather(self) -> Generator[str | None, None, None]:
        """Write the table and any archives. Yield warnings, and None wherever it may be stopped.

        They hold every measured output in the folder, also those of other batches.
        """
        records = []
        for path in self._hidden.glob("*.txt"):
            yield None
            record = _first_line(path)
            if record and header_of_output(self._folder / record.output).stamp == record.stamp:
                records.append((record, path))
        records.sort(key=lambda pair: in_natural_order(Path(pair[0].stem)))
        if others := sum(not self._fits(record) for record, _ in records):
            yield warning(
                f"{others:,} outputs of other batches in this folder were measured with other "
                "settings, or have no crops. Give their inputs too, to have them measured alike."
            )
        with self._replacing(self._folder / OBJECTS_NAME) as scratch:
            write_rows(scratch, "w", [FRAME_COLUMNS + OBJECT_COLUMNS])
            for record, path in records:
                yield None
                write_rows(scratch, "a", (row for row, _ in _rows(record, path)))
        if self._crops:
            yield from self._write_archives([pair for pair in records if pair[0].crops])

    def _write_archives(self, records: list[tuple[Record, Path]]) -> Iterator[None]:
        """A zip file's index is held in memory, so a long cruise is divided among several."""
        entries = (
            ecotaxa.Entry(
                record.stem,
                record.sample,
                dict(zip(FRAME_COLUMNS + OBJECT_COLUMNS, row, strict=True)),
                crops,
            )
            for record, path in records
            for row, crops in _rows(record, path)
        )
        surplus = set(self._archives())
        for number in count(1):
            first = list(islice(entries, 1))
            if number > 1 and not first:
                break
            surplus.discard(path := self._folder / ecotaxa.archive_name(number))
            with self._replacing(path) as scratch:
                some = islice(chain(first, entries), ecotaxa.MOST_OBJECTS)
                yield from ecotaxa.write_archive(scratch, some, FRAME_COLUMNS + OBJECT_COLUMNS)
        for path in surplus:
            self._check_is_ours(path)
            path.unlink()

    def _archives(self) -> Iterator[Path]:
        for number in count(1):
            if not os.path.lexists(path := self._folder / ecotaxa.archive_name(number)):
                return
            yield path

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """Yield a scratch path that then replaces `path`, unless a user has made or edited that."""
        remove_leftovers({path: ""})
        with locked(path), atomic_write(path, overwrite=True) as scratch:
            yield scratch
            self._check_is_ours(path)
            self._receipt(scratch).touch()

    def _check_is_ours(self, path: Path) -> None:
        if not os.path.lexists(path) or (self._overwrite and not path.is_dir()):
            return
        with suppress(OSError):
            if self._receipt(path).exists():
                return
        raise InputError(
            f"{path} is not as delad wrote it, and would be replaced. Rename it, or make all "
            f"outputs again ({self._overwrite_name})."
        )

    def _receipt(self, path: Path) -> Path:
        """Return the empty file whose presence says that a batch wrote exactly these bytes."""
        with path.open("rb") as file:
            return self._hidden / f"{hashlib.file_digest(file, 'sha256').hexdigest()}.written"

    def _fits(self, record: Record) -> bool:
        return record.settings == self._settings and record.crops >= self._crops

    def _record(self, task: Task) -> Record:
        output, source = task.target.relative_to(self._folder), task.source.path
        stem = output.with_suffix("").as_posix().removesuffix(".ome")
        file, sample = (output.parent / source.name).as_posix(), source.parent.name
        return Record(
            stem, file, output.as_posix(), sample, task.stamp, self._settings, self._crops
        )

    def _path(self, task: Task) -> Path:
        """A frame has one record, even if it has been written in several formats."""
        stem = os.fsencode(self._record(task).stem)
        return self._hidden / f"{hashlib.sha256(stem).hexdigest()[:32]}.txt"


def _first_line(path: Path) -> Record | None:
    try:
        with path.open() as file:
            return Record(*json.loads(file.readline()))
    except (OSError, ValueError, TypeError):
        return None


def _planes(pixels: Any, axes: str) -> Iterator[Array]:
    """Yield the grey levels of each plane of an image, reading one at a time where it can."""
    check_size(tuple(pixels.shape[axes.index(axis)] for axis in "YX"), "frame", MOST_FRAME_PIXELS)
    pixels = pixels if getattr(pixels, "reads_in_part", True) else np.asarray(pixels)
    order = sorted(range(len(axes)), key=lambda number: "YXS".find(axes[number]))
    pixels = pixels.transpose(order)
    for index in np.ndindex(pixels.shape[: -2 - ("S" in axes)]):
        yield grey_plane(pixels[index])


def _values(found: Objects, plane: int) -> Iterator[str]:
    """Yield the `OBJECT_COLUMNS` of each object, with commas between them."""
    shared = {"plane": plane, "background": f"{found.background:.6g}", "cut": f"{found.cut:.6g}"}
    table = found.table.round(DECIMALS)
    columns = (
        table[name].tolist() if name in table else [shared.get(name, "")] * len(table)
        for name in OBJECT_COLUMNS
    )
    return (",".join(map(str, row)) for row in zip(*columns, strict=True))


def _rows(record: Record, path: Path) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each object's row of the table, and its crops."""
    frame = [as_text(record.file), as_text(record.output), *_from_pisco_name(record.file)]
    with path.open() as file:
        for line in islice(file, 1, None):
            values, *crops = line.rstrip("\n").split("\t")
            yield frame + values.split(","), crops


def _from_pisco_name(file: str) -> list[str]:
    """Return the time, pressure, depth and temperature in a PISCO camera's file name, or blanks."""
    if match := PISCO_NAME.search(Path(file).name):
        with suppress(ValueError):
            time = datetime.strptime(match[1], "%Y%m%d-%H%M%S%f").isoformat(timespec="milliseconds")
            pressure, temperature = float(match[2]), float(match[3])
            depth = max(pressure - AIR_BAR, 0) * METRES_PER_BAR
            return [time, str(pressure), f"{depth:.2f}", str(temperature)]
    return [""] * 4
