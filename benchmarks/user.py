"""Work the real docks. It needs a display: on a server, use xvfb-run."""

from collections.abc import Callable
from time import perf_counter, sleep
from typing import Any

import napari
import numpy as np
from qtpy.QtWidgets import QApplication

from napari_delad import Recipe


def wait(until: Callable[[], object]) -> tuple[float, float]:
    """Run the GUI until then; return the seconds that took, and the longest stall."""
    start, stall = perf_counter(), 0.0
    while not until():
        before = perf_counter()
        QApplication.processEvents()
        sleep(0.005)
        stall = max(stall, perf_counter() - before)
    return perf_counter() - start, stall


def rest(seconds: float = 0.5) -> None:
    end = perf_counter() + seconds
    wait(lambda: perf_counter() > end)


class User:
    """Each action returns the seconds from the click to the answer."""

    def __init__(self) -> None:
        self.viewer = napari.Viewer()
        self.viewer.window.resize(1366, 768)

    def run(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        runs = self._open("Deconvolve", image, settings).runs
        return self._timed(runs.run, runs.lane)

    def fit(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        chooser = self._open("PSF", image, settings).chooser
        return self._timed(chooser.fit, chooser.lane)

    def distil(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        dock = self._open("PSF", image, settings)
        return self._timed(dock.distil, dock.distilling)

    def simulate(self, image: None, settings: dict[str, Any]) -> float:
        dock = self._open("PSF", np.zeros((64, 64)), {})
        return self._timed(lambda: dock.bench.set(**settings), dock.lane)

    def background(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        dock = self._open("Background", image, {})
        wait(lambda: not dock.lane.busy)
        return self._timed(lambda: dock.bench.set(**settings), dock.lane)

    def _open(self, name: str, image: np.ndarray, settings: dict[str, Any]) -> Any:
        self.viewer.window.remove_dock_widget("all")
        self.viewer.layers.clear()
        rest(0.1)
        self.viewer.add_image(image)
        dock = self.viewer.window.add_plugin_dock_widget("napari-delad", name)[1]
        dock.bench.load(Recipe().changed(**settings))
        rest()
        return dock

    def _timed(self, click: Callable[[], object], lane: Any) -> float:
        start = perf_counter()
        click()
        wait(lambda: not lane.busy)
        return perf_counter() - start
