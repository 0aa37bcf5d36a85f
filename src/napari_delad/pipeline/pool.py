"""Feed an executor a little at a time, so that memory stays level however long the work is."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
PULSE_S = 0.2


@dataclass(frozen=True)
class Pool:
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
                ended, _ = wait(running, PULSE_S, FIRST_COMPLETED)
                for future in ended:
                    yield running.pop(future), future
                yield None
        finally:
            for future in running:
                future.cancel()
