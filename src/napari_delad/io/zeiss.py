"""Zeiss CZI, through czifile. Each scene is a series, with its tiles put in place."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

import czifile
import numpy as np

from napari_delad.image import Array
from napari_delad.io.header import Header
from napari_delad.io.ome_xml import is_confocal
from napari_delad.io.quantities import micrometres, rounded
from napari_delad.io.series import Series, axis_roles


@contextmanager
def open_series(path: Path) -> Iterator[list[Series]]:
    with czifile.CziFile(str(path)) as file:
        root = fromstring(file.metadata())
        scenes = defaultdict(list)
        for block in file.filtered_subblock_directory:
            if not block.pyramid_type:
                scenes[block.start[block.axes.index("S")] if "S" in block.axes else 0].append(block)
        names = {
            scene.get("Index"): scene.get("Name", "")
            for scene in root.findall("Metadata/Information/Image/Dimensions/S/Scenes/Scene")
        }
        header = _header(root)
        yield [
            _scene(names.get(str(number), ""), scenes[number], header, file.dtype)
            for number in sorted(scenes)
        ]


def _scene(name: str, blocks: list[Any], header: Header, dtype: Any) -> Series:
    start = np.min([block.start for block in blocks], axis=0)
    end = np.max([np.add(block.start, block.shape) for block in blocks], axis=0)
    shape = tuple(map(int, end - start))

    def pixels() -> list[Array]:
        # CziFile.asarray would allocate the stage between the scenes, and hide a block's errors.
        scene = np.zeros(shape, dtype)
        for block in blocks:
            corner = block.start - start
            scene[tuple(map(slice, corner, corner + block.shape))] = block.data_segment().data()
        return [scene]

    # czifile's S is the scene, and its 0 the colour samples.
    axes = axis_roles(blocks[0].axes.replace("S", "T").replace("0", "S"), shape)
    return Series(name, shape, replace(header, axes=axes), pixels)


def _header(root: Element) -> Header:
    image = "Metadata/Information/Image"
    channels = root.findall(f"{image}/Dimensions/Channels/Channel")
    used = root.find(f"{image}/ObjectiveSettings/ObjectiveRef")
    apertures = [
        objective.findtext("LensNA")
        for objective in root.findall("Metadata/Information/Instrument/Objectives/Objective")
        if used is None or objective.get("Id") == used.get("Id")
    ]
    return Header(
        na=rounded(apertures[0]) if len(apertures) == 1 else None,
        n_immersion=rounded(root.findtext(f"{image}/ObjectiveSettings/RefractiveIndex")),
        channel_names=tuple(channel.get("Name", "") for channel in channels),
        wavelengths_nm=tuple(rounded(each.findtext("EmissionWavelength")) for each in channels),
        confocal=is_confocal([channel.findtext("AcquisitionMode") for channel in channels]),
    ).with_steps(
        {
            axis: micrometres(root.findtext(f"Metadata/Scaling/*/*[@Id='{axis}']/Value"), "m")
            for axis in "ZYX"
        }
    )
