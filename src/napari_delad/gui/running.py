"""The worker's side of a run: pausing, keeping iterates, and pacing the reports."""

import shutil
from collections.abc import Generator, Iterator
from threading import Event
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from napari_delad.events import Result, Step
from napari_delad.gui.bench import Order
from napari_delad.gui.destination import Destination
from napari_delad.gui.pace import Clock, Pace
from napari_delad.image import Array
from napari_delad.pipeline.history import Entry, History

if TYPE_CHECKING:
    from napari_delad.pipeline.job import Job
    from napari_delad.pipeline.outputs import DiskStore

# The shares of a run's time that watching it may take. Drawing counts although it has a thread of
# its own, since it holds the interpreter's lock and, without a GPU, the solver's cores.
LOSS_SHARE, SNAPSHOT_SHARE, PICTURE_SHARE, PROGRESS_SHARE = 0.015, 0.025, 0.05, 0.015
SHORTEST_GAP_S, LONGEST_SILENCE_S = 0.08, 1.0
FIRST_LOSSES_S = 0.15  # spent on losses before their share applies, so that a short run has a curve
LONGEST_LOSS_GAP = 0.12  # of the progress, so that every phase has a curve however slow it is
FIRST_PICTURE_S = 0.02
"""What the first picture counts as. It adds the layer, so it says nothing of the later ones."""


class Report(NamedTuple):
    step: int
    phase: str
    progress: float
    losses: list[tuple[str, int, float]]
    picture: Result | None
    kernel: Array | None


class Run:
    def __init__(
        self, order: Order, destination: Destination | None = None, clock: Clock = perf_counter
    ) -> None:
        self._order, self.destination = order, destination
        self.history = History()
        """Stays empty with a `destination`, which holds no iterates but the last."""
        self.newest: Entry | None = None
        self._store: DiskStore | None = None
        self.going = Event()
        """Cleared to pause."""
        self.going.set()
        self.job: Job | None = None
        self._steps_done, self._pictured, self._filled = 0, False, False
        self._undrawn: Report | None = None
        self._losses = Pace(LOSS_SHARE, clock=clock)
        self._snapshots = Pace(SNAPSHOT_SHARE, clock=clock)
        self._pictures = Pace(PICTURE_SHARE, SHORTEST_GAP_S, clock=clock)
        self._progress = Pace(PROGRESS_SHARE, 2 * SHORTEST_GAP_S, LONGEST_SILENCE_S, clock)

    def start(self) -> Generator[Report | None, None, None]:
        """Started again, a run with a destination skips what is already there."""
        # Imported in the worker, so that opening a dock does not wait for torch.
        from napari_delad.io.files import make_folder
        from napari_delad.pipeline.job import Job
        from napari_delad.pipeline.outputs import DiskStore
        from napari_delad.pipeline.scene import Scene

        resolved = self._order.resolver().resolved()
        recipe = resolved.recipe
        scene = Scene(self._order.data, recipe)
        if self.destination is not None:
            make_folder(self.destination.path.parent)
            self._store = DiskStore(self.destination.path, self.destination.header)
        self.job = Job(scene, recipe, resolved.notes, self._store)
        try:
            yield from self.follow(self.job.steps())
        finally:
            if self._store is not None and self.newest is None and hasattr(self._store, "canvas"):
                shutil.rmtree(self._store.path, ignore_errors=True)  # it was made, and is empty
        if self._store is not None:
            self._store.close()

    @property
    def levels(self) -> list[Any] | None:
        """The pyramid of a result on the disk, once there is a picture of it."""
        return None if self._store is None else list(self._store.canvas.levels)

    def carry_on(self, count: int) -> Generator[Report | None, None, None]:
        assert self.job is not None
        yield from self.follow(self.job.more(count))

    def drawn(self, seconds: float) -> None:
        """The GUI took this long over the last report. Until it says so, none other is due."""
        if self._undrawn is not None and self._undrawn.picture is not None:
            self._pictures.spent(seconds if self._pictured else FIRST_PICTURE_S)
            self._pictured = True
        self._progress.spent(seconds)
        self._undrawn = None

    def follow(self, steps: Iterator[Step]) -> Generator[Report | None, None, None]:
        losses: list[tuple[str, int, float]] = []
        unseen: Result | None = None
        phase, plotted_at = "", 0.0
        for step in steps:
            yield None
            self._steps_done += 1
            held = step.progress == 1 or not self.going.is_set()
            early = self._losses.total < FIRST_LOSSES_S
            overdue = step.phase != phase or step.progress > plotted_at + LONGEST_LOSS_GAP
            plotted = held or early or overdue or self._losses.due
            # The last step's loss takes most of a further step, and would hold up the result.
            if step.loss is not None and plotted and not self._filled and step.progress < 1:
                with self._losses.spending():
                    losses.append((step.phase, self._steps_done, step.loss()))
                phase, plotted_at = step.phase, step.progress
            self._filled |= step.filled  # each tile has a loss of its own; the first stands for all
            if self.destination is None:
                wanted = held or step.stage or self._snapshots.due
            else:
                wanted = step.filled or step.progress == 1
            if step.snapshot is not None and wanted:
                with self._snapshots.spending():
                    unseen = step.snapshot()
                self.newest = Entry(self._steps_done, unseen)
                if self.destination is None:
                    self.history.add(self.newest)
            picture = unseen if held or step.stage or self._pictures.due else None
            if held or (self._undrawn is None and (picture is not None or self._progress.due)):
                kernel = None if step.kernel is None else step.kernel()
                report = Report(
                    self._steps_done, step.phase, step.progress, losses, picture, kernel
                )
                self._undrawn, losses, unseen = report, [], unseen if picture is None else None
                yield report
            while held and step.progress < 1 and not self.going.wait(0.05):
                yield None
