"""Which part of a layer a dock looks at, so that a large lazy one is never loaded whole."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from napari import Viewer
from napari.layers import Image, Shapes

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.image import box_shape, is_lazy
from napari_delad.pipeline import stack

MOST_LOADED_PIXELS = 2**25
MOST_PLANES = 64
MARGIN = 64

Region = tuple[slice, slice]


class Part(NamedTuple):
    """A box of a layer, with all of the layer's axes."""

    box: tuple[slice, ...]

    @property
    def start(self) -> tuple[int, ...]:
        return tuple(side.start for side in self.box)

    def of(self, data: Any) -> Any:
        """Read the box from `data`. That may be slow, so it is for workers."""
        whole = all(side == slice(0, n) for side, n in zip(self.box, data.shape, strict=False))
        return np.asarray(data if whole else data[self.box])

    def inside(self, at: tuple[int, ...]) -> tuple[int, ...]:
        """The position in the part that is nearest to one in the layer."""
        sides = zip(at, self.box, strict=True)
        return tuple(min(max(n, side.start), side.stop - 1) - side.start for n, side in sides)

    def frame_start(self, at: tuple[int, ...], axes: str, volume: bool) -> tuple[int, ...]:
        """Where in the layer the frame begins that holds `at`, a position in the part."""
        spanned = "ZYX" if volume else "YX"
        places = zip(self.start, at, axes, strict=False)
        return tuple(start + (0 if axis in spanned else n) for start, n, axis in places)


def is_large(data: Any) -> bool:
    """Whether `data` is not in memory, and too large to bring in unasked."""
    return (is_lazy(data) or isinstance(data, np.memmap)) and prod(data.shape) > MOST_LOADED_PIXELS


def small_data(layer: Image, use: str) -> Any:
    """The layer's data, for a use that needs all of it at once."""
    if is_large(data := layers.full_data(layer)):
        raise InputError(
            f"{layer.name} has shape {data.shape}, past the limit of {MOST_LOADED_PIXELS:,} pixels "
            f"for loading it as {use}. Crop it first."
        )
    return data


def spans(settings: Mapping[str, Any]) -> dict[str, int]:
    """How many entries along each axis it takes to restore the plane on show."""
    rolling = settings["background"] == "rolling"
    return {
        "C": MOST_LOADED_PIXELS,  # each channel's settings go by its place among the others
        "Z": MOST_PLANES if settings["stacks"] == "volume" else 1,
        "T": int(settings["rolling_frames"]) + 1 if rolling else 1,
    }


def part_on_show(viewer: Viewer, layer: Image, axes: str, spans: Mapping[str, int]) -> Part:
    """All of a layer; of a large one, the `spans` around the plane or else the region on show."""
    data = layers.full_data(layer)
    box = [slice(0, n) for n in data.shape[: layer.ndim]]
    if not is_large(data):
        return Part(tuple(box))
    at = layers.position(viewer, layer)
    for number, axis in enumerate(axes.ljust(layer.ndim, "T")[: layer.ndim - 2]):
        box[number] = around(at[number], spans.get(axis, 1), box[number].stop)
    if prod(box_shape(tuple(box))) > MOST_LOADED_PIXELS and (
        region := region_on_show(viewer, layer)
    ):
        box[-2:] = (
            slice(max(side.start - MARGIN, 0), min(side.stop + MARGIN, whole.stop))
            for side, whole in zip(region, box[-2:], strict=True)
        )
    if prod(box_shape(tuple(box))) > MOST_LOADED_PIXELS:
        raise InputError(
            f"{layer.name} is too large to load whole. Zoom in on a part of it, or draw a "
            "rectangle in a Shapes layer."
        )
    return Part(tuple(box))


def around(middle: int, count: int, size: int) -> slice:
    """`count` entries on an axis of `size`: `middle`, and the neighbours that a run would take."""
    near = [middle, *stack.around(middle, size, count - 1)]
    return slice(min(near), max(near) + 1)


def region_on_show(viewer: Viewer, layer: Image) -> Region | None:
    """The rows and columns in the newest rectangle drawn, or else on screen; None if none are."""
    size, ndim = layers.full_data(layer).shape[: layer.ndim][-2:], viewer.dims.ndim
    corners = _rectangle(viewer)
    if corners is None:
        if tuple(viewer.dims.displayed) != (ndim - 2, ndim - 1):
            return slice(0, size[0]), slice(0, size[1])  # a view in 3D, or along another axis
        camera = viewer.scene.camera
        half = np.array(viewer.canvas.viewbox_size(viewer.layers)) / camera.zoom / 2
        corners = camera.center[-2:] + half * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
    pixels = layers.to_pixels(viewer, layer, corners) + 0.5
    top, left = np.clip(np.floor(pixels.min(0)), 0, size).astype(int).tolist()
    bottom, right = np.clip(np.ceil(pixels.max(0)), 0, size).astype(int).tolist()
    return (slice(top, bottom), slice(left, right)) if bottom > top and right > left else None


def _rectangle(viewer: Viewer) -> Any:
    for shapes in reversed(viewer.layers):
        if isinstance(shapes, Shapes) and shapes.visible:
            for outline, kind in zip(shapes.data[::-1], shapes.shape_type[::-1], strict=True):
                if kind == "rectangle":
                    return np.array([shapes.data_to_world(point)[-2:] for point in outline])
    return None
