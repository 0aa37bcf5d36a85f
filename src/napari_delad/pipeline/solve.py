"""Step 4 of a run: cut the frames into tiles and solve each, here or on a pool of workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf, prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from napari_delad.cache import Cache
from napari_delad.device import (
    ran_out_of_memory,
    release_device_memory,
)
from napari_delad.errors import InputError
from napari_delad.image import Array, Box, StoredArray, box_shape, whole_box
from napari_delad.model.data_terms import Observation
from napari_delad.model.noise import Camera
from napari_delad.model.operators import Operator, blur_operator
from napari_delad.pipeline.dataset import Channel, Dataset
from napari_delad.pipeline.device_check import working_device
from napari_delad.pipeline.frames import Frame, FrameSummary, Index
from napari_delad.pipeline.measurements import Measurements, adapted_to_frame
from napari_delad.pipeline.tiling import Tile, Tiler
from napari_delad.psf.depth import psfs_by_plane
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.delad import STAGE_PHASE
from napari_delad.solvers.methods import METHODS
from napari_delad.solvers.postprocess import clip_rims, keep_unmeasured
from napari_delad.solvers.problem import Iterate, Problem, Regularisation
from napari_delad.solvers.richardson_lucy import Ramp, dark_level_under

if TYPE_CHECKING:
    from napari_delad.pipeline.calibrate import Calibration

SCANNING, ON_WORKERS = "Looking over the image", "On the workers"
POLL_S = 0.2
# A PSF is never exact at every depth. Barred outright from overshooting the background, a solver
# pays for that by erasing faint things near strong ones, such as antennae.
OVERSHOOT = 0.12
T = TypeVar("T")


class FrameLevels(NamedTuple):
    """What the tiles of one frame share, on the scale of its `measurements`."""

    measurements: Measurements
    floor: float
    ceiling: float
    """The bounds of the solution."""
    empty_level: float
    """The level towards which a sparsity prior pulls."""
    dark_level: Ramp
    """The level without any light: the camera's offset, and for Richardson-Lucy any haze."""


class TileIterate(NamedTuple):
    """An iterate on the core of a tile. Its callables give grey levels on the image's axes."""

    core: Box
    step: Iterate
    pixels: Callable[[], Array]
    stages: Callable[[], list[Array]] = list
    light: Callable[[Array], tuple[float, float]] = lambda pixels: (0, 0)
    """Takes the pixels, and returns what `TileSolver.light` does."""
    last: bool = True
    """False if the tile had to be split, and another part of it follows."""


class TileSolver:
    """Poses each tile of one channel's frames as a `Problem`, and runs the method on it."""

    def __init__(
        self,
        recipe: Recipe,
        psf: Array,
        measurements: Measurements,
        cache: Cache,
        by_plane: Mapping[int, Array] | None = None,
    ) -> None:
        """`by_plane` holds the PSFs of some planes, if the blur varies with depth."""
        self._by_plane = by_plane or {}
        self._recipe, self._psf, self._measurements, self._cache = recipe, psf, measurements, cache
        self.method = METHODS[recipe.method]
        self.tiler = Tiler(self.method, psf, measurements.statistics, cache, len(self._by_plane))
        self._reduced_budget = inf
        """The bytes that a tile may take after the memory has run out."""
        self._levels: tuple[Index, FrameLevels] | None = None

    def iterates(self, frame: Frame, tile: Tile) -> Iterator[TileIterate]:
        """Yield the iterates on `tile`, or on smaller tiles in turn if the memory runs out."""
        waiting = [tile]
        while waiting:
            first, *rest = self.tiler.split(waiting.pop(), self._reduced_budget)
            waiting += reversed(rest)
            try:
                for iterate in self.iterates_unsplit(frame, first):
                    yield iterate._replace(last=not waiting)
                    if iterate.step.progress == 1 and first.core != whole_box(frame.shape):
                        break
                continue
            except (RuntimeError, MemoryError) as error:
                if not ran_out_of_memory(error):
                    raise
                shape = box_shape(first.outer)
                self._reduced_budget = self.tiler.cost(shape) / 2
                if shape == self.tiler.smallest(shape):
                    raise InputError(
                        f"The memory ran out even for a tile of {shape}. Close other programs, "
                        "crop the PSF, or set the device to 'cpu'."
                    ) from error
            self._cache.clear()
            release_device_memory()
            waiting.append(first)

    def solve(self, frame: Frame, tile: Tile) -> list[tuple[Box, Array, dict[str, int]]]:
        """Return the last iterate on the core of `tile` and its `counts`, in parts if it split."""
        parts = []
        for iterate in self.iterates(frame, tile):
            if iterate.step.progress == 1:
                parts.append((iterate.core, iterate.pixels(), iterate.step.counts))
                if iterate.last:
                    break
        return parts

    def iterates_unsplit(self, frame: Frame, tile: Tile) -> Iterator[TileIterate]:
        """Yield the iterates on `tile` as it is. A sharp or blank frame is only copied."""
        stack, index = frame.stack, frame.index
        if self._measurements.sharp or frame.summary.blank:
            unchanged = Iterate("Copying", 1, None, partial(torch.empty, 0))
            pixels = stack.to_image_axes(stack.pixels(index, tile.core).astype(np.float32))
            yield TileIterate(tile.core, unchanged, lambda: pixels)
            return
        scale, problem = self._levels_of(frame).measurements.scale, self._problem(frame, tile.outer)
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
        for step in self.method.restore(problem, self._recipe):
            yield TileIterate(
                tile.core, step, partial(pixels_of, step), partial(stages_of, step), light
            )

    def light(self, frame: Frame, core: Box, pixels: Array) -> tuple[float, float]:
        """Return the light above the camera's offset in part of a volume, before and after."""
        if len(core) < 3 or frame.stack.colour or self._measurements.sharp or frame.summary.blank:
            return 0, 0
        measurements, before = self._levels_of(frame).measurements, frame.read(core)
        if measurements.camera is None or measurements.scale.dark:
            return 0, 0
        offset = measurements.scale.origin + measurements.scale.span * measurements.camera.offset
        after = before._replace(grey=frame.stack.to_frame_axes(pixels))
        first, second = (float((each.values - offset).sum(dtype="f8")) for each in (before, after))
        return first, second

    def prepare(self, frame: Frame) -> None:
        """Measure all that the frame's tiles share."""
        if not frame.summary.blank:
            frame.prepare()
            self._levels_of(frame)

    def _levels_of(self, frame: Frame) -> FrameLevels:
        if self._levels is None or self._levels[0] != frame.index:
            self._levels = frame.index, self._measure_levels(frame)
        return self._levels[1]

    def _measure_levels(self, frame: Frame) -> FrameLevels:
        recipe = self._recipe
        measurements = adapted_to_frame(self._measurements, frame.noise, self._psf, recipe)
        scale, camera = measurements.scale, measurements.camera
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
        return FrameLevels(measurements, floor, ceiling, empty_level, dark)

    def _problem(self, frame: Frame, box: Box) -> Problem:
        device, shape = working_device(self._recipe.device), box_shape(box)

        def on_device(array: Array) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device)

        levels, patch = self._levels_of(frame), frame.read(box)
        measurements, tight, spare = levels.measurements, self.method.tight, self.tiler.spare(shape)
        layout = (shape, tight, spare, self.method.aligned)
        by_plane = {plane - box[0].start: psf for plane, psf in self._by_plane.items()}
        key = (StoredArray(self._psf), layout, device, tuple(by_plane))

        def blur() -> Operator:
            psfs = {plane: on_device(psf) for plane, psf in by_plane.items()}
            return blur_operator(on_device(self._psf), psfs, *layout)

        recipe, masks = self._recipe, (patch.missing, patch.saturated)
        missing, saturated = (None if mask is None else on_device(mask) for mask in masks)
        y = on_device(measurements.scale.scaled(patch.grey))
        step, pixel = recipe.psf.z_step_um, recipe.psf.pixel_um
        return Problem(
            blur=self._cache.get("blur", key, blur),
            observation=Observation(y, missing, saturated, clipped_below=measurements.scale.dark),
            statistics=measurements.statistics,
            camera=cast(Camera, measurements.camera),
            dark_level=levels.dark_level.on(box, device),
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


@dataclass(frozen=True)
class Pool:
    """Workers that get a few tasks at a time, so that memory stays level in a long run."""

    executor: Executor
    size: Callable[[], int]
    """How many workers there are now; a cluster may grow."""
    budget: Callable[[], float | None]
    """The bytes that a worker may use, if that is known."""

    def as_finished(
        self, work: Callable[..., T], tasks: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[tuple[Any, ...], Future[T]] | None]:
        """Yield each task with its outcome as it ends, and None now and then while waiting."""
        waiting = iter(tasks)
        running: dict[Future[T], tuple[Any, ...]] = {}
        try:
            while True:
                for task in islice(waiting, max(2 * max(self.size(), 1) - len(running), 0)):
                    running[self.executor.submit(work, *task)] = task
                if not running:
                    return
                ended, _ = wait(running, POLL_S, FIRST_COMPLETED)
                for future in ended:
                    yield running.pop(future), future
                yield None
        finally:
            for future in running:
                future.cancel()


class Task(NamedTuple):
    solver: TileSolver
    channel: Channel
    frame_index: Index
    tile: Tile


class TilePlan(NamedTuple):
    tasks: tuple[Task, ...]
    resumed_pixels: int
    """How many pixels an earlier, interrupted run has finished. No task covers those."""
    notes: tuple[str, ...]
    depths: tuple[int, ...]
    """How many PSFs each channel blends; 0 if its blur does not vary with depth."""


class TileReport(NamedTuple):
    """One iterate of one tile."""

    frame_index: Index
    summary: FrameSummary
    iterate: TileIterate
    further: Iterator[TileIterate] | None = None
    """With the last planned iterate, the ones beyond it, if the method can go on."""

    @property
    def is_stage(self) -> bool:
        return self.iterate.step.phase == STAGE_PHASE


def plan_tiles(
    dataset: Dataset,
    calibration: "Calibration",
    is_finished: Callable[[Box], bool],
    budget: float | None,
) -> TilePlan:
    """List the tiles that are left to solve, each small enough for `budget` bytes."""
    stack, tasks, resumed, notes, depths = dataset.stack, [], 0, [], []
    for channel, own in zip(dataset.channels, calibration.channels, strict=True):
        recipe = calibration.recipe.model_copy(update={"method": own.method})
        recipe = recipe.with_strength_of(channel.number)
        by_plane = {}
        if stack.volumes and not own.measurements.sharp:
            key = (recipe.psf.of_channel(channel.number), stack.frame_shape[0])
            name = f"PSFs by plane of channel {channel.number}"
            by_plane = dataset.cache.get(name, key, partial(psfs_by_plane, *key))
        depths.append(len(by_plane))
        if by_plane:
            notes.append(f"The PSF changes with depth, so {len(by_plane)} PSFs were blended.")
        solver = TileSolver(recipe, own.psf, own.measurements, dataset.cache, by_plane)
        tiles = solver.tiler.tiles(stack.frame_shape, recipe, budget)
        if len(tiles) > 1 and not own.measurements.sharp:
            notes.append(f"To fit the memory, the work was done in {len(tiles)} tiles.")
            if solver.tiler.cramped:
                notes.append(
                    "They overlap less than this PSF calls for. Raise memory_gb if seams show."
                )
        for index in channel.raw.indices:
            for tile in tiles:
                if is_finished(stack.place(index, tile.core)):
                    resumed += prod(box_shape(tile.core))
                else:
                    tasks.append(Task(solver, channel, index, tile))
    if resumed:
        notes.append("An earlier run's finished parts were kept.")
    return TilePlan(tuple(tasks), resumed, tuple(notes), tuple(depths))


def solve_tiles(tasks: Iterable[Task], pool: Pool | None) -> Iterator[TileReport | str]:
    """Yield each iterate of each tile, and the name of the phase while there is none to show.

    A `pool` gives only the last iterate of a tile.
    """
    if pool is None:
        for task in tasks:
            yield from _solve_here(task)
        return
    for finished in pool.as_finished(_solve_on_worker, map(_for_worker, tasks)):
        if finished is None:
            yield ON_WORKERS
        else:
            index, summary, parts = finished[1].result()
            yield from (TileReport(index, summary, _from_worker(*part)) for part in parts)


def _solve_here(task: Task) -> Iterator[TileReport | str]:
    solver, channel, index, tile = task
    frame = channel.frame(index)
    yield from (SCANNING for _ in frame.raw.scan())
    iterates = solver.iterates(frame, tile)
    for iterate in iterates:
        ended = iterate.step.progress == 1 and iterate.last
        can_go_on = ended and iterate.step.stop_here and solver.method.open_ended
        yield TileReport(index, frame.summary, iterate, iterates if can_go_on else None)
        if ended:
            return


def _for_worker(task: Task) -> tuple[TileSolver, Frame, Tile]:
    frame = task.channel.frame(task.frame_index)
    if not frame.raw.in_memory:
        task.solver.prepare(frame)  # or each worker would read all of it again
    return task.solver, frame, task.tile


def _solve_on_worker(
    solver: TileSolver, frame: Frame, tile: Tile
) -> tuple[Index, FrameSummary, list[tuple[Box, Array, dict[str, int], tuple[float, float]]]]:
    parts = [(*part, solver.light(frame, *part[:2])) for part in solver.solve(frame, tile)]
    return frame.index, frame.summary, parts


def _from_worker(
    core: Box, pixels: Array, counts: dict[str, int], light: tuple[float, float]
) -> TileIterate:
    step = Iterate(ON_WORKERS, 1, None, partial(torch.empty, 0), earlier=counts)
    return TileIterate(core, step, lambda: pixels, light=lambda _: light)
