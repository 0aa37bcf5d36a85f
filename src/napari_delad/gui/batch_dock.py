"""The Batch dock: restore folders of files with the settings tuned on one image."""

from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from magicgui.widgets import Widget
from napari import Viewer
from qtpy.QtWidgets import QFileDialog, QPlainTextEdit

from napari_delad.errors import InputError
from napari_delad.gui.controls import (
    Bar,
    Menu,
    Message,
    PathBox,
    button,
    folded,
    labelled,
    row,
    timer,
    wrapped,
)
from napari_delad.gui.dock import Dock
from napari_delad.gui.forms import Form, as_text
from napari_delad.gui.sheet import Sheet
from napari_delad.gui.tally import Tally
from napari_delad.gui.workers import Lane
from napari_delad.io.recipes import load_recipe
from napari_delad.settings.batch import BatchSettings
from napari_delad.settings.recipe import FIELDS, Recipe

CLUSTER = ("workers", "scheduler")
REFRESH_MS = 500
MOST_WARNINGS = 6  # the results table has them all


class BatchDock(Dock):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.sheet = Sheet(BatchSettings.model_fields)
        self.tally = Tally()
        self._files: list[Path] = []
        self._recipe_file: Path | None = None
        self._complaint = ""
        self._stopped = False
        self.lane: Lane[None] = Lane(lambda _: None, self._failed, self._ended)
        self._ticker = timer(self._tick)

        self.inputs = PathBox(
            "Inputs", "A folder, a file, or a pattern such as cruise/**/*.png.", "inputs"
        )
        self.inputs.changed.connect(lambda: self._set_files([]))
        self.output = PathBox("Output", "The folder for the results and their table.", "output")
        self.recipes = Menu(
            "Recipe",
            "The docks' settings leave out what was read from or fitted to the open image. Each "
            "file's own axes and optics take its place.",
            self._recipe_options,
            lambda: "docks" if self._recipe_file is None else "loaded",
            self._choose_recipe,
        )
        self.summary, self.warnings = Message(), Message()
        self.warnings.warn([])
        main = Form(self.sheet, [name for name in self.sheet.fields if name not in CLUSTER])
        cluster = Form(self.sheet, CLUSTER)
        self.listen(self.sheet.changed, self._refresh)
        self.run_button = button("Run", "Restore the files that are not yet done.", self.run)
        self.stop_button = button("Stop", "End the batch. Run goes on from there.", self.stop)
        self.stop_button.enabled = False
        self.progress = Bar("How much of the batch is done.")
        self.outcomes = QPlainTextEdit()
        self.outcomes.setReadOnly(True)
        self.outcomes.setToolTip("The failures with their causes, and then the latest files.")
        self.outcomes.setMaximumHeight(170)
        self._set_files([])
        self.keep_fresh(main.refresh, cluster.refresh, self._summarise)
        self.on_close(self.lane.close, self._ticker.stop)
        self.lay_out(
            labelled("Inputs", self.inputs),
            self._pickers(),
            self.output.with_label(),
            self.recipes.with_label(),
            self.summary,
            main.widget,
            folded("Cluster", "Share the work among processes or machines.", cluster.widget),
            self.warnings,
            row(self.run_button, self.stop_button),
            self.progress,
            self.message,
            wrapped(self.outcomes),
        )

    def run(self) -> None:
        with self.reporting():
            typed_input, output = self.inputs.path, self.output.path
            inputs = self._files if typed_input is None else [typed_input]
            if not inputs:
                raise InputError("Choose the inputs: a folder, some files or a pattern.")
            if output is None:
                raise InputError("Choose a folder for the output.")
            options = BatchSettings.checked(self.sheet.values)
            recipe = self._recipe()
            tally = self.tally = Tally()
            self._complaint, self._stopped = "", False
            self.run_button.enabled, self.stop_button.enabled = False, True
            self.lane.request(lambda: _work(inputs, output, recipe, options, tally))
            self._tick()

    def stop(self) -> None:
        self.lane.cancel()
        self._ticker.stop()
        self._stopped, self.stop_button.enabled = True, False
        self.message.say("Stopping…")

    def _recipe(self) -> Callable[[], Recipe]:
        file = self._recipe_file
        return self.bench.for_other_files() if file is None else lambda: load_recipe(file)

    def _tick(self) -> None:
        self._draw()
        self.message.say(self.tally.status())
        self._ticker.start(REFRESH_MS)

    def _draw(self) -> None:
        self.progress.fill(self.tally.progress)
        self.warnings.warn(self.tally.warnings[:MOST_WARNINGS])
        if (text := self.tally.listing()) != self.outcomes.toPlainText():
            scrolled = self.outcomes.verticalScrollBar().value()
            self.outcomes.setPlainText(text)
            self.outcomes.verticalScrollBar().setValue(scrolled)

    def _failed(self, message: str) -> None:
        self._complaint = message

    def _ended(self) -> None:
        self._ticker.stop()
        self._draw()
        self.run_button.enabled, self.stop_button.enabled = True, False
        tally = self.tally
        how = self._complaint or ("Stopped. Run goes on from here." if self._stopped else "Done.")
        tell = self.message.complain if self._complaint or tally.failures else self.message.say
        tell(f"{how} {tally.counted()}".strip())
        if tally.table is not None and tally.counts:
            self.message.add(f"The results table is {tally.table}")

    def _pickers(self) -> Widget:
        files = button("Files…", "Choose some files.", self._pick_files)
        return labelled("", self.inputs.browser(), files)

    def _pick_files(self) -> None:
        if names := QFileDialog.getOpenFileNames(self.native, "Inputs")[0]:
            self.inputs.value = names[0] if len(names) == 1 else ""
            self._set_files([Path(name) for name in names] if len(names) > 1 else [])

    def _set_files(self, files: list[Path]) -> None:
        self._files = files
        hint = f"{len(files):,} files" if files else "folder, file or pattern"
        self.inputs.native.setPlaceholderText(hint)

    def _recipe_options(self) -> list[tuple[str, Any]]:
        loaded = [] if self._recipe_file is None else [(self._recipe_file.name, "loaded")]
        return [("The docks' settings", "docks"), *loaded, ("From a file…", "file")]

    def _choose_recipe(self, choice: str) -> None:
        if choice == "docks":
            self._recipe_file = None
        elif choice == "file":
            name, _ = QFileDialog.getOpenFileName(self.native, "Load a recipe", "", "*.toml")
            self._recipe_file = Path(name) if name else self._recipe_file
        self.recipes.reset_choices()
        self._summarise()

    def _summarise(self) -> None:
        bench, chosen = self.bench, self.bench.chosen()
        said = [
            f"{FIELDS[name].title}: {'stored' if name.endswith('_pixels') else as_text(value)}"
            for name, value in chosen.items()
            if value != FIELDS[name].default
        ]
        said += [] if bench.psf_layer is None else [f"PSF: {bench.psf_layer.name}"]
        self.summary.say("; ".join(said) or "Nothing is set yet. Use the Deconvolve dock for that.")
        self.summary.visible = self._recipe_file is None


def _work(
    inputs: list[Path],
    output: Path,
    recipe: Callable[[], Recipe],
    options: BatchSettings,
    tally: Tally,
) -> Generator[None, None, None]:
    # Imported in the worker, so that opening a dock does not wait for torch.
    from napari_delad.batch.report import TABLE_NAME
    from napari_delad.batch.run import run_batch
    from napari_delad.io.files import make_folder
    from napari_delad.io.images import WRITERS

    settings, box = recipe(), f'tick "{BatchSettings.model_fields["overwrite"].title}"'
    if output.suffix.lower() not in WRITERS:
        make_folder(output)  # or, with a dot in it, it could be taken for a file's name
        tally.table = output / TABLE_NAME
    with closing(run_batch(inputs, output, settings, options, overwrite_name=box)) as reports:
        for report in reports:
            tally.add(report)
            yield
