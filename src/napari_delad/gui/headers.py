"""What a layer's file says of it, after napari has opened, split or projected it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.image import Shape
from napari_delad.io.header import CHANNEL_FIELDS, Header
from napari_delad.io.images import read_header


def header_of(layer: Image) -> Header:
    """What the layer's file said, corrected by what the layer now says."""
    header = _file_header(layer) or Header()
    axes = header.axes if len(header.axes or "") == layer.ndim + layer.rgb else None
    if (stated := layers.stated_axes(layer.axis_labels, layer.units)) is not None:
        axes = stated + "S" * layer.rgb
    letters = axes or "ZYX".rjust(layer.ndim)[-layer.ndim :]
    steps = dict(zip(letters, layers.spacing_um(layer), strict=False))
    height, width = steps.get("Y"), steps.get("X")
    square = height and width and np.isclose(height, width, rtol=0.01)
    pixel, z_step = width if square else header.pixel_um, steps.get("Z") or header.z_step_um
    return replace(header, axes=axes, pixel_um=pixel, z_step_um=z_step)


def _file_header(layer: Image) -> Header | None:
    header: Header | None = layer.metadata.get(layers.HEADER)
    if header is None and layer.source.path:
        with suppress(InputError):  # another plugin's format
            header = read_header(layer.source.path)
    return header and narrowed(header, layer.name, layers.full_data(layer).shape, layer.scale)


def narrowed(header: Header, name: str, shape: Shape, scale: Sequence[float]) -> Header:
    """Return the header of a layer that was split off, or projected from, the header's own.

    napari copies the metadata, takes away an axis, and ends each part's name in "layer 0",
    "layer 1" and so on. That number is all that tells which channel a part is.
    """
    axes, rgb = header.axes or "", len(shape) > len(scale)
    if "S" in axes and not rgb and len(axes) > len(scale):
        return replace(header, axes=axes.replace("S", ""), recipe=None, deconvolved=_made(header))
    lost = len(axes) - rgb - len(scale)
    if lost <= 0:
        return header
    steps = header.steps()
    count = len(header.channel_names or header.wavelengths_nm or ())

    def misfit(start: int) -> tuple[bool, bool]:
        left = axes[:start] + axes[start + lost :]
        channels = shape[left.index("C")] if "C" in left and count else count
        own = [steps.get(axis, 1) for axis in left[: len(scale)]]
        return channels != count, not np.allclose(own, scale)

    start = min(range(max(len(scale) - 1, 1)), key=misfit)
    gone, left = axes[start : start + lost], axes[:start] + axes[start + lost :]
    lists: dict[str, Any] = {}
    if "C" in gone:
        ending = re.search(r"( layer \d+)+$", name)
        numbers = re.findall(r"\d+", ending[0] if ending else "")[-lost:]
        number = int(numbers[gone.index("C")]) if len(numbers) == lost else None
        lists = {field: _entry(getattr(header, field), number) for field in CHANNEL_FIELDS}
    return replace(header, axes=left, recipe=None, deconvolved=_made(header), **lists)


def _made(header: Header) -> str | None:
    """A part of a result is still deconvolved, though the whole's recipe does not give it."""
    return header.deconvolved if header.recipe is None else "napari-delad"


def _entry(values: tuple[Any, ...] | None, number: int | None) -> tuple[Any, ...] | None:
    """Of an unknown channel, only what all channels share is known."""
    if values is None:
        return None
    own = values if number is None else values[number : number + 1]
    return own[:1] if len(set(own)) == 1 and own[0] else None


def adopt(viewer: Viewer, layer: Image) -> None:
    """Keep the header with the layer, and show the layer as our own reader would.

    napari's TIFF reader drops the voxel size. It is put back only if that moves the layer against
    no other.
    """
    if (header := _file_header(layer)) is None:
        return
    stale = {layers.RECIPE} if header.recipe is None else set()
    kept = {key: value for key, value in layer.metadata.items() if key not in stale}
    layer.metadata = kept | {layers.HEADER: header}
    axes, steps = (header.axes or "").removesuffix("S"), header.steps()
    if len(axes) != layer.ndim:
        return
    alone = all(other is layer or not _in_pixels(other) for other in viewer.layers)
    untouched = _in_pixels(layer) and not np.any(layer.translate) and set(layer.scale) == {1}
    if layer.source.path and "X" in steps and untouched and alone:
        shown = layers.position(viewer, layer)
        layer.scale = [steps.get(axis, 1.0) for axis in axes]
        layer.units = [("s" if a == "T" else "um") if a in steps else "pixel" for a in axes]
        layer.axis_labels = tuple(axes)
        viewer.dims.set_point(range(-layer.ndim, 0), layer.data_to_world(shown))
        viewer.reset_view()
    dims = viewer.dims
    if (
        "Z" in axes[:-3]
        and tuple(dims.order) == tuple(range(dims.ndim))
        and dims.ndim >= layer.ndim
    ):
        # In 3D napari shows the last three of these.
        depth = dims.ndim - layer.ndim + axes.index("Z")
        others = [axis for axis in dims.order[:-2] if axis != depth]
        dims.order = (*others, depth, *dims.order[-2:])


def _in_pixels(layer: Any) -> bool:
    return all(str(unit) == "pixel" for unit in layer.units)
