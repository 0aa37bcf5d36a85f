"""One run: calibrate, then restore each tile of each frame, as a single stream of steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from math import prod

import numpy as np

from napari_delad.events import Result, Step
from napari_delad.image import Array, Box, StoredArray, box_shape
from napari_delad.pipeline.calibration import Calibration, calibrate
from napari_delad.pipeline.frame import Frame
from napari_delad.pipeline.outputs import MemoryStore, Store, check_fits_in_memory
from napari_delad.pipeline.pool import Pool
from napari_delad.pipeline.relay import relayed
from napari_delad.pipeline.resolve import method_warnings
from napari_delad.pipeline.restorer import Piece, Restorer
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import Index
from napari_delad.pipeline.survey import HELD_PIXELS, Survey
from napari_delad.pipeline.tiling import Tile
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.delad import STAGE_PHASE

ESTIMATION_SHARE = 0.6  # of the progress bar, for one frame that is held whole
ALMOST_DONE = 0.999  # only the last step of a run has a progress of 1
GLIMPSE_ITERATIONS = 4
NOTED_SCALE = 0.1
Task = tuple[Restorer, Frame, Tile]


class Job:
    def __init__(
        self, scene: Scene, recipe: Recipe, notes: Sequence[str] = (), store: Store | None = None
    ) -> None:
        self.scene, self.recipe, self.store = scene, recipe, store or MemoryStore()
        if self.store.live:
            check_fits_in_memory(scene.stack.shape)
        self.notes = [*notes, *scene.notes]
        self._pixels = scene.stack.count * prod(scene.stack.frame_shape)
        self._done, self._start = 0, 0.0
        self._spikes: dict[Index, int] = {}
        self._light = np.zeros(2)
        """What the restored parts of volumes held before and after."""
        self._open_ended: Iterator[Piece] | None = None

    def steps(
        self,
        calibration: Calibration | None = None,
        pool: Pool | None = None,
        budget: float | None = None,
    ) -> Iterator[Step]:
        """Yield every step. The snapshot of the last is the result.

        A `calibration` from other images replaces this one's own, and a `pool` takes the tiles.
        `budget` is the memory in bytes, where the recipe leaves that open.
        """
        if calibration is None or len(calibration.measures) != len(self.scene.channels):
            search = calibrate(self.scene, self.recipe, self._glimpse)
            calibration = yield from relayed(search, self._estimating)
        self.recipe, self._psf = calibration.recipe, calibration.psf
        found = (*method_warnings(self.recipe), *calibration.notes)
        self.notes += [note for note in found if note not in self.notes]
        self.store.begin(self.scene.stack, self.recipe)
        tasks = self._tasks(calibration, budget)
        for step in self._here(tasks) if pool is None else self._pooled(tasks, pool):
            yield step
            if step.progress == 1:
                return
        yield Step("Done", 1, snapshot=partial(self._result, self.recipe, finished=True))

    @property
    def can_continue(self) -> bool:
        return self._open_ended is not None

    def more(self, count: int) -> Iterator[Step]:
        """Carry a finished run on one whole frame further."""
        assert self._open_ended is not None
        for done, piece in enumerate(islice(self._open_ended, count), 1):
            yield Step(
                piece.step.phase, done / count, piece.step.loss, partial(self._alone, piece, False)
            )

    def _estimating(self, step: Step) -> Step:
        self._start = ESTIMATION_SHARE * min(HELD_PIXELS / self._pixels, 1) / self.scene.stack.count
        return replace(step, progress=self._start * step.progress)

    def _tasks(self, calibration: Calibration, budget: float | None) -> Iterator[Task]:
        scene, stack = self.scene, self.scene.stack
        calibration.apply_to(scene)
        for channel, measures in zip(scene.channels, calibration.measures, strict=True):
            restorer = Restorer(self.recipe, scene.psf_of(channel, self._psf), measures, scene.kept)
            tiles = restorer.tiler.tiles(stack.frame_shape, self.recipe, budget)
            if len(tiles) > 1 and not measures.sharp:
                self._note(f"To fit the memory, the work was done in {len(tiles)} tiles.")
                if restorer.tiler.cramped:
                    self._note(
                        "They overlap less than this PSF calls for. Raise memory_gb if seams show."
                    )
            for index in channel.frames:
                for tile in tiles:
                    if self.store.has(stack.place(index, tile.core)):
                        self._done += prod(box_shape(tile.core))
                        self._note("An earlier run's finished parts were kept.")
                    else:
                        yield restorer, channel.frame(index), tile

    def _here(self, tasks: Iterator[Task]) -> Iterator[Step]:
        for restorer, frame, tile in tasks:
            for _ in frame.raw.look_over():
                yield Step("Looking over the image", self._progress())
            self._check(frame.index, frame.survey)
            yield from self._on_tile(restorer, frame, tile)

    def _on_tile(self, restorer: Restorer, frame: Frame, tile: Tile) -> Iterator[Step]:
        pieces = restorer.pieces(frame, tile)
        for piece in pieces:
            step, size = piece.step, prod(box_shape(piece.core))
            place = frame.stack.place(frame.index, piece.core)
            if size == self._pixels and self.store.live:
                restored = step.progress == 1 and step.stop_here
                if restored and restorer.engine.open_ended:
                    self._open_ended = pieces
                progress = 1 - (1 - self._start) * (1 - step.progress)
                snapshot = partial(self._alone, piece, progress == 1)
                yield Step(
                    step.phase, progress, step.loss, snapshot, stage=step.phase == STAGE_PHASE
                )
            elif step.progress < 1:
                progress = self._progress(size * step.progress)
                yield Step(step.phase, progress, step.loss, partial(self._unfinished, piece, place))
            else:
                self.store.put(place, pixels := piece.pixels(), piece.stages)
                self._done += size
                self._light += piece.light(pixels)
                del pixels
                # Whoever holds this step must not keep the engine's buffers beside the next tile's.
                snapshot = partial(self._unfinished, None, place)
                yield Step(step.phase, self._progress(), snapshot=snapshot, filled=True)
                if piece.last:
                    return

    def _pooled(self, tasks: Iterator[Task], pool: Pool) -> Iterator[Step]:
        def prepared(restorer: Restorer, frame: Frame, tile: Tile) -> Task:
            if not frame.raw.held:
                restorer.prepare(frame)  # or each worker would read all of it again
            return restorer, frame, tile

        for finished in pool.as_finished(_finish, (prepared(*task) for task in tasks)):
            if finished is not None:
                index, survey, parts, light = finished[1].result()
                self._check(index, survey)
                self._light += light
                for place, size, pixels in parts:
                    self.store.put(place, pixels, list)
                    self._done += size
            yield Step("On the workers", self._progress(), filled=finished is not None)

    def _progress(self, more: float = 0) -> float:
        share = (self._done + more) / self._pixels
        return min(self._start + (1 - self._start) * share, ALMOST_DONE)

    def _alone(self, piece: Piece, planned: bool) -> Result:
        """The iterate of a run that has one tile, with the recipe that ends on it."""
        self.store.put((), pixels := piece.pixels(), piece.stages)
        self._light = np.array(piece.light(pixels))
        # Any end but the planned one is the user's choice, and so holds for other images too.
        ending = self.recipe.fitted if planned else self.recipe.changed
        return self._result(ending(**piece.step.stop_here), finished=True)

    def _unfinished(self, piece: Piece | None, place: Box) -> Result:
        if piece is not None and self.store.live:
            self.store.put(place, piece.pixels(), piece.stages)
        result = self._result(self.recipe, finished=False)
        note = f"Unfinished: {self._done / self._pixels:.0%} of the image is done."
        return replace(result, notes=(*result.notes, note))

    def _result(self, recipe: Recipe, finished: bool) -> Result:
        image, *stages = self.store.images(finished)
        notes = tuple(self.notes)
        if count := sum(self._spikes.values()):
            notes += (
                f"Pixels that are sharper than the optics allow, such as hot pixels or cosmic "
                f"rays, were treated as unobserved: {count:,}.",
            )
        before, after = self._light
        if before > 0 and abs(after / before - 1) > NOTED_SCALE:
            notes += (
                f"The result holds {after / before:.2f} times the input's light, since blur "
                "carries light across the ends of a stack and restoring returns it to its source.",
            )
        return Result(image, self._psf, tuple(stages), recipe, notes, finished)

    def _glimpse(self, kernel: Array) -> Result:
        """A quick restoration with a PSF that is still being estimated."""
        recipe = self.recipe.changed(
            method="fast",
            iterations=GLIMPSE_ITERATIONS,
            refinement=0,
            psf_model="given",
            psf_pixels=StoredArray(kernel),
            psf_spacing_um=None,
            axes=self.scene.stack.axes,
        )
        measures = self.scene.channels[0].gauge.measures(kernel, recipe)
        *_, last = Job(self.scene, recipe).steps(
            Calibration(recipe, kernel, (measures,), estimated=True)
        )
        assert last.snapshot is not None
        return last.snapshot()

    def _check(self, index: Index, survey: Survey) -> None:
        self._spikes[index] = len(survey.spikes)
        self.store.rounding.check(survey.low, survey.high, self.scene.image.dtype)
        if survey.damaged and not survey.blank:
            self._note("NaN and infinite pixels were treated as unobserved.")
        if survey.fill:
            self._note("Regions filled with zeros were treated as unobserved, and stay zero.")
        if survey.saturated:
            self._note("Saturated pixels were treated as at least that bright.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _finish(
    restorer: Restorer, frame: Frame, tile: Tile
) -> tuple[Index, Survey, list[tuple[Box, int, Array]], Array]:
    """What a worker does."""
    parts = restorer.finished(frame, tile)
    place = partial(frame.stack.place, frame.index)
    placed = [(place(core), prod(box_shape(core)), pixels) for core, pixels in parts]
    light = np.sum([restorer.light(frame, *part) for part in parts], axis=0)
    return frame.index, frame.survey, placed, light
