"""What a small part of an image tells before a run: which image it is, and of what kind."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from napari_delad.image import Array, as_source
from napari_delad.settings.recipe import Recipe

SIDE = 256
FEWEST_EDGES = 32


class Excerpt:
    """The middle of an image's middle plane. It is read when first needed."""

    def __init__(self, image: Any) -> None:
        self._image = as_source(image)

    @cached_property
    def _plane(self) -> Array:
        shape = self._image.shape
        # Colour, or a few channels, may follow the rows and columns.
        long = [axis for axis, n in enumerate(shape) if n > 4][-2:]
        plane = long if len(long) == 2 else [len(shape) - 2, len(shape) - 1]
        box = tuple(
            slice(max(n - SIDE, 0) // 2, (n + SIDE) // 2) if axis in plane else n // 2
            for axis, n in enumerate(shape)
        )
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(self._image[box], np.float32)

    @cached_property
    def fingerprint(self) -> str:
        """Text that is the same for the same pixels, whether in a file, an array or a layer."""
        shape = [int(n) for n in self._image.shape if n > 1]
        return hashlib.sha256(ascii(shape).encode() + self._plane.tobytes()).hexdigest()[:16]

    def is_image_of(self, recipe: Recipe) -> bool:
        """Whether `recipe` read and fitted its values on this image."""
        return recipe.image is not None and recipe.image == self.fingerprint

    @cached_property
    def looks_labelled(self) -> bool:
        """Whether whole numbers lie in flat patches, with neither noise nor blur at the edges."""
        plane = self._plane
        if not (np.isfinite(plane).all() and np.array_equal(plane, plane.round())):
            return False
        steps = np.abs(np.diff(plane, axis=1))
        edges = steps > 0
        if edges.sum() < FEWEST_EDGES or (edges[:, 1:] & edges[:, :-1]).sum() > edges.sum() / 4:
            return False
        # A smooth image of few grey levels has flat patches too, but they differ by one level.
        return bool(np.mean(steps[edges] == 1) < 0.75 or len(np.unique(plane)) <= 4)

    @cached_property
    def objects(self) -> str | None:
        """The objects are "bright" or "dark" if the grey levels are strongly skewed that way."""
        values = self._plane[np.isfinite(self._plane) & (self._plane != 0)]  # zeros may be fill
        if values.size < 1024:
            return None
        low, ground, high = np.percentile(values, [0.2, 50, 99.8])
        if high - ground > 4 * (ground - low):
            return "bright"
        return "dark" if ground - low > 4 * (high - ground) > 0 else None
