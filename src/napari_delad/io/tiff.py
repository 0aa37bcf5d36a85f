"""OME-TIFF, ImageJ TIFF and plain TIFF, through tifffile."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import isclose
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

import numpy as np
import tifffile

from napari_delad.errors import InputError
from napari_delad.image import Array, check_size
from napari_delad.io.header import Header
from napari_delad.io.imagej import read_imagej
from napari_delad.io.ome_xml import read_ome, write_ome
from napari_delad.io.quantities import UM_PER_UNIT, micrometres
from napari_delad.io.record import Groups, indices_of, record_of
from napari_delad.io.series import Series, axis_roles

RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "um"}
PRINT_DPI = (100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200)
WIDER_TYPES = {"bool": "uint8", "float16": "float32", "int64": "float64", "uint64": "float64"}
OME_TYPES = {"float32": "float", "float64": "double"}


@contextmanager
def open_series(path: Path) -> Iterator[list[Series]]:
    with tifffile.TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("it holds no image")
        root = fromstring(tiff.ome_metadata) if tiff.ome_metadata else None
        for shape in _claimed_shapes(tiff, root):
            check_size(shape, f"file {path}")
        _check_whole(tiff)
        yield [_described(tiff, number, root) for number in range(len(tiff.series))]


def _claimed_shapes(tiff: tifffile.TiffFile, root: Element | None) -> Iterator[tuple[int, ...]]:
    """Asked before `tiff.series`, which makes a list as long as the planes that are claimed."""
    yield ((tiff.imagej_metadata or {}).get("images", 1), *tiff.pages.first.shape)
    for pixels in () if root is None else root.findall("{*}Image/{*}Pixels"):
        yield tuple(int(pixels.get(f"Size{axis}", 1)) for axis in "TCZYX")


def _check_whole(tiff: tifffile.TiffFile) -> None:
    """tifffile salvages what it can of a truncated file, and fills missing planes with zeros."""
    file, layout = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.next_page_offset or 0)
    (next_page,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))
    last = tiff.pages[-1]
    ends = map(sum, zip(last.dataoffsets, last.databytecounts, strict=True))
    salvaged = (tiff.is_imagej or tiff.is_ome) and tiff.series[0].kind == "generic"
    if next_page or max(ends, default=0) > file.size or salvaged:
        raise ValueError("it is cut short")
    if any(page is None for series in tiff.series if series.kind == "ome" for page in series):
        raise ValueError("some planes are missing, or lie in files that are not beside it")


def _described(tiff: tifffile.TiffFile, number: int, root: Element | None) -> Series:
    series, record = tiff.series[number], None
    height, width = (_pixel_side(series.keyframe, tag) for tag in ("YResolution", "XResolution"))
    if root is not None and series.kind == "ome":
        images = root.findall("{*}Image")
        stored = [image for image in images if image.find("{*}Pixels/{*}TiffData") is not None]
        header, record = read_ome(root, (stored or images)[number])
    elif tiff.imagej_metadata:
        header = read_imagej(tiff.imagej_metadata, height, width)
    else:
        unit = RESOLUTION_UNITS.get(series.keyframe.resolutionunit)
        header = Header().with_steps({"Y": _measured(height, unit), "X": _measured(width, unit)})
    # Writers tag any 3 or 4 planes as planar colour, so that says nothing of what they are.
    unnamed = set(series.axes) & set("QI") or (series.kind != "ome" and "SY" in series.axes)
    axes = None if unnamed else axis_roles(series.axes, series.shape, spectral="E")
    return Series(
        series.name, series.shape, replace(header, axes=axes), lambda: [series.asarray()], record
    )


def _pixel_side(page: tifffile.TiffPage, tag: str) -> float | None:
    pixels, units = page.tags.valueof(tag, (0, 1))
    return units / pixels if pixels else None


def _measured(side: float | None, unit: str | None) -> float | None:
    """A pixel's side in µm, unless the resolution is a placeholder or meant for a printer."""
    size = micrometres(side, unit)
    if size is None or (side == 1 and unit != "um"):
        return None
    dpi = UM_PER_UNIT["in"] / size
    return None if any(isclose(dpi, usual, rel_tol=1e-3) for usual in PRINT_DPI) else size


def write(pixels: Array, path: Path, header: Header) -> None:
    record = record_of(pixels, header, _groups)
    stored = record.folded(pixels).astype(WIDER_TYPES.get(record.dtype, record.dtype), copy=False)
    if record.dtype.endswith("int64") and np.abs(stored).max() >= 2**53:
        raise InputError("OME-TIFF cannot hold integers past 2^53. Write a .zarr instead.")
    tifffile.imwrite(
        path,
        stored,
        photometric="rgb" if "S" in record.axes else "minisblack",
        planarconfig="contig" if "S" in record.axes else None,
        description=write_ome(header, record, OME_TYPES.get(stored.dtype.name, stored.dtype.name)),
        metadata=None,
        ome=False,
    )


def _groups(axes: str) -> Groups:
    """OME-TIFF takes T, C and Z once each in any order, then Y, X and colour."""
    order = [*sorted("TCZ", key=axes.find), "Y", "X", *"S" * ("S" in axes)]
    return {axis: indices_of(axis, axes) for axis in order}
