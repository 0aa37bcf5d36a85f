"""Read and write image files. The suffix selects a format's module, which is imported on demand."""

import os
from contextlib import suppress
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
from napari_delad.io.atomic import atomic_write, move_into_place
from napari_delad.io.header import Header
from napari_delad.io.lazy import LazyPixels, reading
from napari_delad.io.series import Series, check_stored_size, with_rows

TIFF_SUFFIXES = (".tif", ".tiff")
WRITERS = dict.fromkeys(TIFF_SUFFIXES, "tiff") | {".zarr": "ome_zarr", ".png": "pictures"}
VENDOR_READERS = {".nd2": "nikon", ".czi": "zeiss", ".lif": "leica", ".dv": "deltavision"}
READERS = (
    dict.fromkeys((*TIFF_SUFFIXES, ".btf", ".tf8", ".tf2", ".lsm"), "tiff")
    | dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), "pictures")
    | {".zarr": "ome_zarr", ".npy": "raw"}
    | VENDOR_READERS
)
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
# By these first bytes a TIFF or a picture is known, even under the other's suffix.
SIGNATURES = {
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "pictures": (b"\x89PNG", b"\xff\xd8\xff"),
}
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
    """Open an image at full resolution, and leave its pixels on the disk.

    Parameters
    ----------
    path : str or Path
        An image file, whose suffix names its format.
    series : int
        Which image, if the file holds several.

    Returns
    -------
    pixels : LazyPixels
        The image without its axes of length 1. Indexing gives a view, and `np.asarray` reads it.
    header : Header
        What the file says of the image.

    Examples
    --------
    >>> np.save("stack.npy", np.arange(24).reshape(2, 3, 4))
    >>> pixels, header = open_image("stack.npy")
    >>> np.asarray(pixels[1, 0, :2])
    array([12, 13])
    """
    return _lazy(_one_series(path, series), path)


def open_images(path: str | Path) -> list[ImageFile[LazyPixels]]:
    """Open every image in a file, as `open_image` does, in the order of `series_names`.

    Examples
    --------
    >>> np.save("plane.npy", np.ones((3, 4)))
    >>> [pixels.shape for pixels, header in open_images("plane.npy")], series_names("plane.npy")
    ([(3, 4)], ['series 0'])
    """
    return [_lazy(each, path) for each in _all_series(path)]


def read_image(path: str | Path, series: int = 0) -> ImageFile[Array]:
    """Read an image into memory.

    Parameters
    ----------
    path, series
        As for `open_image`.

    Returns
    -------
    pixels : ndarray
    header : Header

    Examples
    --------
    >>> np.save("plane.npy", np.ones((1, 3, 4)))
    >>> read_image("plane.npy").pixels.shape
    (3, 4)
    """
    chosen = _one_series(path, series)
    check_size(chosen.shape, f"file {path}")
    pixels, header = _lazy(chosen, path)
    return ImageFile(np.asarray(pixels), header)


def read_header(path: str | Path, series: int = 0) -> Header:
    """Read an image's metadata, and none of its pixels.

    For a TIFF, the axes are those of the array as stored, which napari's own reader shows.

    Examples
    --------
    >>> write_image(np.ones((3, 4)), "plane.tif", Header("YX", na=1.4))
    >>> read_header("plane.tif").na
    1.4
    """
    chosen = _one_series(path, series)
    stored = _suffix(path) in TIFF_SUFFIXES
    return chosen.stored_header() if stored else chosen.image_header()


def read_pyramids(path: str | Path, lazily: bool = False) -> list[Pyramid]:
    """Read every image of a file for viewing. OME-Zarr and large files stay on the disk.

    With `lazily`, so does a small file that can be read in part.
    """
    found = _all_series(path)
    pyramids = [each.image_levels(Path(path).absolute()) for each in found]
    finest = [levels[0] for levels in pyramids]
    large = sum(each.size * each.dtype.itemsize for each in finest) > VIEWED_IN_MEMORY_BYTES
    lazy = is_zarr(path) or ((large or lazily) and all(each.reads_in_part for each in finest))
    if not lazy:
        check_size((sum(each.size for each in finest),), f"file {path}")
    viewed = []
    for name, series, levels in zip(_names(found), found, pyramids, strict=True):
        header = series.image_header()
        arrays = [_as_dask(level, header) if lazy else np.asarray(level) for level in levels]
        viewed.append(Pyramid(name, arrays, header))
    return viewed


def series_names(path: str | Path) -> list[str]:
    """Name each image in the file, in the order that `series` counts."""
    return _names(_all_series(path))


def is_zarr(path: str | Path) -> bool:
    """Tell whether `path` is a Zarr store, or a group in one, such as a field of a plate."""
    # Unlike Path.exists, this does not raise on a name that is too long.
    marked = (os.path.exists(Path(path, name)) for name in ZARR_MARKERS)  # noqa: PTH110
    return _suffix(path) == ".zarr" or any(marked)


def is_readable(path: str | Path) -> bool:
    """Tell an image from other files by its suffix, and from other folders."""
    return is_zarr(path) if os.path.isdir(path) else _suffix(path) in READERS  # noqa: PTH112


def files_of(path: Path) -> set[Path]:
    """Return the files that make up the images in `path`. Only an OME-TIFF may have several."""
    if READERS.get(_suffix(path)) == "tiff":
        with suppress(InputError), reading(path):
            return set(_module("tiff").files_of(path))
    return {path}


def write_image(
    pixels: ArrayLike, path: str | Path, header: Header, overwrite: bool = False
) -> None:
    """Write an image so that `read_image` gives its pixels and header back.

    Parameters
    ----------
    pixels : array_like
        A lazy array, such as a dask or zarr one, goes into TIFF and Zarr a block at a time.
    path : str or Path
        Ends in .tif or .tiff for OME-TIFF, .zarr for OME-Zarr, or .png. The file appears whole or
        not at all.
    header : Header
        The axes and metadata.
    overwrite : bool
        Whether to replace a file that exists.

    Examples
    --------
    >>> write_image(np.ones((9, 64, 64)), "cells.ome.tif", Header("ZYX", z_step_um=0.2))
    >>> read_image("cells.ome.tif").header.z_step_um
    0.2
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


def publish(scratch: Path, path: Path, overwrite: bool) -> None:
    """Give a finished OME-Zarr its final name."""
    _check_replaceable(path)
    move_into_place(scratch, path, overwrite)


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
    if not is_readable(path):
        raise InputError(f"{path} is not of a known format. These are: {', '.join(READERS)}.")
    name = "ome_zarr" if path.is_dir() else READERS[suffix]
    if name in SIGNATURES:
        with path.open("rb") as file:
            start = file.read(4)
        name = next((kind for kind, known in SIGNATURES.items() if start.startswith(known)), name)
    try:
        return _module(name)
    except ImportError as error:
        if suffix not in VENDOR_READERS:
            raise
        raise InputError(
            f'{path} needs the package {error.name}. Run: pip install "napari-delad[formats]"'
        ) from error


def _all_series(path: str | Path) -> list[Series]:
    with reading(path):
        reader = _reader(Path(path))
        # Absolute, because the pixels may be read later, and by another process.
        found: list[Series] = reader.open_series(Path(path).absolute())
        if not found:
            raise ValueError("it holds no image")
        return [with_rows(Path(path).absolute(), each) for each in found]


def _one_series(path: str | Path, series: int) -> Series:
    found = _all_series(path)
    if not 0 <= series < len(found):
        raise InputError(f"{path} has no series {series}. Choose from 0 to {len(found) - 1}.")
    return found[series]


def _lazy(series: Series, path: str | Path) -> ImageFile[LazyPixels]:
    pixels = series.image_levels(Path(path).absolute())[0]
    most = MOST_STORED_PIXELS if pixels.reads_in_part else MOST_IMAGE_PIXELS
    check_size(series.shape, f"file {path}", most)
    return ImageFile(pixels, series.image_header())


def _as_dask(pixels: LazyPixels, header: Header) -> Any:
    """Wrap the pixels in a dask array, on which napari's tools and other plugins can calculate."""
    import dask.array

    axes = header.axes or "YX".rjust(pixels.ndim)
    stored = list(zip(axes, pixels.chunks, strict=True))
    side = VIEWED_SIDE / sqrt(prod(n for axis, n in stored if axis not in "YXS"))
    chunks = tuple(n * ceil(side / n) if axis in "YXS" else n for axis, n in stored)
    sample = np.empty((0,) * pixels.ndim, pixels.dtype)
    return dask.array.from_array(pixels, chunks, name=False, fancy=False, asarray=True, meta=sample)


def _names(found: list[Series]) -> list[str]:
    return [each.name or f"series {number}" for number, each in enumerate(found)]
