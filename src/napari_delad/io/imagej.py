"""A header from the description that ImageJ keeps in a TIFF."""

import re
from collections.abc import Sequence
from typing import Any

from napari_delad.io.header import (
    MODE_ATTRIBUTES,
    Header,
    deconvolution_in,
    immersion_index,
    micrometres,
    mode_of,
    rounded,
    seconds,
)

CHANNEL = "Information|Image|Channel"


def read_imagej(metadata: dict[str, Any], height: float | None, width: float | None) -> Header:
    """`height` and `width` are a pixel's, from the resolution tags, in ImageJ's unit."""
    unit, info = str(metadata.get("unit", "")), str(metadata.get("Info", ""))
    count, z_unit = int(metadata.get("channels", 1)), str(metadata.get("zunit", unit))
    words = [_by_channel(_imported(info, f"{CHANNEL}|{key}"), count) for key in MODE_ATTRIBUTES]
    immersion = _sole(_imported(info, "Information|Instrument|Objective|Immersion"))
    # ImageJ writes no spacing when it is 1.
    in_microns = metadata.get("slices", 1) > 1 and micrometres(1, z_unit) == 1
    spacing = metadata.get("spacing", 1 if in_microns else None)

    def numbers(key: str) -> tuple[float | None, ...]:
        values = [rounded(value) for value in _imported(info, f"{CHANNEL}|{key}")]
        first = values[0] if values else None
        if len(values) != count and first and all(v and abs(v / first - 1) < 0.02 for v in values):
            return (first,) * count
        return tuple(values)

    header = Header(
        na=rounded(_sole(_imported(info, "Information|Instrument|Objective|LensNA"))),
        n_immersion=rounded(_sole(_imported(info, "Information|Image|RefractiveIndex")))
        or immersion_index(immersion),
        wavelengths_nm=numbers("EmissionWavelength"),
        excitations_nm=numbers("ExcitationWavelength"),
        pinholes_airy=numbers("PinholeSizeAiry"),
        deconvolved=deconvolution_in(info),
    )
    return header.with_modes(list(map(mode_of, *words))).with_steps(
        {
            "T": seconds(metadata.get("finterval"), str(metadata.get("tunit", "s"))),
            "Z": micrometres(spacing, z_unit),
            "Y": micrometres(height, str(metadata.get("yunit", unit))),
            "X": micrometres(width, unit),
        }
    )


def _imported(info: str, key: str) -> list[str]:
    """The values that Bio-Formats copied from a CZI file into ImageJ's Info."""
    return re.findall(rf"^ ?{re.escape(key)}(?: #\d+)? = (\S+)", info, re.MULTILINE)


def _by_channel(values: list[str], count: int) -> Sequence[str | None]:
    """Info keeps the values of channels that have since been removed."""
    return values if len(values) == count else [_sole(values)] * count


def _sole(values: list[str]) -> str | None:
    return values[0] if len(set(values)) == 1 else None
