"""The PSF dock: see the chosen PSF as its settings change, or distil one from beads."""

from collections.abc import Generator
from typing import Any, NamedTuple

from napari import Viewer
from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.docks import Dock
from napari_delad.gui.docks.psf_panel import MORE_PSF_SETTINGS, PsfPanel
from napari_delad.gui.files import header_of
from napari_delad.gui.forms import Form
from napari_delad.gui.plots import DECADES, ImagePlot
from napari_delad.gui.state import RunInput
from napari_delad.gui.widgets import Dropdown, as_widget, button, collapsible, row
from napari_delad.image import Array
from napari_delad.settings.psf import FITTED_SETTING, PsfSettings

PLANES_WITHOUT_AN_IMAGE = 32


class PsfView(NamedTuple):
    psf: Array
    side_view: Array | None
    spacing: tuple[float | None, ...]
    text: str


class PsfDock(Dock):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.psf = PsfPanel(self)
        scale = f"on a log scale over {DECADES} decades."
        self.top = ImagePlot(f"The PSF's brightest plane, {scale}", 160, "XY")
        self.side = ImagePlot(f"A cut along the optical axis, {scale}", 160, "XZ")
        self.view: PsfView | None = None
        self._requested: tuple[Any, ...] = ()
        self._beads: Any = None
        self.runner = self.new_runner(self._draw, self._failed)
        self.bead_runner = self.new_runner(self._distilled)
        self.add_button = button("Add as layer", "Add this PSF to the viewer.", self._add)
        more = Form(self.state, MORE_PSF_SETTINGS, self.psf.applies)
        beads = Dropdown(
            "Beads",
            "An image or stack of fluorescent beads smaller than the resolution.",
            lambda: self.layer_options(None),
            self._bead_layer,
            lambda layer: setattr(self, "_beads", layer.unique_id),
        )
        distil = button("Distil", "Average the isolated beads into a PSF, and use it.", self.distil)
        self.on_change(more.refresh, beads.reset_choices, self._request)
        self.listen(self.viewer.dims.events.point, self._request)
        self.lay_out(
            self.psf.row,
            self.psf.form.widget,
            row(as_widget(self.top), as_widget(self.side)),
            self.message,
            self.add_button,
            collapsible("More optics", "Sample, coverslip and design values.", more.widget),
            collapsible("From beads", "Measure the PSF on beads.", beads.with_label(distil)),
        )

    def _request(self, *_: object) -> None:
        state = self.state
        channel = self._channel_on_show()
        request = (dict(state.values), state.psf_layer, state.image, channel, id(state.found_psf))
        if request == self._requested:
            return
        self._requested = request
        if (found := state.found_psf) is not None and not state.has_psf:
            self.runner.request(lambda: _estimated(found, channel, state.values["pixel_um"]))
            return
        width = FITTED_SETTING.get(state.values["psf_model"])
        if not state.has_psf or (width and state.values[width] is None):
            self.runner.cancel()
            self._clear()
            hint = "Drag the slider, or press Fit." if width else "Choose a PSF to see it."
            self.message.info(hint)
            return
        planes = PLANES_WITHOUT_AN_IMAGE
        if state.image is not None:
            sizes = dict(zip(state.axes, layers.full_data(state.image).shape, strict=False))
            planes = sizes.get("Z", 0) * (state.values["stacks"] == "volume")
        try:
            inputs = state.run_input(needs_image=False)
        except InputError as error:
            self.runner.cancel()
            self._failed(str(error))
        else:
            self.runner.request(lambda: _simulate(inputs, planes, channel))

    def _channel_on_show(self) -> int:
        image, axes = self.state.image, self.state.axes
        if image is None or not 0 <= axes.find("C") < image.ndim:
            return 0
        return layers.position(self.viewer, image)[axes.index("C")]

    def _clear(self) -> None:
        self.view, self.add_button.enabled = None, False
        self.top.item.clear()
        self.side.item.clear()

    def _failed(self, message: str) -> None:
        self._clear()
        self.message.error(message)

    def _draw(self, view: PsfView) -> None:
        self._clear()
        self.view, self.add_button.enabled, psf = view, True, view.psf
        self.top.draw_psf(psf[psf.max((1, 2)).argmax()] if psf.ndim == 3 else psf)
        self.side.setVisible(view.side_view is not None)
        if view.side_view is not None:
            step, _, pixel = view.spacing
            self.side.draw_psf(view.side_view, step / pixel if step and pixel else 1)
        self.message.info(view.text)

    def _add(self, name: str = "PSF") -> Image:
        assert self.view is not None
        psf = self.view.psf
        steps = self.view.spacing[-psf.ndim :]
        size: dict[str, Any] = {} if None in steps else {"scale": steps, "units": ["um"] * psf.ndim}
        return layers.add_psf(self.viewer, psf, name, **size)

    def _bead_layer(self) -> Any:
        choices = layers.images(self.viewer, None)
        chosen = (layer for layer in choices if layer.unique_id == self._beads)
        return next(chosen, next(reversed(choices), None))

    def distil(self) -> None:
        with self.showing_errors():
            layer = self._bead_layer()
            if layer is None:
                raise InputError("Open an image of beads first.")
            data, header = layers.data_if_small(layer, "an image of beads"), header_of(layer)
            self.message.info("Looking for beads…")
            spacing = (header.z_step_um, header.pixel_um, header.pixel_um)
            self.bead_runner.request(lambda: _distil(data, spacing))

    def _distilled(self, view: PsfView) -> None:
        self._draw(view)
        layer = self._add("PSF from beads")
        layer.visible = False
        self.state.choose_psf(layer=layer)
        self.runner.cancel()  # or its message would replace the count of beads


def _simulate(inputs: RunInput, planes: int, channel: int) -> Generator[PsfView, None, None]:
    """Yield the PSF that a run would use for this channel."""
    # Imported in the worker, so that opening a dock does not wait for SciPy.
    from napari_delad.pipeline.psfs import identity_psf, read_given
    from napari_delad.psf.build import build_psf, side_view
    from napari_delad.psf.measure import describe

    recipe = inputs.recipe()
    whole, given = recipe.psf, read_given(recipe.psf, recipe.stacks == "planes")
    count = len(given.psfs) if given else whole.channel_count
    settings = whole if given else whole.of_channel(min(channel, count - 1))
    spacing: tuple[float | None, ...] = (settings.z_step_um, settings.pixel_um, settings.pixel_um)
    if whole.passes_through(channel):
        text = f"Channel {channel} is transmitted light, so it is left as it is."
        yield PsfView(identity_psf(2), None, spacing, text)
        return
    if given is not None:
        psf, notes, spacing = given.psfs[min(channel, count - 1)], given.notes, given.spacing
    else:
        psf, notes = build_psf(settings, planes if planes and settings.z_step_um else None), []
    side = _axial_cut(psf)
    if side is None and settings.psf_model not in ("given", *FITTED_SETTING):
        side, step = side_view(settings, psf.shape[1])
        spacing = (step, *spacing[1:])
    which = [f"Channel {min(channel, count - 1)} of 0 to {count - 1}."] if count > 1 else []
    yield PsfView(psf, side, spacing, " ".join([*which, describe(psf, settings), *notes]))


def _estimated(psf: Array, channel: int, pixel: float | None) -> Generator[PsfView, None, None]:
    from napari_delad.psf.measure import describe

    plane = psf if psf.ndim == 2 else psf[min(channel, len(psf) - 1)]
    text = f"Estimated by the last run. {describe(plane, PsfSettings())}"
    yield PsfView(plane, None, (None, pixel, pixel), text)


def _distil(data: Any, spacing: tuple[float | None, ...]) -> Generator[PsfView, None, None]:
    from napari_delad.psf.beads import distil_psf

    known = [step for step in spacing[-data.ndim :] if step is not None]
    found = distil_psf(data, known if len(known) == data.ndim else None)
    widths, unit = (found.fwhm_um, "µm") if found.fwhm_um else (found.fwhm_px, "px")
    text = f"Averaged {found.beads_used} of {found.beads_found} beads. FWHM "
    text += " by ".join(f"{width:.3g}" for width in widths) + f" {unit}."
    yield PsfView(found.psf, _axial_cut(found.psf), spacing, text)


def _axial_cut(psf: Array) -> Array | None:
    return psf[:, psf.shape[1] // 2] if psf.ndim == 3 else None
