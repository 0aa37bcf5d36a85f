"""A benchmark's findings, and the timing that they share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple, TypeVar

T = TypeVar("T")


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


def in_a_thread(work: Callable[..., T], *arguments: object) -> T:
    """Run `work` in a thread that then ends.

    Once the main thread has used torch, its idle OpenMP team slows a dock's worker by a sixth.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()
