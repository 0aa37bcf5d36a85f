"""Go back through a run's iterates, keep one, or save them as an animation."""

from collections.abc import Callable, Generator
from pathlib import Path

import numpy as np
from magicgui.widgets import PushButton, Slider
from qtpy.QtWidgets import QFileDialog

from napari_delad.gui import layers
from napari_delad.gui.controls import button, row
from napari_delad.gui.dock import Dock
from napari_delad.gui.results import ResultLayers
from napari_delad.gui.workers import Lane
from napari_delad.pipeline.history import BUDGET_BYTES, Entry


class HistoryPanel:
    def __init__(
        self, dock: Dock, results: ResultLayers, mark: Callable[[int], None], more: PushButton
    ) -> None:
        """`mark` is told the step on show."""
        self._dock, self._results, self._mark = dock, results, mark
        self.entries: list[Entry] = []
        self._exports: Lane[str] = Lane(dock.message.say, dock.message.complain)
        self.scrubber = Slider(
            max=0,
            readout=False,
            tooltip=f"Go back through the run's iterates. Up to {BUDGET_BYTES >> 20} MiB are kept.",
        )
        self.scrubber.changed.connect(self._scrub)
        self._keep = button("Keep", "Copy this iterate to a new layer.", results.keep)
        self._gif = button("GIF…", "Save the history as an animation.", self._export)
        self.widget = row(self.scrubber, self._keep, more, self._gif)
        self.offer([])
        dock.on_close(self._exports.close)

    def offer(self, entries: list[Entry], complete: bool = False) -> None:
        """The last of the entries is the run's result if they are `complete`."""
        self.entries, self._complete = entries, complete
        with self.scrubber.changed.blocked():
            self.scrubber.max = self.scrubber.value = max(len(entries) - 1, 0)
        for control in (self.scrubber, self._keep, self._gif):
            control.enabled = bool(entries)

    def _scrub(self, position: int) -> None:
        entry = self.entries[position]
        final = self._complete and entry is self.entries[-1]
        self._results.show(entry.result, step=None if final else entry.step)
        self._results.label()
        self._results.catch_up()
        self._mark(entry.step)

    def _export(self) -> None:
        name, _ = QFileDialog.getSaveFileName(self._dock.native, "Save GIF", "history.gif", "*.gif")
        source = self._results.source
        if not name or source is None:
            return
        planes = layers.position(self._dock.viewer, source)[:-2]
        frames = [layers.full_data(source), *(entry.result.image for entry in self.entries)]
        limits = (self._results.estimate.layer or source).contrast_limits

        def export() -> Generator[str, None, None]:
            from napari_delad.pipeline.history import write_gif

            write_gif([np.asarray(frame[planes]) for frame in frames], limits, Path(name))
            yield f"Saved {Path(name).name}."

        self._exports.request(export)
