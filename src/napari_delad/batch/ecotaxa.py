"""Write objects as a zip file that EcoTaxa imports: their crops, and a table that names them.

Each column of the table has a prefix, and the second row types it as text, [t], or number, [f].
An object with two images has two rows, with one `object_id` and another `img_rank`.
"""

import csv
import re
from base64 import b64decode
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
import pandas as pd

from napari_delad.batch.report import ARCHIVE_NAME, as_text
from napari_delad.batch.resume import digest
from napari_delad.image import Array
from napari_delad.io.pictures import encoded_png
from napari_delad.measure.objects import BOX

MOST_OBJECTS = 50_000  # in one archive
MARGIN_PX = 8
PIXELS_PER_CALL = 5000  # that can be converted in the time that one small crop takes
IMAGES = ("restored", "raw")  # EcoTaxa shows the first
LONGEST_NAME = 100
RENAMED = {"depth_m": ("depth_min", "depth_max"), "time": ("date", "time")}
TEXT_COLUMNS = {"object_file", "object_output", "object_date", "object_time"}


class Entry(NamedTuple):
    """An object of the output `stem`, with its row of the table and its `IMAGES` in base64."""

    stem: str
    sample: str
    row: dict[str, str]
    crops: list[str]


def archive_name(number: int) -> str:
    return ARCHIVE_NAME if number == 1 else ARCHIVE_NAME.replace(".zip", f"-{number}.zip")


def crops(plane: Array, table: pd.DataFrame, level: float) -> Iterator[bytes]:
    """Yield an 8-bit PNG of each object, in which one grey level is `level` of the plane's."""

    def eight_bit(grey: Array) -> Array:
        if grey.dtype == np.uint8:
            return grey
        # Unlike a clip, fmin also makes NaN white.
        return np.asarray(np.fmin(np.rint(grey / level), 255).clip(0), np.uint8)

    plane = eight_bit(plane) if len(table) * PIXELS_PER_CALL > plane.size else plane
    for top, left, bottom, right in table[list(BOX)].to_numpy().tolist():
        rows = slice(max(top - MARGIN_PX, 0), bottom + MARGIN_PX)
        crop = plane[rows, max(left - MARGIN_PX, 0) : right + MARGIN_PX]
        yield encoded_png(np.ascontiguousarray(eight_bit(crop)))


def write_archive(path: Path, entries: Iterable[Entry], columns: Sequence[str]) -> Iterator[None]:
    """Write an archive of `entries`, whose rows have these `columns`, and yield after each."""
    fields = [f"object_{new}" for name in columns for new in RENAMED.get(name, [name])]
    types = ["[t]" if field in TEXT_COLUMNS else "[f]" for field in fields]
    with (
        ZipFile(path, "w") as archive,
        TemporaryFile(
            "w+", encoding="utf-8", errors="backslashreplace", newline="", dir=path.parent
        ) as table,
    ):
        writer, first = csv.writer(table, delimiter="\t"), ""
        writer.writerow(["img_file_name", "img_rank", "object_id", "sample_id", *fields])
        writer.writerow(["[t]", "[f]", "[t]", "[t]", *types])
        for entry in entries:
            frame, row = _frame_id(entry.stem, entry.sample), entry.row
            name, cells = f"{frame}_{row['plane']}_{row['label']}", _cells(row)
            first = first or name
            for rank, (kind, crop) in enumerate(zip(IMAGES, entry.crops, strict=True)):
                archive.writestr(ZipInfo(image := f"{name}_{kind}.png"), b64decode(crop))
                writer.writerow([image, rank, name, as_text(entry.sample), *cells])
            yield
        table.seek(0)
        # EcoTaxa can skip a table whose name it has seen, so each archive's has its own.
        member = ZipInfo(f"ecotaxa_{first or 'empty'}.tsv")
        member.compress_type = ZIP_DEFLATED
        with archive.open(member, "w") as file:
            file.write(BOM_UTF8)  # without it, EcoTaxa reads Latin-1
            file.writelines(line.encode() for line in table)


@lru_cache(1)
def _frame_id(stem: str, sample: str) -> str:
    """Return a name that is safe for a file, and differs from those of other samples' frames."""
    frame = re.sub(r"^[.-]|[^A-Za-z0-9.-]", "_", stem[-LONGEST_NAME:])
    return f"{frame}_{digest(sample, stem)[:8]}"


def _cells(row: dict[str, str]) -> list[str]:
    """Return a row with the depth twice, and with the time as YYYYMMDD and HHMMSS."""
    date, time = row["time"][:10].replace("-", ""), row["time"][11:19].replace(":", "")
    parts = {"time": [date, time], "depth_m": [row["depth_m"]] * 2}
    return [cell for name, value in row.items() for cell in parts.get(name, [value])]
