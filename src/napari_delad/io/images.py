"""Read and write image files. The suffix picks a format's module, which is imported on demand."""

import os
from importlib import import_module
from math import ceil, prod, sqrt
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from napari_delad.errors import InputError
from napari_delad.image import (
    MOST_IMAGE_PIXELS,
    MOST_STORED_PIXELS,
    Array,
    as_array,
    check_pixels,
    check_size,
)
from napari_delad.io.atomic import atomic_write, put_in_place
from napari_delad.io.header import Header
from napari_delad.io.lazy import LazyPixels, reading
from napari_delad.io.series import Series, check_stored_size

TIFF_SUFFIXES = (".tif", ".tiff")
WRITERS = dict.fromkeys(TIFF_SUFFIXES, "tiff") | {".zarr": "ome_zarr", ".png": "pictures"}
VENDOR_READERS = {".nd2": "nikon", ".czi": "zeiss", ".lif": "leica", ".dv": "deltavision"}
READERS = (
    dict.fromkeys(TIFF_SUFFIXES, "tiff")
    | dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), "pictures")
    | {".zarr": "ome_zarr", ".npy": "npy"}
    | VENDOR_READERS
)
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
VIEWED_IN_MEMORY_BYTES = 2**29
VIEWED_SIDE = 1024
Pixels = TypeVar("Pixels")


class ImageFile(NamedTuple, Generic[Pixels]):
    pixels: Pixels
    header: Header


class Pyramid(NamedTuple):
    name: str
    levels: list[Any]
    """Finest first. They are dask arrays for OME-Zarr and for large files."""
    header: Header


def open_image(path: str | Path, series: int = 0) -> ImageFile[LazyPixels]:
    """Open one image at full resolution, without its axes of length 1, and read no pixels yet."""
    return _lazy(_chosen(path, series), path)


def open_images(path: str | Path) -> list[ImageFile[LazyPixels]]:
    """Open every series, in the order of `series_names`."""
    return [_lazy(each, path) for each in _found(path)]


def read_image(path: str | Path, series: int = 0) -> ImageFile[Array]:
    """Read what `open_image` gives into memory."""
    chosen = _chosen(path, series)
    check_size(chosen.shape, f"file {path}")
    pixels, header = _lazy(chosen, path)
    return ImageFile(np.asarray(pixels), header)


def read_header(path: str | Path, series: int = 0) -> Header:
    """Read no pixels. For a TIFF, the axes are those of the array that napari's reader gives."""
    chosen = _chosen(path, series)
    return chosen.stored_header() if _suffix(path) in TIFF_SUFFIXES else chosen.tidy_header()


def read_pyramids(path: str | Path) -> list[Pyramid]:
    """Read every image of a file for viewing. OME-Zarr and large files stay on the disk."""
    found = _found(path)
    pyramids = [each.tidy_levels(Path(path).absolute()) for each in found]
    finest = [levels[0] for levels in pyramids]
    large = sum(each.size * each.dtype.itemsize for each in finest) > VIEWED_IN_MEMORY_BYTES
    lazy = _suffix(path) == ".zarr" or (large and all(each.reads_in_part for each in finest))
    if not lazy:
        check_size((sum(each.size for each in finest),), f"file {path}")
    viewed = []
    for name, series, levels in zip(_names(found), found, pyramids, strict=True):
        header = series.tidy_header()
        arrays = [_in_planes(level, header) if lazy else np.asarray(level) for level in levels]
        viewed.append(Pyramid(name, arrays, header))
    return viewed


def series_names(path: str | Path) -> list[str]:
    """Name each image in the file, in the order that `series` counts."""
    return _names(_found(path))


def write_image(
    pixels: ArrayLike, path: str | Path, header: Header, overwrite: bool = False
) -> None:
    """Write OME-TIFF, OME-Zarr or PNG, from which `read_image` gives the pixels and header back.

    Lazy pixels go into the first two a block at a time.
    """
    path = Path(path)
    check_output_name(path)
    _check_replaceable(path)
    sliceable = isinstance(getattr(pixels, "dtype", None), np.dtype)
    source: Any = pixels if sliceable else as_array(pixels)
    check_stored_size(source.shape, path)
    check_pixels(source.shape, source.dtype, "image")
    with atomic_write(path, overwrite) as scratch:
        _module(WRITERS[_suffix(path)]).write(source, scratch, header)


def publish(canvas: Path, path: Path, overwrite: bool) -> None:
    """Give a finished OME-Zarr its name."""
    _check_replaceable(path)
    put_in_place(canvas, path, overwrite)


def _check_replaceable(path: Path) -> None:
    # Unlike Path.is_dir, this does not raise on a name that is too long.
    if os.path.isdir(path) and not any((path / name).exists() for name in ZARR_MARKERS):  # noqa: PTH112
        raise InputError(f"{path} is a folder of other files. Choose another name.")


def check_output_name(path: str | Path) -> None:
    if _suffix(path) not in WRITERS:
        raise InputError(
            f"{path} must end in .tif or .tiff for OME-TIFF, .zarr for OME-Zarr, or .png."
        )


def _suffix(path: str | Path) -> str:
    return Path(path).suffix.lower()


def _module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def _reader(path: Path) -> ModuleType:
    suffix = _suffix(path)
    if not path.exists():
        foreign = PureWindowsPath(path).drive and not path.drive
        hint = " That is a Windows path. Give the file's place on this computer." if foreign else ""
        raise InputError(f"There is no file {path}.{hint}")
    if suffix not in READERS:
        raise InputError(f"{path} is not of a known format. These are: {', '.join(READERS)}.")
    try:
        return _module(READERS[suffix])
    except ImportError as error:
        if suffix not in VENDOR_READERS:
            raise
        raise InputError(
            f'{path} needs the package {error.name}. Run: pip install "napari-delad[formats]"'
        ) from error


def _found(path: str | Path) -> list[Series]:
    with reading(path):
        reader = _reader(Path(path))
        # Absolute, because the pixels may be read later, and by another process.
        found: list[Series] = reader.open_series(Path(path).absolute())
        if not found:
            raise ValueError("it holds no image")
    return found


def _chosen(path: str | Path, series: int) -> Series:
    found = _found(path)
    if not 0 <= series < len(found):
        raise InputError(f"{path} has no series {series}. Choose from 0 to {len(found) - 1}.")
    return found[series]


def _lazy(series: Series, path: str | Path) -> ImageFile[LazyPixels]:
    pixels = series.tidy_levels(Path(path).absolute())[0]
    most = MOST_STORED_PIXELS if pixels.reads_in_part else MOST_IMAGE_PIXELS
    check_size(series.shape, f"file {path}", most)
    return ImageFile(pixels, series.tidy_header())


def _in_planes(pixels: LazyPixels, header: Header) -> Any:
    """As a dask array, on which napari's tools and other plugins can do arithmetic."""
    import dask.array

    axes = header.axes or "YX".rjust(pixels.ndim)
    grains = list(zip(axes, pixels.chunks, strict=True))
    side = VIEWED_SIDE / sqrt(prod(n for axis, n in grains if axis not in "YXS"))
    chunks = tuple(n * ceil(side / n) if axis in "YXS" else n for axis, n in grains)
    sample = np.empty((0,) * pixels.ndim, pixels.dtype)
    return dask.array.from_array(pixels, chunks, name=False, fancy=False, asarray=True, meta=sample)


def _names(found: list[Series]) -> list[str]:
    return [each.name or f"series {number}" for number, each in enumerate(found)]
