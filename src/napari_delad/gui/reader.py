"""Open microscope files in napari, with their axes, scale and units."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_delad.gui.layers import HEADER, RECIPE, LayerData
from napari_delad.io.images import READERS, Pyramid, read_pyramids
from napari_delad.io.recipes import recipe_to_toml

Paths = str | Sequence[str]


def get_reader(path: Paths) -> Callable[[Paths], list[LayerData]] | None:
    known = all(each.suffix.lower() in READERS for each in _listed(path))
    return read_layers if known else None


def read_layers(path: Paths) -> list[LayerData]:
    """One layer for each image in each file, holding all its channels."""
    layers = []
    for file in _listed(path):
        images = read_pyramids(file)
        stem = file.stem.removesuffix(".ome")
        layers += [
            _layer(image, stem if len(images) == 1 else f"{stem}: {image.name}") for image in images
        ]
    return layers


def _listed(path: Paths) -> list[Path]:
    return [Path(path)] if isinstance(path, str) else [Path(each) for each in path]


def _layer(image: Pyramid, name: str) -> LayerData:
    _, levels, header = image
    if header.axes and "S" in header.axes[:-1]:  # napari shows colour only from the last axis
        levels = [np.moveaxis(level, header.axes.index("S"), -1) for level in levels]
        header = replace(header, axes=header.axes.replace("S", "") + "S")
    # Without stated axes, only the last two are known to be rows and columns.
    axes = header.axes or "YX".rjust(levels[0].ndim, "?")
    shown = axes.removesuffix("S")
    steps = header.steps()
    scale = dict(zip("ZYX", header.unitless_scale or (), strict=False)) | steps
    origin = dict(zip("ZYX", header.origin or (), strict=False))
    units = {axis: "s" if axis == "T" else "um" for axis in steps}
    attributes: dict[str, Any] = {
        "name": name,
        "rgb": axes.endswith("S"),
        "multiscale": len(levels) > 1,
        "scale": [scale.get(axis, 1.0) for axis in shown],
        "translate": [origin.get(axis, 0.0) for axis in shown],
        "units": [units.get(axis, "pixel") for axis in shown],
        "metadata": {HEADER: header},
    }
    if header.axes:
        attributes["axis_labels"] = list(shown)
    if header.recipe is not None:
        attributes["metadata"][RECIPE] = recipe_to_toml(header.recipe)
    return (levels if len(levels) > 1 else levels[0]), attributes, "image"
