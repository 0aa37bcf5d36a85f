"""Restore one region of one frame: plankton as a run would, and all else by the fast solver."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from napari_delad.image import Array, box_shape, check_size, whole_box
from napari_delad.model.operators import ALIGNMENT
from napari_delad.pipeline.known import known_psf
from napari_delad.pipeline.restorer import Restorer
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import Index, Region
from napari_delad.pipeline.tiling import widened
from napari_delad.psf.measure import is_halo
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe

LEAST_MARGIN, GLANCE_MARGIN = 16, 64
ROUGH_ITERATIONS = {"fast": 2, "delad": 1}
MOST_PIXELS = 2**25
ONE_GO_PIXELS = 400**2  # smaller regions are so quick that a rough answer would only flicker


class Answer(NamedTuple):
    pixels: Array
    exact: bool
    method: str = "fast"


def preview(
    scene: Scene, recipe: Recipe, psf: Array, index: Index, region: Region
) -> Iterator[Answer | None]:
    """Yield a rough answer, and at the end the exact one, with None for the steps between.

    The answers have the image's axes. The solver sees a margin of real data around `region`, and
    the noise, scaling and background of the whole channel.
    """
    frames = [
        _preview_frame(scene, recipe, psf, each, region) for each in scene.stack.colours_of(index)
    ]
    if len(frames) == 1:
        yield from frames[0]
        return
    colours = []
    for answers in frames:
        for answer in answers:
            colours += [answer.pixels] if answer and answer.exact else []
            yield None
    yield Answer(np.concatenate(colours, scene.stack.axes.index("S")), exact=True)


def _preview_frame(
    scene: Scene, recipe: Recipe, psf: Array, index: Index, region: Region
) -> Iterator[Answer | None]:
    stack, channel = scene.stack, scene.channel_of(index)
    psf = scene.psf_of(channel, psf)
    channel.expect(psf)
    frame = channel.frame(index)
    margins = [0] * stack.volumes + [max(psf.shape[-2:]) // 2 + LEAST_MARGIN] * 2
    tile = widened((*whole_box(frame.shape)[:-2], *region), margins, frame.shape)
    # DELAD's layers work on coarser grids, which must lie as they do on the whole frame.
    outer = (slice(part.start // ALIGNMENT * ALIGNMENT, part.stop) for part in tile.outer)
    tile = tile._replace(outer=tuple(outer))
    check_size(box_shape(tile.outer), "region to preview", MOST_PIXELS)
    if recipe.method in ("auto", "delad") and channel.dark and recipe.empty_ground and is_halo(psf):
        recipe = recipe.changed(method="delad", schedule="default", steps=0)
    else:
        recipe = recipe.changed(method="fast", refinement=0)
    measures = channel.gauge.measures(None if scene.passes_through(channel) else psf, recipe)
    restorer = Restorer(recipe, psf, measures, scene.kept)
    rough = ROUGH_ITERATIONS[recipe.method] if prod(box_shape(tile.outer)) > ONE_GO_PIXELS else 0
    for done, piece in enumerate(restorer.attempt(frame, tile), 1):
        exact = piece.step.progress == 1
        yield Answer(piece.pixels(), exact, recipe.method) if exact or done == rough else None
        if exact:
            return


def glance(plane: Array, recipe: Recipe, region: Region) -> Array | None:
    """A rough answer from the region's surroundings, before a large plane has been measured."""
    width = FITTED_SETTING.get(recipe.psf.psf_model)
    if width and getattr(recipe.psf, width) is None:
        return None
    tile = widened(region, [GLANCE_MARGIN] * 2, plane.shape[:2])
    outer, inner = tile.outer, (tile.inner[0], tile.inner[1])
    if recipe.ground.background == "flat-field" or 4 * prod(box_shape(outer)) > prod(
        plane.shape[:2]
    ):
        return None
    scene = Scene(plane[outer], recipe)
    psf = known_psf(scene, recipe)
    assert psf is not None
    answers = preview(scene, recipe, psf, scene.channels[0].frames[0], inner)
    return next(answer for answer in answers if answer).pixels
