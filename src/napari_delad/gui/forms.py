"""Forms made from the settings models, and kept in step with the bench."""

from collections.abc import Callable, Iterable
from math import log
from typing import Any, Literal, get_args, get_origin

from magicgui.widgets import Container, Label, LineEdit, Slider, Widget

from napari_delad.gui.bench import Bench
from napari_delad.gui.controls import Menu, column, labelled
from napari_delad.settings.recipe import FIELDS

SLIDER_STEPS = 200
# The ranges worth dragging through; any valid value can be typed.
SLIDER_RANGES = {
    "strength": (0.1, 10),
    "radius_px": (2, 200),
    "sigma_px": (0.3, 30),
    "na": (0.1, 1.5),
    "wavelength_nm": (350, 900),
    "sweep_um": (1, 200_000),
    "pinhole_airy": (0.2, 5),
    "wavelet_levels": (3, 10),
}
SHOWS_ORIGIN: tuple[str, ...] = (
    "pixel_um",
    "z_step_um",
    "na",
    "wavelength_nm",
    "n_immersion",
    "axes",
)
SHOWS_ORIGIN += ("channel_wavelengths_nm", "radius_px", "sigma_px")
REQUIRED = ("pixel_um", "na", "sweep_um")


class Form:
    """The controls of the named settings, of which `shown` picks those that now apply."""

    def __init__(
        self, bench: Bench, names: Iterable[str], shown: Callable[[str], bool] = lambda _: True
    ) -> None:
        self._bench, self._names, self._shown = bench, list(dict.fromkeys(names)), shown
        self._controls: dict[str, tuple[Widget, Callable[[], None]]] = {}
        self.widget: Container[Any] = column()
        self.refresh()

    def refresh(self) -> None:
        for name in self._names:
            # Made on first use: most are never seen, and making them is most of a dock's start-up.
            if self._shown(name) and name not in self._controls:
                self._controls[name] = _control(self._bench, name)
                place = sum(
                    other in self._controls for other in self._names[: self._names.index(name)]
                )
                self.widget.insert(place, self._controls[name][0])
            if name in self._controls:
                control, refresh = self._controls[name]
                control.visible = self._shown(name)
                refresh()


def _control(bench: Bench, name: str) -> tuple[Widget, Callable[[], None]]:
    field = FIELDS[name]
    if get_origin(field.annotation) is not Literal:
        entry = _Entry(bench, name)
        return entry.widget, entry.refresh
    menu = Menu(
        str(field.title),
        str(field.description),
        lambda: [(option, option) for option in get_args(field.annotation)],
        lambda: bench.values[name],
        lambda option: bench.set(**{name: option}),
    )
    menu.native.setObjectName(name)
    return menu.with_label(), menu.reset_choices


class _Entry:
    """A text box, which unlike a spin box keeps every digit and can be left empty."""

    def __init__(self, bench: Bench, name: str) -> None:
        self._bench, self._name, field = bench, name, FIELDS[name]
        self._text = LineEdit(value=_as_text(field.default), tooltip=field.description)
        self._text.native.setObjectName(name)
        self._text.native.setMinimumWidth(48)
        self._text.changed.connect(self._typed)
        parts: list[Widget] = [self._text]
        self._slider: Slider | None = None
        if name in SLIDER_RANGES:
            self._slider = Slider(max=SLIDER_STEPS, readout=False, tooltip=field.description)
            self._slider.changed.connect(self._dragged)
            self._text.max_width = 54
            parts.insert(0, self._slider)
        self._origin = Label(tooltip="Whether this value was read, typed, fitted or assumed.")
        if name in SHOWS_ORIGIN:
            self._origin.native.setStyleSheet("font-size: 8pt;")
            parts.append(self._origin)
        self.widget = labelled(str(field.title), *parts)
        self.widget.name = name

    def refresh(self) -> None:
        name, value = self._name, self._bench.values[self._name]
        if self._parsed(self._text.value) != value:
            with self._text.changed.blocked():
                self._text.value = _as_text(value)
            self._text.native.setCursorPosition(0)
        blank = "needed" if name in REQUIRED else _as_text(FIELDS[name].default) or "auto"
        self._text.native.setPlaceholderText(
            self._bench.guessed_axes() if name == "axes" else blank
        )
        guessed = name == "axes" and self._bench.image is not None
        self._origin.value = self._bench.origin(name) if value is not None else "assumed" * guessed
        if self._slider is not None and isinstance(value, int | float) and 0 < value < 1e30:
            low, high = SLIDER_RANGES[name]
            if self._at(self._slider.value) != value:
                step = round(SLIDER_STEPS * log(value / low) / log(high / low))
                with self._slider.changed.blocked():
                    self._slider.value = min(max(step, 0), SLIDER_STEPS)

    def _at(self, step: int) -> float:
        low, high = SLIDER_RANGES[self._name]
        value = low * (high / low) ** (step / SLIDER_STEPS)
        return round(value) if FIELDS[self._name].annotation is int else float(f"{value:.3g}")

    def _dragged(self, step: int) -> None:
        if self._at(step) != self._bench.values[self._name]:
            self._bench.set(**{self._name: self._at(step)})

    def _typed(self, text: str) -> None:
        self._bench.set(**{self._name: self._parsed(text)})

    def _parsed(self, text: str) -> Any:
        """A number if it reads as one; otherwise the text, for the model to accept or explain."""
        if not text.strip():
            return FIELDS[self._name].default
        try:
            if self._name == "channel_wavelengths_nm":
                return tuple(map(float, text.replace(",", " ").split()))
            return text if self._name in ("axes", "psf_file", "flat_file") else float(text)
        except ValueError:
            return text


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_as_text, value))
    return (
        ""
        if value is None
        else repr(value).removesuffix(".0")
        if isinstance(value, float)
        else str(value)
    )
