"""Ask about napari layers, keep one up to date, and crop a large one to what is on show."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from napari import Viewer
from napari.layers import Image, Shapes

from napari_delad.errors import InputError
from napari_delad.gui.napari_private import keeping_selection
from napari_delad.image import Array, box_shape, guess_axes, is_lazy, nearest_positions

# Keys of `layer.metadata`.
ROLE = "delad_role"  # "result", "stage", "psf", "derived", or "aid" for a temporary view
RECIPE, PSF, SOURCE = "delad_recipe", "delad_psf", "delad_source"
HEADER, PRESET, SETTINGS = "delad_header", "delad_preset", "delad_settings"
FILE = "delad_file"
SCALE = "delad_scale"  # a result's original scale; its header's steps hold until that changes
AXIS_WORDS = {letter.lower(): letter for letter in "TCZYX"}
AXIS_WORDS |= {"time": "T", "channel": "C", "channels": "C", "ch": "C", "depth": "Z"}

MOST_LOADED_PIXELS = 2**25  # of a lazy layer; of a larger one, the docks read only a crop
MOST_PLANES, MARGIN = 64, 64  # a crop's depth, and the pixels around the visible region

LayerData = tuple[Any, dict[str, Any], str]
Region = tuple[slice, slice]


def images(viewer: Viewer, *roles: str | None) -> list[Image]:
    """Return the image layers with these roles. Those that the user opened have the role None."""
    layers = [layer for layer in viewer.layers if isinstance(layer, Image)]
    return [layer for layer in layers if layer.metadata.get(ROLE) in roles]


def input_and_result(viewer: Viewer, result: Image | None) -> tuple[Image, Image]:
    """Return the layer that a result was made from, and the result, or raise an `InputError`."""
    if result is None or SOURCE not in result.metadata:
        raise InputError("There is no finished result yet. Run the Deconvolve dock first.")
    for layer in viewer.layers:
        if str(layer.unique_id) == result.metadata[SOURCE]:
            return layer, result
    raise InputError("The image that this result came from is no longer open.")


def levels(layer: Image) -> list[Any]:
    """Return the layer's arrays, finest first. They may be lazy."""
    return list(layer.data) if layer.multiscale else [layer.data]


def full_data(layer: Image) -> Any:
    return levels(layer)[0]


def spacing_um(layer: Image) -> list[float | None]:
    """Return each axis' step in µm, or None where the layer has no unit of length."""
    steps = [scale * unit for scale, unit in zip(layer.scale, layer.units, strict=True)]
    # To pint, "px" is the web's pixel, and so a length.
    lengths = [s if s.check("[length]") and "pixel" not in str(s.units) else None for s in steps]
    return [None if s is None else float(f"{abs(s.to('um').m):.9g}") for s in lengths]


def file_of(layer: Image) -> str | None:
    path = layer.source.path or layer.metadata.get(FILE)
    return None if path is None else str(path)


def stated_axes(labels: Sequence[object], units: Sequence[Any]) -> str | None:
    """Return a layer's axes, less colour, if its labels or a unit of time identify them."""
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
    """Guess the axes from the shape, as `guess_axes` does, but take colour from the layer."""
    shape = full_data(layer).shape[: layer.ndim]
    volume &= len(shape) > 2
    axes = guess_axes(shape, 2 + volume)
    if axes.endswith("S"):
        axes = axes[:-1] + "C"
    return axes + "S" if layer.rgb else axes


def position(viewer: Viewer, layer: Image) -> tuple[int, ...]:
    """Return the index on each of the layer's axes that the viewer is showing."""
    at = np.rint(layer.world_to_data(viewer.dims.point))
    last = np.array(full_data(layer).shape[: layer.ndim]) - 1
    return tuple(np.clip(at, 0, last).astype(int).tolist())


def to_pixels(viewer: Viewer, layer: Image, world: Array) -> Array:
    """Convert world points on the last two axes to the layer's rows and columns."""
    return np.array([layer.world_to_data([*viewer.dims.point[:-2], *p])[-2:] for p in world])


def placement(source: Image, offset: tuple[int, ...] | None = None) -> dict[str, Any]:
    """Return the arguments that put a new layer on `source`, with its first pixel at `offset`."""
    affine = np.array(source.affine.affine_matrix)
    if offset is not None:
        shift = np.subtract(source.data_to_world(offset), source.data_to_world([0] * source.ndim))
        affine[:-1, -1] += shift
    names = ("scale", "translate", "rotate", "shear", "units", "axis_labels", "rgb")
    return {name: getattr(source, name) for name in names} | {"affine": affine}


def appearance(source: Image) -> dict[str, Any]:
    look = {"contrast_limits": list(source.contrast_limits), "gamma": source.gamma}
    return look if source.rgb else look | {"colormap": source.colormap, "blending": source.blending}


class ManagedLayer:
    """A layer that is added when first shown, updated in place, and added again if deleted."""

    def __init__(self, viewer: Viewer, role: str = "aid") -> None:
        self._viewer, self._role = viewer, role
        self._layer: ref[Image] | None = None

    @property
    def layer(self) -> Image | None:
        layer = None if self._layer is None else self._layer()
        return layer if layer is not None and layer in self._viewer.layers else None

    def owns(self, layer: Image) -> bool:
        """Whether `layer` is the managed one, even if it has just been deleted."""
        return self._layer is not None and self._layer() is layer

    def show(self, data: Any, name: str, restyle: bool = False, **arguments: Any) -> Image:
        """Show an array, or a list of pyramid levels.

        The name and `arguments` apply when the layer is added, or with `restyle`.
        """
        arrays = data if isinstance(data, list) else [data]
        multiscale, layer = len(arrays) > 1, self.layer
        data, kind = arrays if multiscale else arrays[0], (multiscale, arguments["rgb"])
        if (
            layer is None
            or (layer.multiscale, layer.rgb) != kind
            or layer.ndim + layer.rgb != arrays[0].ndim
        ):
            return self._add(data, name=name, multiscale=multiscale, **arguments)
        layer.data = data
        for attribute, value in (arguments | {"name": name}).items() if restyle else ():
            if attribute not in ("rgb", "visible") and not _same(getattr(layer, attribute), value):
                setattr(layer, attribute, value)
        return layer

    def raise_to_top(self) -> None:
        stack = self._viewer.layers
        if self.layer is not None and stack[-1] is not self.layer:
            stack.move(stack.index(self.layer), len(stack))

    def remove(self) -> None:
        layer, self._layer = self.layer, None
        if layer is not None:
            self._viewer.layers.remove(layer)

    def _add(self, data: Any, **arguments: Any) -> Image:
        self.remove()
        with keeping_selection(self._viewer):
            # napari's dask cache would go on showing what a store held before a tile was written.
            layer = self._viewer.add_image(
                data, metadata={ROLE: self._role}, cache=False, **arguments
            )
        self._layer = ref(layer)
        return layer


def add_psf(viewer: Viewer, psf: Array, name: str, **arguments: Any) -> Image:
    return ManagedLayer(viewer, "psf").show(psf, name, rgb=False, colormap="inferno", **arguments)


def _same(old: Any, new: Any) -> bool:
    return old is new or np.array_equal(getattr(old, "affine_matrix", old), new)


class Crop(NamedTuple):
    """A box within a layer, with a slice for each of the layer's axes."""

    box: tuple[slice, ...]

    @property
    def start(self) -> tuple[int, ...]:
        return tuple(side.start for side in self.box)

    def read(self, data: Any) -> Any:
        """Read the box from `data`. That may be slow, so it is for workers."""
        whole = all(side == slice(0, n) for side, n in zip(self.box, data.shape, strict=False))
        return np.asarray(data if whole else data[self.box])

    def inside(self, at: tuple[int, ...]) -> tuple[int, ...]:
        """Convert a position in the layer to the nearest position in the crop."""
        sides = zip(at, self.box, strict=True)
        return tuple(min(max(n, side.start), side.stop - 1) - side.start for n, side in sides)

    def frame_start(self, at: tuple[int, ...], axes: str, volume: bool) -> tuple[int, ...]:
        """Return the layer's index of the first pixel of the crop's frame that holds `at`."""
        spanned = "ZYX" if volume else "YX"
        places = zip(self.start, at, axes, strict=False)
        return tuple(start + (0 if axis in spanned else n) for start, n, axis in places)


def is_large(data: Any) -> bool:
    """Whether `data` is not in memory, and too large to bring in unasked."""
    return (is_lazy(data) or isinstance(data, np.memmap)) and prod(data.shape) > MOST_LOADED_PIXELS


def data_if_small(layer: Image, use: str) -> Any:
    """Return the layer's data for a `use` that needs all of it, unless it is too large."""
    if is_large(data := full_data(layer)):
        raise InputError(
            f"{layer.name} has shape {data.shape}, past the limit of {MOST_LOADED_PIXELS:,} pixels "
            f"for loading it as {use}. Crop it first."
        )
    return data


def context_sizes(settings: Mapping[str, Any]) -> dict[str, int]:
    """Return how many entries along each axis it takes to restore the plane on show."""
    rolling = settings["background"] == "rolling"
    return {
        "C": MOST_LOADED_PIXELS,  # each channel's settings go by its place among the others
        "Z": MOST_PLANES if settings["stacks"] == "volume" else 1,
        "T": int(settings["rolling_frames"]) + 1 if rolling else 1,
    }


def visible_crop(viewer: Viewer, layer: Image, axes: str, context: Mapping[str, int]) -> Crop:
    """Return all of a layer, or of a large one the `context` around the plane on show.

    If that is still too large, it is cut down to the visible region and a margin.
    """
    data = full_data(layer)
    box = [slice(0, n) for n in data.shape[: layer.ndim]]
    if not is_large(data):
        return Crop(tuple(box))
    at = position(viewer, layer)
    for number, axis in enumerate(axes.ljust(layer.ndim, "T")[: layer.ndim - 2]):
        box[number] = around(at[number], context.get(axis, 1), box[number].stop)
    if prod(box_shape(tuple(box))) > MOST_LOADED_PIXELS and (
        region := visible_region(viewer, layer)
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
    return Crop(tuple(box))


def around(middle: int, count: int, size: int) -> slice:
    """Return `middle` and the neighbours that a run would take: `count` of `size` entries."""
    near = [middle, *nearest_positions(middle, size, count - 1)]
    return slice(min(near), max(near) + 1)


def visible_region(viewer: Viewer, layer: Image) -> Region | None:
    """Return the rows and columns in the newest rectangle, or else on screen, if there are any."""
    size, ndim = full_data(layer).shape[: layer.ndim][-2:], viewer.dims.ndim
    corners = _rectangle(viewer)
    if corners is None:
        if tuple(viewer.dims.displayed) != (ndim - 2, ndim - 1):
            return slice(0, size[0]), slice(0, size[1])  # a view in 3D, or along another axis
        camera = viewer.scene.camera
        half = np.array(viewer.canvas.viewbox_size(viewer.layers)) / camera.zoom / 2
        corners = camera.center[-2:] + half * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
    pixels = to_pixels(viewer, layer, corners) + 0.5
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
