"""PNG, JPEG and BMP, through Pillow. Their resolution is for printers, and is not read."""

from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from napari_delad.image import Array
from napari_delad.io.header import Header
from napari_delad.io.lazy import Decoded
from napari_delad.io.series import Series

FORMATS = ["PNG", "JPEG", "BMP"]
GREY_TYPES = {"L": "uint8", "I": "int32", "I;16": "uint16", "F": "float32"}
BIT_DEPTH_AT = 24


def open_series(path: Path) -> list[Series]:
    with Image.open(path, formats=FORMATS) as picture:
        mode = _plain_mode(picture)
        shape = (picture.height, picture.width, *(() if mode in GREY_TYPES else (len(mode),)))
        dtype, decode = np.dtype(GREY_TYPES.get(mode, "uint8")), partial(_by_pillow, path, mode)
        if picture.format == "PNG" and picture.mode == mode and (bits := _png_bits(path)) >= 8:
            # Pillow would cut 16-bit colour to 8 bits, and it copies what it has decoded.
            dtype, decode = np.dtype(f"uint{bits}"), partial(_by_libpng, path, shape)
        return [Series("", Header(axes="YXS"[: len(shape)]), [Decoded(shape, dtype, decode)])]


def _png_bits(path: Path) -> int:
    with path.open("rb") as file:
        return file.read(BIT_DEPTH_AT + 1)[BIT_DEPTH_AT]


def _by_libpng(path: Path, shape: tuple[int, ...]) -> Array:
    """A transparent colour comes as one more sample, which is left out."""
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    return samples[..., 0] if len(shape) == 2 else samples[..., : shape[2]]


def _by_pillow(path: Path, mode: str) -> Array:
    with Image.open(path, formats=FORMATS) as picture:
        return np.array(picture if picture.mode == mode else picture.convert(mode))


def _plain_mode(picture: Image.Image) -> str:
    if picture.mode in (*GREY_TYPES, "RGB"):
        return picture.mode
    if picture.mode == "1":
        return "L"
    return "RGBA" if picture.has_transparency_data else "RGB"
