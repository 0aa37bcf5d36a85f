"""Operate the real docks. It needs a display: on a server, use xvfb-run."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import napari
import numpy as np
from qtpy.QtCore import QCoreApplication, QEvent, QEventLoop, QTimer

from napari_delad import Recipe


def wait(until: Callable[[], object]) -> tuple[float, float]:
    """Run the GUI until then; return the seconds that took, and the longest stall."""
    loop, poll, ticks = QEventLoop(), QTimer(), [perf_counter()]

    def check() -> None:
        ticks.append(perf_counter())
        if until():
            loop.quit()

    poll.timeout.connect(check)
    poll.start(5)
    loop.exec()
    poll.stop()
    return ticks[-1] - ticks[0], float(np.diff(ticks).max())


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
        return self._timed(runs.run, runs.runner)

    def fit(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        panel = self._open("PSF", image, settings).psf
        return self._timed(panel.fit, panel.runner)

    def distil(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        dock = self._open("PSF", image, settings)
        return self._timed(dock.beads.distil, dock.beads.runner)

    def find(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        dock = self._open("Objects", image, settings)
        return self._timed(dock.find, dock.runner)

    def simulate(self, image: None, settings: dict[str, Any]) -> float:
        dock = self._open("PSF", np.zeros((64, 64)), {})
        return self._timed(lambda: dock.state.set(**settings), dock.runner)

    def background(self, image: np.ndarray, settings: dict[str, Any]) -> float:
        dock = self._open("Background", image, {})
        wait(lambda: not dock.runner.busy)
        return self._timed(lambda: dock.state.set(**settings), dock.runner)

    def _open(self, name: str, image: np.ndarray, settings: dict[str, Any]) -> Any:
        self.viewer.window.remove_dock_widget("all")
        self.viewer.layers.clear()
        QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        rest(0.1)
        self.viewer.add_image(image)
        dock = self.viewer.window.add_plugin_dock_widget("napari-delad", name)[1]
        dock.state.load(Recipe().changed(**settings))
        rest()
        return dock

    def _timed(self, click: Callable[[], object], runner: Any) -> float:
        """This does not poll, as that would take the solver's cores and the interpreter's lock."""
        loop, on_idle, start = QEventLoop(), runner._on_idle, perf_counter()
        runner._on_idle = lambda: (on_idle(), loop.quit())
        click()
        loop.exec()
        return perf_counter() - start
