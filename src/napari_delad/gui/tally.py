"""What a batch has come to so far, in words. A worker adds to it, and the GUI reads it."""

from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from napari_delad.errors import WARNING, is_warning

if TYPE_CHECKING:
    from napari_delad.batch.report import Outcome, Progress

MOST_FAILURES, MOST_OTHERS = 500, 100  # that are listed; the results table has them all
STATUS_WORDS = {"done": "restored", "kept": "kept from an earlier run", "failed": "failed"}


class Tally:
    def __init__(self) -> None:
        self.progress = 0.0
        self.table: Path | None = None
        self.counts: dict[str, int] = {}
        self.failures: list[str] = []
        self.warnings: list[str] = []
        self._others: deque[str] = deque(maxlen=MOST_OTHERS)
        self._phase = "Starting…"
        self._seconds_left: float | None = None

    def add(self, report: "Progress") -> None:
        if is_warning(report.phase):
            self.warnings.append(report.phase)
            return
        self._phase, self.progress = report.phase, report.progress
        self._seconds_left = report.seconds_left
        if (outcome := report.outcome) is not None:
            self.counts[outcome.status] = self.counts.get(outcome.status, 0) + 1
            if outcome.status != "failed":
                self._others.appendleft(_line(outcome))
            elif len(self.failures) < MOST_FAILURES:
                self.failures.append(_line(outcome))

    def status(self) -> str:
        left = self._seconds_left
        waiting = "" if left is None else f", about {duration(left)} left"
        return f"{self._phase}{waiting}\n{self.counted()}".strip()

    def counted(self) -> str:
        known = (status for status in STATUS_WORDS if status in self.counts)
        text = ", ".join(f"{self.counts[status]:,} {STATUS_WORDS[status]}" for status in known)
        return text and f"{text}."

    def listing(self) -> str:
        return "\n".join([*self.failures, *self._others.copy()])


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _line(outcome: "Outcome") -> str:
    name = outcome.source.name
    if outcome.status == "failed":
        return f"{name} failed: {outcome.message}"
    if outcome.status == "kept":
        return f"{name}: kept"
    return f"{name}: {outcome.seconds:.1f} s" + ", with a warning" * (WARNING in outcome.message)
