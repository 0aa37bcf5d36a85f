"""What the docks need to know about napari layers."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.image import Array
from napari_delad.io.header import Header
from napari_delad.io.images import read_header

# Keys of `layer.metadata`.
ROLE = "delad_role"  # "result", "stage", "psf", "derived", or "aid" for what only serves to look at
RECIPE, PSF, SOURCE = "delad_recipe", "delad_psf", "delad_source"
HEADER, PRESET, SETTINGS = "delad_header", "delad_preset", "delad_settings"
FILE = "delad_file"

LayerData = tuple[Any, dict[str, Any], str]


def images(viewer: Viewer, *roles: str | None) -> list[Image]:
    """The image layers with these roles; None is the role of the user's own."""
    layers = [layer for layer in viewer.layers if isinstance(layer, Image)]
    return [layer for layer in layers if layer.metadata.get(ROLE) in roles]


def levels(layer: Image) -> list[Any]:
    """The layer's arrays, finest first. They may be lazy."""
    return list(layer.data) if layer.multiscale else [layer.data]


def full_data(layer: Image) -> Any:
    return levels(layer)[0]


def spacing_um(layer: Image) -> list[float | None]:
    """Each axis' step in µm, or None where the layer has no unit of length."""
    steps = [scale * unit for scale, unit in zip(layer.scale, layer.units, strict=True)]
    return [float(f"{abs(s.to('um').m):.9g}") if s.check("[length]") else None for s in steps]


def file_of(layer: Image) -> str | None:
    path = layer.source.path or layer.metadata.get(FILE)
    return None if path is None else str(path)


def header_of(layer: Image) -> Header:
    """What the layer's file said, corrected by what the layer now says."""
    header = layer.metadata.get(HEADER)
    if header is None and layer.source.path:
        with suppress(InputError):  # another plugin's format
            header = read_header(layer.source.path)
    header = header or Header()
    labels = "".join(str(label)[:1] for label in layer.axis_labels).upper()
    axes = header.axes if len(header.axes or "") == layer.ndim + layer.rgb else None
    if labels.endswith("YX") and set(labels) <= set("TCZYX"):
        axes = labels + "S" * layer.rgb
    elif layer.ndim == 2:
        axes = "YX" + "S" * layer.rgb
    steps = spacing_um(layer)
    z_step = steps[axes.index("Z")] if axes and "Z" in axes else None
    if axes is None and layer.ndim > 2:
        z_step = steps[-3]
    square = steps[-1] is not None and np.isclose(steps[-1], steps[-2] or 0, rtol=0.01)
    pixel = steps[-1] if square else header.pixel_um
    return replace(header, axes=axes, pixel_um=pixel, z_step_um=z_step or header.z_step_um)


def position(viewer: Viewer, layer: Image) -> tuple[int, ...]:
    """The index on each of the layer's axes that the viewer is showing."""
    at = np.rint(layer.world_to_data(viewer.dims.point))
    last = np.array(full_data(layer).shape[: layer.ndim]) - 1
    return tuple(np.clip(at, 0, last).astype(int).tolist())


def to_pixels(viewer: Viewer, layer: Image, world: Array) -> Array:
    """The layer's (row, column) at world points, given on the last two axes."""
    return np.array([layer.world_to_data([*viewer.dims.point[:-2], *p])[-2:] for p in world])


def placement(source: Image, offset: tuple[int, ...] | None = None) -> dict[str, Any]:
    """Arguments that put a new layer on `source`, with its first pixel at `offset`."""
    affine = np.array(source.affine.affine_matrix)
    if offset is not None:
        shift = np.subtract(source.data_to_world(offset), source.data_to_world([0] * source.ndim))
        affine[:-1, -1] += shift
    names = ("scale", "translate", "rotate", "shear", "units", "axis_labels", "rgb")
    return {name: getattr(source, name) for name in names} | {"affine": affine}


def appearance(source: Image) -> dict[str, Any]:
    look = {"contrast_limits": list(source.contrast_limits), "gamma": source.gamma}
    return look if source.rgb else look | {"colormap": source.colormap, "blending": source.blending}
