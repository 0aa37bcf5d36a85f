"""Zeiss CZI. Each scene is a series, with its tiles put in place.

The directory and metadata come through czifile. The subblocks are read here, since it reads them
only whole, and decodes neither zstd nor LZW.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from io import BufferedReader
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, fromstring

import czifile
import imagecodecs
import numpy as np

from napari_delad.image import Array, Box, Shape, check_size
from napari_delad.io.header import (
    MODE_ATTRIBUTES,
    Direction,
    Header,
    Position,
    deconvolution_in,
    direction_of,
    hex_colour,
    immersion_index,
    micrometres,
    mode_of,
    rounded,
    seconds,
    stage_position,
)
from napari_delad.io.lazy import file_state
from napari_delad.io.raw import read_box, shape_of_box
from napari_delad.io.series import Series, axis_roles

# The segment's name, its two sizes, and the lengths of its metadata, attachments and pixels.
SUBBLOCK = struct.Struct("<16s16xiiq")
UNCOMPRESSED, JPEG, LZW, JPEG_XR, ZSTD, ZSTD_WITH_HEADER = 0, 1, 2, 4, 5, 6
PICTURE_DECODERS: dict[int, Callable[[bytes], Any]] = {
    JPEG: imagecodecs.jpeg8_decode,
    JPEG_XR: imagecodecs.jpegxr_decode,
}
BGR_TO_RGB = [2, 1, 0, 3]


def open_series(path: Path) -> list[Series]:
    with czifile.CziFile(str(path)) as file:
        root = fromstring(file.metadata())
        scenes = {
            scene.get("Index"): scene
            for scene in root.findall("Metadata/Information/Image/Dimensions/S/Scenes/Scene")
        }
        header, found = _header(root), []
        for number, entries in sorted(_scenes(file).items()):
            scene = scenes.get(str(number), Element("Scene"))
            starts, ends = _corners(entries)
            shape = tuple(map(int, ends.max(axis=0)))
            own = replace(
                header,
                # czifile's S is the scene, and its 0 the colour samples.
                axes=axis_roles(entries[0].axes.replace("S", "T").replace("0", "S"), shape),
                stage_um=_stage(scene),
                z_direction=_direction(entries, starts),
            )
            chunks = entries[0].shape if entries[0].compression else ()
            pixels = Scene(path, number, shape, np.dtype(file.dtype), chunks)
            found.append(Series(scene.get("Name", ""), own, [pixels]))
        return found


def _scenes(file: czifile.CziFile) -> dict[int, list[Any]]:
    """Group the directory's entries by scene, without the reduced copies of a pyramid."""
    scenes = defaultdict(list)
    entries = [entry for entry in file.filtered_subblock_directory if not entry.pyramid_type]
    full = [entry for entry in entries if prod(entry.stored_shape) >= prod(entry.shape)]
    for entry in full or entries:
        scenes[entry.start[entry.axes.index("S")] if "S" in entry.axes else 0].append(entry)
    return scenes


def _corners(entries: list[Any]) -> tuple[Array, Array]:
    """Return where each subblock starts and ends in its scene."""
    starts = np.array([entry.start for entry in entries])
    starts -= starts.min(axis=0)
    return starts, starts + [entry.shape for entry in entries]


class Subblock(NamedTuple):
    offset: int
    header_bytes: int
    compression: int
    dtype: np.dtype[Any]
    shape: Shape
    stored_shape: Shape
    """It differs from `shape` if the subblock has pixels of another size than its scene."""


@lru_cache(maxsize=4)
def _subblocks(path: Path, scene: int, _state: object) -> tuple[list[Subblock], Array, Array]:
    """List a scene's subblocks once in each process, with their corners."""
    with czifile.CziFile(str(path)) as file:
        entries = _scenes(file)[scene]
    blocks = [
        Subblock(
            entry.file_position,
            SUBBLOCK.size + max(entry.storage_size, 240),
            entry.compression,
            np.dtype(entry.dtype).base,
            entry.shape,
            entry.stored_shape,
        )
        for entry in entries
    ]
    return blocks, *_corners(entries)


@dataclass(frozen=True)
class Scene:
    """A scene as one array, of which a read takes only the subblocks that it touches."""

    path: Path
    number: int
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, box: Box) -> Array:
        blocks, starts, ends = _subblocks(self.path, self.number, file_state(self.path))
        out = np.zeros(shape_of_box(box, self.shape), self.dtype)
        first, _, step = np.transpose([s.indices(n) for s, n in zip(box, self.shape, strict=True)])
        # The part of the output that each subblock covers.
        low, high = (np.clip(-((first - edge) // step), 0, out.shape) for edge in (starts, ends))
        with self.path.open("rb") as file:
            for at in np.flatnonzero((low < high).all(axis=1)):
                begin, last = (first + n * step - starts[at] for n in (low[at], high[at] - 1))
                within = tuple(map(slice, begin.tolist(), (last + 1).tolist(), step.tolist()))
                out[tuple(map(slice, low[at], high[at]))] = _read(file, blocks[at], within)
        return out


def _read(file: BufferedReader, block: Subblock, box: Box) -> Array:
    file.seek(block.offset)
    name, metadata_bytes, _, length = SUBBLOCK.unpack(file.read(SUBBLOCK.size))
    if not name.startswith(b"ZISRAWSUBBLOCK"):
        raise ValueError("it is damaged")
    start, stored = block.offset + block.header_bytes + metadata_bytes, block.stored_shape
    place = (*box[:-1], slice(None))
    if block.compression == UNCOMPRESSED and stored == block.shape:
        pixels = np.empty(shape_of_box(place, stored), block.dtype)
        read_box(pixels, file, start, stored, place)
    else:
        check_size(stored, f"subblock of {file.name}")
        file.seek(start)
        pixels = _decoded(file.read(length), block).reshape(stored)
        pixels = pixels[place if stored == block.shape else _nearest(place, block.shape, stored)]
    if stored[-1] > 1 and block.compression not in PICTURE_DECODERS:
        pixels = pixels[..., BGR_TO_RGB[: stored[-1]]]
    return pixels[..., box[-1]]


def _nearest(box: Box, shape: Shape, stored: Shape) -> tuple[Array, ...]:
    sides = zip(box, shape, stored, strict=True)
    return np.ix_(*(np.arange(n)[side] * own // n for side, n, own in sides))


def _decoded(data: bytes, block: Subblock) -> Array:
    kind, size = block.compression, prod(block.stored_shape) * block.dtype.itemsize
    if kind in PICTURE_DECODERS:
        return np.asarray(PICTURE_DECODERS[kind](data))
    if kind == LZW:
        return np.frombuffer(imagecodecs.lzw_decode(data, out=size), block.dtype)
    if kind == UNCOMPRESSED:
        return np.frombuffer(data[:size], block.dtype)
    if kind not in (ZSTD, ZSTD_WITH_HEADER):
        raise ValueError(f"its compression, number {kind}, is unknown. Save it uncompressed in ZEN")
    # The header gives its own length, and may say that all low bytes come before the high ones.
    header = data[: data[0]] if kind == ZSTD_WITH_HEADER else b""
    unpacked = np.frombuffer(imagecodecs.zstd_decode(data[len(header) :], out=size), np.uint8)
    if len(header) >= 3 and header[1] == 1 and header[2] & 1:
        unpacked = np.stack(list(unpacked.reshape(block.dtype.itemsize, -1)), axis=1).ravel()
    return unpacked.view(block.dtype)


def _stage(scene: Element) -> Position | None:
    if (position := scene.find("Positions/Position")) is not None:
        return stage_position(map(position.get, "ZYX"), "um")
    x, _, y = scene.findtext("CenterPosition", "").partition(",")
    return stage_position((None, y, x), "um")


def _direction(entries: Sequence[Any], starts: Array) -> Direction | None:
    """Compare the focus drive's positions at the first, middle and last plane."""
    if "Z" not in entries[0].axes:
        return None
    planes = starts[:, entries[0].axes.index("Z")]
    focus = []
    for plane in sorted({0, planes.max() // 2, planes.max()}):
        tags = entries[int(np.argmax(planes == plane))].data_segment().metadata(raw=True)
        focus.append(next(iter(re.findall(r"<FocusPosition>([^<]+)", tags)), None))
    return direction_of(focus)


def _header(root: Element) -> Header:
    image = "Metadata/Information/Image"
    channels = root.findall(f"{image}/Dimensions/Channels/Channel")
    used = root.find(f"{image}/ObjectiveSettings/ObjectiveRef")
    objectives = [
        objective
        for objective in root.findall("Metadata/Information/Instrument/Objectives/Objective")
        if used is None or objective.get("Id") == used.get("Id")
    ]
    lens = objectives[0] if len(objectives) == 1 else Element("Objective")
    medium = root.findtext(f"{image}/ObjectiveSettings/Medium")
    processing = root.iterfind("Metadata/Information/Processing//*")
    shown = {
        channel.get("Id"): channel.findtext("Color")
        for channel in root.iterfind("Metadata/DisplaySetting/Channels/Channel")
    }
    interval = root.findtext(f"{image}/Dimensions/T/Positions/Interval/Increment")

    def numbers(tag: str) -> tuple[float | None, ...]:
        return tuple(rounded(channel.findtext(tag)) for channel in channels)

    header = Header(
        na=rounded(lens.findtext("LensNA")),
        n_immersion=rounded(root.findtext(f"{image}/ObjectiveSettings/RefractiveIndex"))
        or immersion_index(medium, lens.findtext("Immersion")),
        channel_names=tuple(channel.get("Name", "") for channel in channels),
        wavelengths_nm=numbers("EmissionWavelength"),
        excitations_nm=numbers("ExcitationWavelength"),
        pinholes_airy=numbers("PinholeSizeAiry"),
        deconvolved=deconvolution_in(
            *(f"{step.tag} = {(step.text or '').strip()}".rstrip("= ") for step in processing)
        ),
        colours=tuple(
            hex_colour(shown.get(channel.get("Id")) or channel.findtext("Color"))
            for channel in channels
        ),
    )
    modes = [mode_of(*map(channel.findtext, MODE_ATTRIBUTES)) for channel in channels]
    return header.with_modes(modes).with_steps(
        {
            axis: micrometres(root.findtext(f"Metadata/Scaling/*/*[@Id='{axis}']/Value"), "m")
            for axis in "ZYX"
        }
        | {"T": seconds(interval, "s")}
    )
