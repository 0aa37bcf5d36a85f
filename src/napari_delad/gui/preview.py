"""The live preview: the visible region, or a drawn rectangle, restored as the settings change."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from magicgui.widgets import CheckBox
from napari.layers import Shapes

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.bench import Order
from napari_delad.gui.controls import timer
from napari_delad.gui.dock import Dock
from napari_delad.gui.parts import Part, Region, is_large, part_on_show, region_on_show, spans
from napari_delad.gui.run_panel import METHOD_NAMES
from napari_delad.gui.slot import Slot
from napari_delad.gui.workers import Lane
from napari_delad.image import Array

if TYPE_CHECKING:
    from napari_delad.pipeline.scene import Scene


class Patch(NamedTuple):
    pixels: Array
    offset: tuple[int, ...]
    fitted: dict[str, float]
    exact: bool
    method: str = "fast"


class _Measured(NamedTuple):
    data: Any
    part: Part
    scene: "Scene"


class Preview:
    def __init__(self, dock: Dock) -> None:
        self._dock, self._bench, self._viewer = dock, dock.bench, dock.viewer
        self.slot = Slot(self._viewer)
        self.lane: Lane[Patch] = Lane(self._show, dock.message.complain)
        self.switch = CheckBox(
            text="Preview",
            tooltip="Restore what is on screen, or a rectangle drawn in a Shapes layer, as you "
            "change the settings: EDOF plankton as Run would, and all else with the fast solver.",
        )
        self.switch.changed.connect(self._switched)
        self._measured: _Measured | None = None
        self._asked: tuple[Any, ...] = ()
        self._source: Any = None
        # One request serves all the events of a single drag or zoom.
        self._timer = timer(self._request)
        camera, dims = self._viewer.scene.camera.events, self._viewer.dims.events
        for event in (camera.center, camera.zoom, dims.point, self._viewer.canvas.events.size):
            dock.listen(event, self._schedule)
        dock.listen(self._viewer.layers.events, self._layer_event)
        dock.keep_fresh(self._schedule)
        dock.on_dismissal(self.end)
        dock.on_close(self.lane.close, self._timer.stop, self._release)

    def end(self) -> None:
        self.switch.value = False

    def _switched(self, on: bool) -> None:
        if on:
            self._schedule()
        else:
            self.lane.cancel()
            self._release()
            self.slot.remove()

    def _release(self) -> None:
        self._measured, self._asked, self._source = None, (), None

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
            at, region = layers.position(self._viewer, source), region_on_show(self._viewer, source)
            asked = (dict(bench.values), bench.psf_layer, bench.flat_layer, at[:-2], region)
            if asked != self._asked and region is not None:
                part = part_on_show(self._viewer, source, bench.axes, spans(bench.values))
                self._asked = asked
                self.lane.request(lambda: self._restore(order, part, at, region))

    def _layer_event(self, event: Any) -> None:
        if isinstance(event.source, Shapes) and event.type in ("data", "visible"):
            self._schedule()

    def _restore(
        self, order: Order, part: Part, at: tuple[int, ...], region: Region
    ) -> Generator[Patch | None, None, None]:
        # Imported in the worker, so that opening a dock does not wait for torch.
        from napari_delad.pipeline.fitting import missing_width
        from napari_delad.pipeline.known import known_psf
        from napari_delad.pipeline.preview import glance, preview
        from napari_delad.pipeline.scene import Scene

        corner, at = (region[0].start, region[1].start), part.inside(at)
        rows, columns = (
            slice(side.start - start, side.stop - start)
            for side, start in zip(region, part.start[-2:], strict=True)
        )
        recipe, cached = order.recipe(), self._measured
        if (
            cached is None
            or cached.data is not order.data
            or cached.part != part
            or not cached.scene.serves(recipe)
        ):
            pixels = part.of(order.data)
            if len(at) == 2 and (rough := glance(pixels, recipe, (rows, columns))) is not None:
                yield Patch(rough, corner, {}, False)
            cached = self._measured = _Measured(order.data, part, Scene(pixels, recipe))
        scene, fitted = cached.scene, missing_width(cached.scene, recipe)
        recipe, stack = recipe.changed(**fitted), scene.stack
        if not stack.axes.rstrip("S").endswith("YX"):
            raise InputError("The preview needs Y and X to be the image's last axes.")
        psf = known_psf(scene, recipe)
        assert psf is not None
        offset = (*part.frame_start(at, stack.axes, stack.volumes)[:-2], *corner)
        for answer in preview(scene, recipe, psf, stack.index_of(at), (rows, columns)):
            yield answer and Patch(answer.pixels, offset, fitted, answer.exact, answer.method)

    def _show(self, patch: Patch) -> None:
        source = self._source
        if source is not self._bench.image or source is None:
            return
        placement = layers.placement(source, patch.offset)
        arguments = placement | layers.appearance(source)
        layer = self.slot.show(patch.pixels, f"{source.name} preview", **arguments)
        if not np.array_equal(layer.affine.affine_matrix, placement["affine"]):
            layer.affine = placement["affine"]
        text = f"Preview of {METHOD_NAMES[patch.method]}."
        if is_large(layers.full_data(source)):
            text += " This large image was measured only around the part on show."
        self._dock.message.say(text if patch.exact else "Refining…")
        if any(self._bench.values[name] is None for name in patch.fitted):
            self._bench.set("fitted", **patch.fitted)
