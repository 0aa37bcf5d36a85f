"""Run an engine on the tiles of one channel's frames. All that they share is fixed beforehand."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import NamedTuple, cast

import numpy as np
import torch

from napari_delad.cache import Cache
from napari_delad.device import (
    choose_device,
    ran_out_of_memory,
    release_device_memory,
)
from napari_delad.errors import InputError
from napari_delad.image import Array, Box, StoredArray, box_shape, whole_box
from napari_delad.model.data_terms import Observation
from napari_delad.model.noise import Camera
from napari_delad.model.operators import Convolution
from napari_delad.pipeline.frames import Frame, Index
from napari_delad.pipeline.measurements import Measurements, adapted_to_frame
from napari_delad.pipeline.tiling import Tile, Tiler
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.methods import METHODS
from napari_delad.solvers.postprocess import clip_rims, keep_unmeasured
from napari_delad.solvers.problem import Iterate, Problem, Regularisation
from napari_delad.solvers.richardson_lucy import Ramp, dark_level_under

# A PSF is never exact at every depth. Barred outright from overshooting the background, a solver
# pays for that by erasing faint things near strong ones, such as antennae.
OVERSHOOT = 0.12


class Levels(NamedTuple):
    """What one frame's tiles share, on the scale of its `measures`."""

    measures: Measurements
    floor: float
    ceiling: float
    empty_level: float
    dark: Ramp


class Piece(NamedTuple):
    """An iterate on the core of a tile, as grey levels in the image's own layout."""

    core: Box
    step: Iterate
    pixels: Callable[[], Array]
    stages: Callable[[], list[Array]] = list
    light: Callable[[Array], tuple[float, float]] = lambda pixels: (0, 0)
    """`Restorer.light`, given the pixels."""
    last: bool = True
    """Whether no other core of the tile follows."""


class Restorer:
    def __init__(self, recipe: Recipe, psf: Array, measures: Measurements, kept: Cache) -> None:
        self._recipe, self._psf, self._measures, self._kept = recipe, psf, measures, kept
        self.engine = METHODS[recipe.method]
        self.tiler = Tiler(self.engine, psf, measures.statistics, kept)
        self._fits = inf
        """In bytes: what a tile may take, once the memory has run out."""
        self._levels: tuple[Index, Levels] | None = None

    def pieces(self, frame: Frame, tile: Tile) -> Iterator[Piece]:
        """Yield the iterates on `tile`, or on smaller tiles in turn if the memory runs out."""
        waiting = [tile]
        while waiting:
            first, *rest = self.tiler.split(waiting.pop(), self._fits)
            waiting += reversed(rest)
            try:
                for piece in self.attempt(frame, first):
                    yield piece._replace(last=not waiting)
                    if piece.step.progress == 1 and first.core != whole_box(frame.shape):
                        break
                continue
            except (RuntimeError, MemoryError) as error:
                if not ran_out_of_memory(error):
                    raise
                shape = box_shape(first.outer)
                self._fits = self.tiler.cost(shape) / 2
                if shape == self.tiler.smallest(shape):
                    raise InputError(
                        f"The memory ran out even for a tile of {shape}. Close other programs, "
                        "crop the PSF, or set the device to 'cpu'."
                    ) from error
            self._kept.clear()
            release_device_memory()
            waiting.append(first)

    def finished(self, frame: Frame, tile: Tile) -> list[tuple[Box, Array]]:
        """The restored core of `tile`, in parts."""
        parts = []
        for piece in self.pieces(frame, tile):
            if piece.step.progress == 1:
                parts.append((piece.core, piece.pixels()))
                if piece.last:
                    break
        return parts

    def attempt(self, frame: Frame, tile: Tile) -> Iterator[Piece]:
        stack, index = frame.stack, frame.index
        if self._measures.sharp or frame.summary.blank:
            unchanged = Iterate("Copying", 1, None, partial(torch.empty, 0))
            pixels = stack.to_image_axes(stack.pixels(index, tile.core).astype(np.float32))
            yield Piece(tile.core, unchanged, lambda: pixels)
            return
        scale, problem = self._levels_of(frame).measures.scale, self._problem(frame, tile.outer)
        unmeasured = frame.unmeasured(tile.outer)

        def grey_levels(scene: torch.Tensor) -> Array:
            core = clip_rims(problem, scene[problem.blur.window][tile.inner])
            levels = core.mul_(scale.span).add_(scale.origin).cpu().numpy()
            if unmeasured is not None:
                keep_unmeasured(levels, stack.stored_grey(index, tile.core), unmeasured[tile.inner])
            return stack.to_image_axes(stack.coloured(levels, index, tile.core))

        def pixels_of(step: Iterate) -> Array:
            return grey_levels(step.estimate())

        def stages_of(step: Iterate) -> list[Array]:
            return [grey_levels(stage) for stage in step.stages()]

        light = partial(self.light, frame, tile.core)
        for step in self.engine.restore(problem, self._recipe):
            yield Piece(tile.core, step, partial(pixels_of, step), partial(stages_of, step), light)

    def light(self, frame: Frame, core: Box, pixels: Array) -> tuple[float, float]:
        """The light above the camera's offset in part of a volume, before and after."""
        if len(core) < 3 or frame.stack.colour or self._measures.sharp or frame.summary.blank:
            return 0, 0
        measures, before = self._levels_of(frame).measures, frame.read(core)
        if measures.camera is None or measures.scale.dark:
            return 0, 0
        offset = measures.scale.origin + measures.scale.span * measures.camera.offset
        after = before._replace(grey=frame.stack.to_frame_axes(pixels))
        first, second = (float((each.values - offset).sum(dtype="f8")) for each in (before, after))
        return first, second

    def prepare(self, frame: Frame) -> None:
        """Measure all that the frame's tiles share."""
        if not frame.summary.blank:
            frame.prepare()
            self._levels_of(frame)

    def _levels_of(self, frame: Frame) -> Levels:
        if self._levels is None or self._levels[0] != frame.index:
            self._levels = frame.index, self._measure_levels(frame)
        return self._levels[1]

    def _measure_levels(self, frame: Frame) -> Levels:
        recipe = self._recipe
        measures = adapted_to_frame(self._measures, frame.noise, self._psf, recipe)
        scale, camera = measures.scale, measures.camera
        empty_level = scale.of(frame.background_level) if recipe.sparsity else 0.0
        floor, ceiling = -inf, inf
        if frame.summary.low >= 0 and scale.dark:
            ceiling = scale.of(0)
        elif frame.summary.low >= 0 and recipe.ground.background in ("none", "flat-field"):
            floor = scale.of(0)
        if self._recipe.empty_ground:
            floor = empty_level - OVERSHOOT
        dark = Ramp(0 if camera is None else camera.offset)
        if recipe.method == "rl" and camera and (recipe.rl.camera_offset is None or scale.dark):
            samples = [torch.from_numpy(scale.scaled(patch.grey)) for patch in frame.samples]
            dark = dark_level_under(samples, frame.shape, camera)
        return Levels(measures, floor, ceiling, empty_level, dark)

    def _problem(self, frame: Frame, box: Box) -> Problem:
        device, shape = choose_device(self._recipe.device), box_shape(box)

        def on_device(array: Array) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device)

        levels, patch = self._levels_of(frame), frame.read(box)
        measures, tight, spare = levels.measures, self.engine.tight, self.tiler.spare(shape)
        layout = (shape, tight, spare, self.engine.aligned)
        key = (StoredArray(self._psf), layout, device)
        recipe, masks = self._recipe, (patch.missing, patch.saturated)
        missing, saturated = (None if mask is None else on_device(mask) for mask in masks)
        y = on_device(measures.scale.scaled(patch.grey))
        step, pixel = recipe.psf.z_step_um, recipe.psf.pixel_um
        return Problem(
            blur=self._kept.get("blur", key, lambda: Convolution(on_device(self._psf), *layout)),
            observation=Observation(y, missing, saturated, clipped_below=measures.scale.dark),
            statistics=measures.statistics,
            camera=cast(Camera, measures.camera),
            dark_level=levels.dark.on(box, device),
            regularisation=Regularisation(
                recipe.strength, recipe.sparsity, recipe.fast.exponent, recipe.delad.hessian
            ),
            floor=levels.floor,
            ceiling=levels.ceiling,
            empty_level=levels.empty_level,
            even_background=recipe.empty_ground,
            keep_flux=not recipe.sparsity or levels.empty_level <= levels.floor,
            z_ratio=step / pixel if step and pixel else 1,
        )
