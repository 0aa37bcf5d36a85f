"""Generators that yield their progress and return an outcome."""

from collections.abc import Callable, Generator
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")
T = TypeVar("T")


def relayed(work: Generator[A, None, T], convert: Callable[[A], B]) -> Generator[B, None, T]:
    while True:
        try:
            report = next(work)
        except StopIteration as end:
            result: T = end.value
            return result
        yield convert(report)


def outcome(work: Generator[A, None, T]) -> T:
    results: list[T] = []

    def kept() -> Generator[A, None, None]:
        results.append((yield from work))

    for _ in kept():
        pass
    return results[0]
