"""The worker's side of a run: pausing, stopping, and deciding which iterates to copy out."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from threading import Event
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from napari_delad.events import Result, Step
from napari_delad.gui.bench import Order
from napari_delad.image import Array

if TYPE_CHECKING:
    from napari_delad.pipeline.job import Job

COPYING_SHARE = 0.1  # of the run's time may go into snapshots
REPORT_SECONDS = 0.04


class Report(NamedTuple):
    step: int
    phase: str
    progress: float
    losses: list[tuple[str, int, float]]
    result: Result | None
    kernel: Array | None


@dataclass
class Run:
    order: Order
    stop: Event = field(default_factory=Event)
    going: Event = field(default_factory=Event)
    """Cleared to pause."""
    drawn: Event = field(default_factory=Event)
    """Set by the GUI when it has dealt with the last report, so that none pile up."""
    job: "Job | None" = None
    steps_done: int = 0

    def start(self) -> Generator[Report | None, None, None]:
        # Imported in the worker, so that opening a dock does not wait for torch.
        from napari_delad.pipeline.job import Job
        from napari_delad.pipeline.scene import Scene

        recipe = self.order.recipe()
        self.job = Job(Scene(self.order.data, recipe), recipe)
        yield from self._follow(self.job.steps())

    def carry_on(self, count: int) -> Generator[Report | None, None, None]:
        assert self.job is not None
        yield from self._follow(self.job.more(count))

    def _follow(self, steps: Iterator[Step]) -> Generator[Report | None, None, None]:
        from napari_delad.engines.device import release_device_memory

        next_copy = next_report = 0.0
        losses: list[tuple[str, int, float]] = []
        for step in steps:
            self.steps_done += 1
            if step.loss is not None:
                losses.append((step.phase, self.steps_done, step.loss()))
            held = step.progress == 1 or self.stop.is_set() or not self.going.is_set()
            now, result = perf_counter(), None
            if held or (self.drawn.is_set() and now >= next_report):
                if step.snapshot is not None and (held or now >= next_copy):
                    result = step.snapshot()
                    next_copy = now + (perf_counter() - now) / COPYING_SHARE
                kernel = None if step.kernel is None else step.kernel()
                self.drawn.clear()
                yield Report(self.steps_done, step.phase, step.progress, losses, result, kernel)
                losses, next_report = [], perf_counter() + REPORT_SECONDS
            while step.progress < 1 and held and not (self.stop.is_set() or self.going.wait(0.05)):
                yield None
            if held and self.stop.is_set():
                self.job = None
                break
        release_device_memory()
