"""Leica LIF, through liffile."""

import re
from functools import partial
from pathlib import Path

import liffile
import numpy as np

from napari_delad.image import Array
from napari_delad.io.header import (
    Header,
    deconvolution_in,
    immersion_index,
    micrometres,
    mode_of,
    positive,
    seconds,
)
from napari_delad.io.lazy import DecodedArray
from napari_delad.io.series import Series, axis_roles

EMISSION, EXCITATION = "λ", "Λ"
PROCESSED = r"_(Lng|[LS]VCC)(?![a-z])"  # what LIGHTNING and THUNDER add to a name
AXIS_OF_ID = {"1": "X", "2": "Y", "3": "Z", "4": "T"}


def open_series(path: Path) -> list[Series]:
    with liffile.LifFile(path) as file:
        return [_series(path, number, image) for number, image in enumerate(file.images)]


def _decode(path: Path, number: int) -> Array:
    with liffile.LifFile(path) as file:
        return np.asarray(file.images[number].asarray())


def _series(path: Path, number: int, image: liffile.LifImageABC) -> Series:
    element, steps = image.xml_element, {}
    for dimension in element.findall("Data/Image/ImageDescription/Dimensions/*"):
        axis = AXIS_OF_ID.get(dimension.get("DimID", ""))
        gaps = int(dimension.get("NumberOfElements", 1)) - 1
        if axis and gaps:
            step = abs(float(dimension.get("Length", 0))) / gaps
            steps[axis] = (seconds if axis == "T" else micrometres)(step, dimension.get("Unit"))
    settings = element.find("Data/Image/Attachment//*[@NumericalAperture]")
    optics = {} if settings is None else settings.attrib
    axes = axis_roles(image.dims, image.shape, spectral=EMISSION + EXCITATION)
    is_spectrum = "C" in axes and image.dims[axes.index("C")] == EMISSION
    count = image.shape[axes.index("C")] if "C" in axes else 1
    emissions = [round(float(m) * 1e9, 3) for m in image.coords[EMISSION]] if is_spectrum else []
    mode = None if settings is None else mode_of(settings.tag)
    # Leica gives the pinhole in Airy units of a wavelength of its own choice.
    airy = positive(optics.get("PinholeAiry"))
    reference = positive(optics.get("EmissionWavelengthForPinholeAiryCalculation"))
    ratios = [reference / nm for nm in emissions] if reference and emissions else [1] * count
    header = Header(
        axes=axes,
        na=positive(optics.get("NumericalAperture")),
        n_immersion=positive(optics.get("RefractionIndex"))
        or immersion_index(optics.get("Immersion")),
        wavelengths_nm=tuple(emissions),
        pinholes_airy=tuple(airy and round(airy * ratio, 3) for ratio in ratios),
        deconvolved=image.name
        if re.search(PROCESSED, image.name)
        else deconvolution_in(image.name),
    ).with_modes(["sted" if optics.get("IsSTEDActive") == "1" else mode] * count)
    pixels = DecodedArray(image.shape, image.dtype, partial(_decode, path, number))
    return Series(image.path, header.with_steps(steps), [pixels])
