"""Turn what a file says about itself into settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from napari_delad.io.header import Header
from napari_delad.settings.base import accepts
from napari_delad.settings.psf import BY_CHANNEL, EXCITATION_RATIO, SCALAR_OF, Mode
from napari_delad.settings.recipe import FIELDS

HEADER_LISTS = {
    "wavelength_nm": "wavelengths_nm",
    "excitation_nm": "excitations_nm",
    "pinhole_airy": "pinholes_airy",
}
# The short names count only on their own, since "td" and "trans" also begin the names of dyes.
TRANSMITTED_NAME = re.compile(
    r"bright.?field|phase.?contrast|transmi(tted|ssion)|(?<![a-z])(dic|t.?pmt|esid)(?![a-z])"
    r"|^(bf|tl|td|ph\d|phase|trans|dia)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Stated:
    """The settings that a file states."""

    values: dict[str, Any]
    impossible: dict[str, Any] = field(default_factory=dict)
    """What is left out because it cannot be true, so that it does not stop a run."""
    gaps: dict[str, list[int]] = field(default_factory=dict)
    """For each list by channel, the channels whose entries had to be assumed."""


def stated_settings(header: Header, count: int, usual_mode: Mode) -> Stated:
    """Read the settings of an image of `count` channels. `usual_mode` fills gaps in the modes."""
    names = ("axes", "pixel_um", "z_step_um", "na", "n_immersion")
    values = {name: getattr(header, name) for name in names if getattr(header, name) is not None}
    lists: dict[str, Sequence[Any]] = {
        BY_CHANNEL[name]: _for_channels(getattr(header, field) or (), count)
        for name, field in HEADER_LISTS.items()
    }
    emissions = lists["channel_wavelengths_nm"]
    lists["channel_modes"] = _modes(header, count)
    usual_nm = next(filter(None, emissions), FIELDS["wavelength_nm"].default)
    # Beside channels that state an emission, one with neither that nor a mode is transmitted.
    unlit = [any(emissions) and not nm for nm in emissions]
    fillers: dict[str, Sequence[Any]] = {
        "channel_wavelengths_nm": [usual_nm] * count,
        "channel_excitations_nm": [round(EXCITATION_RATIO * (nm or usual_nm)) for nm in emissions],
        "channel_pinholes_airy": [FIELDS["pinhole_airy"].default] * count,
        "channel_modes": ["transmitted" if lacking else usual_mode for lacking in unlit],
    }
    gaps = {}
    for name, known in lists.items():
        if any(known) or (name == "channel_modes" and any(unlit)):
            gaps[name] = [number for number, value in enumerate(known) if not value]
            if name in SCALAR_OF:
                values[SCALAR_OF[name]] = next(filter(None, known))
            if count > 1 or name not in SCALAR_OF:
                values[name] = tuple(a or b for a, b in zip(known, fillers[name], strict=True))

    impossible = {name: value for name, value in values.items() if not accepts(FIELDS[name], value)}
    if "na" not in impossible and values.get("na", 0) > values.get("n_immersion", 2):
        impossible["n_immersion"] = values["n_immersion"]
    possible = {name: value for name, value in values.items() if name not in impossible}
    return Stated(possible, impossible, gaps)


def _modes(header: Header, count: int) -> list[Mode | None]:
    """Many programs record a brightfield channel by its name alone."""
    names = _for_channels(header.channel_names or (), count)
    modes = _for_channels(header.modes or header.modes_of(count), count)
    return [
        "transmitted" if TRANSMITTED_NAME.search((name or "").strip()) else mode
        for name, mode in zip(names, modes, strict=True)
    ]


def _for_channels(values: Sequence[Any], count: int) -> list[Any]:
    """Typed axes may give another number of channels. Then only what all share is known."""
    if len(values) == count:
        return list(values)
    return [values[0] if len(set(values)) == 1 else None] * count
