"""Restore one region of one frame with the fast solver, as a full run would."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from napari_delad.engines import fast
from napari_delad.engines.blur import Blur
from napari_delad.engines.device import choose_device
from napari_delad.image import Array
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import Index, Region
from napari_delad.settings.recipe import Recipe

LEAST_MARGIN = 16
ROUGH_ITERATIONS = 2
ONE_GO_PIXELS = 400**2  # smaller regions are so quick that a rough answer would only flicker


class Answer(NamedTuple):
    pixels: Array
    exact: bool


def preview(
    scene: Scene, recipe: Recipe, psf: Array, index: Index, region: Region
) -> Iterator[Answer | None]:
    """Yield a rough answer, and at the end the exact one, with None for the steps between.

    The answers have the image's axes. The solver sees a margin of real data around `region`, and
    the noise, scaling and background of the whole channel.
    """
    stack, channel = scene.stack, scene.channel_of(index)
    frame, psf = channel.frame(index), scene.psf_of(channel, psf)
    if frame.blank:
        yield Answer(stack.unarranged(stack.pixels(index, region).astype("float32")), True)
        return
    margin = max(psf.shape[-2:]) // 2 + LEAST_MARGIN
    rows, columns = (
        slice(max(part.start - margin, 0), min(part.stop + margin, size))
        for part, size in zip(region, stack.frame_shape[-2:], strict=True)
    )
    inner = [
        slice(part.start - outer.start, part.stop - outer.start)
        for part, outer in zip(region, (rows, columns), strict=True)
    ]
    shape = frame.grey[..., rows, columns].shape
    blur = Blur(torch.from_numpy(psf).to(choose_device(recipe.device)), shape)
    problem = channel.problems(psf, blur, recipe, region=(rows, columns))(frame)
    rough = ROUGH_ITERATIONS if problem.observed.numel() > ONE_GO_PIXELS else 0
    for done, iterate in enumerate(fast.restore(problem, recipe), 1):
        if done == rough or iterate.progress == 1:
            grey = channel.unscaled(
                iterate.estimate()[blur.window][..., inner[0], inner[1]], problem
            )
            pixels = stack.unarranged(stack.coloured(grey, index, region))
            yield Answer(pixels, iterate.progress == 1)
        else:
            yield None
