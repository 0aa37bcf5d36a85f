"""Read and write image files. The suffix picks a format's module, which is imported on demand."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from napari_delad.errors import InputError
from napari_delad.image import Array, as_array, check_size
from napari_delad.io.files import written_whole
from napari_delad.io.header import Header
from napari_delad.io.series import Series

TIFF_SUFFIXES = (".tif", ".tiff")
WRITERS = dict.fromkeys(TIFF_SUFFIXES, "tiff") | {".zarr": "ome_zarr"}
VENDOR_READERS = {".nd2": "nikon", ".czi": "zeiss", ".lif": "leica", ".dv": "deltavision"}
READERS = (
    WRITERS
    | dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), "pictures")
    | {".npy": "npy"}
    | VENDOR_READERS
)
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")


class ImageFile(NamedTuple):
    pixels: Array
    header: Header


class Pyramid(NamedTuple):
    name: str
    levels: list[Any]
    """Finest first. They are dask arrays for OME-Zarr."""
    header: Header


def read_image(path: str | Path, series: int = 0) -> ImageFile:
    """Read one image at full resolution, without its axes of length 1."""
    with _opened(path) as found:
        chosen = _chosen(found, series, path)
        what = f"file {path}"
        check_size(chosen.shape, what)
        return ImageFile(as_array(chosen.tidy_levels()[0], what), chosen.tidy_header())


def read_header(path: str | Path, series: int = 0) -> Header:
    """Read no pixels. For a TIFF, the axes are those of the array that napari's reader gives."""
    with _opened(path) as found:
        chosen = _chosen(found, series, path)
        return chosen.stored_header() if _suffix(path) in TIFF_SUFFIXES else chosen.tidy_header()


def read_pyramids(path: str | Path) -> list[Pyramid]:
    """Read every image of a file for viewing. OME-Zarr stays on the disk, so it has no limit."""
    with _opened(path) as found:
        if _suffix(path) != ".zarr":
            total = sum(prod(each.shape) for each in found)
            check_size((total,), f"file {path}")
        return [
            Pyramid(name, each.tidy_levels(), each.tidy_header())
            for name, each in zip(_names(found), found, strict=True)
        ]


def series_names(path: str | Path) -> list[str]:
    """Name each image in the file, in the order that `series` counts."""
    with _opened(path) as found:
        return _names(found)


def write_image(
    pixels: ArrayLike, path: str | Path, header: Header, overwrite: bool = False
) -> None:
    """Write OME-TIFF or OME-Zarr, from which `read_image` gives the pixels and header back."""
    path = Path(path)
    check_output_name(path)
    if overwrite and path.is_dir() and not any((path / name).exists() for name in ZARR_MARKERS):
        raise InputError(f"{path} is a folder of other files. Choose another name.")
    with written_whole(path, overwrite) as scratch:
        _module(WRITERS[_suffix(path)]).write(as_array(pixels), scratch, header)


def check_output_name(path: str | Path) -> None:
    if _suffix(path) not in WRITERS:
        raise InputError(f"{path} must end in .tif or .tiff for OME-TIFF, or .zarr for OME-Zarr.")


def _suffix(path: str | Path) -> str:
    return Path(path).suffix.lower()


def _module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def _reader(path: Path) -> ModuleType:
    suffix = _suffix(path)
    if not path.exists():
        raise InputError(f"There is no file {path}.")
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


@contextmanager
def _opened(path: str | Path) -> Iterator[list[Series]]:
    reader = _reader(Path(path))
    try:
        with reader.open_series(Path(path)) as found:
            if not found:
                raise ValueError("it holds no image")
            yield found
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own for a damaged file
        raise InputError(f"{path} could not be read as an image: {error}") from error


def _chosen(found: list[Series], series: int, path: str | Path) -> Series:
    if not 0 <= series < len(found):
        raise InputError(f"{path} has no series {series}. Choose from 0 to {len(found) - 1}.")
    return found[series]


def _names(found: list[Series]) -> list[str]:
    return [each.name or f"series {number}" for number, each in enumerate(found)]
