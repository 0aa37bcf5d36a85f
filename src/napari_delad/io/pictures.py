"""Read PNG, JPEG and BMP, and write PNG. Their resolution is meant for printers, and is ignored."""

import struct
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from napari_delad.errors import InputError
from napari_delad.image import Array, as_array
from napari_delad.io.header import Header, positive
from napari_delad.io.lazy import DecodedArray
from napari_delad.io.recipes import recipe_to_toml
from napari_delad.io.series import (
    RECIPE,
    RECORD,
    Groups,
    Series,
    indices_of,
    read_record,
    record_of,
    with_recipe,
)

FORMATS = ["PNG", "JPEG", "BMP"]
GREY_TYPES = {"L": "uint8", "I": "int32", "I;16": "uint16", "F": "float32"}
BIT_DEPTH_AT, END_OF_FIRST_CHUNK = 24, 33
LONGEST_TEXT = 8_000_000  # libpng's limit, which most programs keep
PIXEL_SIZE = "napari-delad/pixel-um"


def open_series(path: Path) -> list[Series]:
    with Image.open(path, formats=FORMATS) as picture:
        if picture.format == "PNG" and getattr(picture, "is_animated", False):
            raise ValueError("it is animated. Save its frames as a TIFF stack or as separate files")
        mode = _plain_mode(picture)
        shape = (picture.height, picture.width, *(() if mode in GREY_TYPES else (len(mode),)))
        dtype, decode = np.dtype(GREY_TYPES.get(mode, "uint8")), partial(_by_pillow, path, mode)
        if picture.format == "PNG" and picture.mode == mode and (bits := _png_bits(path)) >= 8:
            # Pillow would cut 16-bit colour to 8 bits, and it copies what it has decoded.
            dtype, decode = np.dtype(f"uint{bits}"), partial(_by_libpng, path, shape)
        elif picture.format == "JPEG" and picture.mode == mode:
            decode = partial(_by_libjpeg, path, mode)
        header, record = Header(axes="YXS"[: len(shape)]), read_record(picture.info.get(RECORD))
        if record is not None and record.fits(shape):  # an editor keeps the text when it resizes
            sides = map(positive, picture.info.get(PIXEL_SIZE, "").split())
            header = header.with_steps(dict(zip("YX", sides, strict=False)))
        header = with_recipe(header, picture.info.get(RECIPE))
        return [Series("", header, [DecodedArray(shape, dtype, decode)], record)]


def _png_bits(path: Path) -> int:
    with path.open("rb") as file:
        return file.read(BIT_DEPTH_AT + 1)[BIT_DEPTH_AT]


def _by_libpng(path: Path, shape: tuple[int, ...]) -> Array:
    """Decode a PNG, without the extra sample that libpng adds for a transparent colour."""
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    if shape[2:] == (4,) and samples.shape[2] == 2:  # grey with alpha
        return samples[..., [0, 0, 0, 1]]
    return samples[..., 0] if len(shape) == 2 else samples[..., : shape[2]]


def _by_libjpeg(path: Path, mode: str) -> Array:
    """Decode a JPEG. libjpeg would fill in a truncated one, so Pillow is left to refuse that."""
    data = path.read_bytes()
    whole = data.endswith(b"\xff\xd9")
    return np.asarray(imagecodecs.jpeg8_decode(data)) if whole else _by_pillow(path, mode)


def _by_pillow(path: Path, mode: str) -> Array:
    with Image.open(path, formats=FORMATS) as picture:
        return np.array(picture if picture.mode == mode else picture.convert(mode))


def _plain_mode(picture: Image.Image) -> str:
    if picture.mode in (*GREY_TYPES, "RGB"):
        return picture.mode
    if picture.mode == "1":
        return "L"
    return "RGBA" if picture.has_transparency_data else "RGB"


def write(pixels: Any, path: Path, header: Header) -> None:
    record = record_of(pixels.shape, pixels.dtype, header, _groups)
    planes, *shape = record.stored_shape()
    if record.dtype not in ("uint8", "uint16"):
        raise InputError(f"PNG holds uint8 or uint16, not {record.dtype}. Write a .tif instead.")
    if planes > 1:
        raise InputError(f"PNG holds one plane, not {planes}. Write a .tif instead.")
    plane = np.ascontiguousarray(as_array(pixels).transpose(record.order()), record.dtype)
    encoded = encoded_png(plane.reshape(shape))
    texts, steps = {RECORD: record.to_json()}, header.steps()
    if "X" in steps:
        texts[PIXEL_SIZE] = f"{steps['Y']} {steps['X']}"
    if header.recipe is not None:
        texts[RECIPE] = recipe_to_toml(header.recipe)
    with path.open("wb") as file:  # the text goes first, to be read without the pixels
        file.write(encoded[:END_OF_FIRST_CHUNK])
        file.writelines(map(_text_chunk, texts, texts.values()))
        file.write(memoryview(encoded)[END_OF_FIRST_CHUNK:])


def encoded_png(plane: Array) -> bytes:
    # On noisy frames, a search for repeats takes several times as long and finds few.
    strategy, row_filter = imagecodecs.PNG.STRATEGY.RLE, imagecodecs.PNG.FILTER.SUB
    return bytes(imagecodecs.png_encode(plane, level=1, strategy=strategy, filter=row_filter))


def _groups(axes: str) -> Groups:
    colour = {"S": indices_of("S", axes)} if "S" in axes else {}
    return {"T": indices_of("TCZ", axes)} | {axis: indices_of(axis, axes) for axis in "YX"} | colour


def _text_chunk(keyword: str, text: str) -> bytes:
    """Build an uncompressed iTXt chunk, with no language or translated keyword."""
    body = b"iTXt" + keyword.encode() + bytes(5) + text.encode(errors="replace")
    if len(body) > LONGEST_TEXT:
        raise InputError("The recipe holds an array too large for a PNG. Write a .tif instead.")
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
