"""One frame's background correction as a run applies it, without the wait for torch."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array, Box, Shape, box_shape
from napari_delad.pipeline.dataset import arrange, psf_without_search, unset_width
from napari_delad.pipeline.frames import Frame
from napari_delad.settings.recipe import Recipe


@dataclass(frozen=True)
class FrameBackground:
    """A frame's background correction. A `box` is on the frame's last axes; () is all of it."""

    frame: Frame

    @property
    def dark(self) -> bool:
        return self.frame.dark

    @property
    def shape(self) -> Shape:
        return self.frame.shape

    def estimate(self, box: Box = ()) -> Array:
        """Return the background, in grey levels. A blank frame is its own background."""
        box, correction = self._complete(box), self.frame.correction
        if correction is None:
            return self.frame.uncorrected(box)
        return np.broadcast_to(correction.background(box), box_shape(box))

    def corrected(self, box: Box = ()) -> Array:
        """Return the grey levels that a solver would be given."""
        return self.frame.read(self._complete(box)).grey

    def _complete(self, box: Box) -> Box:
        parts = (slice(None),) * (len(self.shape) - len(box)) + box
        return tuple(slice(*p.indices(n)[:2]) for p, n in zip(parts, self.shape, strict=True))


def frame_background(image: Any, recipe: Recipe, position: tuple[int, ...]) -> FrameBackground:
    """Return the correction that a run applies to the frame at a position on the image's axes.

    It works before a PSF has been chosen too.
    """
    if recipe.ground.background == "none":
        raise InputError("Choose a background correction.")
    psf = None
    try:
        dataset = arrange(image, recipe)
    except InputError:  # if the cause is not the PSF, it is raised again
        volume = "Z" in (recipe.axes or "") and recipe.stacks == "volume"
        kept = {name: recipe.flat()[name] for name in ("axes", "objects", "sparsity")}
        # Of this PSF, only the number of dimensions counts.
        plain = Recipe().changed(
            **kept, **dict(recipe.ground), psf_pixels=np.ones([3] * (2 + volume))
        )
        dataset = arrange(image, plain)
    else:
        with suppress(InputError):  # the optics are incomplete, or the image shows no blur
            if unset_width(recipe):
                from napari_delad.pipeline.psf_search import fitted_width  # it imports torch

                recipe = recipe.changed(**fitted_width(dataset, recipe))
            psf = psf_without_search(dataset, recipe)
    index = dataset.stack.index_of(position)
    frame = dataset.with_psf(psf).channel_of(index).frame(index)
    frame.prepare()
    return FrameBackground(frame)
