"""Grey levels as integers, never rescaled and never wrapped."""

from typing import Any

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array


class Rounding:
    """Converts the parts of a result to a type, and counts the pixels that had to be clipped."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.clipped = np.dtype(dtype), 0

    def __call__(self, pixels: Array) -> Array:
        if self.dtype.kind == "f":
            return pixels
        top, levels = np.iinfo(self.dtype).max, np.rint(pixels)
        if not (levels.min() >= 0 and levels.max() <= top):
            self.clipped += int(np.count_nonzero((levels < 0) | (levels > top)))
            np.nan_to_num(levels, copy=False).clip(0, top, out=levels)
        return levels.astype(self.dtype)

    def check(self, low: float, high: float, source: np.dtype[Any]) -> None:
        """Refuse an input whose own grey levels the type could not hold."""
        if self.dtype.kind == "f" or not low < high:
            return
        top = np.iinfo(self.dtype).max
        if low < -0.5 or high > top + 0.5 or (high <= 2 and source.kind == "f"):
            raise InputError(
                f"Its grey levels run from {low:g} to {high:g}, which {self.dtype} cannot hold "
                f"as they are (whole numbers from 0 to {top}). Choose float32."
            )

    def notes(self) -> tuple[str, ...]:
        said = f"{self.clipped:,} pixels were clipped to the range of {self.dtype}."
        return (said,) if self.clipped else ()
