"""Nikon ND2, through nd2."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from napari_delad.image import Array
from napari_delad.io.header import (
    Header,
    deconvolution_in,
    disk_pinhole_airy,
    mode_of,
    positive,
    seconds,
)
from napari_delad.io.lazy import DecodedArray
from napari_delad.io.series import Series, axis_roles


def open_series(path: Path) -> list[Series]:
    with nd2.ND2File(path) as file:
        pixels = DecodedArray(file.shape, file.dtype, partial(_decode, path))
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
    modes = [mode_of(*channel.microscope.modalityFlags) for channel in channels]
    emissions = tuple(positive(channel.channel.emissionLambdaNm) for channel in channels)
    description = file.text_info.get("description", "")
    header = Header(
        axes=axes,
        na=positive(microscope.objectiveNumericalAperture),
        n_immersion=positive(microscope.immersionRefractiveIndex),
        channel_names=tuple(channel.channel.name for channel in channels),
        wavelengths_nm=emissions,
        excitations_nm=tuple(
            _laser_nm(description, number) or positive(channel.channel.excitationLambdaNm)
            for number, channel in enumerate(channels)
        ),
        pinholes_airy=tuple(
            _disk_pinhole(channel.microscope, nm) if mode == "spinning-disk" else None
            for channel, mode, nm in zip(channels, modes, emissions, strict=True)
        ),
        deconvolved=deconvolution_in(description),
    )
    for number, channel in enumerate(channels):
        # The flags say "fluorescence" of a camera's brightfield too, which has no emission.
        if modes[number] is None and emissions[number]:
            modes[number] = "widefield" if "camera" in channel.microscope.modalityFlags else None
    return header.with_modes(modes).with_steps(steps)


def _laser_nm(description: str, number: int) -> float | None:
    """Return the laser line if just one was on. The stated excitation is only a filter's band."""
    planes = re.split(r"Plane #\d+:", description)[1:] or [description]
    lines = re.findall(r"ExW:(\d+); Power:[ \d.]+; On", "".join(planes[number : number + 1]))
    return positive(lines[0]) if len(lines) == 1 else None


def _disk_pinhole(microscope: Any, emission_nm: float | None) -> float | None:
    zoom = positive(microscope.zoomMagnification) or 1
    return disk_pinhole_airy(
        positive(microscope.pinholeDiameterUm),
        zoom * (positive(microscope.objectiveMagnification) or 0),
        positive(microscope.objectiveNumericalAperture),
        emission_nm,
    )
