"""Hold an optional chore to a share of the time, whatever it costs on this computer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from time import perf_counter

Clock = Callable[[], float]


class Pace:
    """Due at once, and again after a rest in proportion to what the chore last cost."""

    def __init__(
        self, share: float, least: float = 0, most: float = inf, clock: Clock = perf_counter
    ) -> None:
        """`least` and `most` bound the rest, in seconds."""
        self._share, self._least, self._most, self._clock = share, least, most, clock
        self._next = -inf
        self.total = 0.0
        """The seconds spent so far."""

    @property
    def due(self) -> bool:
        return self._clock() >= self._next

    def spent(self, seconds: float) -> None:
        self.total += seconds
        rest = seconds / self._share - seconds
        self._next = self._clock() + min(max(rest, self._least), self._most)

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = self._clock()
        yield
        self.spent(self._clock() - began)
