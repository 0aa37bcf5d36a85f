"""A layer that a dock adds and keeps up to date."""

from typing import Any
from weakref import ref

import numpy as np
from napari import Viewer
from napari.layers import Image

from napari_delad.gui import layers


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

    def show(self, data: Any, name: str, refit: bool = False, **arguments: Any) -> Image:
        """Show an array, or a list of pyramid levels.

        The name and `arguments` apply when the layer is added, or with `refit`.
        """
        levels = data if isinstance(data, list) else [data]
        multiscale, layer = len(levels) > 1, self.layer
        data, kind = levels if multiscale else levels[0], (multiscale, arguments["rgb"])
        if (
            layer is None
            or (layer.multiscale, layer.rgb) != kind
            or layer.ndim + layer.rgb != levels[0].ndim
        ):
            return self._add(data, name=name, multiscale=multiscale, **arguments)
        layer.data = data
        for attribute, value in (arguments | {"name": name}).items() if refit else ():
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
        stack, selected = self._viewer.layers, self._viewer.layers.selection.active
        # Selecting a layer takes napari as long as adding it, and together they stall the GUI.
        stack._activate_on_insert = False
        try:
            # napari's dask cache would go on showing what a store held before a tile was written.
            layer = self._viewer.add_image(
                data, metadata={layers.ROLE: self._role}, cache=False, **arguments
            )
        finally:
            stack._activate_on_insert = True
        if selected is not None and stack.selection.active is not selected:
            stack.selection.active = selected
        self._layer = ref(layer)
        return layer


def _same(old: Any, new: Any) -> bool:
    return old is new or np.array_equal(getattr(old, "affine_matrix", old), new)
