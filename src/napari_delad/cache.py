"""A cache for what is slow to make, from one frame, tile or file to the next."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Cache:
    """Holds the latest thing of each name only, so memory stays level. It pickles empty."""

    def __init__(self) -> None:
        self._things: dict[str, tuple[object, object]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def get(self, name: str, key: object, make: Callable[[], T]) -> T:
        """Return the thing called `name`, made anew unless it was made for an equal `key`."""
        entry = self._things.get(name)
        if entry is None or entry[0] != key:
            del entry  # so that the old and the new are never in memory together
            self._things.pop(name, None)
            entry = self._things[name] = (key, make())
        return cast(T, entry[1])

    def clear(self) -> None:
        self._things.clear()
