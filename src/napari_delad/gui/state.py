"""Settings as they stand in a form: as typed, and so not always valid.

The settings and chosen layers that one viewer's docks share.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from napari import Viewer
from napari.layers import Image
from psygnal import Signal
from pydantic.fields import FieldInfo

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.files import attach_header, header_of
from napari_delad.gui.layers import data_if_small, is_large
from napari_delad.image import Array, StoredArray, as_array, guess_axes
from napari_delad.pipeline.excerpt import Excerpt
from napari_delad.pipeline.resolve import Resolver
from napari_delad.settings.base import accepts
from napari_delad.settings.effects import GIVEN_PSF, MODEL_SPECIFIC
from napari_delad.settings.psf import BY_CHANNEL, FITTED_SETTING, MODEL_SETTINGS
from napari_delad.settings.recipe import CHOSEN, FIELDS, PRESETS, Origin, Recipe


class FormModel:
    changed = Signal()

    def __init__(self, fields: Mapping[str, FieldInfo]) -> None:
        self.fields = fields
        self.values: dict[str, Any] = {name: field.default for name, field in fields.items()}
        self.origins: dict[str, Origin] = {}

    def set(self, origin: Origin = "typed", /, **values: Any) -> None:
        """A value of None clears the setting."""
        for name, value in values.items():
            self.values[name] = self.fields[name].default if value is None else value
            self.origins[name] = "assumed" if value is None else origin
        self.changed.emit()

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, "assumed")

    def guess(self, name: str) -> str:
        """What will be assumed for a setting that is left empty, if that is known."""
        return ""


PRESET_SETTINGS = {name for preset in PRESETS.values() for name in preset.settings}
WIDTHS = set(FITTED_SETTING.values())
# These describe or were tuned on one image, so each image has its own.
IMAGE_SETTINGS = {"axes", "pixel_um", "strength", "noise", "camera_offset"} | (
    MODEL_SPECIFIC - WIDTHS - {"sweep"}
)
ACCESSORY_WORDS = ("psf", "kernel", "flat", "truth")
PLACEHOLDER = StoredArray([[1]])  # for a layer's pixels, which only a worker may read

Entries = dict[str, tuple[Any, Origin]]


class RunInput(NamedTuple):
    """What a worker needs. Both may be slow to evaluate, since layers can be lazy."""

    data: Any
    resolver: Callable[[], Resolver]

    def recipe(self) -> Recipe:
        return self.resolver().resolved().recipe


class ViewerState(FormModel):
    """It keeps what was typed or fitted. `values` are those, as the resolver completes them."""

    restarted = Signal()
    """Another image or preset was chosen."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__(FIELDS)
        self.viewer = viewer
        self.preset = "standard"
        self.image: Image | None = None
        self.psf_layer: Image | None = None
        self.flat_layer: Image | None = None
        self.found_psf: Array | None = None
        """What a blind run found in this image."""
        self.warnings: tuple[str, ...] = ()
        self.error = ""
        """Why a run could not start with these settings, if it could not."""
        self.docks = 0
        self._shared: Entries = {}
        self._by_image: dict[object, Entries] = {}
        self._excerpt: Excerpt | None = None
        self._excerpt_data: Any = None
        for layer in layers.images(viewer, None):
            self._offer_image(layer)
        active = viewer.layers.selection.active
        if active in layers.images(viewer, None):
            self._offer_image(active)
        viewer.layers.events.inserted.connect(self._inserted)
        viewer.layers.events.removed.connect(self._removed)

    def set(self, origin: Origin = "typed", /, **values: Any) -> None:
        """A value of None clears the setting, so that the file's or the default applies."""
        for name, value in values.items():
            if name in BY_CHANNEL and value is not None and BY_CHANNEL[name] not in values:
                self._own.pop(BY_CHANNEL[name], None)
            self._own.pop(name, None)
            self._shared.pop(name, None)
            if value is not None:
                own = name in IMAGE_SETTINGS or origin in ("read", "fitted")
                (self._own if own else self._shared)[name] = value, origin
        self.refresh()

    def refresh(self) -> None:
        """Resolve the settings again, and tell the docks."""
        entries = self._entries()
        try:
            asked, self.error = _recipe(entries), ""
        except InputError as error:
            valid = {n: entry for n, entry in entries.items() if accepts(FIELDS[n], entry[0])}
            asked, self.error = _usable(valid), str(error)
        self.warnings = ()
        large = self.image is not None and is_large(layers.full_data(self.image))
        resolver = self._resolver(None if large else self._current_excerpt())(asked)
        try:
            self.warnings = resolver.resolved().warnings
        except InputError as error:
            self.error = self.error or str(error)
        typed = {n: entry for n, entry in (self._own | self._shared).items() if entry[1] != "read"}
        self.values = resolver.values | {name: value for name, (value, _) in typed.items()}
        self.values |= {n: None for n, value in self.values.items() if value is PLACEHOLDER}
        self.origins = resolver.origins | {name: origin for name, (_, origin) in typed.items()}
        self.changed.emit()

    def guess(self, name: str) -> str:
        return self._guessed_axes() if name == "axes" else ""

    def choose_image(self, layer: Image | None) -> None:
        """What was typed before any image was open goes to the first."""
        if layer is not None and layer is self.image:
            self.refresh()
            return
        self._drop_blind_choice()
        early = self._by_image.pop(None, {})
        self.image, self.found_psf = layer, None
        self._excerpt = self._excerpt_data = None
        self._own.update(early)
        if layer is not None and layers.PRESET in layer.metadata:
            self.psf_layer = None
            self._apply_preset(layer.metadata[layers.PRESET])
        self.restarted.emit()
        self.refresh()

    def choose_preset(self, name: str) -> None:
        self._apply_preset(name)
        self._own.pop("strength", None)
        self.restarted.emit()
        self.refresh()

    def _apply_preset(self, name: str) -> None:
        self.preset = name
        values = dict.fromkeys(PRESET_SETTINGS) | PRESETS[name].settings
        if name == "unknown":
            self.psf_layer, values = None, values | dict.fromkeys(GIVEN_PSF)
        elif self._psf_supplied():
            del values["psf_model"]  # a measured PSF beats a simulated one
        if "psf_model" in values:
            values = self._unused_by(values["psf_model"]) | values
        with self.changed.blocked():
            self.set(**values)

    def choose_psf(self, model: str = "given", layer: Image | None = None, **values: Any) -> None:
        self.psf_layer = layer
        self.set(psf_model=model, **(dict.fromkeys(GIVEN_PSF) | self._unused_by(model) | values))

    def _unused_by(self, model: Any) -> dict[str, None]:
        """The settings to clear for `model`: the widths that it lacks, and all that was fitted."""
        lacking = {*WIDTHS, "sweep"} - {*MODEL_SETTINGS.get(model, ())}
        fitted = (name for name, (_, origin) in self._own.items() if origin == "fitted")
        return dict.fromkeys((*lacking, *fitted))

    def _psf_supplied(self) -> bool:
        return self.psf_layer is not None or bool({"psf_file", "psf_pixels"} & self._shared.keys())

    def _drop_blind_choice(self) -> None:
        """Let a file's optics apply again, where the choice was to have no PSF."""
        if self._shared.get("psf_model", "?")[0] == "given" and not self._psf_supplied():
            del self._shared["psf_model"]

    def load(self, recipe: Recipe) -> None:
        """Take what `recipe` typed, and what it read or fitted if this is its own image."""
        excerpt = self._current_excerpt()
        if excerpt is None or not excerpt.is_image_of(recipe):
            recipe = recipe.only(*CHOSEN)
        self.psf_layer = self.flat_layer = None
        values, origins = recipe.flat(), recipe.origins
        fits = (n for n, p in reversed(PRESETS.items()) if p.settings.items() <= values.items())
        self.preset = next(fits)
        self._shared.clear()
        self._own.clear()
        with self.changed.blocked():
            for origin in {*origins.values()} - {"assumed"}:
                self.set(origin, **{n: values[n] for n, how in origins.items() if how == origin})
        self.refresh()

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
        volume = self.values["z_step_um"] is not None
        if (psf := self.psf_layer) is not None:
            volume = psf.ndim - (self._psf_axes(psf) is not None) == 3
        return layers.guessed_axes(self.image, volume)

    def chosen(self) -> dict[str, Any]:
        """The settings that were typed, and so hold for other files too."""
        entries = (self._own | self._shared).items()
        return {name: value for name, (value, how) in entries if how in CHOSEN}

    def run_input(self, needs_image: bool = True) -> RunInput:
        """Check the settings as they now stand."""
        if self.image is None and needs_image:
            raise InputError("Open an image first, or try File > Open Sample > DELAD.")
        if self.psf_layer is not None and self.psf_layer is self.image:
            raise InputError("The PSF is the image itself. Choose the image of a single point.")
        image = None if self.image is None else layers.full_data(self.image)
        asked, resolver = (
            self._with_layers(self._entries()),
            self._resolver(self._current_excerpt()),
        )
        return RunInput(image, lambda: resolver(asked()))

    def for_other_files(self) -> Callable[[], Recipe]:
        """Check what was typed. The recipe holds nothing that was read or fitted."""
        entries = self._entries().items()
        return self._with_layers({n: e for n, e in entries if e[1] in CHOSEN})

    @property
    def _own(self) -> Entries:
        return self._by_image.setdefault(None if self.image is None else self.image.unique_id, {})

    def _entries(self) -> Entries:
        """All that was typed or fitted, with stand-ins for the pixels of the chosen layers."""
        entries = self._own | self._shared
        if (psf := self.psf_layer) is not None:
            entries["psf_pixels"] = PLACEHOLDER, "typed"
            if axes := self._psf_axes(psf):
                entries["psf_axes"] = axes, "typed"
        if self.flat_layer is not None and self._shared.get("background", "?")[0] == "flat-field":
            entries["flat_pixels"] = PLACEHOLDER, "typed"
        return entries

    @staticmethod
    def _psf_axes(layer: Image) -> str | None:
        """The axes of a PSF layer that has channels, once those come first."""
        axes = header_of(layer).axes or ""
        return "C" + axes.replace("C", "") if axes in ("CYX", "CZYX", "ZCYX") else None

    def _current_excerpt(self) -> Excerpt | None:
        data = None if self.image is None else layers.full_data(self.image)
        if data is not self._excerpt_data:
            self._excerpt, self._excerpt_data = None, data
            with suppress(InputError):  # a run names the cause
                self._excerpt = None if data is None else Excerpt(data)
        return self._excerpt

    def _resolver(self, excerpt: Excerpt | None) -> Callable[[Recipe], Resolver]:
        """Take all from the layer now, so that a worker need not touch it."""
        if self.image is None:
            return lambda asked: Resolver(asked, None)
        shape, header = layers.full_data(self.image).shape, header_of(self.image)
        extra = dict(self.image.metadata.get(layers.SETTINGS, {}))
        if header.axes is None and guess_axes(shape, 2).endswith("S") != self.image.rgb:
            # From its shape alone, it would be taken for colour or not.
            extra["axes"] = self._guessed_axes()
        return lambda asked: Resolver(asked, shape, header, excerpt, extra, own=True)

    def _with_layers(self, entries: Entries) -> Callable[[], Recipe]:
        """Check `entries` now, and add the pixels of the chosen layers when called."""
        psf, now = self.psf_layer, self.values
        if psf is not None:
            header, axes = header_of(psf), self._psf_axes(psf)
            ndim = psf.ndim - (axes is not None)
            steps = [header.z_step_um, header.pixel_um, header.pixel_um][-ndim:]
            if None not in steps + [now["z_step_um"], now["pixel_um"]][-(ndim - 1) :]:
                entries = entries | {"psf_spacing_um": (tuple(steps), "typed")}
            channels_at = (header.axes or "").find("C") if axes else None
        _recipe(entries)
        flat = self.flat_layer if entries.get("flat_pixels", "?")[0] is PLACEHOLDER else None
        psf_data = None if psf is None else data_if_small(psf, "a PSF")
        flat_data = None if flat is None else data_if_small(flat, "a flat field")

        def complete() -> Recipe:
            # Imported here so that opening a dock does not wait for SciPy.
            from napari_delad.pipeline.given import stored_psf

            arrays: Entries = {}
            if psf_data is not None:
                arrays["psf_pixels"] = stored_psf(psf_data, channels_at), "typed"
            if flat_data is not None:
                arrays["flat_pixels"] = StoredArray(as_array(flat_data, "flat field")), "typed"
            return _recipe(entries | arrays)

        return complete

    def _offer_image(self, layer: Image) -> None:
        """Take a newly opened image as the one to restore, unless it looks like an accessory."""
        small = max(layers.full_data(layer).shape) < 128
        accessory = small or any(word in layer.name.lower() for word in ACCESSORY_WORDS)
        attach_header(self.viewer, layer)
        if self.image is None or not accessory:
            self.choose_image(layer)

    def _inserted(self, event: Any) -> None:
        if event.value in layers.images(self.viewer, None):
            self._offer_image(event.value)
        self.changed.emit()

    def _removed(self, event: Any) -> None:
        if event.value is self.psf_layer:
            self.psf_layer = None
            self._drop_blind_choice()
        if event.value is self.flat_layer:
            self.flat_layer = None
        if event.value is self.image:
            self.choose_image(next(reversed(layers.images(self.viewer, None)), None))
        self._by_image.pop(event.value.unique_id, None)
        self.refresh()


def _recipe(entries: Entries) -> Recipe:
    values = {name: value for name, (value, _) in entries.items()}
    return Recipe.of(values, {name: origin for name, (_, origin) in entries.items()})


def _usable(entries: Entries) -> Recipe:
    """Values that are each in range may still clash, as an NA does with too low an immersion."""
    with suppress(InputError):
        return _recipe(entries)
    return _recipe({n: entry for n, entry in entries.items() if n not in ("na", "axes")})


_STATES: list[ViewerState] = []


def acquire_state(viewer: Viewer) -> ViewerState:
    viewer = getattr(viewer, "__wrapped__", viewer)
    state = next((state for state in _STATES if state.viewer is viewer), None)
    if state is None:
        _STATES.append(state := ViewerState(viewer))
    state.docks += 1
    return state


def release_state(state: ViewerState) -> None:
    state.docks -= 1
    if state.docks == 0:
        _STATES.remove(state)
        state.viewer.layers.events.inserted.disconnect(state._inserted)
        state.viewer.layers.events.removed.disconnect(state._removed)
