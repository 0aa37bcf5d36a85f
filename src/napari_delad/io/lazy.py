"""How the axes of an image lie in a stored array, which may reorder and merge them.

Cut an array into boxes, so that it can be copied in bounded memory.

Boxes of an uncompressed array in a file. Nothing is mapped: mapped pages count as memory.

Pixels that stay on the disk until they are asked for.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, Box, Shape, check_size


class Layout:
    """The stored array is `image.transpose(order).reshape(stored_shape)`."""

    def __init__(self, shape: Shape, order: Sequence[int], stored_shape: Shape) -> None:
        self.shape, self.order = shape, tuple(order)
        self.groups: list[list[int]] = []
        """For each stored axis, the image's axes that it merges, without those of length 1."""
        left = [axis for axis in order if shape[axis] > 1]
        for length in stored_shape:
            group: list[int] = []
            while left and self._length(group) < length:
                group.append(left.pop(0))
            self.groups.append(group)
        if left or tuple(map(self._length, self.groups)) != stored_shape:
            raise ValueError(f"an image of shape {shape} does not fit an array of {stored_shape}")

    def pieces(self, picks: Sequence[range]) -> Iterator[tuple[Box, Box]]:
        """Cut ascending ranges, one an axis, into boxes of the stored array.

        Each comes as its place among the picked pixels and its place in the stored array.
        """
        outer = [axis for group in self.groups for axis in self._outer(group, picks)]
        for position in np.ndindex(*(len(picks[axis]) for axis in outer)):
            place = [slice(None)] * len(picks)
            for axis, index in zip(outer, position, strict=True):
                place[axis] = slice(index, index + 1)
            part = [pick[where] for pick, where in zip(picks, place, strict=True)]
            yield tuple(place), tuple(self._run(group, part) for group in self.groups)

    def folded(self, piece: Array) -> Array:
        lengths = [prod(piece.shape[axis] for axis in group) for group in self.groups]
        return piece.transpose(self.order).reshape(lengths)

    def unfolded(self, stored: Any, shape: Sequence[int]) -> Array:
        ordered = np.asarray(stored).reshape([shape[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order))

    def _length(self, axes: Sequence[int]) -> int:
        return prod(self.shape[axis] for axis in axes)

    def _outer(self, group: list[int], picks: Sequence[range]) -> list[int]:
        """The axes to take an index at a time, so that the rest of the group is one slice."""
        count = max(len(group) - 1, 0)
        while count and len(picks[group[count]]) == self.shape[group[count]]:
            if picks[group[count - 1]].step != 1:
                break
            count -= 1
        return group[:count]

    def _run(self, group: list[int], picks: Sequence[range]) -> slice:
        first = last = 0
        for axis in group:
            first = first * self.shape[axis] + picks[axis][0]
            last = last * self.shape[axis] + picks[axis][-1]
        return slice(first, last + 1, picks[group[-1]].step if group else 1)


BLOCK_BYTES = 2**26


def blocks(
    shape: Shape, order: Sequence[int], grain: Sequence[int], itemsize: int
) -> Iterator[Box]:
    """Boxes of whole grains, as large as allowed. The last axis in `order` is covered first."""
    sides = list(map(min, grain, shape))
    for axis in reversed(order):
        room = max(BLOCK_BYTES // (itemsize * prod(sides)), 1)
        if sides[axis] * room < shape[axis]:
            sides[axis] *= 2 ** (room.bit_length() - 1)  # a source's chunks are often powers of 2
            break
        sides[axis] = shape[axis]
    cuts = [_cuts(slice(0, shape[axis]), sides[axis]) for axis in order]
    for box in product(*cuts):
        yield tuple(box[order.index(axis)] for axis in range(len(shape)))


def shared_grain(source: Any, sides: Sequence[int]) -> Sequence[int]:
    """Multiples of `sides` that span a chunk of a dask or zarr `source`, if memory allows.

    A chunk is computed or decoded whole for each block that touches it.
    """
    chunk = getattr(source, "chunksize", None) or getattr(source, "chunks", None) or sides
    if not all(isinstance(n, int) for n in chunk):
        return sides
    grain = [-(-n // side) * side for n, side in zip(chunk, sides, strict=True)]
    return grain if prod(grain) * source.dtype.itemsize <= 4 * BLOCK_BYTES else sides


def cells(box: Box, sides: Sequence[int]) -> Iterator[Box]:
    """The parts of `box` in each cell of a grid that starts at the origin."""
    return product(*map(_cuts, box, sides))


def _cuts(span: slice, side: int) -> list[slice]:
    starts = range(span.start - span.start % side, span.stop, side)
    return [slice(max(start, span.start), min(start + side, span.stop)) for start in starts]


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


class Stored(Protocol):
    """An array as it lies in a file. It pickles small, and holds nothing open between reads."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, box: Box, /) -> Any:
        """`box` has a slice for each axis: not empty, within bounds, and with a positive step."""


@dataclass(frozen=True)
class Decoded:
    """For a format that cannot be read in part: each read decodes it all."""

    shape: Shape
    dtype: np.dtype[Any]
    decode: Callable[[], Array]

    def __getitem__(self, box: Box) -> Array:
        whole = self.decode().reshape(self.shape)
        part = whole[box]
        return part if part.size == whole.size else part.copy()  # a view would keep it all


@dataclass(frozen=True, eq=False)
class LazyPixels:
    """Indexing gives another lazy view, and `np.asarray` reads it.

    napari slices a multiscale layer in two steps, so an eager first one would read every plane.
    """

    path: Path
    edition: tuple[int, int] | None
    stored: Stored
    layout: Layout
    dtype: np.dtype[Any]
    picks: tuple[range, ...]
    """What the view holds of each axis of the layout."""
    shown: tuple[int, ...]
    """The axes of the layout that the view still has, in its order."""

    @classmethod
    def of(cls, path: Path, stored: Stored, layout: Layout, dtype: Any = None) -> Self:
        native = np.dtype(dtype or stored.dtype).newbyteorder("=")
        picks = tuple(map(range, layout.shape))
        return cls(path, edition_of(path), stored, layout, native, picks, tuple(range(len(picks))))

    @property
    def shape(self) -> Shape:
        return tuple(len(self.picks[axis]) for axis in self.shown)

    @property
    def ndim(self) -> int:
        return len(self.shown)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def chunks(self) -> Shape:
        """The box that the file decodes at once, however little of it is asked for."""
        stored = zip(self.layout.groups, getattr(self.stored, "chunks", ()), strict=False)
        sides = {group[-1]: side for group, side in stored if group}
        return tuple(min(sides.get(axis, 1), len(self.picks[axis])) for axis in self.shown)

    @property
    def reads_in_part(self) -> bool:
        """False if every read decodes the whole image, which is then best read once."""
        return not isinstance(self.stored, Decoded)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyPixels({str(self.path)!r}, shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Any:
        picks, shown = list(self.picks), []
        for axis, index in zip(self.shown, spelled_out(key, self.ndim), strict=True):
            picked = picks[axis][index]
            if isinstance(picked, range):
                shown.append(axis)
            picks[axis] = picked if isinstance(picked, range) else range(picked, picked + 1)
        view = replace(self, picks=tuple(picks), shown=tuple(shown))
        return view if shown else np.asarray(view)[()]

    def transpose(self, order: Sequence[int]) -> Self:
        return replace(self, shown=tuple(self.shown[axis] for axis in order))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        check_size(self.shape, f"file {self.path}")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        with reading(self.path):
            if edition_of(self.path) != self.edition:
                raise ValueError("it has changed since it was opened")
            pixels = self._read([pick if pick.step > 0 else pick[::-1] for pick in self.picks])
        pixels = pixels[tuple(slice(None, None, np.sign(pick.step)) for pick in self.picks)]
        dropped = [axis for axis in range(pixels.ndim) if axis not in self.shown]
        pixels = pixels.transpose([*dropped, *self.shown]).reshape(self.shape)
        return np.asarray(pixels, dtype)

    def _read(self, picks: Sequence[range]) -> Array:
        shape, pieces = tuple(map(len, picks)), list(self.layout.pieces(picks))
        if len(pieces) == 1:
            pixels = self.layout.unfolded(self.stored[pieces[0][1]], shape)
            return pixels.astype(self.dtype, copy=False)
        pixels = np.empty(shape, self.dtype)
        for place, box in pieces:
            pixels[place] = self.layout.unfolded(self.stored[box], pixels[place].shape)
        return pixels


def spelled_out(key: Any, ndim: int) -> tuple[Any, ...]:
    """An index or a slice for each axis."""
    key = key if isinstance(key, tuple) else (key,)
    gap = next((at for at, index in enumerate(key) if index is Ellipsis), len(key))
    before, after = key[:gap], key[gap + 1 :]
    if len(before) + len(after) > ndim:
        raise IndexError(f"too many indices for {ndim} axes")
    return (*before, *[slice(None)] * (ndim - len(before) - len(after)), *after)


def edition_of(path: Path) -> tuple[int, int] | None:
    """Tells a file from its replacement. A Zarr folder may still be filling, so it has none."""
    if path.is_dir():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own for a damaged file
        cause = "it does not fit in memory" if isinstance(error, MemoryError) else error
        raise InputError(f"{path} could not be read as an image: {cause}") from error
