"""PNG, JPEG and BMP, through Pillow. Their resolution is for printers, and is not read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from napari_delad.image import Array
from napari_delad.io.header import Header
from napari_delad.io.series import Series

GREY_MODES = ("L", "I", "I;16", "F")


@contextmanager
def open_series(path: Path) -> Iterator[list[Series]]:
    with Image.open(path, formats=["PNG", "JPEG", "BMP"]) as picture:
        mode = _plain_mode(picture)
        samples = () if mode in GREY_MODES else (len(mode),)

        def pixels() -> list[Array]:
            if picture.format == "PNG" and picture.mode in ("RGB", "RGBA"):
                # Pillow would cut 16-bit colour to 8 bits.
                return [imagecodecs.png_decode(path.read_bytes())[..., : len(mode)]]
            return [np.array(picture if picture.mode == mode else picture.convert(mode))]

        shape = (picture.height, picture.width, *samples)
        yield [Series("", shape, Header(axes="YXS"[: len(shape)]), pixels)]


def _plain_mode(picture: Image.Image) -> str:
    if picture.mode in (*GREY_MODES, "RGB"):
        return picture.mode
    if picture.mode == "1":
        return "L"
    return "RGBA" if picture.has_transparency_data else "RGB"
