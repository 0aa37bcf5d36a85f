"""Choose a PSF: estimated, simulated, or from a layer or file."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QFileDialog

from napari_delad.gui.controls import Menu, button
from napari_delad.gui.dock import Dock
from napari_delad.gui.forms import Form
from napari_delad.gui.workers import Lane
from napari_delad.settings.effects import models_in_use
from napari_delad.settings.psf import BY_CHANNEL, FITTED_SETTING, MODEL_SETTINGS
from napari_delad.settings.recipe import FIELDS

MODEL_TITLES = {
    "given": "Estimate from the image",
    "edof": "EDOF halo, by radius",
    "gaussian": "Gaussian",
    "defocus": "Defocus disc",
    "gibson-lanni": "Widefield, from the optics",
    "confocal": "Confocal, from the optics",
    "focus-sweep": "EDOF, from the optics",
}
ESSENTIAL = (
    "radius_px",
    "sigma_px",
    "pinhole_airy",
    "sweep_um",
    "pixel_um",
    "z_step_um",
    "na",
    "wavelength_nm",
    "channel_wavelengths_nm",
    "channel_modes",
    "channel_pinholes_airy",
    "n_immersion",
)
OTHER = tuple(n for names in MODEL_SETTINGS.values() for n in names if n not in ESSENTIAL)


class PsfChooser:
    def __init__(self, dock: Dock) -> None:
        self._dock, self._bench = dock, dock.bench
        self.menu = Menu(
            "PSF",
            "The blur to undo: estimated from the image, simulated, or taken from a layer or file.",
            self._options,
            self._current,
            self._chosen,
        )
        self.fit_button = button("Fit", "Fit this PSF's width to the image.", self.fit)
        self.fit_button.max_width = 40
        self.row = self.menu.with_label(self.fit_button)
        self.essentials = Form(self._bench, ESSENTIAL, self.applies)
        self._fitting: object = None
        self.lane: Lane[dict[str, float]] = Lane(self._fitted, dock.message.complain)
        dock.keep_fresh(self.menu.reset_choices, self.essentials.refresh, self._refresh)
        dock.on_close(self.lane.close)

    def applies(self, name: str) -> bool:
        bench, values = self._bench, self._bench.values
        if name in bench.chosen() and values[name] != FIELDS[name].default:
            return True  # so that it can be cleared
        if name == "z_step_um" and bench.image is not None and bench.image.ndim == 2:
            return False
        if name.startswith("channel_") and "C" not in bench.axes:
            return False
        if name in BY_CHANNEL and values[BY_CHANNEL[name]] is not None:
            return False
        return any(name in MODEL_SETTINGS[model] for model in models_in_use(values))

    def fit(self) -> None:
        with self._dock.reporting():
            self._fitting = self._image_id()
            unset = {FITTED_SETTING[self._bench.values["psf_model"]]: None, "sharp_share": None}
            self._bench.set(**unset)
            order = self._bench.order()

            def search() -> Generator[dict[str, float], None, None]:
                from napari_delad.pipeline.fitting import missing_width
                from napari_delad.pipeline.scene import Scene

                recipe = order.recipe().changed(**unset)  # a sample states its own
                yield missing_width(Scene(order.data, recipe), recipe)

            self._dock.message.say("Fitting the PSF…")
            self.lane.request(search)

    def _fitted(self, width: dict[str, float]) -> None:
        if self._fitting == self._image_id():
            self._dock.message.say("The PSF was fitted to the image.")
            self._bench.set("fitted", **width)

    def _image_id(self) -> object:
        return None if self._bench.image is None else self._bench.image.unique_id

    def _refresh(self) -> None:
        self.fit_button.visible = self.fit_button.enabled = (
            self._bench.values["psf_model"] in FITTED_SETTING
        )

    def _options(self) -> list[tuple[str, Any]]:
        options: list[tuple[str, Any]] = [(title, model) for model, title in MODEL_TITLES.items()]
        if self._current() == "loaded":
            file = self._bench.values["psf_file"]
            options.append((Path(file).name if file else "The recipe's own", "loaded"))
        return [*options, ("From a file…", "file"), *self._dock.layer_options(None, "psf")]

    def _current(self) -> Any:
        bench = self._bench
        if bench.psf_layer is not None:
            return bench.psf_layer
        model = bench.values["psf_model"]
        return "loaded" if model == "given" and bench.has_psf else model

    def _chosen(self, choice: Any) -> None:
        if not isinstance(choice, str):
            self._bench.choose_psf(layer=choice)
        elif choice in MODEL_TITLES:
            self._bench.choose_psf(choice)
        elif choice == "file":
            name, _ = QFileDialog.getOpenFileName(self._dock.native, "Open a PSF")
            if name:
                self._bench.choose_psf(psf_file=name)
            self.menu.reset_choices()
