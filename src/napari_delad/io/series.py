"""One image of a file, as each format's module hands it over."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from napari_delad.io.header import Header
from napari_delad.io.record import Record


@dataclass(frozen=True)
class Series:
    name: str
    shape: tuple[int, ...]
    header: Header
    """With a letter for each axis of `shape`."""
    levels: Callable[[], Sequence[Any]]
    """Gives the pixels, finest level first, while the file is open. They may be lazy."""
    record: Record | None = None

    def stored_header(self) -> Header:
        """The header of the array as it lies in the file."""
        header = self.header
        if header.axes is not None:
            count = self.shape[header.axes.index("C")] if "C" in header.axes else 1
            header = replace(
                header,
                channel_names=_for_each_channel(header.channel_names, count),
                wavelengths_nm=_for_each_channel(header.wavelengths_nm, count),
            )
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

    def tidy_levels(self) -> list[Any]:
        """The pixels in the order in which they were written, without axes of length 1."""
        levels, axes = list(self.levels()), self.header.axes
        if self.record is not None and self.record.fits(self.shape):
            levels, axes = [self.record.unfolded(levels[0])], self.record.axes
        shape = levels[0].shape
        kept = self._kept(axes, shape)
        return [
            level[tuple(slice(None) if index in kept else 0 for index in range(len(shape)))]
            for level in levels
        ]

    @staticmethod
    def _kept(axes: str | None, shape: tuple[int, ...]) -> list[int]:
        """Rows and columns stay even if there is only one."""
        if axes is not None:
            return [index for index, n in enumerate(shape) if n > 1 or axes[index] in "YX"]
        long = [index for index, n in enumerate(shape) if n > 1]
        return long if len(long) >= 2 else sorted({*long, *range(len(shape))[-2:]})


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
