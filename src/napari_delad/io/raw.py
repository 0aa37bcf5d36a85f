"""Uncompressed arrays: NumPy's .npy files, and the pixels of DV files and of most TIFFs.

They are read with plain file calls, because the pages of a memory map count as the process's
memory. A .npy file is never unpickled.
"""

from dataclasses import dataclass
from io import BufferedReader
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from napari_delad.image import Array, Box, Shape
from napari_delad.io.header import Header
from napari_delad.io.series import Series, check_stored_size

BUFFER_BYTES = 2**22
LONGEST_READ_GAP = 2**15  # bytes; reading through a shorter gap is cheaper than a seek


def open_series(path: Path) -> list[Series]:
    with path.open("rb") as file:
        read_header = read_array_header_1_0 if read_magic(file) == (1, 0) else read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        check_stored_size(shape, path)
        return [Series("", Header(), [RawArray(path, file.tell(), shape, dtype, fortran_order)])]


@dataclass(frozen=True)
class RawArray:
    path: Path
    offset: int
    shape: Shape
    dtype: np.dtype[Any]
    fortran_order: bool = False

    def __post_init__(self) -> None:
        if self.offset + prod(self.shape) * self.dtype.itemsize > self.path.stat().st_size:
            raise ValueError("it is cut short")

    def __getitem__(self, box: Box) -> Array:
        order = -1 if self.fortran_order else 1
        shape, box = self.shape[::order], box[::order]
        out = np.empty(shape_of_box(box, shape), self.dtype)
        with self.path.open("rb") as file:
            read_box(out, file, self.offset, shape, box)
        return out.T if self.fortran_order else out


def shape_of_box(box: Box, shape: Shape) -> Shape:
    return tuple(len(range(n)[side]) for side, n in zip(box, shape, strict=True))


def read_box(out: Array, file: BufferedReader, offset: int, shape: Shape, box: Box) -> None:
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
        read_box(out, file, offset + rows.start * row_bytes, out.shape, box)
    elif skipped < LONGEST_READ_GAP and stride <= BUFFER_BYTES:
        count = BUFFER_BYTES // stride
        for first in range(0, len(rows), count):
            some = rows[first : first + count]
            span = np.empty((some[-1] + 1 - some[0], *shape[1:]), out.dtype)
            read_box(span, file, offset + some[0] * row_bytes, span.shape, box)
            out[first : first + count] = span[(slice(None, None, rows.step), *box[1:])]
    else:
        for at, row in enumerate(rows):
            read_box(out[at, ...], file, offset + row * row_bytes, shape[1:], box[1:])
