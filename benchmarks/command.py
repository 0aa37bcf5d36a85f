"""Run `delad` in a process of its own, watching its memory and when each file is done."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

import psutil


class Watched(NamedTuple):
    seconds: float
    finished: list[float]
    """When each output was reported."""
    memory: list[int]
    """Resident bytes, every few milliseconds."""


def watch(*words: object) -> Watched:
    start, memory = perf_counter(), []
    line = [sys.executable, "-m", "napari_delad", *map(str, words)]
    with (
        psutil.Popen(line, stdout=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        times = thread.submit(
            lambda: [perf_counter() - start for said in process.stdout if "->" in said]
        )
        while wait([times], 0.02).not_done:
            with suppress(psutil.Error):
                memory.append(process.memory_info().rss)
        if process.wait():
            raise RuntimeError(f"{line} failed")
    return Watched(perf_counter() - start, times.result(), memory)
