"""Image files: TIFF through tifffile, NumPy's own format, and PNG, JPEG and the like."""

from pathlib import Path
from typing import NamedTuple

import imageio.v3 as iio
import numpy as np
import tifffile

from napari_delad.errors import InputError
from napari_delad.events import Result
from napari_delad.image import AXIS_ROLES, Array, check_size
from napari_delad.io.files import written_whole
from napari_delad.io.recipes import recipe_to_toml

TIFF_SUFFIXES = (".tif", ".tiff")


class ImageFile(NamedTuple):
    pixels: Array
    axes: str | None
    """None unless the file says what every axis is."""


def read_image(path: str | Path) -> ImageFile:
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        if path.suffix.lower() in TIFF_SUFFIXES:
            with tifffile.TiffFile(path) as tiff:
                series = tiff.series[0]
                check_size(series.shape, f"file {path.name}")
                named = set(series.axes) <= set(AXIS_ROLES)
                if "S" in series.axes and series.shape[series.axes.index("S")] not in (3, 4):
                    return ImageFile(series.asarray(), series.axes.replace("S", "C"))
                return ImageFile(series.asarray(), series.axes if named else None)
        if path.suffix.lower() == ".npy":
            return ImageFile(np.load(path, mmap_mode="r", allow_pickle=False), None)
        return ImageFile(iio.imread(path, plugin="pillow"), None)
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own for a damaged file
        raise InputError(f"{path} could not be read as an image: {error}") from error


def write_result(result: Result, path: str | Path, overwrite: bool = False) -> None:
    """Write a float32 TIFF whose description holds the axes and the recipe."""
    axes = result.recipe.axes or ""
    write_tiff(
        result.image,
        path,
        overwrite,
        {"axes": axes if axes.endswith("S") else axes.replace("S", "C")}
        | {"delad_recipe": recipe_to_toml(result.recipe)},
    )


def write_tiff(pixels: Array, path: str | Path, overwrite: bool, metadata: dict[str, str]) -> None:
    path = Path(path)
    check_tiff_name(path)
    photometric = "rgb" if metadata["axes"].endswith("S") else "minisblack"
    with written_whole(path, overwrite) as scratch:
        tifffile.imwrite(scratch, pixels, photometric=photometric, metadata=metadata, ome=False)


def check_tiff_name(path: Path) -> None:
    if path.suffix.lower() not in TIFF_SUFFIXES:
        raise InputError(f"Results are float32 TIFF files, so {path} must end in .tif.")
