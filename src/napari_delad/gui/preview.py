"""The live preview: the visible region, or a drawn rectangle, restored as the settings change."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from magicgui.widgets import CheckBox
from napari.layers import Shapes
from qtpy.QtCore import QTimer

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.bench import Order
from napari_delad.gui.dock import Dock
from napari_delad.gui.workers import Lane
from napari_delad.image import Array

if TYPE_CHECKING:
    from napari_delad.pipeline.scene import Scene

Region = tuple[slice, slice]


class Patch(NamedTuple):
    pixels: Array
    offset: tuple[int, ...]
    fitted: dict[str, float]
    exact: bool


class Preview:
    def __init__(self, dock: Dock) -> None:
        self._dock, self._bench, self._viewer = dock, dock.bench, dock.viewer
        self.slot = layers.Slot(self._viewer)
        self.lane: Lane[Patch] = Lane(self._show, dock.message.complain)
        self.switch = CheckBox(
            text="Preview",
            tooltip="Restore what is on screen, or a rectangle drawn in a Shapes layer, with the "
            "fast solver as you change the settings.",
        )
        self.switch.changed.connect(self._switched)
        self._scene: tuple[Any, Scene] | None = None
        self._asked: tuple[Any, ...] = ()
        self._source: Any = None
        # One request serves all the events of a single drag or zoom.
        self._timer = QTimer()
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._request)
        camera, dims = self._viewer.scene.camera.events, self._viewer.dims.events
        for event in (camera.center, camera.zoom, dims.point, self._viewer.canvas.events.size):
            dock.listen(event, self._schedule)
        dock.keep_fresh(self._schedule)
        dock.on_close(self.lane.close, self._timer.stop, self._release)

    def _switched(self, on: bool) -> None:
        if on:
            self._schedule()
        else:
            self.lane.cancel()
            self._release()
            self.slot.remove()

    def _release(self) -> None:
        self._scene, self._asked, self._source = None, (), None

    def _schedule(self, *_: object) -> None:
        if self.switch.value:
            self._timer.start(0)

    def _request(self) -> None:
        if not self.switch.value:
            return
        bench, source = self._bench, self._bench.image
        if source is not self._source:
            self.lane.cancel()
            self._release()
            self._source = source
            self.slot.remove()
        with self._dock.reporting():
            order = bench.order()
            if not bench.has_psf:
                raise InputError(
                    "The preview needs a PSF. Choose one, or Run to have it estimated."
                )
            at, region = layers.position(self._viewer, source), self._region()
            asked = (dict(bench.values), bench.psf_layer, bench.flat_layer, at[:-2], region)
            if asked != self._asked and region is not None:
                self._asked = asked
                self.lane.request(lambda: self._restore(order, at, region))

    def _region(self) -> Region | None:
        viewer, source = self._viewer, self._bench.image
        assert source is not None
        camera = viewer.scene.camera
        half = np.array(viewer.canvas.viewbox_size(viewer.layers)) / camera.zoom / 2
        corners = camera.center[-2:] + half * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
        for shapes in (layer for layer in viewer.layers if isinstance(layer, Shapes)):
            shapes.events.data.connect(self._schedule)
            for outline, kind in zip(shapes.data, shapes.shape_type, strict=True):
                if kind == "rectangle" and shapes.visible:
                    corners = np.array([shapes.data_to_world(point)[-2:] for point in outline])
        pixels = layers.to_pixels(viewer, source, corners) + 0.5
        size = layers.full_data(source).shape[: source.ndim][-2:]
        top, left = np.clip(np.floor(pixels.min(0)), 0, size).astype(int).tolist()
        bottom, right = np.clip(np.ceil(pixels.max(0)), 0, size).astype(int).tolist()
        return (slice(top, bottom), slice(left, right)) if bottom > top and right > left else None

    def _restore(
        self, order: Order, at: tuple[int, ...], region: Region
    ) -> Generator[Patch | None, None, None]:
        # Imported in the worker, so that opening a dock does not wait for torch.
        from napari_delad.pipeline.estimation import known_psf
        from napari_delad.pipeline.fitting import missing_width
        from napari_delad.pipeline.preview import glance, preview
        from napari_delad.pipeline.scene import Scene

        recipe, cached = order.recipe(), self._scene
        if cached is None or cached[0] is not order.data or not cached[1].serves(recipe):
            if len(at) == 2 and (rough := glance(order.data, recipe, region)) is not None:
                yield Patch(rough, (region[0].start, region[1].start), {}, False)
            cached = self._scene = (order.data, Scene(order.data, recipe))
        scene, fitted = cached[1], missing_width(cached[1], recipe)
        recipe, stack = recipe.changed(**fitted), scene.stack
        if not stack.axes.rstrip("S").endswith("YX"):
            raise InputError("The preview needs Y and X to be the image's last axes.")
        psf = known_psf(scene, recipe)
        assert psf is not None
        whole = "Z" * (len(stack.frame_shape) == 3)
        leading = [0 if axis == whole else n for axis, n in zip(stack.axes, at[:-2], strict=False)]
        offset = (*leading, region[0].start, region[1].start)
        for answer in preview(scene, recipe, psf, stack.index_of(at), region):
            yield None if answer is None else Patch(answer.pixels, offset, fitted, answer.exact)

    def _show(self, patch: Patch) -> None:
        source = self._source
        if source is not self._bench.image or source is None:
            return
        placement = layers.placement(source, patch.offset)
        arguments = placement | layers.appearance(source)
        layer = self.slot.show(patch.pixels, f"{source.name} preview", **arguments)
        if not np.array_equal(layer.affine.affine_matrix, placement["affine"]):
            layer.affine = placement["affine"]
        self._dock.message.say("Preview of the fast solver." if patch.exact else "Refining…")
        if any(self._bench.values[name] is None for name in patch.fitted):
            self._bench.set("fitted", **patch.fitted)
