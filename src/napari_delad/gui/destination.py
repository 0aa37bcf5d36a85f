"""Where the result of a layer goes that is too large to hold: a new OME-Zarr on the disk."""

import os
import re
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.bench import Bench
from napari_delad.gui.controls import PathBox
from napari_delad.gui.headers import header_of
from napari_delad.gui.parts import is_large
from napari_delad.gui.writer import placed
from napari_delad.image import MOST_IMAGE_PIXELS, is_lazy

SUFFIX, UNFINISHED = ".ome.zarr", ".unfinished"
LONGEST_NAME = 60


class Destination:
    """The store's name says that it is unfinished for as long as it is."""

    def __init__(self, folder: Path, source: Image, axes: str) -> None:
        name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", source.name).lstrip(". ")[:LONGEST_NAME]
        self._folder, self._stem = folder, f"{name}_deconvolved"
        self.path = self._free(UNFINISHED + SUFFIX)
        self.header = placed(header_of(source), axes, layers.placement(source))

    def finish(self) -> list[Any]:
        """Give the store its final name, and return its levels there.

        This is for the GUI's thread, so that the layer is never drawn from a name that has gone.
        """
        from napari_delad.io.canvas import Canvas

        try:
            self.path = self.path.rename(self._free(SUFFIX))
        except OSError as error:
            raise InputError(
                f"The result is complete, but {self.path} could not be renamed: {error.strerror}."
            ) from error
        return list(Canvas.reopen(self.path).levels)

    def _free(self, suffix: str) -> Path:
        stems = (self._stem + (f"_{number}" if number > 1 else "") for number in count(1))
        paths = (self._folder / (stem + suffix) for stem in stems)
        return next(path for path in paths if not os.path.lexists(path))


class DestinationChooser:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.folder = PathBox(
            "Store in",
            "This image is restored into a new OME-Zarr in this folder, and not into memory.",
            "store_folder",
        )
        self.widget = self.folder.with_label()

    def refresh(self) -> None:
        self.widget.visible = self._needed()
        self.folder.native.setPlaceholderText(str(self._usual_folder()))

    def new(self) -> Destination | None:
        """A place for the next result, unless that can stay in memory."""
        image, folder = self._bench.image, self.folder.path or self._usual_folder()
        return Destination(folder, image, self._bench.axes) if self._needed() else None

    def _needed(self) -> bool:
        if self._bench.image is None:
            return False
        data = layers.full_data(self._bench.image)
        budgeted = is_lazy(data) and self._bench.values["memory_gb"] is not None
        return budgeted or is_large(data) or prod(data.shape) > MOST_IMAGE_PIXELS

    def _usual_folder(self) -> Path:
        """Beside the image's file, whose disk is at least of the right size."""
        file = None if self._bench.image is None else layers.file_of(self._bench.image)
        if file is not None and os.access(Path(file).parent, os.W_OK):
            return Path(file).absolute().parent
        return Path.home() / "napari-delad"
