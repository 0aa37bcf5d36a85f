"""An OME-Zarr pyramid that is filled a box at a time. All our OME-Zarr is written here."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import zarr
from numpy.typing import ArrayLike, DTypeLike
from zarr.codecs import BloscCodec

from napari_delad.errors import InputError, WriteError
from napari_delad.image import Array, Box, Shape
from napari_delad.io.files import written_whole
from napari_delad.io.header import Header
from napari_delad.io.lazy import blocks, cells, reading, shared_grain, spelled_out
from napari_delad.io.ome_zarr import attributes_of, record_in, zarr_groups
from napari_delad.io.series import Record, check_stored_size, record_of, recorded_levels

COARSEST_SIDE = 2048
# A chunk of float32 is 1 MiB: a tile rewrites little beyond its edge, and a plane reads few others.
PLANE_CHUNK = {"Y": 512, "X": 512}
VOLUME_CHUNK = {"Z": 4, "Y": 256, "X": 256}
THREADS = min(os.cpu_count() or 1, 4)
RANGES = "napari-delad/ranges"
Outcome = TypeVar("Outcome")


class Canvas:
    """For one writer at a time. What is not yet written reads as zero.

    zarr replaces each chunk by a rename, so a kill harms only the box that was being written.
    """

    def __init__(self, path: str | Path, shape: Shape, dtype: DTypeLike, header: Header) -> None:
        check_stored_size(shape, path)
        record = record_of(tuple(shape), np.dtype(dtype), header, zarr_groups)
        try:
            with written_whole(Path(path), overwrite=False) as scratch:
                _create(scratch, record, header)
        except InputError as error:
            raise WriteError(error) from error.__cause__
        self._open(Path(path))

    @classmethod
    def reopen(cls, path: str | Path) -> Self:
        """Go on with a canvas. A box that was cut off must be written again."""
        canvas = cls.__new__(cls)
        canvas._open(Path(path))
        with canvas._writing():
            for scrap in canvas.path.rglob("*.partial"):
                scrap.unlink()
        return canvas

    def _open(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._group = zarr.open_group(path.absolute(), mode="r+")
            record = record_in(self._group)
            if record is None:
                raise ValueError("it is not a result of napari-delad")
            self._arrays: list[Any] = [self._group[str(n)] for n in range(_level_count(record))]
            self._layout = record.layout(self._arrays[0].shape)
        self._record = record
        self._ranges: dict[str, list[float]] = dict(self._arrays[0].attrs.get(RANGES, {}))
        self.levels = recorded_levels(path.absolute(), self._arrays, record)
        """Lazy, finest first, and in the image's own axes. They see later writes."""

    def __setitem__(self, box: Box, pixels: ArrayLike) -> None:
        shape = self._record.shape
        picks = [
            range(n)[side] for n, side in zip(shape, spelled_out(box, len(shape)), strict=True)
        ]
        if any(not isinstance(pick, range) or pick.step != 1 for pick in picks):
            raise IndexError("A canvas is written in slices without a step.")
        values = np.broadcast_to(pixels, tuple(map(len, picks)))
        if not np.can_cast(values.dtype, self._record.dtype, "same_kind"):
            raise TypeError(f"{values.dtype} must be rounded for a canvas of {self._record.dtype}.")
        if values.size:
            _check_fits(values, np.dtype(self._record.dtype))
            with self._writing():
                for place, stored in self._layout.pieces(picks):
                    self._store(stored, self._layout.folded(values[place]))

    def describe(self, header: Header) -> None:
        """Rewrite the metadata, with each channel's range so far. The axes stay as they are."""
        self._record = self._record.with_header(header)
        ranges = {int(channel): limits for channel, limits in self._ranges.items()}
        with self._writing():
            self._group.attrs.put(attributes_of(header, self._record, len(self.levels), ranges))

    def _store(self, box: Box, values: Array) -> None:
        finest = self._arrays[0]

        def put(cell: Box) -> list[float]:
            within = (
                slice(a.start - b.start, a.stop - b.start) for a, b in zip(cell, box, strict=True)
            )
            part = finest[cell] = values[tuple(within)]
            return _finite_range(part)

        parts = list(cells(box, finest.chunks))
        self._widen(parts, _for_each(put, parts))
        for fine, coarse in zip(self._arrays, self._arrays[1:], strict=False):
            box = (*box[:-2], *(slice(side.start // 2, -(-side.stop // 2)) for side in box[-2:]))
            _for_each(partial(_shrink, fine, coarse), cells(box, coarse.chunks))

    def _widen(self, parts: list[Box], found: list[list[float]]) -> None:
        """The ranges are kept on the disk, so that `describe` need not read a resumed canvas."""
        letters, ranges = list(self._record.groups), dict(self._ranges)
        for part, limits in zip(parts, found, strict=True):
            channel = str(part[letters.index("C")].start if "C" in letters else 0)
            if both := limits + ranges.get(channel, []):
                ranges[channel] = [min(both), max(both)]
        if ranges != self._ranges:
            self._arrays[0].attrs[RANGES] = ranges
            self._ranges = ranges

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise WriteError(f"{self.path} could not be written: {cause}.") from error


def write(pixels: Any, path: Path, header: Header) -> None:
    try:
        canvas = Canvas(path, pixels.shape, pixels.dtype, header)
        record = canvas._record
        grain = shared_grain(pixels, [_chunk(record).get(axis, 1) for axis in record.axes])
        for box in blocks(record.shape, record.order(), grain, pixels.dtype.itemsize):
            canvas[box] = np.asarray(pixels[box])
        canvas.describe(header)
    except WriteError as error:  # `path` is a scratch name; the caller knows the real one
        raise error.__cause__ or error from None


def _check_fits(values: Array, dtype: np.dtype[Any]) -> None:
    """Wider integers would wrap around."""
    if dtype.kind in "iu" and not np.can_cast(values.dtype, dtype):
        limits = np.iinfo(dtype)
        if values.min() < limits.min or values.max() > limits.max:
            raise InputError(f"A canvas of {dtype} holds only {limits.min} to {limits.max}.")


def _create(path: Path, record: Record, header: Header) -> None:
    path.mkdir()  # zarr would create missing parents, and so hide a mistyped folder
    count, sides = _level_count(record), _chunk(record)
    attributes = attributes_of(header, record, count, {})
    group = zarr.create_group(path, zarr_format=3, attributes=attributes)
    for halvings in range(count):
        sizes = record.stored_sizes(halvings)
        group.create_array(
            str(halvings),
            shape=tuple(sizes.values()),
            dtype=record.dtype,
            chunks=tuple(min(n, sides.get(axis, 1)) for axis, n in sizes.items()),
            compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
            dimension_names=[axis.lower() for axis in sizes],
        )


def _level_count(record: Record) -> int:
    return 1 + ((max(record.stored_shape()[-2:]) - 1) // COARSEST_SIDE).bit_length()


def _chunk(record: Record) -> dict[str, int]:
    return VOLUME_CHUNK if record.stored_sizes().get("Z", 1) > 1 else PLANE_CHUNK


def _for_each(work: Callable[[Box], Outcome], parts: Iterable[Box]) -> list[Outcome]:
    """One chunk a call: given several, zarr goes on writing the others after an error or Ctrl-C."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, parts))


def _shrink(fine: Any, coarse: Any, cell: Box) -> None:
    """From the disk, since a pixel on the edge of a box also covers its neighbour's."""
    part = fine[(*cell[:-2], *(slice(2 * side.start, 2 * side.stop) for side in cell[-2:]))]
    odd = [(0, 0)] * (part.ndim - 2) + [(0, n % 2) for n in part.shape[-2:]]
    quarters = np.pad(part, odd, "edge").astype(np.result_type(part, np.float32), copy=False) / 4
    with np.errstate(invalid="ignore"):  # infinities of both signs
        rows = quarters[..., ::2, :] + quarters[..., 1::2, :]
        means = rows[..., ::2] + rows[..., 1::2]
        coarse[cell] = (means if part.dtype.kind == "f" else np.rint(means)).astype(part.dtype)


def _finite_range(values: Array) -> list[float]:
    limits = [float(values.min()), float(values.max())]
    if np.isfinite(limits).all():
        return limits
    finite = values[np.isfinite(values)]
    return _finite_range(finite) if finite.size else []
