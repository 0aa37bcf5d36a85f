"""NumPy's own format, mapped from the disk and never unpickled."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numpy.lib.format import open_memmap

from napari_delad.io.header import Header
from napari_delad.io.series import Series


@contextmanager
def open_series(path: Path) -> Iterator[list[Series]]:
    pixels = open_memmap(path, mode="r")
    yield [Series("", pixels.shape, Header(), lambda: [pixels])]
