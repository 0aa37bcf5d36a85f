"""What the docks need to know about napari layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image

from napari_delad.image import Array, guess_axes

# Keys of `layer.metadata`.
ROLE = "delad_role"  # "result", "stage", "psf", "derived", or "aid" for what only serves to look at
RECIPE, PSF, SOURCE = "delad_recipe", "delad_psf", "delad_source"
HEADER, PRESET, SETTINGS = "delad_header", "delad_preset", "delad_settings"
FILE = "delad_file"
SCALE = "delad_scale"  # a result's scale as it was made; while that stands, its header's steps hold
AXIS_WORDS = {letter.lower(): letter for letter in "TCZYX"}
AXIS_WORDS |= {"time": "T", "channel": "C", "channels": "C", "ch": "C", "depth": "Z"}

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
    # To pint, "px" is the web's pixel, and so a length.
    lengths = [s if s.check("[length]") and "pixel" not in str(s.units) else None for s in steps]
    return [None if s is None else float(f"{abs(s.to('um').m):.9g}") for s in lengths]


def file_of(layer: Image) -> str | None:
    path = layer.source.path or layer.metadata.get(FILE)
    return None if path is None else str(path)


def stated_axes(labels: Sequence[object], units: Sequence[Any]) -> str | None:
    """A layer's axes apart from colour, if its labels or a unit of time give them away."""
    if len(labels) == 2:
        return "YX"
    # Rows and columns are taken as stored, so that a PSF layer is never turned against its image.
    named = "".join(AXIS_WORDS.get(str(label).lower(), "?") for label in labels).replace("XY", "YX")
    if named.replace("T", "").replace("C", "") in ("YX", "ZYX"):
        return named
    timed = "".join("T" if (1 * unit).check("[time]") else "?" for unit in units[:-2])
    if timed.endswith("T?") and (1 * units[-3]).check("[length]"):
        timed = timed[:-1] + "Z"
    return timed.replace("?", "C") + "YX" if "T" in timed else None


def guessed_axes(layer: Image, volume: bool) -> str:
    """Like `guess_axes`, but it is the layer that knows whether it is colour."""
    shape = full_data(layer).shape[: layer.ndim]
    volume &= len(shape) > 2
    axes = guess_axes(shape, 2 + volume)
    if axes.endswith("S"):
        axes = axes[:-1] + "C"
    return axes + "S" if layer.rgb else axes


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
