"""Restore one region of one frame with the fast solver, as a full run would."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from napari_delad.engines import fast
from napari_delad.engines.blur import Blur
from napari_delad.engines.device import choose_device
from napari_delad.image import Array
from napari_delad.pipeline.estimation import known_psf
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import Index, Region
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe

LEAST_MARGIN, GLANCE_MARGIN = 16, 64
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
    (rows, columns), inner = _widened(
        region, max(psf.shape[-2:]) // 2 + LEAST_MARGIN, stack.frame_shape
    )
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


def glance(plane: Array, recipe: Recipe, region: Region) -> Array | None:
    """A rough answer from the region's surroundings, before a large plane has been measured."""
    width = FITTED_SETTING.get(recipe.psf.psf_model)
    if width and getattr(recipe.psf, width) is None:
        return None
    outer, inner = _widened(region, GLANCE_MARGIN, plane.shape[:2])
    if recipe.ground.background == "flat-field" or 4 * plane[outer].size > plane.size:
        return None
    scene = Scene(plane[outer], recipe)
    psf = known_psf(scene, recipe)
    assert psf is not None
    return next(answer for answer in preview(scene, recipe, psf, (), inner) if answer).pixels


def _widened(region: Region, margin: int, shape: tuple[int, ...]) -> tuple[Region, Region]:
    """The region with a margin, and where the region lies within that."""
    rows, columns = (
        slice(max(part.start - margin, 0), min(part.stop + margin, size))
        for part, size in zip(region, shape[-2:], strict=True)
    )
    down, across = (
        slice(part.start - outer.start, part.stop - outer.start)
        for part, outer in zip(region, (rows, columns), strict=True)
    )
    return (rows, columns), (down, across)
