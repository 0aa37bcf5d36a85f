"""Boxes of a TIFF series, from only the pages, strips or tiles that they touch."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from io import BufferedReader
from itertools import groupby, product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from napari_delad.image import Array, Box, Shape, check_size
from napari_delad.io.lazy import (
    Decoded,
    Layout,
    LazyPixels,
    Raw,
    Stored,
    box_shape,
    edition_of,
    fill,
)

WORTH_THREADS = 2**24


class Page(NamedTuple):
    file: Path
    offsets: Sequence[int]
    lengths: Sequence[int]
    raw_dtype: np.dtype[Any] | None
    """Set if the page lies in the file as a plain array."""
    segment: Shape
    """Of a strip or tile, along planar samples, depth, rows, columns and interleaved samples."""
    decode: Callable[..., Any]


def stored_series(path: Path, number: int, series: tifffile.TiffPageSeries) -> Stored:
    if series.dataoffset is not None:
        file = series.keyframe.parent
        dtype = series.dtype.newbyteorder(file.byteorder)
        return Raw(Path(file.filehandle.path), series.dataoffset, series.shape, dtype)
    pages = Pages(path, number, series)
    try:
        layout = Layout(series.shape, range(series.ndim), pages.shape)
    except ValueError:  # its description gives a shape that cuts across the rows of its pages
        return Decoded(series.shape, series.dtype, partial(tifffile.imread, path, series=number))
    return LazyPixels.of(path, pages, layout)


class Pages:
    """The pages of a series, stacked. Where they lie is not pickled, but found again."""

    def __init__(self, path: Path, number: int, series: tifffile.TiffPageSeries) -> None:
        self.path, self.number, self.dtype = path, number, series.dtype
        self.shape: Shape = (len(series), *series.keyframe.shaped)
        self._pages = _listed(series)
        first = self._pages[0]
        self.chunks = (1, *first.segment) if first.raw_dtype is None else ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pages": []}

    def __getitem__(self, box: Box) -> Array:
        shape = box_shape(box, self.shape)
        if shape == self.shape and prod(shape) > WORTH_THREADS:
            return np.reshape(tifffile.imread(self.path, series=self.number), shape)
        pages = self._pages or _listed_again(self.path, self.number, edition_of(self.path))
        out = np.zeros(shape, self.dtype)
        for path, planes in groupby(zip(pages[box[0]], out, strict=True), lambda at: at[0].file):
            with path.open("rb") as file:
                for page, plane in planes:
                    _fill_from(page, plane, file, self.shape[1:], box[1:])
        return out


@lru_cache(maxsize=4)
def _listed_again(path: Path, number: int, _edition: object) -> list[Page]:
    """A worker gets a new pickle with each tile, and must not parse the file for each."""
    with tifffile.TiffFile(path) as tiff:
        return _listed(tiff.series[number])


def _listed(series: tifffile.TiffPageSeries) -> list[Page]:
    pages, kinds = [], dict[int, Page]()
    for page in series:
        if page is None or page.keyframe is None:
            raise ValueError("some planes are missing, or lie in files that are not beside it")
        key = page.keyframe
        if id(key) not in kinds:
            kinds[id(key)] = _described(key)
        kind = kinds[id(key)]
        offsets, lengths = page.dataoffsets, page.databytecounts
        if kind.raw_dtype is None:
            whole = min(len(offsets), len(lengths)) >= prod(key.chunked)
            end = max(map(sum, zip(offsets, lengths, strict=False)))
        else:
            whole, end = True, offsets[0] + key.nbytes
        if not whole or end > page.parent.filehandle.size:
            raise ValueError("it is cut short")
        pages.append(
            kind._replace(file=Path(page.parent.filehandle.path), offsets=offsets, lengths=lengths)
        )
    return pages


def _described(page: tifffile.TiffPage) -> Page:
    path, (*_, width, samples) = Path(page.parent.filehandle.path), page.shaped
    if page.is_tiled:
        segment = (1, page.tiledepth, page.tilelength, page.tilewidth, samples)
    else:
        segment = (1, 1, page.rowsperstrip, width, samples)
    raw_dtype = np.dtype(page.dtype).newbyteorder(page.parent.byteorder) if page.is_final else None
    if raw_dtype is None:
        check_size(segment[2:4], f"strip or tile of {path}")
    decode = partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
    return Page(path, page.dataoffsets, page.databytecounts, raw_dtype, segment, decode)


def _fill_from(page: Page, out: Array, file: BufferedReader, shape: Shape, box: Box) -> None:
    if page.raw_dtype is not None:
        fill(out, file, page.offsets[0], shape, box)
        if not page.raw_dtype.isnative:
            out.byteswap(inplace=True)
        return
    counts = [-(-n // side) for n, side in zip(shape, page.segment, strict=True)]
    picks = [range(n)[side] for n, side in zip(shape, box, strict=True)]
    for parts in product(*map(_touched, picks, page.segment)):
        cell, place, within = zip(*parts, strict=True)
        index = int(np.ravel_multi_index(cell, counts))
        if page.offsets[index] and page.lengths[index]:  # a sparse file leaves out blank tiles
            file.seek(page.offsets[index])
            out[place] = page.decode(file.read(page.lengths[index]), index)[0][None][within]


def _touched(pick: range, side: int) -> list[tuple[int, slice, slice]]:
    """Each segment along an axis that holds some of `pick`, with their places in both."""
    touched, done = [], 0
    while done < len(pick):
        cell, first = divmod(pick[done], side)
        here = range(first, side, pick.step)[: len(pick) - done]
        within = slice(first, here[-1] + 1, pick.step)
        touched.append((cell, slice(done, done + len(here)), within))
        done += len(here)
    return touched
