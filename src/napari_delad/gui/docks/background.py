"""The Background dock: see a run's background correction as its settings change."""

from collections.abc import Generator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from napari import Viewer

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.docks import Dock
from napari_delad.gui.forms import Form
from napari_delad.gui.layers import Crop, ManagedLayer, context_sizes
from napari_delad.gui.plots import ImagePlot
from napari_delad.gui.state import RunInput
from napari_delad.gui.widgets import Dropdown, as_widget, button
from napari_delad.image import Array
from napari_delad.settings.psf import PsfSettings

if TYPE_CHECKING:
    from napari_delad.pipeline.background import FrameBackground

SETTINGS = ("background", "objects", "wavelet_levels", "wavelet_rounds", "rolling_frames")
# The PSF matters too: it decides what a hot pixel is, and how far an EDOF halo reaches.
ALSO_USED = ("flat_file", "flat_pixels", "stacks", "sparsity", *PsfSettings.model_fields)
THUMBNAIL_SIDE, DEBOUNCE_MS = 256, 200


class _Request(NamedTuple):
    key: tuple[Any, ...]
    """All that the frame's background depends on: the layers, the settings and the frame."""
    axes: str
    at: tuple[int, ...]
    crop: Crop


class BackgroundView(NamedTuple):
    """The plane on show. `start` is the index of its first pixel in the layer."""

    background: Array
    corrected: Array
    start: tuple[int, ...]
    frame: "FrameBackground"
    key: tuple[Any, ...]


class BackgroundDock(Dock):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        state = self.state
        form = Form(state, SETTINGS, self._applies)
        self.flat = Dropdown(
            "Flat field",
            "An image of the empty, lit field.",
            lambda: self.layer_options(None),
            lambda: state.flat_layer,
            self._choose_flat,
        )
        self._flat_row = self.flat.with_label()
        self.background = ImagePlot("The background of the plane on show.", 160, "Background")
        self.corrected = ImagePlot("The plane without its background.", 160, "Corrected")
        self.view: BackgroundView | None = None
        self._requested: _Request | None = None
        self.runner = self.new_runner(self._draw, self._failed, self._finished)
        self.add_button = button("Add as layers", "Add both of these to the viewer.", self._add)
        self.on_change(form.refresh, self.flat.reset_choices, self._request)
        self.listen(self.viewer.dims.events.point, self._request)
        self._debounce = self.new_timer(self._request)  # a large image follows the camera
        for event in (self.viewer.scene.camera.events.center, self.viewer.scene.camera.events.zoom):
            self.listen(event, self._moved)
        self.lay_out(
            self.image_menu().with_label(),
            form.widget,
            self._flat_row,
            as_widget(self.background),
            as_widget(self.corrected),
            self.message,
            self.add_button,
        )

    def _applies(self, name: str) -> bool:
        kind = self.state.values["background"]
        if name.startswith("wavelet"):
            return kind not in ("flat-field", "rolling")
        return name != "rolling_frames" or kind == "rolling"

    def _choose_flat(self, layer: Any) -> None:
        self.state.flat_layer = layer
        self.state.set(background="flat-field", flat_file=None, flat_pixels=None)

    def _moved(self, *_: object) -> None:
        self._debounce.start(DEBOUNCE_MS)

    def _request(self, *_: object) -> None:
        state, image = self.state, self.state.image
        values, axes = state.values, state.axes
        self._flat_row.visible = values["background"] == "flat-field"
        try:
            inputs, at = state.run_input(), layers.position(self.viewer, image)
            crop = layers.visible_crop(self.viewer, image, axes, context_sizes(values) | {"Z": 1})
        except InputError as error:
            self.runner.cancel()
            self._requested = None
            self._failed(str(error))
            return
        frame = [index for axis, index in zip(axes, at, strict=False) if axis not in "ZYX"]
        sources = (image, id(inputs.data), state.flat_layer, state.psf_layer)
        key = (*sources, axes, frame, *(values[name] for name in (*SETTINGS, *ALSO_USED)))
        request = _Request(key, axes, (*at[:-2], 0, 0), crop)
        if request != self._requested:
            self._requested, self.add_button.enabled = request, False
            view = self.view  # scrolling through a volume does not change its background
            known = view.frame if view and view.key == key and len(view.frame.shape) == 3 else None
            self.runner.request(lambda: _estimate(inputs, request, known))

    def _failed(self, message: str) -> None:
        self.view, self.add_button.enabled = None, False
        self.background.item.clear()
        self.corrected.item.clear()
        self.message.error(message)

    def _draw(self, view: BackgroundView) -> None:
        self.view, stride = view, 1 + max(view.background.shape) // THUMBNAIL_SIDE
        background, corrected = (plane[::stride, ::stride] for plane in view[:2])
        for plot, small in ((self.background, background), (self.corrected, corrected)):
            plot.draw(small, (small.min(), max(small.max(), small.min() + 1e-6)), step=stride)
        text = f"The background runs from {background.min():.4g} to {background.max():.4g}, under "
        text += "dark objects." if view.frame.dark else "bright objects."
        if self.state.values["background"] == "none":
            text += " Run leaves it in until you choose a correction above."
        self.message.info(text)

    def _finished(self) -> None:
        self.add_button.enabled = self.view is not None

    def _add(self) -> None:
        image, view = self.state.image, self.view
        if image is not None and view is not None:
            arguments = layers.placement(image, view.start) | {"rgb": False}
            for name, plane in (("background", view.background), ("corrected", view.corrected)):
                data = plane[(None,) * (image.ndim - 2)].copy()  # not a view of a flat field
                ManagedLayer(self.viewer, "derived").show(data, f"{image.name} {name}", **arguments)


def _estimate(
    inputs: RunInput, request: _Request, known: "FrameBackground | None"
) -> Generator[BackgroundView, None, None]:
    """Yield the plane on show as a run corrects it. `known` may be the volume that holds it.

    A volume takes a while, so its plane is first corrected alone. A volume or a plane that is too
    large to load is corrected only around the part on show.
    """
    (key, axes, at, crop), data = request, inputs.data
    recipe, box = inputs.resolver().recipe().changed(axes=axes), crop.box[-2:]
    kind, start = recipe.ground.background, (*at[:-2], *crop.start[-2:])
    if not axes.rstrip("S").endswith("YX"):
        raise InputError("This dock needs Y and X to be the image's last axes.")
    if kind == "rolling" and "T" not in axes:
        raise InputError(
            "A rolling background comes from neighbouring frames. Open a movie to see it here; "
            "the Batch dock takes it from neighbouring files."
        )
    recipe = recipe.changed(background="wavelet") if kind == "none" else recipe
    pixels = prod(size for axis, size in zip(axes, data.shape, strict=False) if axis in "ZYX")
    too_large = layers.is_large(data) and pixels > layers.MOST_LOADED_PIXELS
    modes = ["planes"]
    if "Z" in axes and recipe.stacks == "volume" and not too_large:
        modes = ["volume"] if known or kind == "flat-field" else ["planes", "volume"]
    elif too_large and kind != "flat-field":  # a flat field fits only the whole frame
        data, at = crop.read(data), crop.inside(at)
        box = tuple(slice(0, side.stop - side.start) for side in box)
    # Imported in the worker, so that opening a dock does not wait for SciPy.
    from napari_delad.pipeline.background import frame_background

    for mode in modes:
        frame = known or frame_background(data, recipe.changed(stacks=mode), at)
        depth = [slice(z := at[axes.index("Z")], z + 1)] if len(frame.shape) == 3 else []
        both = frame.estimate((*depth, *box)), frame.corrected((*depth, *box))
        background, corrected = (each.reshape(each.shape[-2:]) for each in both)
        yield BackgroundView(background, corrected, start, frame, key)
