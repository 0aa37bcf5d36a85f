"""Pixels that stay on the disk until they are asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, Box, Shape, check_size
from napari_delad.io.layout import Layout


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
