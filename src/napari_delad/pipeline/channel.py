"""One channel's frames, corrected and scaled alike for the engines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import inf

import numpy as np
import torch

from napari_delad.background.correct import flat_fielded, usual_level, without_background
from napari_delad.background.trend import objects_are_dark
from napari_delad.engines.blur import Blur
from napari_delad.engines.camera import Camera, measure_camera
from napari_delad.engines.noise import Periodogram, Statistics
from napari_delad.engines.problem import Problem
from napari_delad.image import Array, filled
from napari_delad.pipeline.stack import WHOLE, Index, Region, Stack
from napari_delad.settings.recipe import Recipe

REFERENCE_FRAMES = 4
# A PSF is never exact at every depth. Barred outright from overshooting the ground, a restoration
# pays for that by erasing faint things near strong ones, such as antennae.
GROUND_SLACK = 0.12
SATURATED_PILE = 5  # fewer pixels than this at the maximum are just the brightest ones


@dataclass(frozen=True)
class Frame:
    """Finite grey levels with the background dealt with."""

    grey: Array
    missing: Array | None
    saturated: Array | None
    blank: bool
    non_negative: bool

    @cached_property
    def ground(self) -> float:
        return usual_level(self.grey)


class Channel:
    """What is measured once on the whole channel: polarity, scaling, bounds and spectrum."""

    def __init__(self, stack: Stack, frames: list[Index], recipe: Recipe, flat: Array | None):
        self.stack, self.frames = stack, frames
        self._ground, self._flat = recipe.ground, flat
        self._sparse = recipe.sparsity > 0
        self._empty_ground = self._sparse and self._ground.background != "none"
        self._references: dict[Index, Frame] = {}
        lit = frames if len(frames) == 1 else [i for i in frames if not _is_blank(stack.grey(i))]
        lit = lit or frames
        picks = np.linspace(0, len(lit), 2 * min(REFERENCE_FRAMES, len(lit)) + 1)[1::2]
        indices = [lit[int(pick)] for pick in picks]
        self.dark = recipe.objects == "dark"
        if recipe.objects == "auto" and (self._sparse or self._ground.background != "none"):
            self.dark = objects_are_dark(filled(stack.grey(indices[len(indices) // 2])))
        self._references = {index: self.frame(index) for index in indices}

        greys = [frame.grey for frame in self._references.values()]
        self.low, self.high = float(min(map(np.min, greys))), float(max(map(np.max, greys)))
        span = self.high - self.low or 1.0
        self.origin, self.span = (self.high, -span) if self.dark else (self.low, span)
        self.zero = -self.origin / self.span
        """Where grey level 0 lies once scaled."""

    def frame(self, index: Index) -> Frame:
        if index in self._references:
            return self._references[index]
        raw = self.stack.grey(index)
        grey = filled(raw)
        missing = None if grey is raw else ~np.isfinite(raw)
        low, high = grey.min(), grey.max()
        saturated = _saturated(raw, low, high)
        if low < high and self._flat is not None:
            grey = flat_fielded(grey, self._flat)
        elif low < high and self._ground.background != "none":
            grey = without_background(grey, self.dark, self._ground)
        return Frame(grey, missing, saturated, bool(low == high), bool(low >= 0))

    @cached_property
    def liveliest(self) -> Frame:
        """The reference frame with the most contrast, on which a PSF is estimated."""
        frames = list(self._references.values())
        return max(frames, key=lambda frame: frame.grey.std()) if len(frames) > 1 else frames[0]

    def scaled(self, grey: Array) -> Array:
        scaled: Array = np.subtract(grey, np.float32(self.origin), order="C")
        scaled /= np.float32(self.span)
        return scaled

    def unscaled(self, scene: torch.Tensor, problem: Problem) -> Array:
        """Return grey levels. On an evened, empty ground, what overshoots it is a rim and goes."""
        scene = scene.clamp(min=problem.ground if self._empty_ground else -inf)
        return scene.mul_(self.span).add_(self.origin).cpu().numpy()

    @cached_property
    def periodogram(self) -> Periodogram:
        return Periodogram([self.scaled(frame.grey) for frame in self._references.values()])

    def statistics(self, psf: Array | None, noise: float | None, doubt: float = 1) -> Statistics:
        """Measure the channel for this PSF.

        A `noise` in grey levels overrides the measured one. With an uncertain PSF, the noise and
        misfit together are taken to be at least `doubt` times the noise.
        """
        statistics = self.periodogram.statistics(psf, self._sparse)
        if noise is not None:
            statistics = replace(statistics, noise=max(noise / abs(self.span), 1e-5), misfit=0)
        least = statistics.noise * max(doubt**2 - 1, 0) ** 0.5
        return replace(statistics, misfit=max(statistics.misfit, least))

    def camera(self, psf: Array, offset: float | None) -> Camera:
        frames = [self.scaled(frame.grey) for frame in self._references.values()]
        given = None if offset is None else (offset - self.origin) / self.span
        return measure_camera(frames, psf, self.zero, given)

    def problems(
        self, psf: Array, blur: Blur, recipe: Recipe, doubt: float = 1, region: Region = WHOLE
    ) -> Callable[[Frame], Problem]:
        """Return what poses each frame's problem, with one noise level for them all."""
        step, pixel = recipe.psf.z_step_um, recipe.psf.pixel_um
        return partial(
            self._problem,
            blur,
            self.statistics(psf, recipe.noise, doubt),
            step / pixel if step and pixel else 1,
            cache(partial(self.camera, psf, recipe.rl.camera_offset)),
            region,
        )

    def _problem(
        self,
        blur: Blur,
        statistics: Statistics,
        z_ratio: float,
        camera: Callable[[], Camera],
        region: Region,
        frame: Frame,
    ) -> Problem:
        def on_device(array: Array) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(blur.otf.device)

        part = (..., *region)
        ground = (frame.ground - self.origin) / self.span if self._sparse else 0.0
        evened = self._ground.background != "none"
        floor, ceiling = -inf, inf
        if frame.non_negative and self.dark:
            ceiling = self.zero
        elif frame.non_negative and (self._flat is not None or not evened):
            floor = self.zero
        if self._empty_ground:
            floor = ground - GROUND_SLACK
        return Problem(
            observed=on_device(self.scaled(frame.grey[part])),
            missing=None if frame.missing is None else on_device(frame.missing[part]),
            saturated=None if frame.saturated is None else on_device(frame.saturated[part]),
            clipped_below=self.dark,
            blur=blur,
            statistics=statistics,
            floor=floor,
            ceiling=ceiling,
            ground=ground,
            z_ratio=z_ratio,
            camera=camera,
        )


def _is_blank(grey: Array) -> bool:
    finite = grey[np.isfinite(grey)]
    return finite.size == 0 or bool(finite.min() == finite.max())


def _saturated(grey: Array, low: float, high: float) -> Array | None:
    """A sensor that clips piles pixels up at the maximum, whatever type they are stored in."""
    at_top = grey == high
    count = np.count_nonzero(at_top)
    if count < SATURATED_PILE or count > grey.size / 2:
        return None
    just_below = np.count_nonzero(grey > high - (high - low) / 128) - count
    return np.asarray(at_top) if count > just_below else None
