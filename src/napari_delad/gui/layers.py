"""What the docks need to know about napari layers."""

from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import ref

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


def images(viewer: Viewer, *roles: str | None) -> list[Image]:
    """The image layers with these roles; None is the role of the user's own."""
    layers = [layer for layer in viewer.layers if isinstance(layer, Image)]
    return [layer for layer in layers if layer.metadata.get(ROLE) in roles]


def full_data(layer: Image) -> Any:
    """The layer's full-resolution array, which may still be lazy."""
    return layer.data[0] if layer.multiscale else layer.data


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
    return tuple(np.clip(at, 0, np.array(full_data(layer).shape[: layer.ndim]) - 1).astype(int))


def shown_plane(viewer: Viewer, layer: Image, data: Any = None) -> Array:
    """The plane on show of the layer, or of `data` that is shaped like it."""
    return np.asarray((full_data(layer) if data is None else data)[position(viewer, layer)[:-2]])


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


def _same(old: Any, new: Any) -> bool:
    return old is new or np.array_equal(getattr(old, "affine_matrix", old), new)


class Slot:
    """A layer that is added when first shown, updated in place, and added again if deleted."""

    def __init__(self, viewer: Viewer, role: str = "aid") -> None:
        self._viewer, self._role = viewer, role
        self._layer: ref[Image] | None = None

    @property
    def layer(self) -> Image | None:
        layer = None if self._layer is None else self._layer()
        return layer if layer is not None and layer in self._viewer.layers else None

    def held(self, layer: Image) -> bool:
        """Whether `layer` is this slot's, even if it has just been deleted."""
        return self._layer is not None and self._layer() is layer

    def show(self, data: Array, name: str, **arguments: Any) -> Image:
        """The name and `arguments` apply when the layer is added, or with `refit=True`."""
        layer, refit = self.layer, arguments.pop("refit", False)
        if layer is not None and layer.data.ndim == data.ndim and layer.rgb == arguments["rgb"]:
            layer.data = data
            for attribute, value in (arguments | {"name": name}).items() if refit else ():
                if attribute not in ("rgb", "visible") and not _same(
                    getattr(layer, attribute), value
                ):
                    setattr(layer, attribute, value)
            return layer
        self.remove()
        stack, selected = self._viewer.layers, self._viewer.layers.selection.active
        # Selecting a layer takes napari as long as adding it, and together they stall the GUI.
        stack._activate_on_insert = False
        try:
            layer = self._viewer.add_image(
                data, name=name, multiscale=False, metadata={ROLE: self._role}, **arguments
            )
        finally:
            stack._activate_on_insert = True
        if selected is not None and stack.selection.active is not selected:
            stack.selection.active = selected
        self._layer = ref(layer)
        return layer

    def raise_to_top(self) -> None:
        layers = self._viewer.layers
        if self.layer is not None and layers[-1] is not self.layer:
            layers.move(layers.index(self.layer), len(layers))

    def remove(self) -> None:
        layer, self._layer = self.layer, None
        if layer is not None:
            self._viewer.layers.remove(layer)
