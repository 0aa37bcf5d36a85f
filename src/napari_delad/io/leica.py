"""Leica LIF, through liffile."""

from functools import partial
from pathlib import Path

import liffile
import numpy as np

from napari_delad.image import Array
from napari_delad.io.header import Header
from napari_delad.io.lazy import Decoded
from napari_delad.io.quantities import micrometres, positive, seconds
from napari_delad.io.series import Series, axis_roles

EMISSION, EXCITATION = "λ", "Λ"
AXIS_OF_ID = {"1": "X", "2": "Y", "3": "Z", "4": "T"}


def open_series(path: Path) -> list[Series]:
    with liffile.LifFile(path) as file:
        return [_described(path, number, image) for number, image in enumerate(file.images)]


def _decode(path: Path, number: int) -> Array:
    with liffile.LifFile(path) as file:
        return np.asarray(file.images[number].asarray())


def _described(path: Path, number: int, image: liffile.LifImageABC) -> Series:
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
    header = Header(
        axes=axes,
        na=positive(optics.get("NumericalAperture")),
        n_immersion=positive(optics.get("RefractionIndex")),
        wavelengths_nm=tuple(round(float(metres) * 1e9, 3) for metres in image.coords[EMISSION])
        if is_spectrum
        else None,
        confocal=(settings is not None and "Confocal" in settings.tag) or None,
    )
    pixels = Decoded(image.shape, image.dtype, partial(_decode, path, number))
    return Series(image.path, header.with_steps(steps), [pixels])
