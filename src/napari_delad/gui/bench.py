"""The settings and chosen layers that one viewer's docks share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from napari import Viewer
from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.parts import small_data
from napari_delad.gui.sheet import Origin, Sheet
from napari_delad.image import StoredArray, as_array, guess_axes
from napari_delad.pipeline.metadata import assumed_settings, optical_model, read_settings
from napari_delad.settings.presets import PRESETS
from napari_delad.settings.recipe import FIELDS, Recipe

PRESET_SETTINGS = {name for preset in PRESETS.values() for name in preset.settings}
NOT_A_SPECIMEN = ("psf", "kernel", "flat", "truth")


class Order(NamedTuple):
    """What a worker needs. Both may be slow to evaluate, since layers can be lazy."""

    data: Any
    recipe: Callable[[], Recipe]


class Bench(Sheet):
    def __init__(self, viewer: Viewer) -> None:
        super().__init__(FIELDS)
        self.viewer = viewer
        self.preset = "standard"
        self.image: Image | None = None
        self.psf_layer: Image | None = None
        self.flat_layer: Image | None = None
        self.docks = 0
        for layer in layers.images(viewer, None):
            self._consider(layer)
        active = viewer.layers.selection.active
        if active in layers.images(viewer, None):
            self._consider(active)
        viewer.layers.events.inserted.connect(self._inserted)
        viewer.layers.events.removed.connect(self._removed)

    def set(self, origin: Origin = "typed", /, **values: Any) -> None:
        if origin == "typed" and "wavelength_nm" in values:
            values = {"channel_wavelengths_nm": None} | values
        super().set(origin, **values)

    def guess(self, name: str) -> str:
        return self._guessed_axes() if name == "axes" else ""

    def choose_image(self, layer: Image | None) -> None:
        """Forget what was read from or fitted to the last image, and read this one."""
        for name, origin in list(self.origins.items()):
            if origin != "typed" or name == "axes":
                self.values[name] = FIELDS[name].default
                del self.origins[name]
        self.image = layer
        if layer is not None:
            if layers.PRESET in layer.metadata:
                self.psf_layer = None
                self.choose_preset(layer.metadata[layers.PRESET])
            header = layers.header_of(layer)
            stated = read_settings(header) | layer.metadata.get(layers.SETTINGS, {})
            if not self.has_psf and self.values["method"] != "hs" and optical_model(header):
                stated["psf_model"] = optical_model(header)
            guesses = assumed_settings(header)
            offers: dict[Origin, dict[str, Any]] = {"assumed": guesses, "read": stated}
            for origin, values in offers.items():
                self.values |= values
                self.origins |= dict.fromkeys(values, origin)
        self.changed.emit()

    def choose_preset(self, name: str) -> None:
        self.preset = name
        values = {setting: FIELDS[setting].default for setting in PRESET_SETTINGS}
        values |= PRESETS[name].settings
        if name == "unknown":
            self.psf_layer, values = None, values | {"psf_file": None, "psf_pixels": None}
        elif name == "standard" or (self.has_psf and self.values["psf_model"] == "given"):
            del values["psf_model"]  # a measured PSF beats a simulated one
        self.set(**values)

    def choose_psf(self, model: str = "given", layer: Image | None = None, **values: Any) -> None:
        self.psf_layer = layer
        cleared = dict.fromkeys(("psf_file", "psf_pixels", "psf_spacing_um"))
        self.set(psf_model=model, **(cleared | values))

    def load(self, recipe: Recipe) -> None:
        """Take every setting from `recipe`, but keep what it leaves open and the image states."""
        self.psf_layer = self.flat_layer = None
        values = recipe.flat()
        for name in ("axes", "pixel_um", "z_step_um"):
            if values[name] is None and self.origin(name) == "read":
                del values[name]
        fits = (n for n, p in reversed(PRESETS.items()) if p.settings.items() <= values.items())
        self.preset = next(fits)
        self.set(**values)

    @property
    def has_psf(self) -> bool:
        sources = (self.psf_layer, self.values["psf_file"], self.values["psf_pixels"])
        return self.values["psf_model"] != "given" or any(s is not None for s in sources)

    @property
    def axes(self) -> str:
        """The image's axes, as typed, read or guessed."""
        return str(self.values["axes"] or self._guessed_axes()).strip().upper()

    def _guessed_axes(self) -> str:
        if self.image is None:
            return ""
        psf = self.psf_layer
        volume = psf.ndim == 3 if psf is not None else self.values["z_step_um"] is not None
        return layers.guessed_axes(self.image, volume)

    def chosen(self) -> dict[str, Any]:
        """The settings that were typed or fitted, and so hold for other files too."""
        kept = (name for name, origin in self.origins.items() if origin in ("typed", "fitted"))
        return {name: self.values[name] for name in kept if self.values[name] is not None}

    def order(self, needs_image: bool = True) -> Order:
        """Check the settings as they now stand."""
        if self.image is None and needs_image:
            raise InputError("Open an image first, or try File > Open Sample > DELAD.")
        if self.psf_layer is not None and self.psf_layer is self.image:
            raise InputError("The PSF is the image itself. Choose the image of a single point.")
        values = dict(self.values)
        image = None if self.image is None else layers.full_data(self.image)
        if image is not None and guess_axes(image.shape, 2).endswith("S") != ("S" in self.axes):
            values["axes"] = self.axes  # from its shape alone, it would be taken for colour or not
        return Order(image, self.recipe_with(values))

    def recipe_with(self, values: dict[str, Any]) -> Callable[[], Recipe]:
        """Check `values` now, and add the pixels of the chosen layers when called."""
        psf, flat, now = self.psf_layer, self.flat_layer, self.values
        if psf is not None:
            steps = layers.spacing_um(psf)
            voxel = [now["z_step_um"], now["pixel_um"], now["pixel_um"]][-psf.ndim :]
            if None not in steps + voxel:
                values = values | {"psf_spacing_um": tuple(steps)}
        recipe = Recipe().changed(**values)
        if recipe.ground.background != "flat-field":
            flat = None
        psf_data = None if psf is None else small_data(psf, "a PSF")
        flat_data = None if flat is None else small_data(flat, "a flat field")

        def complete() -> Recipe:
            # Imported here so that opening a dock does not wait for SciPy.
            from napari_delad.psf.clean import as_psf

            arrays = {}
            if psf_data is not None:
                arrays["psf_pixels"] = StoredArray(as_psf(psf_data))
            if flat_data is not None:
                arrays["flat_pixels"] = StoredArray(as_array(flat_data, "flat field"))
            return recipe.changed(**arrays)

        return complete

    def _consider(self, layer: Image) -> None:
        """Take a newly opened image as the one to restore, unless it looks like an accessory."""
        small = max(layers.full_data(layer).shape) < 128
        accessory = small or any(word in layer.name.lower() for word in NOT_A_SPECIMEN)
        if self.image is None or not accessory:
            self.choose_image(layer)

    def _inserted(self, event: Any) -> None:
        if event.value in layers.images(self.viewer, None):
            self._consider(event.value)
        self.changed.emit()

    def _removed(self, event: Any) -> None:
        if event.value is self.psf_layer:
            self.psf_layer = None
        if event.value is self.flat_layer:
            self.flat_layer = None
        if event.value is self.image:
            self.choose_image(next(reversed(layers.images(self.viewer, None)), None))
        self.changed.emit()


_BENCHES: list[Bench] = []


def join_bench(viewer: Viewer) -> Bench:
    viewer = getattr(viewer, "__wrapped__", viewer)
    bench = next((bench for bench in _BENCHES if bench.viewer is viewer), None)
    if bench is None:
        _BENCHES.append(bench := Bench(viewer))
    bench.docks += 1
    return bench


def leave_bench(bench: Bench) -> None:
    bench.docks -= 1
    if bench.docks == 0:
        _BENCHES.remove(bench)
        bench.viewer.layers.events.inserted.disconnect(bench._inserted)
        bench.viewer.layers.events.removed.disconnect(bench._removed)
