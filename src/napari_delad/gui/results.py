"""Where a run's results go: into layers and, if too large for memory, into an OME-Zarr store."""

import os
import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.events import Result
from napari_delad.gui import layers
from napari_delad.gui.files import header_of, with_placement
from napari_delad.gui.layers import ManagedLayer
from napari_delad.gui.widgets import timer
from napari_delad.image import Array, is_lazy
from napari_delad.io.recipes import recipe_to_toml
from napari_delad.pipeline.outputs import result_header

STAGES = 3
DEFER_MS = 15
UNFINISHED = "napari-delad, unfinished"
NAME_MARKS = re.compile(r" \((iterate \d+|unfinished|iterate \d+, unfinished)\)")
STORE_SUFFIX, UNFINISHED_MARK = ".ome.zarr", ".unfinished"
LONGEST_NAME = 60


class ResultLayers:
    """The layers of a run: its estimate, DELAD's Landweber stages and an estimated PSF.

    Each run gets a new estimate layer, whereas the stage layers are reused.
    """

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer
        self.source: Image | None = None
        self.estimate = ManagedLayer(viewer, "result")
        self.stages = [ManagedLayer(viewer, "stage") for _ in range(STAGES)]
        self.shown: Result | None = None
        self._step: int | None = None
        self._selected = self._hidden_too = False
        self._timer = timer(self._update_one)

    def begin(self, source: Image) -> None:
        # Stage layers are marked stale and reused, since napari is slow to delete a layer.
        for layer in filter(None, (stage.layer for stage in self.stages)):
            if layer.visible and source is not self.source:
                layer.visible = False
            layer.metadata.pop(layers.SOURCE, None)
        self.source, self.shown, self._selected = source, None, False
        self.estimate = ManagedLayer(self._viewer, "result")

    def show(
        self, result: Result, levels: list[Any] | None = None, step: int | None = None
    ) -> None:
        """Show an iterate, or its pyramid `levels` on the disk, and update the visible stages.

        `step` numbers an iterate that is not the run's final result.
        """
        self.shown, self._step = result, step
        layer = self._display(self.estimate, levels or result.image, "deconvolved")
        if layers.HEADER in layer.metadata:  # or it could be saved with an earlier recipe
            self.attach_recipe()
        for number, managed in enumerate(self.stages[: len(result.stages)]):
            if managed.layer is not None and managed.layer.visible:
                self._display_stage(number)

    def update_later(self, hidden_too: bool = True) -> None:
        """Select the estimate and add its stages, one at a time, when the GUI is next idle.

        Each is slow enough to be felt. With `hidden_too`, hidden stages are updated as well.
        """
        self._hidden_too = hidden_too
        self._timer.start(DEFER_MS)

    @property
    def pending(self) -> bool:
        return bool(self._timer.isActive())

    def attach_recipe(self) -> None:
        """Attach the recipe of the iterate on show, and put its step in the layer's name."""
        if (layer := self.estimate.layer) is None or self.shown is None:
            return
        self._set_metadata(layer, self.shown)
        marks = [] if self._step is None else [f"iterate {self._step}"]
        marks += [] if self.shown.finished else ["unfinished"]
        name = NAME_MARKS.sub("", layer.name) + f" ({', '.join(marks)})" * bool(marks)
        if name != layer.name:
            layer.name = name

    def set_file(self, path: Path) -> None:
        if self.estimate.layer is not None:
            self.estimate.layer.metadata[layers.FILE] = str(path)

    def finish(self) -> None:
        """After a run, attach the recipe and widen the contrast limits for the sharper peaks."""
        self.attach_recipe()
        self.update_later()
        if self.estimate.layer is not None and self.shown is not None:
            self._widen_contrast(self.estimate.layer, self.shown.image)

    def keep(self) -> None:
        """Copy the iterate on show to a layer of its own."""
        if self.shown is not None:
            suffix = "kept" if self.shown.finished else "kept (unfinished)"
            layer = self._display(
                ManagedLayer(self._viewer, "result"), self.shown.image.copy(), suffix
            )
            self._set_metadata(layer, self.shown)

    def show_psf(self, psf: Array) -> None:
        assert self.source is not None
        scale, units = self.source.scale[-2:], self.source.units[-2:]
        name = f"{self.source.name} PSF"
        layers.add_psf(self._viewer, psf, name, scale=scale, units=units, visible=False)

    def close(self) -> None:
        self._timer.stop()
        self.source = self.shown = None

    def _update_one(self) -> None:
        if self.shown is None or self.estimate.layer is None:
            return
        if not self._selected:
            self._viewer.layers.selection.active, self._selected = self.estimate.layer, True
            self._timer.start(DEFER_MS)
            return
        for number, (managed, stage) in enumerate(
            zip(self.stages, self.shown.stages, strict=False)
        ):
            layer = managed.layer
            if layer is None or _is_stale(layer) or (self._hidden_too and layer.data is not stage):
                self._display_stage(number)
                self._timer.start(DEFER_MS)  # one slow thing at a time
                return

    def _display_stage(self, number: int) -> None:
        assert self.shown is not None and self.source is not None
        managed, stage = self.stages[number], self.shown.stages[number]
        restyle = managed.layer is not None and _is_stale(managed.layer)
        layer = self._display(managed, stage, f"x({number + 1})", visible=False, restyle=restyle)
        layer.metadata[layers.SOURCE] = str(self.source.unique_id)

    def _display(self, managed: ManagedLayer, image: Any, suffix: str, **options: bool) -> Image:
        source = self.source
        assert source is not None
        like = self.estimate.layer or source
        arguments = layers.placement(source) | layers.appearance(like)
        return managed.show(image, f"{source.name} {suffix}", **options, **arguments)

    def _set_metadata(self, layer: Image, result: Result) -> None:
        assert self.source is not None
        header = result_header(header_of(self.source), result.recipe, result.image.shape)
        metadata = layer.metadata | {
            layers.RECIPE: recipe_to_toml(result.recipe),
            layers.PSF: result.psf,
            layers.SOURCE: str(self.source.unique_id),
            layers.HEADER: header,
            layers.SCALE: tuple(self.source.scale),
        }
        if not result.finished:  # no recipe would reproduce it
            del metadata[layers.RECIPE]
            metadata[layers.HEADER] = replace(header, recipe=None, deconvolved=UNFINISHED)
        layer.metadata = metadata

    def _widen_contrast(self, layer: Image, image: Array) -> None:
        eight_bit = self.source is not None and self.source.dtype == np.uint8
        if layer.rgb or is_lazy(image) or eight_bit:
            return
        sample = image.reshape(-1)[:: 1 + image.size // 2**18]
        sample = sample[np.isfinite(sample)]
        if sample.size:
            low, high = np.percentile(sample, [0.1, 99.9])
            limits = (min(low, layer.contrast_limits[0]), max(high, layer.contrast_limits[1]))
            if limits == tuple(layer.contrast_limits):
                return
            for other in (layer, *(stage.layer for stage in self.stages)):
                if other is not None:
                    other.contrast_limits = limits


def _is_stale(stage: Image) -> bool:
    return layers.SOURCE not in stage.metadata


class ResultStore:
    """A new OME-Zarr for a result. Its name holds ".unfinished" until it is complete."""

    def __init__(self, folder: Path, source: Image, axes: str) -> None:
        name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", source.name).lstrip(". ")[:LONGEST_NAME]
        self._folder, self._stem = folder, f"{name}_deconvolved"
        self.path = self._unused_path(UNFINISHED_MARK + STORE_SUFFIX)
        self.header = with_placement(header_of(source), axes, layers.placement(source))

    def finish(self) -> list[Any]:
        """Give the store its final name, and return its pyramid levels.

        Call this on the GUI thread, so that the layer is never drawn from the old path.
        """
        from napari_delad.io.ome_zarr import OmeZarrWriter

        try:
            self.path = self.path.rename(self._unused_path(STORE_SUFFIX))
        except OSError as error:
            raise InputError(
                f"The result is complete, but {self.path} could not be renamed: {error.strerror}."
            ) from error
        return list(OmeZarrWriter.reopen(self.path).levels)

    def _unused_path(self, suffix: str) -> Path:
        stems = (self._stem + (f"_{number}" if number > 1 else "") for number in count(1))
        paths = (self._folder / (stem + suffix) for stem in stems)
        return next(path for path in paths if not os.path.lexists(path))
