"""Run, Pause and Stop, with the progress bar, the loss plot and the history."""

import sys
from copy import copy
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from magicgui.widgets import ProgressBar, Slider
from qtpy.QtWidgets import QFileDialog

from napari_delad.gui import layers
from napari_delad.gui.controls import button, column, row, wrapped
from napari_delad.gui.dock import Dock
from napari_delad.gui.plots import LossPlot, Picture
from napari_delad.gui.results import ResultLayers
from napari_delad.gui.running import Report, Run
from napari_delad.gui.workers import Lane, Work
from napari_delad.pipeline.history import BUDGET_BYTES, History, write_gif
from napari_delad.settings.psf import FITTED_SETTING

MORE_STEPS = 25
METHOD_NAMES = {
    "delad": "DELAD",
    "fast": "the fast solver",
    "hs": "blind HS",
    "rl": "Richardson-Lucy",
}


class RunPanel:
    def __init__(self, dock: Dock) -> None:
        self._dock, self._bench = dock, dock.bench
        self.results, self.history = ResultLayers(dock.viewer), History()
        self.lane: Lane[Report] = Lane(self._draw, self._failed, self._ended)
        self._exports: Lane[str] = Lane(dock.message.say, dock.message.complain)
        self._run: Run | None = None
        self._began, self._blind, self._finished = 0.0, False, False
        self.active = False

        self.run_button = button("Run", "Restore the image into a new layer.", self.run)
        self.pause_button = button("Pause", "Hold the run, or let it go on.", self.toggle_pause)
        self.stop_button = button("Stop", "End the run and keep the current estimate.", self.stop)
        self.progress = ProgressBar(max=100, tooltip="How far the run has come.")
        self.progress.max_height = 16
        self.plot = LossPlot()
        self.kernel = Picture("The blur found so far, on a log scale.", self.plot.height())
        self.kernel.setFixedWidth(self.plot.height())
        self._kernel_holder = wrapped(self.kernel)
        self.scrubber = Slider(
            max=0,
            readout=False,
            tooltip=f"Go back through the run's iterates. Up to {BUDGET_BYTES >> 20} MiB are kept.",
        )
        self.scrubber.changed.connect(self._scrub)
        self.keep_button = button("Keep", "Copy this iterate to a new layer.", self.results.keep)
        self.more_button = button("More steps", f"Take {MORE_STEPS} more steps.", self.carry_on)
        self.gif_button = button("GIF…", "Save the history as an animation.", self._ask_for_gif)
        self.widget = column(
            row(self.run_button, self.pause_button, self.stop_button),
            self.progress,
            dock.message,
            row(wrapped(self.plot), self._kernel_holder),
            row(self.scrubber, self.keep_button, self.more_button, self.gif_button),
        )
        self._kernel_holder.visible = False
        dock.listen(dock.viewer.layers.events.removed, self._layer_removed)
        dock.on_close(self._close)
        self._enable()

    def run(self) -> None:
        with self._dock.reporting():
            order = self._bench.order()
            self._run = Run(order)
            self.history = self._run.history
            self._blind = not self._bench.has_psf or self._bench.values["method"] == "hs"
            self._kernel_holder.visible = False
            self.plot.wipe()
            self.results.begin(self._bench.image)
            self._launch(self._run.start)

    def carry_on(self) -> None:
        if self._run is not None:
            self._launch(partial(self._run.carry_on, MORE_STEPS))

    def toggle_pause(self) -> None:
        if self._run is not None:
            going = self._run.going
            going.clear() if going.is_set() else going.set()
            self._enable()

    def stop(self) -> None:
        """Keep the newest iterate at once; the worker ends by itself after its step."""
        self.lane.cancel()
        self.history = copy(self.history)  # the worker may yet add to its own
        if self.history.entries:
            newest = self.history.entries[-1]
            self.results.show(newest.result)
            self.plot.mark(newest.step)
        self._conclude()
        self._run = None
        self._enable()

    def export_gif(self, path: Path) -> None:
        source, viewer = self.results.source, self._dock.viewer
        assert source is not None
        planes = layers.position(viewer, source)[:-2]
        frames = [layers.full_data(source), *(e.result.image for e in self.history.entries)]
        limits = (self.results.estimate.layer or source).contrast_limits

        def export() -> Any:
            write_gif([frame[planes] for frame in frames], limits, path)
            yield f"Saved {path.name}."

        self._exports.request(export)

    def _launch(self, work: Work[Report]) -> None:
        assert self._run is not None
        self._run.going.set()
        self._run.drawn.set()
        self._began, self._finished, self.progress.value = perf_counter(), False, 0
        self.active = True
        self._dock.message.say("Starting…")
        self.lane.request(work)
        self._enable()

    def _draw(self, report: Report) -> None:
        assert self._run is not None
        # Left to itself the bar repaints the whole window at once, ahead of all that follows.
        self.progress.native.setUpdatesEnabled(False)
        self.progress.value = int(100 * report.progress)
        self.progress.native.setUpdatesEnabled(True)
        self._finished = report.progress == 1
        for point in report.losses:
            self.plot.add(*point)
        self.plot.redraw()
        self.plot.mark(report.step)
        loss = f", loss {report.losses[-1][2]:.4g}" if report.losses else ""
        self._dock.message.say(f"{report.phase}: step {report.step}{loss}")
        if report.kernel is not None:
            self._kernel_holder.visible = True
            self.kernel.draw_psf(report.kernel, decades=2)
        if report.newest is None:
            self._run.drawn.set()
        else:
            self.results.show(report.newest.result, then=self._run.drawn.set)

    def _failed(self, message: str) -> None:
        self._run = None
        self._dock.message.complain(message)

    def _ended(self) -> None:
        if self.active:
            self._conclude()
        if (device := sys.modules.get("napari_delad.engines.device")) is not None:
            device.release_device_memory()

    def _conclude(self) -> None:
        self.active = False
        self.results.settle()
        result = self.results.shown
        if self._run is not None and result is None:
            self._dock.message.say("Stopped before the first estimate.")
        elif self._run is not None and result is not None:
            how = "Done" if self._finished else "Stopped"
            seconds, method = perf_counter() - self._began, METHOD_NAMES[result.recipe.method]
            self._dock.message.say(
                " ".join([f"{how} in {seconds:.1f} s with {method}.", *result.notes])
            )
            if self._blind and result.psf.size > 1:
                self.results.show_psf(result.psf)
                self._blind = False
            name = FITTED_SETTING.get(result.recipe.psf.psf_model)
            if (
                name
                and self._bench.values[name] is None
                and self._bench.image is self.results.source
            ):
                self._bench.set("fitted", **{name: getattr(result.recipe.psf, name)})
        with self.scrubber.changed.blocked():
            self.scrubber.max = self.scrubber.value = max(len(self.history.entries) - 1, 0)
        self._enable()

    def _scrub(self, position: int) -> None:
        entry = self.history.entries[position]
        self.results.show(entry.result)
        self.results.label()
        self.plot.mark(entry.step)

    def _ask_for_gif(self) -> None:
        name, _ = QFileDialog.getSaveFileName(self._dock.native, "Save GIF", "history.gif", "*.gif")
        if name:
            self.export_gif(Path(name))

    def _layer_removed(self, event: Any) -> None:
        """Without its source or its result a run has no point, and its memory is handed back."""
        if event.value is self.results.source or self.results.estimate.held(event.value):
            if self.active:
                self._dock.message.say("The run was ended because its layer was deleted.")
            self._forget()
            self._enable()

    def _forget(self) -> None:
        self.lane.cancel()
        self.results.label()
        self.results.close()
        self._run, self.history, self.active = None, History(), False

    def _close(self) -> None:
        self.lane.close()
        self._exports.close()
        self._forget()

    def _enable(self) -> None:
        busy, run = self.active, self._run
        self.run_button.enabled = not busy
        self.pause_button.enabled = self.stop_button.enabled = busy
        self.pause_button.text = "Resume" if busy and run and not run.going.is_set() else "Pause"
        for control in (self.scrubber, self.keep_button, self.gif_button):
            control.enabled = not busy and bool(self.history.entries)
        self.more_button.enabled = not busy and bool(run and run.job and run.job.can_continue)
