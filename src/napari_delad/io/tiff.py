"""OME-TIFF, ImageJ TIFF and plain TIFF, through tifffile."""

import struct
from dataclasses import replace
from math import isclose, prod
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

import numpy as np
import tifffile

from napari_delad.errors import InputError
from napari_delad.io.header import UM_PER_UNIT, Header, deconvolution_in, micrometres
from napari_delad.io.imagej import read_imagej
from napari_delad.io.lazy import blocks
from napari_delad.io.ome_xml import read_ome, write_ome
from napari_delad.io.series import (
    Groups,
    Series,
    axis_roles,
    check_stored_size,
    indices_of,
    record_of,
)
from napari_delad.io.tiff_pages import stored_series

RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "um"}
PRINT_DPI = (100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200)
WIDER_TYPES = {"bool": "uint8", "float16": "float32", "int64": "float64", "uint64": "float64"}
MOST_PLANES_ELSEWHERE = 2**20
"""In the other files of an OME-TIFF."""
LARGEST_CLASSIC_FILE = 2**32 - 2**20
BYTES_A_PAGE = 512
OME_TYPES = {"float32": "float", "float64": "double"}


def companions(path: Path) -> set[Path]:
    """The files that an OME-TIFF names as holding its planes."""
    with tifffile.TiffFile(path) as tiff:
        named = fromstring(tiff.ome_metadata or "<none/>").iterfind(".//{*}TiffData/{*}UUID")
        return {path.parent / name for each in named if (name := each.get("FileName"))}


def open_series(path: Path) -> list[Series]:
    with tifffile.TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("it holds no image")
        root = fromstring(tiff.ome_metadata) if tiff.ome_metadata else None
        _check_claims(path, tiff, root)
        _check_whole(tiff)
        return [_described(path, tiff, number, root) for number in range(len(tiff.series))]


def _check_claims(path: Path, tiff: tifffile.TiffFile, root: Element | None) -> None:
    """Asked before `tiff.series`, which makes a list as long as the planes that are claimed."""
    first, planes = tiff.pages.first, (tiff.imagej_metadata or {}).get("images", 1)
    check_stored_size((planes, *first.shape), path)
    if planes * first.nbytes <= tiff.filehandle.size:  # past 4 GB, ImageJ lists only one page
        planes = 0
    for pixels in () if root is None else root.findall("{*}Image/{*}Pixels"):
        shape = tuple(int(pixels.get(f"Size{axis}", 1)) for axis in "TCZYX")
        check_stored_size(shape, path)
        planes += prod(shape[:3]) // first.samplesperpixel
    if planes > len(tiff.pages) + MOST_PLANES_ELSEWHERE:
        raise ValueError(f"it claims {planes:,} planes, and holds {len(tiff.pages):,}")


def _check_whole(tiff: tifffile.TiffFile) -> None:
    """tifffile salvages what it can of a truncated file, and fills missing planes with zeros."""
    file, layout = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.next_page_offset or 0)
    (next_page,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))
    salvaged = (tiff.is_imagej or tiff.is_ome) and tiff.series[0].kind == "generic"
    if next_page or salvaged:
        raise ValueError("it is cut short")


def _described(path: Path, tiff: tifffile.TiffFile, number: int, root: Element | None) -> Series:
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
    if series.kind != "ome" and header.deconvolved is None:
        page = series.keyframe
        header = replace(header, deconvolved=deconvolution_in(page.software, page.description))
    # Writers tag any 3 or 4 planes as planar colour, so that says nothing of what they are.
    unnamed = set(series.axes) & set("QI") or (series.kind != "ome" and "SY" in series.axes)
    axes = None if unnamed else axis_roles(series.axes, series.shape, spectral="E")
    pixels = stored_series(path, number, series)
    return Series(series.name, replace(header, axes=axes), [pixels], record)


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


def write(pixels: Any, path: Path, header: Header) -> None:
    record = record_of(pixels.shape, pixels.dtype, header, _groups)
    shape, dtype = record.stored_shape(), np.dtype(WIDER_TYPES.get(record.dtype, record.dtype))
    description = write_ome(header, record, OME_TYPES.get(dtype.name, dtype.name))
    size = prod(shape) * dtype.itemsize + prod(shape[:3]) * BYTES_A_PAGE + len(description)
    with path.open("w+b") as file:
        # tifffile leaves room for the pixels. Its own writing would not say that a disk is full.
        room = tifffile.imwrite(
            file,
            shape=shape,
            dtype=dtype,
            bigtiff=size > LARGEST_CLASSIC_FILE,
            photometric="rgb" if "S" in record.axes else "minisblack",
            planarconfig="contig" if "S" in record.axes else None,
            description=description,
            metadata=None,
            ome=False,
            returnoffset=True,
        )
        assert room is not None
        file.seek(room[0])
        for box in blocks(record.shape, record.order(), [1] * len(record.shape), dtype.itemsize):
            block = np.ascontiguousarray(np.asarray(pixels[box]).transpose(record.order()), dtype)
            if record.dtype.endswith("int64") and max(block.max(), -block.min()) >= 2**53:
                raise InputError("OME-TIFF cannot hold integers past 2^53. Write a .zarr instead.")
            file.write(block.data)
            del block  # or two are held while the next is read


def _groups(axes: str) -> Groups:
    """OME-TIFF takes T, C and Z once each in any order, then Y, X and colour."""
    order = [*sorted("TCZ", key=axes.find), "Y", "X", *"S" * ("S" in axes)]
    return {axis: indices_of(axis, axes) for axis in order}
