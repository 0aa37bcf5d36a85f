"""Run generators in napari thread workers, safely."""

import logging
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Event
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from napari.qt.threading import create_worker

from napari_delad.errors import InputError

T = TypeVar("T")
Work = Callable[[], Generator[T | None, None, None]]
"""Yields replies, and None wherever it may be interrupted."""
HEARTBEAT_S = 0.25


class _Failure(NamedTuple):
    message: str


def explain(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    # torch cannot have run out of memory unless it is loaded, which takes seconds.
    device = sys.modules.get("napari_delad.device")
    if isinstance(error, MemoryError) or (device is not None and device.ran_out_of_memory(error)):
        return (
            "There is not enough memory for this image. Crop it, close other programs, or choose "
            "the fast method or the CPU."
        )
    logging.getLogger(__name__).error("A worker failed", exc_info=error)
    return f"Something went wrong: {type(error).__name__}: {error}"


def _guarded(
    replies: Generator[T | None, None, None], superseded: Event, dropped: Event
) -> Generator[T | _Failure | None, None, None]:
    """napari swallows a RuntimeError, which is how torch reports that memory ran out."""
    answered, next_beat = False, monotonic() + HEARTBEAT_S
    try:
        for reply in _in_a_new_thread(replies):
            if dropped.is_set():
                return
            answered |= reply is not None
            # Each yield wakes the GUI, but only at a yield can napari end a worker as it quits.
            if reply is not None or monotonic() > next_beat:
                yield reply
                next_beat = monotonic() + HEARTBEAT_S
            if answered and superseded.is_set():
                return
    except Exception as error:
        yield _Failure(explain(error))
    finally:
        replies.close()


def _in_a_new_thread(replies: Iterator[T]) -> Iterator[T]:
    """Each thread that has used torch keeps an OpenMP team until it ends, as Qt's pooled ones
    seldom do. Beside a second team, even an idle one, OpenMP stops spinning and is a sixth slower.
    """
    with ThreadPoolExecutor(1) as thread:
        while found := thread.submit(list, islice(replies, 1)).result():
            yield from found


class Lane(Generic[T]):
    """Runs one piece of work at a time. A new request replaces the one waiting and ends the one
    running, so replies never go stale."""

    def __init__(
        self,
        on_reply: Callable[[T], None],
        on_failure: Callable[[str], None],
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_reply, self._on_failure, self._on_idle = on_reply, on_failure, on_idle
        self._worker: Any = None
        self._waiting: Work[T] | None = None
        self._superseded, self._dropped = Event(), Event()
        self._closed = False

    @property
    def busy(self) -> bool:
        return self._worker is not None

    def request(self, work: Work[T]) -> None:
        """Start `work` once the running work has given its next reply.

        That reply is still shown, or a slider that keeps moving would never get one.
        """
        if self._closed:
            return
        self._waiting = work
        self._superseded.set()
        if not self.busy:
            self._start()

    def cancel(self) -> None:
        """End the running work, and drop its replies."""
        self._waiting = None
        self._dropped.set()

    def close(self) -> None:
        self._closed = True
        self.cancel()

    def _start(self) -> None:
        work, self._waiting = self._waiting, None
        assert work is not None
        superseded, dropped = self._superseded, self._dropped = Event(), Event()

        def deliver(reply: T | _Failure | None) -> None:
            if reply is None or dropped.is_set():
                return
            if not isinstance(reply, _Failure):
                self._on_reply(reply)
            elif not superseded.is_set():
                self._on_failure(reply.message)

        self._worker = create_worker(_guarded, work(), superseded, dropped, _start_thread=False)
        self._worker.yielded.connect(deliver)
        self._worker.finished.connect(self._finished)
        self._worker.start()

    def _finished(self) -> None:
        self._worker.yielded.disconnect()
        self._worker.finished.disconnect(self._finished)
        self._worker = None
        if self._waiting is not None:
            self._start()
        elif not self._closed:
            self._on_idle()
