"""Run an engine on the tiles of one channel's frames. All that they share is fixed beforehand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, prod
from typing import NamedTuple, cast

import numpy as np
import torch

from napari_delad.engines.blur import Blur, padding
from napari_delad.engines.camera import Camera
from napari_delad.engines.catalogue import ENGINES
from napari_delad.engines.device import (
    choose_device,
    default_budget,
    device_budget,
    ran_out_of_memory,
    release_device_memory,
)
from napari_delad.engines.kept import Kept
from napari_delad.engines.noise import Statistics
from napari_delad.engines.problem import Iterate, Problem
from napari_delad.engines.reach import least_reach, reach
from napari_delad.engines.rl.ground import Ramp, ground_under
from napari_delad.errors import InputError
from napari_delad.image import Array, Box, StoredArray, box_shape, whole_box
from napari_delad.pipeline.channel import Scale
from napari_delad.pipeline.frame import Frame
from napari_delad.pipeline.survey import HELD_PIXELS
from napari_delad.pipeline.tiles import Shape, Tile, blocks, smallest_tile, split
from napari_delad.settings.recipe import Recipe

# A PSF is never exact at every depth. Barred outright from overshooting the ground, a restoration
# pays for that by erasing faint things near strong ones, such as antennae.
GROUND_SLACK = 0.12
MOST_WORK = 6  # times that on the whole frame
ROOMY_PIXELS = 2**16 + 1
FRAME_COPIES = 4  # raw, corrected, their background and the result


@dataclass(frozen=True)
class Measures:
    """What a channel's frames are restored by."""

    scale: Scale
    statistics: Statistics
    camera: Camera | None
    """The fast solver has no need of it."""


class Levels(NamedTuple):
    """What one frame's tiles share, on the channel's scale."""

    floor: float
    ceiling: float
    ground: float
    dark: Ramp


class Piece(NamedTuple):
    """An iterate on the core of a tile, as grey levels in the image's own layout."""

    core: Box
    step: Iterate
    pixels: Callable[[], Array]
    stages: Callable[[], list[Array]] = list


class Restorer:
    """Without `measures`, there is no blur to undo and frames pass through as they are."""

    def __init__(self, recipe: Recipe, psf: Array, measures: Measures | None, kept: Kept) -> None:
        self._recipe, self._psf, self._measures, self._kept = recipe, psf, measures, kept
        self._engine = ENGINES[recipe.method]
        self._margins = least_reach(psf)
        self._padding = padding(torch.from_numpy(psf), self._engine.tight)
        self._fits = inf
        """In bytes: what a tile may take, once the memory has run out."""
        self._levels: tuple[object, Levels] | None = None

    def tiles(self, shape: Shape, budget: float | None) -> list[Tile]:
        """Cut a frame so that a tile fits the budget, beside what is held of the frame itself."""
        if self._measures is None:
            return [Tile(box, box) for box in blocks(shape, HELD_PIXELS)]
        asked, whole = self._recipe.memory_gb, whole_box(shape)
        reserved = 4 * FRAME_COPIES * min(prod(shape), HELD_PIXELS)
        budget = asked * 1e9 if asked else budget or default_budget()
        least = self._cost(smallest_tile(shape, least_reach(self._psf))) + reserved
        if least > budget:
            raise InputError(
                f"With a PSF of shape {self._psf.shape}, this needs {least / 1e9 + 0.005:.2f} GB "
                f"even in tiles, and the budget is {budget / 1e9:.2f} GB. Raise memory_gb, or "
                "crop the PSF."
            )
        budget = device_budget(choose_device(self._recipe.device), budget - reserved)
        return self._split(Tile(whole, whole), budget)

    @property
    def cramped(self) -> bool:
        """Whether the margins had to be narrower than the PSF calls for."""
        return self._margins != self._reach

    def _split(self, tile: Tile, budget: float) -> list[Tile]:
        """With margins as wide as the budget allows before they take most of the work."""
        whole = self._cost(box_shape(tile.outer))
        if whole <= budget:
            return [tile]
        for share in (1, 0.7, 0.45, 0.2, 0):
            bounds = zip(least_reach(self._psf), self._reach, strict=True)
            self._margins = [round(least + share * (full - least)) for least, full in bounds]
            tiles = split(tile, self._margins, self._cost, budget)
            cost = self._cost(box_shape(tiles[0].outer))
            if cost <= budget and cost * len(tiles) <= MOST_WORK * whole:
                break
        return tiles

    @cached_property
    def _reach(self) -> list[int]:
        assert self._measures is not None
        key = (StoredArray(self._psf), self._measures.statistics)
        return self._kept.get("reach", key, partial(reach, self._psf, self._measures.statistics))

    def _spare(self, shape: Shape) -> list[int]:
        """Room on a large grid for ringing to fade before it reaches the opposite edge."""
        volume = len(shape) == 3
        if (volume and self._engine.tight) or prod(shape) < ROOMY_PIXELS:
            return [0] * len(shape)
        parts = zip(shape, self._reach, least_reach(self._psf), strict=True)
        return [min(5 * (far - near), n // (3 if volume else 8)) for n, far, near in parts]

    def pieces(self, frame: Frame, tile: Tile) -> Iterator[Piece]:
        """Yield the iterates on `tile`, or on smaller tiles in turn if the memory runs out."""
        waiting = [tile]
        while waiting:
            first, *rest = self._split(waiting.pop(), self._fits)
            waiting += reversed(rest)
            try:
                for piece in self.attempt(frame, first):
                    yield piece
                    if piece.step.progress == 1 and first.core != whole_box(frame.shape):
                        break
                continue
            except (RuntimeError, MemoryError) as error:
                if not ran_out_of_memory(error):
                    raise
                shape = box_shape(first.outer)
                self._fits = self._cost(shape) / 2
                if shape == smallest_tile(shape, least_reach(self._psf)):
                    raise InputError(
                        f"The memory ran out even for a tile of {shape}. Close other programs, "
                        "crop the PSF, or set the device to 'cpu'."
                    ) from error
            self._kept.clear()
            release_device_memory()
            waiting.append(first)

    def finished(self, frame: Frame, tile: Tile) -> list[tuple[Box, Array]]:
        """The restored core of `tile`, in parts."""
        parts, left = [], prod(box_shape(tile.core))
        for piece in self.pieces(frame, tile):
            if piece.step.progress == 1:
                parts.append((piece.core, piece.pixels()))
                if (left := left - prod(box_shape(piece.core))) == 0:
                    break
        return parts

    def attempt(self, frame: Frame, tile: Tile) -> Iterator[Piece]:
        stack, index = frame.stack, frame.index
        if self._measures is None or frame.survey.blank:
            unchanged = Iterate("Copying", 1, None, partial(torch.empty, 0))
            pixels = stack.unarranged(stack.pixels(index, tile.core).astype(np.float32))
            yield Piece(tile.core, unchanged, lambda: pixels)
            return
        scale, problem = self._measures.scale, self._problem(frame, tile.outer, self._measures)
        window, lowest = problem.blur.window, problem.ground if self._empty_ground else -inf

        def grey_levels(scene: torch.Tensor) -> Array:
            """On an evened, empty ground, what overshoots it is a rim and goes."""
            grey = scene[window][tile.inner].clamp(min=lowest).mul_(scale.span).add_(scale.origin)
            return stack.unarranged(stack.coloured(grey.cpu().numpy(), index, tile.core))

        def pixels_of(step: Iterate) -> Array:
            return grey_levels(step.estimate())

        def stages_of(step: Iterate) -> list[Array]:
            return [grey_levels(stage) for stage in step.stages()]

        for step in self._engine.restore(problem, self._recipe):
            yield Piece(tile.core, step, partial(pixels_of, step), partial(stages_of, step))

    def prepare(self, frame: Frame) -> None:
        """Measure all that the frame's tiles share."""
        if self._measures is not None and not frame.survey.blank:
            frame.prepare()
            self._levels_of(frame)

    def _levels_of(self, frame: Frame) -> Levels:
        if self._levels is None or self._levels[0] != frame.index:
            self._levels = frame.index, self._measure_levels(frame)
        return self._levels[1]

    @property
    def _empty_ground(self) -> bool:
        return self._recipe.sparsity > 0 and self._recipe.ground.background != "none"

    def _cost(self, shape: Shape) -> float:
        sides = map(sum, zip(shape, self._padding, self._spare(shape), strict=True))
        return 4 * self._engine.copies[len(shape) - 2] * prod(sides)

    def _measure_levels(self, frame: Frame) -> Levels:
        assert self._measures is not None
        recipe, scale, camera = self._recipe, self._measures.scale, self._measures.camera
        ground = scale.of(frame.ground) if recipe.sparsity else 0.0
        floor, ceiling = -inf, inf
        if frame.survey.low >= 0 and scale.dark:
            ceiling = scale.of(0)
        elif frame.survey.low >= 0 and recipe.ground.background in ("none", "flat-field"):
            floor = scale.of(0)
        if self._empty_ground:
            floor = ground - GROUND_SLACK
        dark = Ramp(0 if camera is None else camera.offset)
        if recipe.method == "rl" and camera and (recipe.rl.camera_offset is None or scale.dark):
            samples = [torch.from_numpy(scale.scaled(patch.grey)) for patch in frame.samples]
            dark = ground_under(samples, frame.shape, camera)
        return Levels(floor, ceiling, ground, dark)

    def _problem(self, frame: Frame, box: Box, measures: Measures) -> Problem:
        device, shape, tight = (
            choose_device(self._recipe.device),
            box_shape(box),
            self._engine.tight,
        )

        def on_device(array: Array) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device)

        levels, patch = self._levels_of(frame), frame.read(box)
        spare = self._spare(shape)
        key = (StoredArray(self._psf), shape, tight, spare, device)
        step, pixel = self._recipe.psf.z_step_um, self._recipe.psf.pixel_um
        return Problem(
            observed=on_device(measures.scale.scaled(patch.grey)),
            missing=None if patch.missing is None else on_device(patch.missing),
            saturated=None if patch.saturated is None else on_device(patch.saturated),
            clipped_below=measures.scale.dark,
            blur=self._kept.get(
                "blur", key, lambda: Blur(on_device(self._psf), shape, tight, spare)
            ),
            statistics=measures.statistics,
            floor=levels.floor,
            ceiling=levels.ceiling,
            ground=levels.ground,
            z_ratio=step / pixel if step and pixel else 1,
            camera=lambda: cast(Camera, measures.camera),
            dark_level=partial(levels.dark.on, box, device),
        )
