"""A line that the user drags across the image, with the grey levels along it."""

from collections.abc import Callable

import numpy as np
from napari.layers import Image, Shapes

from napari_delad.errors import InputError
from napari_delad.gui import layers, parts
from napari_delad.gui.controls import AFTER, BEFORE, button
from napari_delad.gui.dock import Dock
from napari_delad.gui.plots import Curves
from napari_delad.image import Array
from napari_delad.measure.diagnostics import line_profile


class ProfileLine:
    def __init__(self, dock: Dock, pair: Callable[[], tuple[Image, Image]]) -> None:
        """`pair` gives the input and the result, or raises an `InputError`."""
        self._dock, self._viewer, self._pair = dock, dock.viewer, pair
        self._line: Shapes | None = None
        self.button = button("Line profile", "Add a line to plot along; drag it.", self._add)
        self.curves = Curves("Grey levels along the line.", "pixels along the line", 150)
        dock.listen(self._viewer.dims.events.point, self.plot)
        dock.on_close(self._drop)

    def plot(self, *_: object) -> None:
        line = self._line
        if line is None or line not in self._viewer.layers or not line.data:
            return
        with self._dock.reporting():
            source, result = self._pair()
            vertices, axes = self._vertices(line, source)
            for name, colour, layer in (("input", BEFORE, source), ("result", AFTER, result)):
                levels = self._levels(layer, vertices, axes)
                self.curves.draw(name, colour, np.arange(len(levels)), levels)

    def _vertices(self, line: Shapes, layer: Image) -> tuple[Array, list[int]]:
        """The line's vertices in pixels of the layer's two axes on show, and those axes."""
        dims = self._viewer.dims
        shown = list(dims.displayed)
        axes = sorted(axis - (dims.ndim - layer.ndim) for axis in shown)
        if len(axes) != 2 or axes[0] < 0:
            raise InputError("The line profile needs a 2D view of the image.")
        world = np.tile(dims.point, (len(line.data[-1]), 1)).astype(float)
        drawn = np.array([line.data_to_world(point) for point in line.data[-1]])
        world[:, shown] = drawn[:, self._on_canvas()]
        return np.array([layer.world_to_data(point)[axes] for point in world]), axes

    def _on_canvas(self) -> list[int]:
        """Which of a 2D layer's axes napari draws down the canvas, and which across it."""
        dims = self._viewer.dims
        return [axis - (dims.ndim - 2) for axis in dims.order if axis >= dims.ndim - 2]

    def _levels(self, layer: Image, vertices: Array, axes: list[int]) -> Array:
        """Reads only the box around the line."""
        data = layers.full_data(layer)
        last = np.array(data.shape)[axes] - 1
        low = np.clip(np.floor(vertices.min(0)), 0, last).astype(int)
        high = np.clip(np.ceil(vertices.max(0)), 0, last).astype(int) + 1
        if parts.is_large(data) and np.prod(high - low) > parts.MOST_LOADED_PIXELS:
            raise InputError("The line spans too much of this large image. Shorten it.")
        box: list[int | slice] = list(layers.position(self._viewer, layer))
        for axis, start, stop in zip(axes, low.tolist(), high.tolist(), strict=True):
            box[axis] = slice(start, stop)
        return line_profile(np.asarray(data[tuple(box)]), vertices - low)

    def _add(self) -> None:
        with self._dock.reporting():
            source = self._pair()[0]
            if self._line not in self._viewer.layers:
                self._drop()
                camera = self._viewer.scene.camera
                reach = np.array([0, self._viewer.canvas.size[1] / camera.zoom / 6])
                ends = np.array([camera.center[-2:] - reach, camera.center[-2:] + reach])
                self._line = self._viewer.add_shapes(
                    [ends[:, self._on_canvas()]],
                    shape_type="line",
                    name="Line profile",
                    edge_color=BEFORE,
                    edge_width=2 / camera.zoom,
                    units=source.units[-2:],
                )
                self._line.mode = "direct"
                self._line.events.set_data.connect(self.plot)
            self.plot()

    def _drop(self) -> None:
        if self._line is not None:
            self._line.events.set_data.disconnect(self.plot)
