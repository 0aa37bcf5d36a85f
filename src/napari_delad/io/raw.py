"""Boxes of an uncompressed array in a file. Nothing is mapped: mapped pages count as memory."""

from dataclasses import dataclass
from io import BufferedReader
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from napari_delad.image import Array, Box, Shape

BUFFER_BYTES = 2**22
CHEAPER_THAN_A_SEEK = 2**15


@dataclass(frozen=True)
class Raw:
    path: Path
    offset: int
    shape: Shape
    dtype: np.dtype[Any]
    fortran_order: bool = False

    def __post_init__(self) -> None:
        if self.offset + prod(self.shape) * self.dtype.itemsize > self.path.stat().st_size:
            raise ValueError("it is cut short")

    def __getitem__(self, box: Box) -> Array:
        way = -1 if self.fortran_order else 1
        shape, box = self.shape[::way], box[::way]
        out = np.empty(box_shape(box, shape), self.dtype)
        with self.path.open("rb") as file:
            fill(out, file, self.offset, shape, box)
        return out.T if self.fortran_order else out


def box_shape(box: Box, shape: Shape) -> Shape:
    return tuple(len(range(n)[side]) for side, n in zip(box, shape, strict=True))


def fill(out: Array, file: BufferedReader, offset: int, shape: Shape, box: Box) -> None:
    """Read `box` of the array at `offset` into `out`, which is contiguous and of its type."""
    if out.shape == shape:
        file.seek(offset)
        if file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
            raise ValueError("it is cut short")
        return
    rows, row_bytes = range(shape[0])[box[0]], prod(shape[1:]) * out.itemsize
    stride = rows.step * row_bytes
    skipped = stride - out.nbytes // len(rows)
    if not skipped:
        fill(out, file, offset + rows.start * row_bytes, out.shape, box)
    elif skipped < CHEAPER_THAN_A_SEEK and stride <= BUFFER_BYTES:
        count = BUFFER_BYTES // stride
        for first in range(0, len(rows), count):
            some = rows[first : first + count]
            span = np.empty((some[-1] + 1 - some[0], *shape[1:]), out.dtype)
            fill(span, file, offset + some[0] * row_bytes, span.shape, box)
            out[first : first + count] = span[(slice(None, None, rows.step), *box[1:])]
    else:
        for at, row in enumerate(rows):
            fill(out[at, ...], file, offset + row * row_bytes, shape[1:], box[1:])
