"""A header from the description that ImageJ keeps in a TIFF."""

import re
from typing import Any

from napari_delad.io.header import Header
from napari_delad.io.quantities import micrometres, rounded, seconds


def read_imagej(metadata: dict[str, Any], height: float | None, width: float | None) -> Header:
    """`height` and `width` are a pixel's, from the resolution tags, in ImageJ's unit."""
    unit, info = str(metadata.get("unit", "")), str(metadata.get("Info", ""))
    emission = _imported(info, "Information|Image|Channel|EmissionWavelength")
    if len(emission) == 1:
        emission *= metadata.get("channels", 1)
    return Header(
        na=_sole(_imported(info, "Information|Instrument|Objective|LensNA")),
        n_immersion=_sole(_imported(info, "Information|Image|RefractiveIndex")),
        wavelengths_nm=tuple(emission),
    ).with_steps(
        {
            "T": seconds(metadata.get("finterval"), str(metadata.get("tunit", "s"))),
            "Z": micrometres(metadata.get("spacing"), str(metadata.get("zunit", unit))),
            "Y": micrometres(height, str(metadata.get("yunit", unit))),
            "X": micrometres(width, unit),
        }
    )


def _imported(info: str, key: str) -> list[float | None]:
    """The values that Bio-Formats copied from a CZI file into ImageJ's Info."""
    pattern = rf"^ ?{re.escape(key)}(?: #\d+)? = (\S+)"
    return [rounded(value) for value in re.findall(pattern, info, re.MULTILINE)]


def _sole(values: list[float | None]) -> float | None:
    return values[0] if len(set(values)) == 1 else None
