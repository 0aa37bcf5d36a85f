"""The PSF dock's work on beads: average them into a PSF, fit the model, or report on them."""

from collections.abc import Callable, Generator
from contextlib import suppress
from math import isnan
from typing import TYPE_CHECKING, Any, NamedTuple

from napari.layers import Image
from qtpy.QtWidgets import QHeaderView, QTableWidget, QTableWidgetItem

from napari_delad.errors import InputError, is_warning
from napari_delad.gui import layers
from napari_delad.gui.docks import Dock
from napari_delad.gui.export import ask_where_to_save
from napari_delad.gui.files import header_of
from napari_delad.gui.forms import Form
from napari_delad.gui.state import FormModel, ViewerState
from napari_delad.gui.widgets import Dropdown, Message, as_widget, button, column, row
from napari_delad.image import Array
from napari_delad.io.atomic import atomic_write
from napari_delad.pipeline.resolve import Resolver
from napari_delad.settings.beads import BEAD_IMAGE_SETTINGS, BeadSettings
from napari_delad.settings.psf import BY_CHANNEL, MODE_MODELS, MODEL_SETTINGS, MODEL_TITLES
from napari_delad.settings.recipe import FIELDS, Origin, Recipe

if TYPE_CHECKING:
    from napari_delad.measure.beads import BeadReport
    from napari_delad.pipeline.beads import BeadImage

OPTICS = ("pixel_um", "z_step_um", "na", "wavelength_nm", "channel_wavelengths_nm", "n_immersion")
SHOWN = ("bead_um", "axes", *OPTICS, "pinhole_airy")
SUMMARY_TITLES = {
    "fwhm_px": "FWHM (px)",
    "fwhm_um": "FWHM (µm)",
    "without_bead_um": "less the bead (µm)",
    "theory_um": "in theory (µm)",
    "ratio": "over theory",
    "shift_px": "shift (px)",
    "shift_um": "shift (µm)",
}


class BeadPsf(NamedTuple):
    psf: Array
    spacing: tuple[float | None, ...]
    name: str
    lines: list[str]
    usable: bool = True


class BeadForm(FormModel):
    """The settings of a bead image. Choosing a PSF for a specimen must not hide or change them."""

    def __init__(self, state: ViewerState, layer: Callable[[], Image | None]) -> None:
        super().__init__(dict(FIELDS) | BeadSettings.model_fields)
        self._state, self._layer = state, layer
        self._by_layer: dict[object, dict[str, Any]] = {}

    def set(self, origin: Origin = "typed", /, **values: Any) -> None:
        self._typed.update(values)
        self.refresh()

    def refresh(self) -> None:
        layer, typed = self._layer(), self._chosen()
        recipe = Recipe()
        with suppress(InputError):  # the buttons name the cause
            recipe = self.recipe()
        if layer is None:
            resolver = Resolver(recipe, None)
        else:
            resolver = Resolver(recipe, layers.full_data(layer).shape, header_of(layer))
        self.values = resolver.values | {"bead_um": None} | typed
        self.origins = resolver.origins | dict.fromkeys(typed, "typed")
        self.changed.emit()

    def recipe(self) -> Recipe:
        return Recipe().changed(**{n: v for n, v in self._chosen().items() if n in FIELDS})

    @property
    def _typed(self) -> dict[str, Any]:
        layer = self._layer()
        return self._by_layer.setdefault(None if layer is None else layer.unique_id, {})

    def _chosen(self) -> dict[str, Any]:
        """Return what was typed here, over the optics that other docks have for the same image."""
        same = self._layer() is self._state.image
        shared = {
            name: value
            for name, value in (self._state.chosen() if same else {}).items()
            if name in BEAD_IMAGE_SETTINGS
            and (name != "psf_model" or value in MODE_MODELS.values())
        }
        return {name: value for name, value in (shared | self._typed).items() if value is not None}


class BeadPanel:
    def __init__(self, dock: Dock, use: Callable[[BeadPsf], None]) -> None:
        self._dock, self._use = dock, use
        self.chosen: object = None
        self.model = model = BeadForm(dock.state, self._layer)
        self.runner = dock.new_runner(self._found, self._failed)
        self.message, self.warnings, self.details = Message(), Message(), Message()
        self.report: BeadReport | None = None
        self.summary = QTableWidget()
        self.summary.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.summary.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self._report_parts = column(
            as_widget(self.summary),
            row(
                button("Save table…", "Save each bead's position and widths.", self.save_table),
                button("Save report…", "Save this report as text.", self.save_report),
            ),
            self.details,
        )
        self.menu = Dropdown(
            "Beads",
            "An image or stack of sparse fluorescent beads.",
            lambda: dock.layer_options(None),
            self._layer,
            self._choose,
        )
        self.microscope = Dropdown(
            "Microscope",
            "The kind of microscope that imaged the beads.",
            lambda: [(MODEL_TITLES[each], each) for each in MODE_MODELS.values()],
            lambda: model.values["psf_model"].replace("given", "gibson-lanni"),
            lambda choice: model.set(psf_model=choice),
        )
        form = Form(model, SHOWN, self._applies)
        dock.listen(model.changed, form.refresh)
        dock.listen(model.changed, self.microscope.reset_choices)
        dock.on_change(self.menu.reset_choices, model.refresh)
        self.widget = column(
            self.menu.with_label(),
            self.microscope.with_label(),
            form.widget,
            row(
                button("Distil", "Average the isolated beads into a PSF, and use it.", self.distil),
                button("Fit model", "Fit a PSF free of noise to the beads, and use it.", self.fit),
                button("Report", "Report on the microscope's health.", self.measure),
            ),
            self.warnings,
            self.message,
            self._report_parts,
        )
        self._say([])

    def distil(self) -> None:
        self._start("Looking for beads…", _distilled)

    def fit(self) -> None:
        self._start("Fitting the model to the beads…", _fitted)

    def measure(self) -> None:
        self._start("Measuring the beads…", lambda image, _, bead_um: image.report(bead_um))

    def save_table(self) -> None:
        if self.report is not None:
            self._save("beads.csv", self.report.table_csv())

    def save_report(self) -> None:
        self._save("beads.txt", f"{self.report}\n")

    def _save(self, name: str, text: str) -> None:
        if path := ask_where_to_save(self._dock.native, "Save the beads' report", name):
            try:
                with atomic_write(path, overwrite=True) as scratch:
                    scratch.write_text(text, encoding="utf-8")
            except InputError as error:
                self.warnings.warn([str(error)])

    def _start(self, doing: str, work: "Callable[[BeadImage, int, Any], Any]") -> None:
        try:
            if (layer := self._layer()) is None:
                raise InputError("Open an image of beads first.")
            data, header = layers.data_if_small(layer, "an image of beads"), header_of(layer)
            recipe, size = self.model.recipe(), self.model.values["bead_um"]
        except InputError as error:
            self._failed(str(error))
            return
        position = layers.position(self._dock.viewer, layer)

        def task() -> Generator["BeadPsf | BeadReport", None, None]:
            # Imported in the worker, so that opening a dock does not wait for SciPy.
            from napari_delad.pipeline.beads import open_beads

            image = open_beads(data, recipe, header)
            yield work(image, dict(zip(image.axes, position, strict=False)).get("C", 0), size)

        self._say([doing])
        self.runner.request(task)

    def _found(self, found: "BeadPsf | BeadReport") -> None:
        if isinstance(found, BeadPsf):
            self._say(found.lines)
            self._use(found)
            return
        self._say([found.verdict, *filter(is_warning, found.notes)])
        notes = " ".join(note for note in found.notes if not is_warning(note))
        self.details.info("\n\n".join([*found.details, notes]))
        self._fill_summary(found)
        self.report, self._report_parts.visible = found, True

    def _fill_summary(self, report: "BeadReport") -> None:
        """Show the summary on its side, since a dock is narrow and has a row for each measure."""
        table, summary = self.summary, report.summary
        shown = summary[list(SUMMARY_TITLES)].dropna(axis="columns", how="all")
        channels = summary["channel"].unique()
        rows = {
            f"{number}: " * (len(channels) > 1) + SUMMARY_TITLES[name]: values
            for number in channels
            for name, values in shown[summary["channel"] == number].items()
            if values.notna().any()
        }
        table.setRowCount(len(rows))
        table.setColumnCount(len(axes := list(summary["axis"].unique())))
        table.setVerticalHeaderLabels(list(rows))
        table.setHorizontalHeaderLabels(axes)
        for i, values in enumerate(rows.values()):
            for j, value in enumerate(values):
                table.setItem(i, j, QTableWidgetItem("" if isnan(value) else f"{value:.3f}"))
        table.resizeRowsToContents()
        heading = table.horizontalHeader().sizeHint().height()
        table.setFixedHeight(heading + table.verticalHeader().length() + 2 * table.frameWidth())

    def _failed(self, message: str) -> None:
        self._say([])
        self.message.error(message)

    def _say(self, lines: list[str]) -> None:
        self.report, self._report_parts.visible = None, False
        self.warnings.warn(list(filter(is_warning, lines)))
        self.message.info(" ".join(line for line in lines if not is_warning(line)))

    def _layer(self) -> Any:
        choices = layers.images(self._dock.viewer, None)
        chosen = (layer for layer in choices if layer.unique_id == self.chosen)
        return next(chosen, next(reversed(choices), None))

    def _choose(self, layer: Image) -> None:
        self.chosen = layer.unique_id
        self.model.refresh()

    def _applies(self, name: str) -> bool:
        layer, values = self._layer(), self.model.values
        if layer is None or self.model.origin(name) == "typed":
            return layer is not None
        if name in ("axes", "z_step_um"):
            return bool(layer.ndim > 2)
        if name == "channel_wavelengths_nm":
            return "C" in (values["axes"] or "") or layer.ndim > 3
        if name in BY_CHANNEL and values[BY_CHANNEL[name]]:
            return False
        return name != "pinhole_airy" or name in MODEL_SETTINGS[values["psf_model"]]


def _distilled(image: "BeadImage", channel: int, _: float | None) -> BeadPsf:
    from napari_delad.psf.beads import distil_psf

    pixels = image.channel(channel)
    known = [step for step in image.spacing_um if step is not None]
    found = distil_psf(pixels, known if len(known) == pixels.ndim else None)
    lines = [*_which(image, channel), found.describe()]
    return BeadPsf(found.psf, image.spacing_um, "PSF from beads", lines)


def _fitted(image: "BeadImage", channel: int, bead_um: float | None) -> BeadPsf:
    fit = image.fitted(bead_um, channel)
    lines = [*_which(image, channel), fit.describe(), *fit.notes]
    if not fit.explains_beads:
        lines.append("This PSF is shown, and not used.")
    return BeadPsf(fit.psf, image.spacing_um, "PSF fitted to beads", lines, fit.explains_beads)


def _which(image: "BeadImage", channel: int) -> list[str]:
    return [f"This PSF is that of channel {channel} alone."] if image.channel_count > 1 else []
