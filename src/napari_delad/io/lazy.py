"""Pixels that stay on the disk until they are asked for, and copying them block by block.

A dask array would do the same job, but it reads whole chunks, takes ten times the CPU and twice
the memory for a whole stack, and adds 0.4 s of imports. Only napari's layers are wrapped in one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, Box, Shape, check_size

BLOCK_BYTES = 2**26


class FileArray(Protocol):
    """An array as it lies in a file. It pickles small, and holds nothing open between reads."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, box: Box, /) -> Any:
        """Read `box`, which has a slice for each axis: not empty, in bounds, and ascending."""


@dataclass(frozen=True)
class DecodedArray:
    """The array of a format that cannot be read in part, so that each read decodes all of it."""

    shape: Shape
    dtype: np.dtype[Any]
    decode: Callable[[], Array]

    def __getitem__(self, box: Box) -> Array:
        whole = self.decode().reshape(self.shape)
        part = whole[box]
        return part if part.size == whole.size else part.copy()  # a view would keep it all


class Layout:
    """How the axes of an image lie in a file's array, which may reorder and merge them.

    The stored array is `image.transpose(order).reshape(stored_shape)`.
    """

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

    def pieces(self, ranges: Sequence[range]) -> Iterator[tuple[Box, Box]]:
        """Cut a selection, given as an ascending range for each axis, into boxes of the file.

        Yield each box twice: as a part of the selection, and as a part of the stored array.
        """
        outer = [axis for group in self.groups for axis in self._looped_axes(group, ranges)]
        for position in np.ndindex(*(len(ranges[axis]) for axis in outer)):
            place = [slice(None)] * len(ranges)
            for axis, index in zip(outer, position, strict=True):
                place[axis] = slice(index, index + 1)
            part = [indices[where] for indices, where in zip(ranges, place, strict=True)]
            yield tuple(place), tuple(self._merged_slice(group, part) for group in self.groups)

    def folded(self, piece: Array) -> Array:
        """Rearrange a piece of the image as the file stores it. `unfolded` is the inverse."""
        lengths = [prod(piece.shape[axis] for axis in group) for group in self.groups]
        return piece.transpose(self.order).reshape(lengths)

    def unfolded(self, stored: Any, shape: Sequence[int]) -> Array:
        ordered = np.asarray(stored).reshape([shape[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order))

    def _length(self, axes: Sequence[int]) -> int:
        return prod(self.shape[axis] for axis in axes)

    def _looped_axes(self, group: list[int], ranges: Sequence[range]) -> list[int]:
        """Return the axes to step through, so that the rest of a merged axis is one slice."""
        count = max(len(group) - 1, 0)
        while count and len(ranges[group[count]]) == self.shape[group[count]]:
            if ranges[group[count - 1]].step != 1:
                break
            count -= 1
        return group[:count]

    def _merged_slice(self, group: list[int], ranges: Sequence[range]) -> slice:
        first = last = 0
        for axis in group:
            first = first * self.shape[axis] + ranges[axis][0]
            last = last * self.shape[axis] + ranges[axis][-1]
        return slice(first, last + 1, ranges[group[-1]].step if group else 1)


@dataclass(frozen=True, eq=False)
class LazyPixels:
    """A view of an image in a file. Indexing gives another view, and `np.asarray` reads it.

    napari slices a multiscale layer in two steps, so an eager first one would read every plane.
    """

    path: Path
    state: tuple[int, int] | None
    stored: FileArray
    layout: Layout
    dtype: np.dtype[Any]
    ranges: tuple[range, ...]
    """The indices that the view selects along each axis of the layout."""
    shown: tuple[int, ...]
    """The axes of the layout that the view still has, in its order."""

    @classmethod
    def of(
        cls, path: Path, stored: FileArray, layout: Layout | None = None, dtype: Any = None
    ) -> Self:
        layout = layout or Layout(stored.shape, range(len(stored.shape)), stored.shape)
        native = np.dtype(dtype or stored.dtype).newbyteorder("=")
        ranges, shown = tuple(map(range, layout.shape)), tuple(range(len(layout.shape)))
        return cls(path, file_state(path), stored, layout, native, ranges, shown)

    @property
    def shape(self) -> Shape:
        return tuple(len(self.ranges[axis]) for axis in self.shown)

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
        return tuple(min(sides.get(axis, 1), len(self.ranges[axis])) for axis in self.shown)

    @property
    def reads_in_part(self) -> bool:
        """False if every read decodes the whole image, which is then best read once."""
        if isinstance(self.stored, LazyPixels):
            return self.stored.reads_in_part
        return not isinstance(self.stored, DecodedArray)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyPixels({str(self.path)!r}, shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Any:
        ranges, shown = list(self.ranges), []
        for axis, index in zip(self.shown, expand_index(key, self.ndim), strict=True):
            picked = ranges[axis][index]
            if isinstance(picked, range):
                shown.append(axis)
            ranges[axis] = picked if isinstance(picked, range) else range(picked, picked + 1)
        view = replace(self, ranges=tuple(ranges), shown=tuple(shown))
        return view if shown else np.asarray(view)[()]

    def transpose(self, order: Sequence[int]) -> Self:
        return replace(self, shown=tuple(self.shown[axis] for axis in order))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        check_size(self.shape, f"file {self.path}")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        with reading(self.path):
            if file_state(self.path) != self.state:
                raise ValueError("it has changed since it was opened")
            pixels = self._read([span if span.step > 0 else span[::-1] for span in self.ranges])
        pixels = pixels[tuple(slice(None, None, np.sign(span.step)) for span in self.ranges)]
        dropped = [axis for axis in range(pixels.ndim) if axis not in self.shown]
        pixels = pixels.transpose([*dropped, *self.shown]).reshape(self.shape)
        return np.asarray(pixels, dtype)

    def _read(self, ranges: Sequence[range]) -> Array:
        shape, pieces = tuple(map(len, ranges)), list(self.layout.pieces(ranges))
        if len(pieces) == 1:
            pixels = self.layout.unfolded(self.stored[pieces[0][1]], shape)
            return pixels.astype(self.dtype, copy=False)
        pixels = np.empty(shape, self.dtype)
        for place, box in pieces:
            pixels[place] = self.layout.unfolded(self.stored[box], pixels[place].shape)
        return pixels


def expand_index(key: Any, ndim: int) -> tuple[Any, ...]:
    """Expand an ellipsis or a short key into an index or a slice for each axis."""
    key = key if isinstance(key, tuple) else (key,)
    gap = next((at for at, index in enumerate(key) if index is Ellipsis), len(key))
    before, after = key[:gap], key[gap + 1 :]
    if len(before) + len(after) > ndim:
        raise IndexError(f"too many indices for {ndim} axes")
    return (*before, *[slice(None)] * (ndim - len(before) - len(after)), *after)


def file_state(path: Path) -> tuple[int, int] | None:
    """Return a file's size and time, to notice a change. A Zarr folder may still be filling."""
    if path.is_dir():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn any failure to decode `path` into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own for a damaged file
        cause = "it does not fit in memory" if isinstance(error, MemoryError) else error
        raise InputError(f"{path} could not be read as an image: {cause}") from error


def blocks(shape: Shape, order: Sequence[int], unit: Sequence[int], itemsize: int) -> Iterator[Box]:
    """Cover an array with boxes of up to `BLOCK_BYTES`, whose sides are multiples of `unit`.

    The boxes come in the file's `order` of the axes, so the last of those varies fastest.
    """
    sides = list(map(min, unit, shape))
    for axis in reversed(order):
        room = max(BLOCK_BYTES // (itemsize * prod(sides)), 1)
        if sides[axis] * room < shape[axis]:
            sides[axis] *= 2 ** (room.bit_length() - 1)  # a source's chunks are often powers of 2
            break
        sides[axis] = shape[axis]
    cuts = [_cuts(slice(0, shape[axis]), sides[axis]) for axis in order]
    for box in product(*cuts):
        yield tuple(box[order.index(axis)] for axis in range(len(shape)))


def aligned_unit(source: Any, sides: Sequence[int]) -> Sequence[int]:
    """Round the chunks of a dask or zarr `source` up to multiples of `sides`, if memory allows.

    A chunk is computed or decoded whole for each block that touches it.
    """
    chunk = getattr(source, "chunksize", None) or getattr(source, "chunks", None) or sides
    if not all(isinstance(n, int) for n in chunk):
        return sides
    unit = [-(-n // side) * side for n, side in zip(chunk, sides, strict=True)]
    return unit if prod(unit) * source.dtype.itemsize <= 4 * BLOCK_BYTES else sides


def cells(box: Box, sides: Sequence[int]) -> Iterator[Box]:
    """Split `box` along a grid of cells with these `sides`, which starts at the origin."""
    return product(*map(_cuts, box, sides))


def _cuts(span: slice, side: int) -> list[slice]:
    starts = range(span.start - span.start % side, span.stop, side)
    return [slice(max(start, span.start), min(start + side, span.stop)) for start in starts]
