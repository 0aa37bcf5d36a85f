"""The settings and the chosen layers that a viewer's docks share. Nothing here needs Qt."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from napari import Viewer
from napari.layers import Image
from psygnal import Signal
from pydantic.fields import FieldInfo

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.channels import CHANNEL, whole
from napari_delad.gui.files import attach_header, header_of
from napari_delad.gui.layers import data_if_small, is_large
from napari_delad.gui.napari_private import unwrapped
from napari_delad.image import Array, StoredArray, as_array, guess_axes
from napari_delad.pipeline.checks import Excerpt
from napari_delad.pipeline.resolve import Resolver
from napari_delad.settings.base import accepts
from napari_delad.settings.batch import ObjectSettings
from napari_delad.settings.effects import GIVEN_PSF, MODEL_SPECIFIC
from napari_delad.settings.psf import BY_CHANNEL, FITTED_SETTING, MODEL_SETTINGS
from napari_delad.settings.recipe import CHOSEN, FIELDS, PRESETS, SELF_CALIBRATED, Origin, Recipe

PRESET_SETTINGS = {name for preset in PRESETS.values() for name in preset.settings}
LIST_OF = BY_CHANNEL | {"strength": "channel_strengths"}
SCALAR_OF = {listed: name for name, listed in LIST_OF.items()}
WIDTHS = set(FITTED_SETTING.values())
# Settings that describe one image or were tuned on it, and so are kept for each image.
IMAGE_SETTINGS = {"axes", "pixel_um", "strength", "noise", "camera_offset"}
IMAGE_SETTINGS |= {"channel_strengths", "skip_channels"}
IMAGE_SETTINGS |= MODEL_SPECIFIC - WIDTHS - {"sweep"}
# Fitted aberrations hold only while these stay as they are.
FITTED_UNDER = MODEL_SPECIFIC | {"pixel_um", "axes", "stacks", "skip_channels"}
AUXILIARY_WORDS = ("psf", "kernel", "flat", "truth")
PLACEHOLDER = StoredArray([[1]])  # stands for a layer's pixels, which only a worker may read

Entries = dict[str, tuple[Any, Origin]]  # the value of each setting, and where it came from
_STATES: list["ViewerState"] = []


class FormModel:
    """The values behind a form, as they were typed, and so not always valid."""

    changed = Signal()

    def __init__(self, fields: Mapping[str, FieldInfo]) -> None:
        self.fields = fields
        self.values: dict[str, Any] = {name: field.default for name, field in fields.items()}
        self.origins: dict[str, Origin] = {}

    def set(self, origin: Origin = "typed", /, **values: Any) -> None:
        """Change settings. A value of None puts the default back."""
        for name, value in values.items():
            self.values[name] = self.fields[name].default if value is None else value
            self.origins[name] = "assumed" if value is None else origin
        self.changed.emit()

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, "assumed")

    def guess(self, name: str) -> str:
        """Return what will be assumed for a setting that is left empty, if that is known."""
        return ""


class RunInput(NamedTuple):
    """An image and its settings. Only a worker uses them, since both may read lazy layers."""

    data: Any
    resolver: Callable[[], Resolver]

    def recipe(self) -> Recipe:
        return self.resolver().resolved().recipe


class ViewerState(FormModel):
    """The image, PSF, flat field and settings that are chosen in one viewer.

    Only typed and fitted settings are stored. `values` holds those, completed from the image's
    file and the defaults by the resolver that a run uses.
    """

    restarted = Signal()
    """Emitted when another image or preset is chosen."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__(FIELDS)
        self.viewer = viewer
        self.objects = FormModel(ObjectSettings.model_fields)
        """What counts as an object, in the Objects and Batch docks."""
        self.preset = "standard"
        self.image: Image | None = None
        self.psf_layer: Image | None = None
        self.flat_layer: Image | None = None
        self.found_psf: Array | None = None
        """The PSF that a blind run estimated from this image."""
        self.last_method: str | None = None
        """The method with which this image was last restored."""
        self.warnings: tuple[str, ...] = ()
        self.error = ""
        """Why a run could not start with these settings, if it could not."""
        self._users = 0
        self._shared: Entries = {}
        self._by_image: dict[object, Entries] = {}
        self._excerpt: Excerpt | None = None
        self._excerpt_data: Any = None
        for layer in filter(None, [*layers.images(viewer, None), layers.selected(viewer, None)]):
            self._on_image_opened(layer)
        viewer.layers.events.inserted.connect(self._on_inserted)
        viewer.layers.events.removed.connect(self._on_removed)
        viewer.layers.selection.events.active.connect(self._on_selected)

    @classmethod
    def acquire(cls, viewer: Viewer) -> "ViewerState":
        """Return the viewer's one state, which lives until each caller has called `release`."""
        viewer = unwrapped(viewer)
        state = next((state for state in _STATES if state.viewer is viewer), None)
        if state is None:
            _STATES.append(state := cls(viewer))
        state._users += 1
        return state

    def release(self) -> None:
        self._users -= 1
        if self._users == 0:
            _STATES.remove(self)
            self.viewer.layers.events.inserted.disconnect(self._on_inserted)
            self.viewer.layers.events.removed.disconnect(self._on_removed)
            self.viewer.layers.selection.events.active.disconnect(self._on_selected)

    def set(self, origin: Origin = "typed", /, **values: Any) -> None:
        """Change settings. None clears one, so that the file's value or the default applies."""
        if origin == "typed" and values.keys() & FITTED_UNDER:
            values = dict.fromkeys(self.self_calibrated) | values
        for name, value in values.items():
            if name in LIST_OF and value is not None and LIST_OF[name] not in values:
                self._per_image.pop(LIST_OF[name], None)
            self._per_image.pop(name, None)
            self._shared.pop(name, None)
            if value is not None:
                per_image = name in IMAGE_SETTINGS or origin in ("read", "fitted")
                (self._per_image if per_image else self._shared)[name] = value, origin
        self.refresh()

    def refresh(self) -> None:
        """Resolve the settings again, and emit `changed`."""
        entries = self._entries()
        try:
            recipe, self.error = _recipe(entries), ""
        except InputError as error:
            valid = {n: entry for n, entry in entries.items() if accepts(FIELDS[n], entry[0])}
            recipe, self.error = _recipe_without_clashes(valid), str(error)
        self.warnings = ()
        large = self.image is not None and is_large(layers.full_data(self.image))
        resolver = self._resolver_maker(None if large else self._current_excerpt())(recipe)
        try:
            self.warnings = resolver.resolved().warnings
        except InputError as error:
            self.error = self.error or str(error)
        # A form must go on showing what was typed, even where the resolver could not use it.
        typed = {name: entry for name, entry in self._stored.items() if entry[1] != "read"}
        self.values = resolver.values | {name: value for name, (value, _) in typed.items()}
        self.values |= {n: None for n, value in self.values.items() if value is PLACEHOLDER}
        self.origins = resolver.origins | {name: origin for name, (_, origin) in typed.items()}
        self.changed.emit()

    def origin(self, name: str) -> Origin:
        return "fitted" if name == "aberrations" and self.self_calibrated else super().origin(name)

    def guess(self, name: str) -> str:
        return self._guessed_axes() if name == "axes" else ""

    def choose_image(self, layer: Image | None) -> None:
        """Switch to an image. The first one gets what was typed before any was open."""
        if layer is not None and layer is self.image:
            self.refresh()
            return
        self._forget_blind_choice()
        early = self._by_image.pop(None, {})
        self.image, self.found_psf, self.last_method = layer, None, None
        self._excerpt = self._excerpt_data = None
        self._per_image.update(early)
        if layer is not None and layers.PRESET in layer.metadata:
            self.psf_layer = None
            self._apply_preset(layer.metadata[layers.PRESET])
        self.restarted.emit()
        self.refresh()

    def choose_preset(self, name: str) -> None:
        self._apply_preset(name)
        for name in ("strength", "channel_strengths"):
            self._per_image.pop(name, None)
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
            values = self._cleared_for(values["psf_model"]) | values
        with self.changed.blocked():
            self.set(**values)

    def choose_psf(self, model: str = "given", layer: Image | None = None, **values: Any) -> None:
        self.psf_layer = layer
        self.set(psf_model=model, **(dict.fromkeys(GIVEN_PSF) | self._cleared_for(model) | values))

    def _cleared_for(self, model: Any) -> dict[str, None]:
        """Return the settings to clear for a PSF model: widths it lacks, and all fitted values."""
        lacking = {*WIDTHS, "sweep"} - {*MODEL_SETTINGS.get(model, ())}
        fitted = (name for name, (_, origin) in self._per_image.items() if origin == "fitted")
        return dict.fromkeys((*lacking, *fitted))

    def _typed(self, name: str) -> Any:
        return self._shared[name][0] if name in self._shared else None

    def _psf_supplied(self) -> bool:
        return self.psf_layer is not None or bool({"psf_file", "psf_pixels"} & self._shared.keys())

    def _forget_blind_choice(self) -> None:
        """Undo "Estimate from the image", so that the optics in a file apply again."""
        if self._typed("psf_model") == "given" and not self._psf_supplied():
            del self._shared["psf_model"]

    def load(self, recipe: Recipe) -> None:
        """Take a recipe's typed settings, and its others too if it was made from this image."""
        excerpt = self._current_excerpt()
        if excerpt is None or not excerpt.is_image_of(recipe):
            recipe = recipe.only(*CHOSEN)
        self.psf_layer = self.flat_layer = None
        values, origins = recipe.flat(), recipe.origins
        fits = (n for n, p in reversed(PRESETS.items()) if p.settings.items() <= values.items())
        self.preset = next(fits)
        self._shared.clear()
        self._per_image.clear()
        with self.changed.blocked():
            for origin in {*origins.values()} - {"assumed"}:
                self.set(origin, **{n: values[n] for n, how in origins.items() if how == origin})
        self.refresh()

    @property
    def self_calibrated(self) -> list[str]:
        """The names of the settings that a run has fitted to this stack."""
        fitted = (name for name, (_, origin) in self._per_image.items() if origin == "fitted")
        return [name for name in fitted if name in SELF_CALIBRATED]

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

    def is_typed(self, name: str) -> bool:
        """Whether the user has changed a setting. Forms show it then, so that it can be cleared."""
        return name in self.chosen() and self.values[name] != FIELDS[name].default

    def chosen(self) -> dict[str, Any]:
        """Return the settings that were typed, and so hold for other files too."""
        return {name: value for name, (value, origin) in self._stored.items() if origin in CHOSEN}

    def choices(self) -> dict[str, Any]:
        """Return what the user has chosen for this run, with the preset and layers by name."""
        named = {"preset": PRESETS[self.preset].title}
        named |= {"PSF": self.psf_layer.name} if self.psf_layer is not None else {}
        usual = {name: field.default for name, field in FIELDS.items()}
        usual |= PRESETS[self.preset].settings
        return named | {n: value for n, value in self.chosen().items() if value != usual[n]}

    def run_input(self, needs_image: bool = True) -> RunInput:
        """Check the current settings, and capture them for a worker."""
        if self.image is None and needs_image:
            raise InputError("Open an image first, or try File > Open Sample > DELAD.")
        if self.psf_layer is not None and self.psf_layer is self.image:
            raise InputError("The PSF is the image itself. Choose the image of a single point.")
        image = None if self.image is None else layers.full_data(self.image)
        make_recipe = self._recipe_maker(self._entries())
        resolver = self._resolver_maker(self._current_excerpt())
        return RunInput(image, lambda: resolver(make_recipe()))

    def batch_recipe(self) -> Callable[[], Recipe]:
        """Check the typed settings, and return a function that makes a recipe of those alone."""
        entries = self._entries().items()
        return self._recipe_maker({n: e for n, e in entries if e[1] in CHOSEN})

    @property
    def _per_image(self) -> Entries:
        return self._by_image.setdefault(None if self.image is None else self.image.unique_id, {})

    @property
    def _stored(self) -> Entries:
        return self._per_image | self._shared

    def _entries(self) -> Entries:
        """Return the typed and fitted settings, with placeholders for layers' pixels."""
        entries = self._stored
        if (psf := self.psf_layer) is not None:
            entries["psf_pixels"] = PLACEHOLDER, "typed"
            if axes := self._psf_axes(psf):
                entries["psf_axes"] = axes, "typed"
        if self.flat_layer is not None and self._typed("background") == "flat-field":
            entries["flat_pixels"] = PLACEHOLDER, "typed"
        return entries

    @staticmethod
    def _psf_axes(layer: Image) -> str | None:
        """Return the axes of a PSF layer with its channels first, or None if it has none."""
        axes = header_of(layer).axes or ""
        return "C" + axes.replace("C", "") if axes in ("CYX", "CZYX", "ZCYX") else None

    def _current_excerpt(self) -> Excerpt | None:
        data = None if self.image is None else layers.full_data(self.image)
        if data is not self._excerpt_data:
            self._excerpt, self._excerpt_data = None, data
            with suppress(InputError):  # a run names the cause
                self._excerpt = None if data is None else Excerpt(data)
        return self._excerpt

    def _resolver_maker(self, excerpt: Excerpt | None) -> Callable[[Recipe], Resolver]:
        """Return a maker of resolvers. The layer is read now, since a worker must not touch it."""
        if self.image is None:
            return lambda recipe: Resolver(recipe, None)
        shape, header = layers.full_data(self.image).shape, header_of(self.image)
        extra = dict(self.image.metadata.get(layers.SETTINGS, {}))
        if header.axes is None and guess_axes(shape, 2).endswith("S") != self.image.rgb:
            # The shape alone would mislead the resolver as to whether this is colour.
            extra["axes"] = self._guessed_axes()
        return lambda recipe: Resolver(recipe, shape, header, excerpt, extra, own=True)

    def _recipe_maker(self, entries: Entries) -> Callable[[], Recipe]:
        """Check `entries`, and return a function that adds the layers' pixels to their recipe."""
        psf, now = self.psf_layer, self.values
        if psf is not None:
            header, axes = header_of(psf), self._psf_axes(psf)
            ndim = psf.ndim - (axes is not None)
            steps = [header.z_step_um, header.pixel_um, header.pixel_um][-ndim:]
            if None not in steps + [now["z_step_um"], now["pixel_um"]][-(ndim - 1) :]:
                entries = entries | {"psf_spacing_um": (tuple(steps), "typed")}
            channels_at = (header.axes or "").find("C") if axes else None
        _recipe(entries)
        flat = self.flat_layer if entries.get("flat_pixels", [None])[0] is PLACEHOLDER else None
        psf_data = None if psf is None else data_if_small(psf, "a PSF")
        flat_data = None if flat is None else data_if_small(flat, "a flat field")

        def complete() -> Recipe:
            # Imported here so that opening a dock does not wait for SciPy.
            from napari_delad.pipeline.psfs import stored_psf

            arrays: Entries = {}
            if psf_data is not None:
                arrays["psf_pixels"] = stored_psf(psf_data, channels_at), "typed"
            if flat_data is not None:
                arrays["flat_pixels"] = StoredArray(as_array(flat_data, "flat field")), "typed"
            return _recipe(entries | arrays)

        return complete

    def _on_image_opened(self, layer: Image) -> None:
        """Choose a newly opened image, unless it looks like a PSF, a flat field or a truth."""
        small = max(layers.full_data(layer).shape) < 128
        auxiliary = small or any(word in layer.name.lower() for word in AUXILIARY_WORDS)
        attach_header(self.viewer, layer)
        if self.image is None or not auxiliary:
            self.choose_image(layer)

    def _on_inserted(self, event: Any) -> None:
        if (image := whole(event.value)) in layers.images(self.viewer, None):
            self._on_image_opened(image)
        self.changed.emit()

    def _on_selected(self, event: Any) -> None:
        if event.value is not None and CHANNEL in event.value.metadata:
            self.changed.emit()  # some docks show the selected channel

    def _on_removed(self, event: Any) -> None:
        image, others = whole(event.value), layers.images(self.viewer, None)
        if not layers.is_open(self.viewer, image):  # or another of its channels is left
            if image is self.psf_layer:
                self.psf_layer = None
                self._forget_blind_choice()
            if image is self.flat_layer:
                self.flat_layer = None
            if image is self.image:
                self.choose_image(next(reversed(others), None))
            self._by_image.pop(image.unique_id, None)
        self.refresh()


def _recipe(entries: Entries) -> Recipe:
    values = {name: value for name, (value, _) in entries.items()}
    return Recipe.of(values, {name: origin for name, (_, origin) in entries.items()})


def _recipe_without_clashes(entries: Entries) -> Recipe:
    """Make a recipe of valid values, less any that clash, as an NA can with the immersion."""
    with suppress(InputError):
        return _recipe(entries)
    return _recipe({n: entry for n, entry in entries.items() if n not in ("na", "axes")})
