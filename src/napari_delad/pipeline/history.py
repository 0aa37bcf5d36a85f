"""The iterates of a run, kept within a memory budget."""

from typing import NamedTuple

from napari_delad.events import Result

BUDGET_BYTES = 512 * 2**20
MOST_ENTRIES = 200


class Entry(NamedTuple):
    step: int
    result: Result

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in (self.result.image, *self.result.stages))


class History:
    """Thins out evenly as it fills. The newest entry is always kept, whatever its size."""

    def __init__(self, budget_bytes: int = BUDGET_BYTES) -> None:
        self.entries: list[Entry] = []
        self._budget = budget_bytes

    def add(self, entry: Entry) -> None:
        entries = [*self.entries, entry]
        while len(entries) > 1 and (
            len(entries) > MOST_ENTRIES or sum(e.nbytes for e in entries) > self._budget
        ):
            gaps = [
                late.step - early.step for early, late in zip(entries, entries[2:], strict=False)
            ]
            del entries[1 + gaps.index(min(gaps)) if gaps else 0]
        self.entries = entries  # in one go, since the GUI reads it while a worker adds
