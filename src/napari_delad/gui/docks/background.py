"""The Background dock: see the estimate, and the image without it, as the settings change."""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from napari import Viewer
from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.dock import Dock
from napari_delad.gui.forms import Form
from napari_delad.gui.layers import Crop, ManagedLayer, around, context_sizes, visible_crop
from napari_delad.gui.plots import ImagePlot
from napari_delad.gui.state import RunInput
from napari_delad.gui.widgets import Dropdown, as_widget, button, row, timer
from napari_delad.image import Array, Box, as_array, filled, whole_box
from napari_delad.pipeline.stack import luma
from napari_delad.settings.psf import MODEL_SETTINGS
from napari_delad.settings.recipe import Recipe

if TYPE_CHECKING:
    from napari_delad.background.correct import Correction

HALO_SETTINGS = ("sparsity", "psf_model", *MODEL_SETTINGS["edof"])
THUMBNAIL_SIDE, DEBOUNCE_MS = 256, 200
SETTINGS = ("background", "objects", "wavelet_levels", "wavelet_rounds", "rolling_frames")


class BackgroundView(NamedTuple):
    background: Array
    corrected: Callable[[Box], Array]
    """Of a crop, since most splits are only ever seen as thumbnails."""
    dark: bool
    start: tuple[int, ...]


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
        self._requested: tuple[Any, ...] = ()
        self.runner = self.new_runner(self._draw)
        self.add_button = button("Add as layers", "Add both of these to the viewer.", self._add)
        self.on_change(form.refresh, self.flat.reset_choices, self._request)
        self.listen(self.viewer.dims.events.point, self._request)
        self._debounce = timer(self._request)  # of a large image, only the part on show is used
        for event in (self.viewer.scene.camera.events.center, self.viewer.scene.camera.events.zoom):
            self.listen(event, self._moved)
        self.on_close(self.runner.close, self._debounce.stop)
        self.lay_out(
            self.image_menu().with_label(),
            form.widget,
            self._flat_row,
            row(as_widget(self.background), as_widget(self.corrected)),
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
        self._flat_row.visible = state.values["background"] == "flat-field"
        try:
            given = state.run_input()
            assert image is not None
            crop, at = self._planes(image)
        except InputError as error:
            self.runner.cancel()
            self._requested, self.view, self.add_button.enabled = (), None, False
            self.message.error(str(error))
            return
        names = (*SETTINGS, "flat_file", "flat_pixels", "stacks", *HALO_SETTINGS)
        axes = state.axes
        asked = (*(state.values[name] for name in names), state.flat_layer, image, axes, crop, at)
        if asked != self._requested:
            self._requested, self.add_button.enabled = asked, False
            self.runner.request(lambda: _split(given, axes, crop, at))

    def _planes(self, image: Image) -> tuple[Crop, tuple[int, ...]]:
        """The plane on show with any neighbours in time that it needs, and its place among them."""
        axes, count = self.state.axes, context_sizes(self.state.values)["T"]
        shown = layers.position(self.viewer, image)
        box = [*(slice(n, n + 1) for n in shown[:-2])]
        if 0 <= (time := axes.rfind("T")) < len(box):
            box[time] = around(shown[time], count, layers.full_data(image).shape[time])
        crop = Crop((*box, *visible_crop(self.viewer, image, axes, {"T": count}).box[-2:]))
        return crop, crop.inside(shown)[:-2]

    def _draw(self, split: BackgroundView) -> None:
        self.view, self.add_button.enabled = split, True
        stride = 1 + max(split.background.shape) // THUMBNAIL_SIDE
        thin = (slice(None, None, stride),) * 2
        ground = split.background[thin]
        for picture, small in ((self.background, ground), (self.corrected, split.corrected(thin))):
            picture.draw(small, (small.min(), max(small.max(), small.min() + 1e-6)))
        text = f"The background runs from {ground.min():.4g} to {ground.max():.4g}, under "
        text += "dark objects." if split.dark else "bright objects."
        if self.state.values["background"] == "none":
            text += " Run leaves it in until you choose a correction above."
        self.message.info(text)

    def _add(self) -> None:
        image, split = self.state.image, self.view
        if image is not None and split is not None:
            arguments = layers.placement(image, split.start) | {"rgb": False}
            for name, plane in (
                ("background", split.background),
                ("corrected", split.corrected(())),
            ):
                data = plane[(None,) * (image.ndim - 2)]
                ManagedLayer(self.viewer, "derived").show(data, f"{image.name} {name}", **arguments)


def _split(
    given: RunInput, axes: str, crop: Crop, at: tuple[int, ...]
) -> Generator[BackgroundView, None, None]:
    # Imported in the worker, so that opening a dock does not wait for SciPy.
    from napari_delad.background.correct import (
        background_correction,
        flat_field_correction,
        flicker_gain,
        illumination_level,
        median_level,
        rolling_background,
    )
    from napari_delad.background.wavelet import objects_are_dark, wavelet_background
    from napari_delad.pipeline.flat import read_flat

    recipe, pixels = given.resolver().recipe(), as_array(crop.read(given.data))
    greys = luma(pixels) if pixels.ndim > len(crop.box) else pixels
    plane = filled(greys[at]).astype(np.float32, copy=False)
    start = crop.frame_start((*at, 0, 0), "T" * len(at) + "YX", False)
    dark = objects_are_dark(plane) if recipe.objects == "auto" else recipe.objects == "dark"
    if (flat := read_flat(recipe.ground)) is not None:
        depth = [axes.find("Z")] if "Z" in axes[: len(at)] and recipe.stacks == "volume" else []
        frame = tuple(given.data.shape[axis] for axis in (*depth, len(at), len(at) + 1))
        whole = flat_field_correction(flat, frame)
        planes = (slice(start[axis], start[axis] + 1) for axis in depth)
        ground = whole.background((*planes, *crop.box[-2:])).reshape(plane.shape)
        correction = replace(whole, ground=ground.__getitem__)
    elif dark and (swept := _under_a_sweep(greys, at, recipe)) is not None:
        ground = swept.background(whole_box(plane.shape))
        correction = replace(swept, ground=ground.__getitem__)
    else:
        if recipe.ground.background == "rolling":
            level, own = median_level(plane), illumination_level(plane, dark)
            others = (greys[index] for index in np.ndindex(greys.shape[:-2]) if index != at)
            lit = [(each, gain) for each in others if (gain := flicker_gain(each, own, dark))]
            if len(lit) < 2:
                raise InputError(
                    "A rolling background comes from neighbouring frames. Open a movie to see it "
                    "here; the Batch dock takes it from neighbouring files."
                )
            frames, gains = zip(*lit, strict=True)
            ground = rolling_background(frames, gains, dark)
        else:
            ground = wavelet_background(plane, "dark" if dark else "bright", recipe.ground)
            level = median_level(ground)
        correction = background_correction(ground.__getitem__, level, dark, plane.min())
    yield BackgroundView(ground, lambda box: correction.applied(plane[box], box), dark, start)


def _under_a_sweep(greys: Array, at: tuple[int, ...], recipe: Recipe) -> "Correction | None":
    """The ground under EDOF shadows depends on the PSF, so it comes from a run's own frame."""
    if not recipe.empty_ground or recipe.psf.psf_model != "edof":
        return None
    from napari_delad.pipeline.fitting import missing_width
    from napari_delad.pipeline.known import known_psf
    from napari_delad.pipeline.scene import Scene

    recipe = recipe.changed(axes="TYX", objects="dark", channel_modes=None)
    with suppress(InputError):  # no blur or too few frames, which the plain estimate deals with
        scene = Scene(greys.reshape(-1, *greys.shape[-2:]), recipe)
        (channel,) = scene.channels
        channel.expect(known_psf(scene, recipe.changed(**missing_width(scene, recipe))))
        index = channel.frames[list(np.ndindex(greys.shape[:-2])).index(at)]
        return channel.frame(index).correction
    return None
