"""Zeiss CZI, through czifile. Each scene is a series, with its tiles put in place."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

import czifile
import numpy as np

from napari_delad.image import Array
from napari_delad.io.header import (
    MODE_ATTRIBUTES,
    Header,
    deconvolution_in,
    immersion_index,
    micrometres,
    mode_of,
    rounded,
)
from napari_delad.io.lazy import DecodedArray
from napari_delad.io.series import Series, axis_roles


def open_series(path: Path) -> list[Series]:
    with czifile.CziFile(str(path)) as file:
        root = fromstring(file.metadata())
        names = {
            scene.get("Index"): scene.get("Name", "")
            for scene in root.findall("Metadata/Information/Image/Dimensions/S/Scenes/Scene")
        }
        header, found = _header(root), []
        for number, blocks in sorted(_scenes(file).items()):
            _, shape = _extent(blocks)
            # czifile's S is the scene, and its 0 the colour samples.
            axes = axis_roles(blocks[0].axes.replace("S", "T").replace("0", "S"), shape)
            pixels = DecodedArray(shape, np.dtype(file.dtype), partial(_decode, path, number))
            found.append(Series(names.get(str(number), ""), replace(header, axes=axes), [pixels]))
        return found


def _scenes(file: czifile.CziFile) -> dict[int, list[Any]]:
    scenes = defaultdict(list)
    for block in file.filtered_subblock_directory:
        if not block.pyramid_type:
            scenes[block.start[block.axes.index("S")] if "S" in block.axes else 0].append(block)
    return scenes


def _extent(blocks: list[Any]) -> tuple[Array, tuple[int, ...]]:
    start = np.min([block.start for block in blocks], axis=0)
    end = np.max([np.add(block.start, block.shape) for block in blocks], axis=0)
    return start, tuple(map(int, end - start))


def _decode(path: Path, number: int) -> Array:
    """Assemble one scene. `CziFile.asarray` would allocate the whole stage, and hide errors."""
    with czifile.CziFile(str(path)) as file:
        blocks = _scenes(file)[number]
        start, shape = _extent(blocks)
        scene = np.zeros(shape, file.dtype)
        for block in blocks:
            corner = block.start - start
            scene[tuple(map(slice, corner, corner + block.shape))] = block.data_segment().data()
        return scene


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
    )
    modes = [mode_of(*map(channel.findtext, MODE_ATTRIBUTES)) for channel in channels]
    return header.with_modes(modes).with_steps(
        {
            axis: micrometres(root.findtext(f"Metadata/Scaling/*/*[@Id='{axis}']/Value"), "m")
            for axis in "ZYX"
        }
    )
