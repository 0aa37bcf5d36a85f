"""A benchmark's findings, and the timing that they share."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The least time of several runs, which is the one least disturbed by other programs."""
    times = []
    for _ in range(repeats):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)
