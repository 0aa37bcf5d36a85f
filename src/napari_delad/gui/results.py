"""Show iterates as layers: the estimate, the Landweber stages and a blind run's kernel."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from napari import Viewer
from napari.layers import Image
from qtpy.QtCore import QTimer

from napari_delad.events import Result
from napari_delad.gui import layers
from napari_delad.image import Array
from napari_delad.io.recipes import recipe_to_toml

STAGES = 3
BREATH_MS = 15


class ResultLayers:
    """Each run gets a result layer of its own; the stage layers serve one run after another."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer
        self.source: Image | None = None
        self.estimate = layers.Slot(viewer, "result")
        self.stages = [layers.Slot(viewer, "stage") for _ in range(STAGES)]
        self.shown: Result | None = None
        self._selected = False
        self._then: Callable[[], None] = lambda: None
        self._timer = QTimer()
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._catch_up)

    def begin(self, source: Image) -> None:
        # Stage layers are disowned and later refitted, since napari is slow to delete a layer.
        for layer in filter(None, (stage.layer for stage in self.stages)):
            layer.visible &= source is self.source
            layer.metadata.pop(layers.SOURCE, None)
        self.source, self.shown, self._selected = source, None, False
        self.estimate = layers.Slot(self._viewer, "result")

    def show(self, result: Result, then: Callable[[], None] = lambda: None) -> None:
        """Show the estimate now and its stages soon after, and `then` call back."""
        self.shown, self._then = result, then
        self._put(self.estimate, result.image, "deconvolved")
        if not self._timer.isActive():
            self._timer.start(BREATH_MS)

    def label(self) -> None:
        """Attach the recipe of the iterate on show."""
        if self.estimate.layer is not None and self.shown is not None:
            self._describe(self.estimate.layer, self.shown)

    def settle(self) -> None:
        """After a run: attach the recipe, and make room for the sharper peaks."""
        self.label()
        if self.estimate.layer is not None and self.shown is not None:
            self._widen_contrast(self.estimate.layer, self.shown.image)

    def keep(self) -> None:
        """Copy the iterate on show to a layer of its own."""
        if self.shown is not None:
            layer = self._put(layers.Slot(self._viewer, "result"), self.shown.image.copy(), "kept")
            self._describe(layer, self.shown)

    def show_psf(self, psf: Array) -> None:
        assert self.source is not None
        scale, units = self.source.scale[-2:], self.source.units[-2:]
        name = f"{self.source.name} PSF"
        slot = layers.Slot(self._viewer, "psf")
        slot.show(psf, name, rgb=False, scale=scale, units=units, colormap="inferno", visible=False)

    def close(self) -> None:
        self._timer.stop()
        self.source = self.shown = None

    def _catch_up(self) -> None:
        """Select the estimate and show its stages, one slow thing at a time."""
        if not self._selected and self.estimate.layer is not None:
            self._viewer.layers.selection.active, self._selected = self.estimate.layer, True
            self._timer.start(BREATH_MS)
            return
        stages = () if self.shown is None else self.shown.stages
        for number, (slot, stage) in enumerate(zip(self.stages, stages, strict=False), 1):
            new = slot.layer is None or layers.SOURCE not in slot.layer.metadata
            layer = self._put(slot, stage, f"x({number})", visible=False, refit=new)
            layer.metadata[layers.SOURCE] = str(self.source and self.source.unique_id)
            if new:
                self._timer.start(BREATH_MS)
                return
        self._then()

    def _put(self, slot: layers.Slot, image: Array, suffix: str, **options: bool) -> Image:
        source = self.source
        assert source is not None
        like = self.estimate.layer or source
        arguments = layers.placement(source) | layers.appearance(like)
        return slot.show(image, f"{source.name} {suffix}", **options, **arguments)

    def _describe(self, layer: Image, result: Result) -> None:
        assert self.source is not None
        header = replace(
            layers.header_of(self.source), axes=result.recipe.axes, recipe=result.recipe
        )
        layer.metadata = layer.metadata | {
            layers.RECIPE: recipe_to_toml(result.recipe),
            layers.PSF: result.psf,
            layers.SOURCE: str(self.source.unique_id),
            layers.HEADER: header,
        }

    def _widen_contrast(self, layer: Image, image: Array) -> None:
        if layer.rgb or (self.source is not None and self.source.dtype == np.uint8):
            return
        sample = image.reshape(-1)[:: 1 + image.size // 2**18]
        sample = sample[np.isfinite(sample)]
        if sample.size:
            low, high = np.percentile(sample, [0.1, 99.9])
            limits = (min(low, layer.contrast_limits[0]), max(high, layer.contrast_limits[1]))
            for other in (layer, *(stage.layer for stage in self.stages)):
                if other is not None:
                    other.contrast_limits = limits
