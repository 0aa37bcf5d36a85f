"""Step 4 of a run: cut the frames into tiles and solve each, here or on a pool of workers."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from napari_delad.image import Array, Box, box_shape
from napari_delad.pipeline.dataset import Channel, Dataset
from napari_delad.pipeline.frames import Frame, FrameSummary, Index
from napari_delad.pipeline.restorer import Piece, Restorer
from napari_delad.pipeline.tiling import Tile
from napari_delad.solvers.delad import STAGE_PHASE
from napari_delad.solvers.problem import Iterate

if TYPE_CHECKING:
    from napari_delad.pipeline.calibrate import Calibration

SCANNING, ON_WORKERS = "Looking over the image", "On the workers"
POLL_S = 0.2
T = TypeVar("T")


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
    solver: Restorer
    channel: Channel
    frame_index: Index
    tile: Tile


class TilePlan(NamedTuple):
    tasks: tuple[Task, ...]
    resumed_pixels: int
    """How many pixels an earlier, interrupted run has finished. No task covers those."""
    notes: tuple[str, ...]


class TileReport(NamedTuple):
    """One iterate of one tile."""

    frame_index: Index
    summary: FrameSummary
    iterate: Piece
    further: Iterator[Piece] | None = None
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
    stack, tasks, resumed, notes = dataset.stack, [], 0, []
    for channel, own in zip(dataset.channels, calibration.channels, strict=True):
        recipe = calibration.recipe.model_copy(update={"method": own.method})
        solver = Restorer(recipe, own.psf, own.measurements, dataset.cache)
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
    return TilePlan(tuple(tasks), resumed, tuple(notes))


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
    iterates = solver.pieces(frame, tile)
    for iterate in iterates:
        ended = iterate.step.progress == 1 and iterate.last
        can_go_on = ended and iterate.step.stop_here and solver.engine.open_ended
        yield TileReport(index, frame.summary, iterate, iterates if can_go_on else None)
        if ended:
            return


def _for_worker(task: Task) -> tuple[Restorer, Frame, Tile]:
    frame = task.channel.frame(task.frame_index)
    if not frame.raw.in_memory:
        task.solver.prepare(frame)  # or each worker would read all of it again
    return task.solver, frame, task.tile


def _solve_on_worker(
    solver: Restorer, frame: Frame, tile: Tile
) -> tuple[Index, FrameSummary, list[tuple[Box, Array, tuple[float, float]]]]:
    parts = [(*part, solver.light(frame, *part)) for part in solver.finished(frame, tile)]
    return frame.index, frame.summary, parts


def _from_worker(core: Box, pixels: Array, light: tuple[float, float]) -> Piece:
    step = Iterate(ON_WORKERS, 1, None, partial(torch.empty, 0))
    return Piece(core, step, lambda: pixels, light=lambda _: light)
