"""What was read from a file, as text."""

from collections.abc import Iterator
from pathlib import Path

from napari_delad.image import AXIS_ROLES, StoredArray
from napari_delad.io.header import Header
from napari_delad.io.images import open_images, series_names
from napari_delad.io.lazy import LazyPixels
from napari_delad.io.recipes import chosen_settings
from napari_delad.settings.recipe import Recipe

UNSTATED = "not stated"


def describe_file(path: str | Path) -> str:
    """A paragraph for each series. No pixels are read."""
    images, paragraphs = open_images(path), []
    for number, (name, image) in enumerate(zip(series_names(path), images, strict=True)):
        title = str(path)
        if len(images) > 1:
            title += f", series {number}" + ("" if name == f"series {number}" else f": {name}")
        lines = [title, *(f"  {label:<16} {value}" for label, value in _facts(*image))]
        # A name in a file may hold anything, such as a line break or a terminal's escape.
        paragraphs.append("\n".join(map(_printable, lines)))
    return "\n\n".join(paragraphs)


def _facts(pixels: LazyPixels, header: Header) -> Iterator[tuple[str, str]]:
    axes = header.axes or ("YX" if pixels.ndim == 2 else None)
    yield "shape", _product(pixels.shape)
    yield "type", pixels.dtype.name
    yield "axes", f"{axes} ({', '.join(map(AXIS_ROLES.__getitem__, axes))})" if axes else UNSTATED
    if header.oblong_pixel_um:
        yield "pixel size", "{:.5g} µm high, {:.5g} µm wide".format(*header.oblong_pixel_um)
    else:
        yield "pixel size", _amount(header.pixel_um, " µm")
    if axes is None or "Z" in axes:
        yield "z step", _amount(header.z_step_um, " µm")
    if axes is None or "T" in axes:
        yield "time step", _amount(header.time_step_s, " s")
    modes = header.modes or header.modes_of(1)
    yield (
        "microscope",
        ", ".join(m or UNSTATED for m in (modes if len({*modes}) > 1 else modes[:1])),
    )
    yield "NA", _amount(header.na)
    yield "immersion index", _amount(header.n_immersion)
    yield from _channels(header)
    if header.deconvolved is not None:
        yield "deconvolved", header.deconvolved
    if header.recipe is not None:
        yield from _settings(header.recipe)


def _channels(header: Header) -> Iterator[tuple[str, str]]:
    names = dict(enumerate(header.channel_names or ()))
    wavelengths = dict(enumerate(header.wavelengths_nm or ()))
    lasers = dict(enumerate(header.excitations_nm or ()))
    pinholes = dict(enumerate(header.pinholes_airy or ()))
    if not (names or wavelengths):
        yield "channels", f"names and emission {UNSTATED}"
    for number in names | wavelengths | lasers | pinholes:
        text = (
            f"{names.get(number) or 'unnamed'}, emission {_amount(wavelengths.get(number), ' nm')}"
        )
        if lasers.get(number):
            text += f", excitation {_amount(lasers[number], ' nm')}"
        if pinholes.get(number):
            text += f", pinhole {_amount(pinholes[number], ' Airy units')}"
        yield f"channel {number}", text


def _settings(recipe: Recipe) -> Iterator[tuple[str, str]]:
    chosen = chosen_settings(recipe)
    yield "recipe", "the defaults, except" if chosen else "the defaults"
    for name, value in chosen.items():
        is_array = isinstance(value, StoredArray)
        yield (
            "",
            f"{name} = " + (f"{_product(value.values.shape)} array" if is_array else repr(value)),
        )


def _product(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _amount(value: float | None, unit: str = "") -> str:
    return UNSTATED if value is None else f"{value:.5g}{unit}"


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
