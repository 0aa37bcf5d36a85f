"""Nikon ND2, through nd2."""

from functools import partial
from pathlib import Path

import nd2
import numpy as np

from napari_delad.image import Array
from napari_delad.io.header import Header
from napari_delad.io.lazy import Decoded
from napari_delad.io.quantities import positive, seconds
from napari_delad.io.series import Series, axis_roles


def open_series(path: Path) -> list[Series]:
    with nd2.ND2File(path) as file:
        pixels = Decoded(file.shape, file.dtype, partial(_decode, path))
        return [Series("", _header(file), [pixels])]


def _decode(path: Path) -> Array:
    with nd2.ND2File(path) as file:
        return np.array(file.asarray())  # a sole frame is a view of the mapped file


def _header(file: nd2.ND2File) -> Header:
    axes = axis_roles(file.sizes, file.shape)
    channels = None if file.is_legacy else file.metadata.channels
    if not channels:
        return Header(axes=axes)
    volume, microscope = channels[0].volume, channels[0].microscope
    calibration = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
    steps = {axis: positive(step) for axis, step, calibrated in calibration if calibrated}
    for loop in file.experiment:
        if loop.type == "TimeLoop":
            steps["T"] = seconds(loop.parameters.periodMs, "ms")
    modes = [" ".join(channel.microscope.modalityFlags) for channel in channels]
    return Header(
        axes=axes,
        na=positive(microscope.objectiveNumericalAperture),
        n_immersion=positive(microscope.immersionRefractiveIndex),
        channel_names=tuple(channel.channel.name for channel in channels),
        wavelengths_nm=tuple(positive(channel.channel.emissionLambdaNm) for channel in channels),
        confocal=all("Confocal" in mode for mode in modes) or None,
    ).with_steps(steps)
