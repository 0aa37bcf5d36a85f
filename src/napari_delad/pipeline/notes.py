"""Tell what was read and assumed, and which PSF model each channel gets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from napari_delad.errors import warning
from napari_delad.settings.effects import why_unused
from napari_delad.settings.psf import MODEL_SETTINGS, MODEL_TITLES, SCALAR_OF, PsfSettings
from napari_delad.settings.recipe import Recipe

# Their defaults are guesses at the microscope, unlike those of the other settings.
GUESSED_OPTICS = ("wavelength_nm", "n_immersion", "pinhole_airy", "excitation_nm")
Gaps = Mapping[str, Sequence[int]]


def settings_notes(recipe: Recipe, gaps: Gaps) -> Iterator[str]:
    """Yield notes on the settings that shape the result. `gaps` are those of the file's lists."""
    values, origins, psf = recipe.flat(), recipe.origins, recipe.psf
    gaps = {name: gap for name, gap in gaps.items() if origins.get(name) == "read"}
    used = {name: value for name, value in values.items() if why_unused(name, values) is None}
    assumed = {name: used[name] for name in used if origins.get(name) == "assumed"}
    if psf.is_optical:
        read = {
            name: _with_gaps(value, gaps.get(name, ()))
            for name, value in used.items()
            if origins.get(name) == "read" and name != "psf_model" and value != "YX"
        }
        if read:
            yield f"Read from the file: {listed(read)}."
        unstated = (name for name in GUESSED_OPTICS if name in used and name not in origins)
        assumed |= {name: used[name] or "6% below the emission" for name in unstated}
        assumed |= dict(_assumed_entries(psf, gaps))
    if assumed:
        yield f"Assumed: {listed(assumed)}."
    if psf.is_optical:
        yield f"PSF: {_models(psf)}."
    for number in filter(psf.passes_through, range(psf.channel_count)):
        if number in gaps.get("channel_modes", ()):
            yield warning(
                f"Channel {number} states no emission, so it is taken for transmitted light and "
                "left as it is. If it is fluorescence, give channel_modes."
            )
        else:
            yield f"Channel {number} is transmitted light, so it is left as it is."


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {shown(value)}" for name, value in values.items())


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return shown(value[0]) if len(set(value)) == 1 else f"({', '.join(map(shown, value))})"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _with_gaps(value: Any, gaps: Sequence[int]) -> Any:
    return tuple("-" if n in gaps else each for n, each in enumerate(value)) if gaps else value


def _assumed_entries(psf: PsfSettings, gaps: Gaps) -> Iterator[tuple[str, Any]]:
    for name, values in psf.channel_lists().items():
        for number in set(psf.restored_channels()) & set(gaps.get(name, ())):
            if name in MODEL_SETTINGS[psf.of_channel(number).psf_model]:
                yield f"{SCALAR_OF.get(name, 'mode')} of channel {number}", values[number]


def _models(psf: PsfSettings) -> str:
    channels: dict[str, list[str]] = {}
    for number in psf.restored_channels():
        title = f"the {MODEL_TITLES[psf.of_channel(number).psf_model]} model"
        if psf.channel_modes and psf.channel_modes[number] == "spinning-disk":
            title += " (of a spinning-disk pinhole, without crosstalk)"
        channels.setdefault(title, []).append(str(number))
    if psf.channel_count == 1:
        return next(iter(channels))
    return "; ".join(
        f"{title} for channel{'s' * (len(own) > 1)} {', '.join(own)}"
        for title, own in channels.items()
    )
