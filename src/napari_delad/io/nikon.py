"""Nikon ND2. The metadata comes through nd2, and each stage position is a series.

The frames are read here, because nd2 maps the file and mapped pages count as the process's memory.
"""

import re
import struct
import zlib
from dataclasses import dataclass
from functools import lru_cache, partial
from io import BufferedReader
from math import isclose, prod
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from napari_delad.image import Array, Box, Shape
from napari_delad.io.header import (
    Direction,
    Header,
    Position,
    colour_of,
    deconvolution_in,
    disk_pinhole_airy,
    mode_of,
    positive,
    seconds,
    stage_position,
)
from napari_delad.io.lazy import DecodedArray, FileArray, Layout, LazyPixels, file_state
from napari_delad.io.raw import read_box, shape_of_box
from napari_delad.io.series import Series, axis_roles, by_position

CHUNK = struct.Struct("<IIQ")  # a signature, and the lengths of the name and the data that follow
CHUNK_SIGNATURE = 0x0ABECEDA
FRAME_ENTRY = re.compile(rb"ImageDataSeq\|(\d+)!(.{8}).{8}", re.DOTALL)
TIMESTAMP_BYTES = 8
INVERTED_STAND = re.compile(r"Microscope: (Nikon )?Ti|\bTi2? ZDrive")


def open_series(path: Path) -> list[Series]:
    with nd2.ND2File(path) as file:
        series = Series("", _header(file), [_pixels(path, file)])
        if "P" not in file.sizes:
            return [series]
        loops = (loop for loop in file.experiment if loop.type == "XYPosLoop")
        stages = [_stage(p.stagePositionUm) for loop in loops for p in loop.parameters.points]
        return by_position(path, series, list(file.sizes).index("P"), stages)


def _pixels(path: Path, file: nd2.ND2File) -> FileArray:
    stated, sizes = file.attributes, file.sizes
    if file.is_legacy or stated.compressionType == "lossy":
        return DecodedArray(file.shape, file.dtype, partial(_decode, path))
    # A frame holds all channels and colours, pixel by pixel.
    order = sorted(range(len(sizes)), key=lambda axis: "YXCS".find(list(sizes)[axis]))
    count = prod(n for axis, n in sizes.items() if axis not in "YXCS")
    shape = (count, stated.heightPx, stated.widthPx, stated.componentCount)
    frames = Frames(
        path, shape, file.dtype, stated.widthBytes, stated.compressionType == "lossless"
    )
    return LazyPixels.of(path, frames, Layout(file.shape, order, shape))


def _decode(path: Path) -> Array:
    with nd2.ND2File(path) as file:
        return np.array(file.asarray())  # a sole frame is a view of the mapped file


@dataclass(frozen=True)
class Frames:
    """The frames, rows, columns and components. Frames that were never taken read as zero."""

    path: Path
    shape: Shape
    dtype: np.dtype[Any]
    row_bytes: int
    """Rows are padded to a multiple of 4 bytes."""
    compressed: bool

    @property
    def chunks(self) -> Shape:
        return (1, *self.shape[1:]) if self.compressed else ()

    def __getitem__(self, box: Box) -> Array:
        offsets = _frame_offsets(self.path, file_state(self.path))
        out = np.zeros(shape_of_box(box, self.shape), self.dtype)
        with self.path.open("rb") as file:
            for frame, number in zip(out, range(self.shape[0])[box[0]], strict=True):
                if number in offsets:
                    pixels = self._read(file, offsets[number], box[1], box[2])
                    frame[:] = pixels[:, :: box[2].step, box[3]]
        return out

    def _read(self, file: BufferedReader, offset: int, rows: slice, columns: slice) -> Array:
        _, height, _, components = self.shape
        start, length = _chunk(file, offset)
        start, size = start + TIMESTAMP_BYTES, components * self.dtype.itemsize
        stored = (height, self.row_bytes)
        box = (rows, slice(columns.start * size, columns.stop * size))
        if self.compressed:
            file.seek(start)
            data = file.read(length - TIMESTAMP_BYTES)
            data = zlib.decompressobj().decompress(data, prod(stored))
            part = np.frombuffer(data, np.uint8).reshape(stored)[box].copy()
        else:
            part = np.empty(shape_of_box(box, stored), np.uint8)
            read_box(part, file, start, stored, box)
        return part.view(self.dtype).reshape(len(part), -1, components)


def _chunk(file: BufferedReader, offset: int) -> tuple[int, int]:
    """Return where the data of the chunk at `offset` starts, and its length."""
    file.seek(offset)
    signature, name_length, length = CHUNK.unpack(file.read(CHUNK.size))
    if signature != CHUNK_SIGNATURE:
        raise ValueError("it is damaged")
    return offset + CHUNK.size + name_length, length


@lru_cache(maxsize=4)
def _frame_offsets(path: Path, _state: object) -> dict[int, int]:
    """Read the list of chunks, to which the file's last 8 bytes point."""
    with path.open("rb") as file:
        file.seek(-8, 2)
        start, length = _chunk(file, int.from_bytes(file.read(), "little"))
        file.seek(start)
        entries = FRAME_ENTRY.findall(file.read(length))
    return {int(number): int.from_bytes(offset, "little") for number, offset in entries}


def _header(file: nd2.ND2File) -> Header:
    axes = axis_roles(file.sizes, file.shape)
    channels = None if file.is_legacy else file.metadata.channels
    if not channels:
        return Header(axes=axes)
    volume, microscope = channels[0].volume, channels[0].microscope
    calibration = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
    steps = {axis: positive(step) for axis, step, calibrated in calibration if calibrated}
    steps["T"] = _time_step(file.experiment)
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
        colours=tuple(colour_of(*channel.channel.color[:3]) for channel in channels),
        stage_um=_stage(file.frame_metadata(0).channels[0].position.stagePositionUm),
        z_direction=_direction(file.experiment, description),
    )
    for number, channel in enumerate(channels):
        # The flags say "fluorescence" of a camera's brightfield too, which has no emission.
        if modes[number] is None and emissions[number]:
            modes[number] = "widefield" if "camera" in channel.microscope.modalityFlags else None
    return header.with_modes(modes).with_steps(steps)


def _stage(position: Any) -> Position | None:
    return stage_position((position.z, position.y, position.x), "um")


def _time_step(loops: list[Any]) -> float | None:
    """Return the interval, if all phases share one. A phase with no delay has a measured one."""
    phases = [loop.parameters for loop in loops if loop.type == "TimeLoop"]
    phases += [p for loop in loops if loop.type == "NETimeLoop" for p in loop.parameters.periods]
    periods = [phase.periodMs or phase.periodDiff.avg or 0 for phase in phases]
    even = periods and isclose(min(periods), max(periods), rel_tol=0.01)
    return seconds(periods[0], "ms") if even else None


def _direction(loops: list[Any], description: str) -> Direction | None:
    """Read the z loop's direction. Only on an inverted stand is the top known to be deeper."""
    for loop in loops:
        stack = loop.type == "ZStackLoop" and loop.count > 1
        if stack and INVERTED_STAND.search(f"{description} {loop.parameters.deviceName}"):
            return "deeper" if loop.parameters.bottomToTop else "shallower"
    return None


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
