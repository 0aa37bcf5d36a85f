"""Views of a result beside its input."""

from collections.abc import Callable
from typing import Any

import dask.array
import numpy as np
from magicgui.widgets import CheckBox, Slider
from napari.layers import Image

from napari_delad.gui import layers
from napari_delad.gui.docks import Dock
from napari_delad.gui.layers import ManagedLayer
from napari_delad.gui.widgets import row

LINKED = ("contrast_limits", "gamma")
CURTAIN_STEPS = 1000


class ComparePanel:
    """Shows a result beside its input, behind a curtain or in a grid."""

    def __init__(self, dock: Dock, pair: Callable[[], tuple[Image, Image]]) -> None:
        self._dock, self._viewer, self._input_and_result = dock, dock.viewer, pair
        self.before = ManagedLayer(self._viewer)
        self._linked: list[Image] = []
        self._visibility: dict[Any, bool] = {}
        self._gridded = False
        self.curtain = CheckBox(text="Curtain", tooltip="Show the input left of a movable edge.")
        self.edge = Slider(
            value=CURTAIN_STEPS // 2, max=CURTAIN_STEPS, readout=False, tooltip="Move the curtain."
        )
        self.grid = CheckBox(text="Grid", tooltip="Show input, stages and result side by side.")
        self.widget = row(self.grid, self.curtain, self.edge)
        self.curtain.changed.connect(lambda on: self._switch(on, self.grid, self._draw_curtain))
        self.grid.changed.connect(lambda on: self._switch(on, self.curtain, self._show_grid))
        self.edge.changed.connect(self._moved)
        self._ending = dock.new_timer(self.end)
        dock.listen(self._viewer.layers.events.removed, self._layer_removed)
        dock.on_undock(self.end)
        dock.on_close(self._unlink)

    def end(self) -> None:
        self.curtain.value = self.grid.value = False

    def _switch(self, on: bool, other: CheckBox, begin: Callable[[], None]) -> None:
        """Begin one view in place of the `other`, or put the layers back as they were."""
        if on:
            other.value = False
            with self._dock.showing_errors():
                begin()
            return
        self._unlink()
        self.before.remove()
        for layer, visible in self._visibility.items():
            layer.visible = visible
        if self._gridded:
            self._viewer.canvas.grid.enabled = False
            self._viewer.fit_to_view()
        self._visibility, self._gridded = {}, False

    def _moved(self) -> None:
        if self.curtain.value:
            with self._dock.showing_errors():
                self._draw_curtain()
        else:
            self.curtain.value = True

    def _draw_curtain(self) -> None:
        source, result = self._input_and_result()
        left = [self._left_of_edge(level, source.ndim - 1) for level in layers.levels(source)]
        arguments = layers.placement(source) | layers.appearance(result)
        arguments["blending"] = "opaque"
        before = self.before.show(left, f"{source.name} before", **arguments)
        self.before.raise_to_top()
        if not self._linked:
            result.visible = True
            self._link([result, before])

    def _left_of_edge(self, level: Any, axis: int) -> Any:
        width = max(1, level.shape[axis] * self.edge.value // CURTAIN_STEPS)
        # Slicing a zarr array would read it.
        if not isinstance(level, np.ndarray | dask.array.Array):
            level = dask.array.from_array(level, name=False)
        return level[(slice(None),) * axis + (slice(width),)]

    def _layer_removed(self, event: Any) -> None:
        if event.value in self._linked:
            self._ending.start(0)  # napari is still in the middle of removing it
        self._visibility.pop(event.value, None)

    def _show_grid(self) -> None:
        source, result = self._input_and_result()
        stages = [
            layer
            for layer in layers.images(self._viewer, "stage")
            if layer.metadata.get(layers.SOURCE) == str(source.unique_id)
        ]
        shown, order = [source, *stages, result], self._viewer.layers
        self._visibility = {layer: layer.visible for layer in order}
        for layer in order:
            layer.visible = layer in shown
        if stages and order.index(result) < order.index(stages[-1]):
            order.move(order.index(result), order.index(stages[-1]) + 1)
        self._link([result, source, *stages])
        self._viewer.canvas.grid.enabled = self._gridded = True
        self._viewer.fit_to_view()

    def _link(self, group: list[Image]) -> None:
        self._linked = group
        for layer in group[1:]:
            for name in LINKED:
                setattr(layer, name, getattr(group[0], name))
        self._viewer.layers.link_layers(group, LINKED)

    def _unlink(self) -> None:
        if self._linked:
            self._viewer.layers.unlink_layers(self._linked, LINKED)
        self._linked = []
