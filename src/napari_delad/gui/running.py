"""The worker's side of a run: pausing, keeping iterates, and pacing the reports."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from threading import Event
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from napari_delad.events import Step
from napari_delad.gui.bench import Order
from napari_delad.image import Array
from napari_delad.pipeline.history import Entry, History

if TYPE_CHECKING:
    from napari_delad.pipeline.job import Job

COPYING_SHARE = 0.1  # of the run's time may go into snapshots
# Drawing takes a core from the solver, so reports come quickly at first and then less often.
SHORTEST_GAP, GAP_SHARE, LONGEST_GAP = 0.08, 0.3, 0.7


class Report(NamedTuple):
    step: int
    phase: str
    progress: float
    losses: list[tuple[str, int, float]]
    newest: Entry | None
    kernel: Array | None


@dataclass
class Run:
    order: Order
    history: History = field(default_factory=History)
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
        began = next_copy = next_report = perf_counter()
        losses: list[tuple[str, int, float]] = []
        newest, layers_shown = None, 0
        for step in steps:
            yield None
            self.steps_done += 1
            if step.loss is not None:
                losses.append((step.phase, self.steps_done, step.loss()))
            now, held = perf_counter(), step.progress == 1 or not self.going.is_set()
            if step.snapshot is not None and (held or now >= next_copy):
                self.history.add(newest := Entry(self.steps_done, step.snapshot()))
                next_copy = now + (perf_counter() - now) / COPYING_SHARE
            if held or (self.drawn.is_set() and now >= next_report):
                kernel = None if step.kernel is None else step.kernel()
                self.drawn.clear()
                yield Report(self.steps_done, step.phase, step.progress, losses, newest, kernel)
                if newest is not None and len(newest.result.stages) >= layers_shown:
                    # Adding layers is slow, and slower still beside a busy worker.
                    layers_shown = 1 + len(newest.result.stages)
                    while not self.drawn.wait(0.02):
                        yield None
                gap = min(max(GAP_SHARE * (now - began), SHORTEST_GAP), LONGEST_GAP)
                losses, newest, next_report = [], None, now + gap
            while step.progress < 1 and not self.going.wait(0.05):
                yield None
