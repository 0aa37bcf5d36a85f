"""XZ and YZ cuts through a stack and its result, which follow the canvas."""

from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from magicgui.widgets import CheckBox
from napari.layers import Image
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QGridLayout, QWidget

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.channels import Channels, parts
from napari_delad.gui.docks import Dock
from napari_delad.gui.files import header_of
from napari_delad.gui.run_plots import PlanePlot
from napari_delad.image import Array

LONGEST_CUT, DELAY_MS, LEAST_HEIGHT = 1024, 40, 90
SETTLING_MS = 1000  # the canvas shrinks in several steps when the strip opens
REDRAWN_ON = ("data", "contrast_limits", "gamma", "colormap", "visible")
SIDES = ("input", "result")
TOOLTIP = (
    "A cut through the middle of the canvas, with the plane on show dotted. Click to go there."
)


class _Cuts(NamedTuple):
    """A plane of rows along Z for each of the `SideViews.plots`, and where they lie."""

    planes: dict[tuple[str, str], Array]
    axes: str
    middle: tuple[int, ...]
    spans: dict[str, slice]


class SideViews:
    """A strip below the canvas. It cuts through the middle of what is on screen."""

    def __init__(self, dock: Dock, pair: Callable[[], tuple[Image, Image]]) -> None:
        self._dock, self._viewer, self._input_and_result = dock, dock.viewer, pair
        self.switch = CheckBox(text="Sides", tooltip="Show XZ and YZ cuts of input and result.")
        self.plots: dict[tuple[str, str], PlanePlot] = {}
        """By the axis that runs across, and by "input" or "result"."""
        self._strip: QWidget | None = None
        self._cuts: _Cuts | None = None
        self._offered = False
        self.runner = dock.new_runner(self._draw)
        self._timer = dock.new_timer(self._request)
        self._settling = dock.new_timer(self._schedule)
        self.switch.changed.connect(self._switched)
        camera = self._viewer.scene.camera.events
        for event in (
            camera.center,
            camera.zoom,
            self._viewer.dims.events.point,
            self._viewer.canvas.events.size,
        ):
            dock.listen(event, self._schedule)
        dock.listen(self._viewer.canvas.events.size, self._keep_in_view)
        dock.listen(self._viewer.layers.selection.events.changed, self._schedule)
        dock.listen(self._viewer.layers.events, self._layer_event)
        dock.on_change(self._refresh)
        dock.on_undock(self._remove)

    def offer(self) -> None:
        """Open by itself after the first run on a stack, and from then on only if asked."""
        if not self._offered and "Z" in self._dock.state.axes:
            self._offered = self.switch.value = True

    def _refresh(self) -> None:
        self.switch.visible = self.switch.value or "Z" in self._dock.state.axes
        self._schedule()

    def _switched(self, on: bool) -> None:
        if on:
            self._schedule()
        else:
            self._remove()

    def _layer_event(self, event: Any) -> None:
        if event.type in REDRAWN_ON:
            self._schedule()

    def _schedule(self, *_: object) -> None:
        if self.switch.value and not self._timer.isActive():
            self._timer.start(DELAY_MS)

    def _request(self) -> None:
        try:
            source, result = self._input_and_result()
        except InputError:
            self._remove()  # until there is a result
            return
        state = self._dock.state
        axes = state.axes if source is state.image else header_of(result).axes or ""
        if not self.switch.value or "Z" not in axes or not axes.removesuffix("S").endswith("YX"):
            self._remove()
        elif (region := layers.visible_region(self._viewer, source)) is not None:
            row, column = ((side.start + side.stop) // 2 for side in region)
            middle = (*layers.position(self._viewer, source)[:-2], row, column)
            spans = {axis: _shortened(side) for axis, side in zip("YX", region, strict=True)}
            stacks = dict(zip(SIDES, map(layers.full_data, (source, result)), strict=True))
            kept = "ZCS" if isinstance(source, Channels) else "ZS"
            self.runner.request(partial(_read, stacks, kept, _Cuts({}, axes, middle, spans)))

    def _draw(self, cuts: _Cuts) -> None:
        with suppress(InputError):  # the layers were deleted meanwhile
            images = dict(zip(SIDES, self._input_and_result(), strict=True))
            self._cuts, header = cuts, header_of(images["result"])
            if self._strip is None:
                rows = layers.full_data(images["input"]).shape[cuts.axes.index("Y")]
                if cuts.spans["Y"] == slice(0, rows):
                    self._settling.start(SETTLING_MS)
                self._add(list(cuts.planes))
            for (axis, side), plane in cuts.planes.items():
                if plane.ndim == 2 + (images[side].rgb or isinstance(images[side], Channels)):
                    plot, steps = self.plots[axis, side], (header.z_step_um, header.pixel_um)
                    plot.marked_row = cuts.middle[cuts.axes.index("Z")]
                    colours = _coloured(plane, images[side], images["result"])
                    plot.draw(plane, colours, f"{axis}Z, {side}", steps)

    def _keep_in_view(self, *_: object) -> None:
        if self._settling.isActive():
            self._viewer.fit_to_view()

    def _go_to(self, axis: str, plane: float, across: float) -> None:
        assert self._cuts is not None
        with self._dock.showing_errors():
            source, (_, axes, middle, spans) = self._input_and_result()[0], self._cuts
            index = np.array(middle, float)
            index[[axes.index("Z"), axes.index(axis)]] = round(plane), spans[axis].start + across
            world = source.data_to_world(index)
            self._viewer.dims.set_point(range(-len(world), -2), world[:-2])
            self._viewer.scene.camera.center = tuple(world[-2:])

    def _add(self, views: list[tuple[str, str]]) -> None:
        self._strip = strip = QWidget()
        layout = QGridLayout(strip)
        layout.setContentsMargins(0, 0, 0, 0)
        for axis, side in views:
            plot = PlanePlot(TOOLTIP, f"{axis.lower()}z-{side}", partial(self._go_to, axis))
            plot.setMinimumHeight(LEAST_HEIGHT)
            layout.addWidget(plot, "XY".index(axis), SIDES.index(side))
            self.plots[axis, side] = plot
        holder = self._viewer.window.add_dock_widget(strip, name="Side views", area="bottom")
        # Below the canvas alone, so that the docks beside it keep their height.
        holder.parent().setCorner(Qt.Corner.BottomLeftCorner, Qt.DockWidgetArea.LeftDockWidgetArea)
        holder.parent().setCorner(
            Qt.Corner.BottomRightCorner, Qt.DockWidgetArea.RightDockWidgetArea
        )
        holder.destroyed.connect(partial(self._closed, strip))

    def _closed(self, strip: QWidget, *_: object) -> None:
        if self._strip is not None and strip is self._strip:  # with its own button
            self._strip, self.plots = None, {}
            with suppress(RuntimeError):  # the window is closing
                strip.deleteLater()
                self.switch.value = False

    def _remove(self) -> None:
        self.runner.cancel()
        strip, self._strip, self.plots = self._strip, None, {}
        if strip is not None:
            with suppress(LookupError, RuntimeError):  # napari has removed it already
                self._viewer.window.remove_dock_widget(strip)
                strip.deleteLater()


def _shortened(side: slice) -> slice:
    excess = max(side.stop - side.start - LONGEST_CUT, 0) // 2
    return slice(side.start + excess, side.stop - excess)


def _read(stacks: dict[str, Any], kept: str, cuts: _Cuts) -> Generator[_Cuts, None, None]:
    """Read the cuts, which span the `kept` axes. Channels or colours come last."""
    planes = {}
    for across in "XY":
        spans = dict.fromkeys(kept, slice(None)) | {across: cuts.spans[across]}
        box = tuple(spans.get(axis, at) for axis, at in zip(cuts.axes, cuts.middle, strict=False))
        left = [axis for axis in cuts.axes if axis in spans]
        order = [left.index(axis) for axis in f"Z{across}CS" if axis in left]
        for side, stack in stacks.items():
            planes[across, side] = np.array(stack[box], np.float32).transpose(order)
    yield _Cuts(planes, cuts.axes, cuts.middle, cuts.spans)


def _coloured(plane: Array, image: Image, result: Image) -> Array:
    """Return a plane in the colours of its layers, less the channels that the result hides."""
    hidden = set[int]()
    if isinstance(result, Channels) and any(layer.visible for layer in parts(result)):
        hidden = {number for number, layer in result.layers.items() if not layer.visible}
    colours = np.zeros((*plane.shape[:2], 3))
    for number, layer in image.layers.items() if isinstance(image, Channels) else [(0, image)]:
        low, high = layer.contrast_limits
        shades = np.nan_to_num((plane - low) / (high - low)).clip(0, 1) ** layer.gamma
        if layer.rgb:
            colours += shades[..., :3]
        elif number not in hidden:
            mapped = layer.colormap.map(np.atleast_3d(shades)[..., number].ravel())
            colours += mapped[:, :3].reshape(colours.shape)
    return colours
