"""Run, Pause and Stop, with the progress bar and the loss plot."""

import sys
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from napari_delad.errors import is_warning
from napari_delad.events import Result
from napari_delad.gui.controls import Bar, Message, button, column, row, timer
from napari_delad.gui.destination import DestinationChooser
from napari_delad.gui.dock import Dock
from napari_delad.gui.history_panel import HistoryPanel
from napari_delad.gui.loss_plot import LossPlot
from napari_delad.gui.results import ResultLayers
from napari_delad.gui.running import Report, Run
from napari_delad.gui.workers import Lane, Work
from napari_delad.pipeline.history import Entry
from napari_delad.settings.psf import FITTED_SETTING

if TYPE_CHECKING:
    from napari_delad.gui.plots import Picture

MORE_STEPS = 25
LONG_RUN_S = 8  # by then, adding the stage layers is a small share of the run
REPAINT_MS = 5
METHOD_NAMES = {
    "auto": "a method for each channel",
    "delad": "DELAD",
    "fast": "the fast solver",
    "hs": "blind HS",
    "rl": "Richardson-Lucy",
}


class RunPanel:
    def __init__(self, dock: Dock) -> None:
        self._dock, self._bench = dock, dock.bench
        self.results = ResultLayers(dock.viewer)
        self.lane: Lane[Report] = Lane(self._draw, self._failed, self._ended)
        self._run: Run | None = None
        self._began = self._drawing_began = 0.0
        self.active = self._blind = self._finished = False
        self._repainted = timer(self._drawn)

        self.run_button = button("Run", "Restore the image into a new layer.", self.run)
        self.pause_button = button("Pause", "Hold the run, or let it go on.", self.toggle_pause)
        self.stop_button = button("Stop", "End the run and keep the current estimate.", self.stop)
        self.more_button = button(
            "More steps", f"Take {MORE_STEPS} more steps, or finish a stopped store.", self.carry_on
        )
        self.progress = Bar("How far the run has come.")
        self.warnings = Message()
        self._found: tuple[str, ...] = ()
        """The last run's warnings, beyond those that were known before it."""
        self._foreseen: tuple[str, ...] = ()
        self.plot = LossPlot()
        self.history = HistoryPanel(dock, self.results, self.plot.mark, self.more_button)
        self.destinations = DestinationChooser(self._bench)
        self._plots = row()
        self._plots.native.layout().addWidget(self.plot)
        self.plot.hide()  # until there is a run
        self.widget = column(
            self.destinations.widget,
            self.warnings,
            row(self.run_button, self.pause_button, self.stop_button),
            self.progress,
            dock.message,
            self._plots,
            self.history.widget,
        )
        dock.keep_fresh(self.destinations.refresh, self._warn)
        dock.listen(self._bench.restarted, self._clear)
        dock.listen(dock.viewer.layers.events.removed, self._layer_removed)
        dock.on_close(self._forget, self.lane.close, self._repainted.stop)
        self._enable()

    @cached_property
    def kernel(self) -> "Picture":
        from napari_delad.gui.plots import Picture

        picture = Picture("The blur found so far, on a log scale.", self.plot.height())
        picture.setFixedWidth(self.plot.height())
        self._plots.native.layout().addWidget(picture)
        return picture

    def run(self) -> None:
        with self._dock.reporting():
            self._found = ()
            self._bench.refresh()  # the layer's scale or pixels may have changed
            self._foreseen = self._bench.warnings
            self._run = Run(self._bench.order(), self.destinations.new())
            self._blind = not self._bench.has_psf or self._bench.values["method"] == "hs"
            if "kernel" in vars(self):
                self.kernel.hide()
            self.plot.wipe()
            self.plot.show()
            self.results.begin(self._bench.image)
            self._launch(self._run.start)

    def carry_on(self) -> None:
        if (run := self._run) is not None:
            self._launch(run.start if run.destination else partial(run.carry_on, MORE_STEPS))

    def toggle_pause(self) -> None:
        if self._run is not None:
            going = self._run.going
            going.clear() if going.is_set() else going.set()
            self._enable()

    def stop(self) -> None:
        """Keep the newest iterate at once; the worker ends by itself after its step."""
        self.lane.cancel()
        if (run := self._run) is not None and self.active:
            entries = run.history.entries  # the worker may yet add to its own
            self._show_newest(run, entries[-1] if entries else run.newest)
            self._conclude(run)
            self.history.offer(entries)
            self._run = run if run.destination else None
        self._enable()

    def _warn(self) -> None:
        refusal = [f"Cannot run: {self._bench.refusal}"] if self._bench.refusal else []
        self.warnings.warn(list(dict.fromkeys([*refusal, *self._bench.warnings, *self._found])))

    def _clear(self) -> None:
        """What the last run left on show says nothing of another image or preset."""
        if self.active:
            return
        self._found = ()
        self._dock.message.say("")
        self.progress.fill(0)
        self.plot.wipe()
        self.plot.hide()
        if "kernel" in vars(self):
            self.kernel.hide()
        self.history.offer([])
        if self._run is not None and self._run.destination is None:
            self._run = None
        self._enable()

    def _show_newest(self, run: Run, newest: Entry | None) -> None:
        if newest is not None:
            self.results.show(newest.result, run.levels, newest.step)
            self.plot.mark(newest.step)

    def _launch(self, work: Work[Report]) -> None:
        assert self._run is not None
        self._run.going.set()
        self._began, self._finished, self.active = perf_counter(), False, True
        self.progress.fill(0)
        self.history.offer([])
        self._dock.message.say("Starting…")
        self.lane.request(work)
        self._enable()

    def _draw(self, report: Report) -> None:
        assert self._run is not None
        self._drawing_began, self._finished = perf_counter(), report.progress == 1
        self.progress.fill(report.progress)
        self.plot.extend(report.losses)
        self.plot.mark(report.step)
        place = f"\nWriting {self._run.destination.path}" if self._run.destination else ""
        # No step count here: a new text is laid out again, and the window painted for each box.
        self._dock.message.say(f"{report.phase}…{place}")
        if report.kernel is not None:
            self.kernel.draw_psf(report.kernel, decades=2)
            self.kernel.show()
        if report.picture is not None:
            step = None if self._finished else report.step
            self.results.show(report.picture, self._run.levels, step)
            if not self._run.going.is_set():  # a paused iterate may be saved
                self.results.label()
        self._repainted.start(REPAINT_MS)  # Qt paints first, so the cost includes that

    def _drawn(self) -> None:
        if self._run is not None:
            now, paused = perf_counter(), not self._run.going.is_set()
            self._run.drawn(now - self._drawing_began - REPAINT_MS / 1000)
            if self.active and (paused or now - self._began > LONG_RUN_S):
                self.results.catch_up(hidden_too=paused)

    def _failed(self, message: str) -> None:
        if (run := self._run) is not None:
            self.history.offer(run.history.entries)
            # After a full disk, what is in the store is worth going on with.
            self._run = run if run.destination and run.newest else None
        self.active = False
        self.results.settle()
        self._dock.message.complain(message)

    def _ended(self) -> None:
        if (run := self._run) is not None and self.active:
            self._conclude(run)
            self.history.offer(run.history.entries, self._finished)
            with self._dock.reporting():
                self._finish_store(run)
        self._enable()
        if (device := sys.modules.get("napari_delad.device")) is not None:
            device.release_device_memory()

    def _conclude(self, run: Run) -> None:
        self.active = False
        self.results.settle()
        result = self.results.shown
        if result is None:
            self._dock.message.say("Stopped before the first estimate.")
            return
        how = "Done" if self._finished else "Stopped"
        seconds, method = perf_counter() - self._began, METHOD_NAMES[result.recipe.method]
        routine = (note for note in result.notes if not is_warning(note))
        self._dock.message.say(" ".join([f"{how} in {seconds:.1f} s with {method}.", *routine]))
        self._found = tuple(each for each in result.warnings if each not in self._foreseen)
        self._warn()
        if run.destination is not None and not self._finished:
            self._dock.message.add(f"What is done is in {run.destination.path}")
        self._share_psf(result)

    def _finish_store(self, run: Run) -> None:
        if run.destination is not None and self.results.shown is not None:
            self._run, levels = None, run.destination.finish()
            self.results.show(replace(self.results.shown, image=levels[0]), levels)
            self.results.name_file(run.destination.path)
            self._dock.message.add(f"The result is in {run.destination.path}")

    def _share_psf(self, result: Result) -> None:
        """Offer what the run found out about the blur to the next run."""
        if self._blind and result.psf.size > 1:
            self.results.show_psf(result.psf)
            if self._bench.image is self.results.source:
                self._bench.found_psf = result.psf
                self._bench.changed.emit()
            if self._finished and "kernel" in vars(self):  # the last draft may have been rejected
                self.kernel.draw_psf(result.psf, decades=2)
            self._blind = False
        bench, name = self._bench, FITTED_SETTING.get(result.recipe.psf.psf_model)
        if name and bench.values[name] is None and bench.image is self.results.source:
            found, origins = result.recipe.flat(), result.recipe.origins
            names = (n for n in (name, "sharp_share") if n == name or origins.get(n) == "fitted")
            bench.set("fitted", **{each: found[each] for each in names})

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
        self._run, self.active = None, False
        self.history.offer([])

    def _enable(self) -> None:
        busy, run = self.active, self._run
        self.run_button.enabled = not busy
        self.pause_button.enabled = self.stop_button.enabled = busy
        self.pause_button.text = "Resume" if busy and run and not run.going.is_set() else "Pause"
        stored = bool(run and run.destination)
        more = stored or bool(run and run.job and run.job.can_continue)
        self.more_button.enabled = more and not busy
        self.more_button.text = "Go on" if stored else "More steps"
