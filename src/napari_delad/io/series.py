"""One image of a file, as each format's module hands it over."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from napari_delad.image import MOST_STORED_PIXELS, check_pixels, check_size
from napari_delad.io.header import CHANNEL_FIELDS, Header
from napari_delad.io.layout import Layout
from napari_delad.io.lazy import LazyPixels, Stored
from napari_delad.io.record import Record


@dataclass(frozen=True)
class Series:
    name: str
    header: Header
    """With a letter for each axis of `shape`."""
    levels: Sequence[Stored]
    """Finest first."""
    record: Record | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels[0].shape

    def stored_header(self) -> Header:
        """The header of the array as it lies in the file."""
        header = self.header
        if header.axes is not None:
            count = self.shape[header.axes.index("C")] if "C" in header.axes else 1
            lists: dict[str, Any] = {
                name: _for_each_channel(getattr(header, name), count) for name in CHANNEL_FIELDS
            }
            header = replace(header, **lists)
        return header if self.record is None else self.record.completed(header, self.shape)

    def tidy_header(self) -> Header:
        """The header of what `tidy_levels` gives."""
        header = self.stored_header()
        axes, shape = header.axes, self.shape
        if axes is not None and self.record is not None and self.record.fits(self.shape):
            axes, shape = self.record.axes, self.record.shape
        if axes is not None:
            axes = "".join(axes[index] for index in self._kept(axes, shape))
        return replace(header, axes=axes)

    def tidy_levels(self, path: Path) -> list[LazyPixels]:
        """The pixels in the order in which they were written, without axes of length 1."""
        check_pixels(self.shape, self.levels[0].dtype, f"file {path}")
        axes = self.header.axes
        if self.record is not None and self.record.fits(self.shape):
            levels, axes = recorded_levels(path, self.levels, self.record), self.record.axes
        else:
            levels = [
                LazyPixels.of(path, level, Layout(level.shape, range(len(self.shape)), level.shape))
                for level in self.levels
            ]
        shape = levels[0].shape
        kept = self._kept(axes, shape)
        tidy = tuple(slice(None) if index in kept else 0 for index in range(len(shape)))
        return [level[tidy] for level in levels]

    @staticmethod
    def _kept(axes: str | None, shape: tuple[int, ...]) -> list[int]:
        """Rows and columns stay even if there is only one."""
        if axes is not None:
            return [index for index, n in enumerate(shape) if n > 1 or axes[index] in "YX"]
        long = [index for index, n in enumerate(shape) if n > 1]
        return long if len(long) >= 2 else sorted({*long, *range(len(shape))[-2:]})


def recorded_levels(path: Path, stored: Sequence[Stored], record: Record) -> list[LazyPixels]:
    """Levels that another program added to our file are left out, unless they halve as ours do."""
    levels = []
    for halvings, level in enumerate(stored):
        try:
            layout = record.layout(level.shape, halvings)
        except ValueError:
            break
        levels.append(LazyPixels.of(path, level, layout, record.dtype))
    return levels


def check_stored_size(shape: tuple[int, ...], path: str | Path) -> None:
    check_size(shape, f"file {path}", MOST_STORED_PIXELS)


def axis_roles(letters: Iterable[str], shape: tuple[int, ...], spectral: str = "") -> str:
    """Map a reader's letters to ours. A spectrum is C unless there are channels; the rest is T."""
    sizes = list(zip(letters, shape, strict=True))
    channels_taken = any(letter == "C" and n > 1 for letter, n in sizes)
    roles = ""
    for letter, n in sizes:
        if letter in "TZYX" or (letter == "S" and n in (3, 4)) or (letter == "C" and n > 1):
            roles += letter
        elif letter in spectral + "S" and n > 1 and not channels_taken:
            roles, channels_taken = roles + "C", True
        else:
            roles += "T"
    return roles


def _for_each_channel(values: tuple[Any, ...] | None, count: int) -> tuple[Any, ...] | None:
    return values if values and len(values) == count and any(values) else None
