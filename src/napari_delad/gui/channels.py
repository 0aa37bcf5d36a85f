"""An image whose channels are shown as one coloured layer each, and restored and saved as one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self
from uuid import uuid4

import numpy as np
from napari.layers import Image

from napari_delad.io.header import Header

CHANNEL = "delad_channel"  # the key of a `ChannelOf` in `layer.metadata`
MOST_CHANNELS = 8  # more than this are a spectrum, and keep their slider
COVERING, ADDING = "translucent_no_depth", "additive"
COLOUR_UP_TO_NM = {490: "blue", 565: "green", 660: "magenta", 3000: "cyan"}
COLOURS = ("green", "magenta", "cyan", "yellow", "red", "blue", "bop orange", "bop purple")


class Channels:
    """The whole image behind some layers. It answers as an `Image` with a channel axis would.

    Its placement and metadata are those of its first layer, so the user's changes there apply.
    """

    rgb = False

    def __init__(self, levels: Sequence[Any], axis: int, name: str, labels: Sequence[str]) -> None:
        self.axis, self.labels, self._name, self.unique_id = axis, tuple(labels), name, uuid4()
        self.layers: dict[int, Image] = {}
        """The layer of each channel that is in the viewer."""
        self.set_levels(levels)

    def __deepcopy__(self, memo: object) -> Self:
        """napari copies a layer's metadata when it duplicates the layer."""
        return self

    def set_levels(self, levels: Sequence[Any]) -> None:
        self.multiscale, self.ndim, self.dtype = len(levels) > 1, levels[0].ndim, levels[0].dtype
        self.data = list(levels) if self.multiscale else levels[0]
        self.parts = [
            [along(level, self.axis, number) for level in levels]
            for number in range(len(self.labels))
        ]

    def adopt(self, layers: dict[int, Image]) -> None:
        for layer in layers.values():
            if layer not in self.layers.values():
                layer.events.visible.connect(self.blend)
        self.layers = dict(sorted(layers.items()))

    def blend(self, *_: object) -> None:
        """Let the lowest visible channel cover the layers below it, and the others add to it."""
        visible = [layer for layer in self.layers.values() if layer.visible]
        for layer in visible:
            wanted = COVERING if layer is visible[0] else ADDING
            if layer.blending in {COVERING, ADDING} - {wanted}:
                layer.blending = wanted

    @property
    def first(self) -> Image:
        return next(iter(self.layers.values()))

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name
        for number, layer in self.layers.items():
            layer.name = self.name_of(number)

    def name_of(self, number: int) -> str:
        return f"{self.labels[number]}: {self._name}"

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy. Assign to it to change that of all the layers."""
        return {key: value for key, value in self.first.metadata.items() if key != CHANNEL}

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        for number, layer in self.layers.items():
            layer.metadata = metadata | {CHANNEL: ChannelOf(self, number)}

    @property
    def source(self) -> Any:
        return self.first.source

    @property
    def scale(self) -> tuple[float, ...]:
        return self.with_channel(self.first.scale, 1.0)

    @property
    def translate(self) -> tuple[float, ...]:
        return self.with_channel(self.first.translate, 0.0)

    @property
    def units(self) -> tuple[Any, ...]:
        return self.with_channel(self.first.units, type(self.first.units[0])("pixel"))

    @property
    def axis_labels(self) -> tuple[str, ...]:
        return self.with_channel(self.first.axis_labels, "C")

    def world_to_data(self, point: Sequence[float]) -> Any:
        return np.array(self.with_channel(self.first.world_to_data(point), 0))

    def data_to_world(self, index: Sequence[float]) -> Any:
        return self.first.data_to_world(self.without_channel(index))

    def with_channel(self, values: Sequence[Any], own: Any) -> tuple[Any, ...]:
        return (*values[: self.axis], own, *values[self.axis :])

    def without_channel(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return (*values[: self.axis], *values[self.axis + 1 :])


class ChannelOf(NamedTuple):
    image: Channels
    number: int


def whole(layer: Any) -> Any:
    """Return the `Channels` that a layer is part of, or else the layer.

    A copy of a channel, or one whose pixels were replaced, is an image of its own.
    """
    if (own := layer.metadata.get(CHANNEL)) is not None and isinstance(layer, Image):
        finest = layer.data[0] if layer.multiscale else layer.data
        if finest is own.image.parts[own.number][0]:
            return own.image
    return layer


def parts(image: Any) -> list[Image]:
    """Return the layers that show an image."""
    return list(image.layers.values()) if isinstance(image, Channels) else [image]


def along(level: Any, axis: int, index: int | slice) -> Any:
    """Index one axis of an array without reading it, as indexing a zarr array would."""
    if not isinstance(level, np.ndarray):
        import dask.array

        if not isinstance(level, dask.array.Array):
            level = dask.array.from_array(level, name=False)
    return level[(slice(None),) * axis + (index,)]


def channel_axis(axes: str, shape: Sequence[int]) -> int | None:
    """Return the axis along which an image is shown as several layers, if it is."""
    if axes.count("C") != 1 or not axes.endswith("YX"):
        return None
    return axes.index("C") if 1 < shape[axes.index("C")] <= MOST_CHANNELS else None


def channel_labels(header: Header, count: int) -> list[str]:
    """Return the channels' names, or else their wavelengths or numbers: whichever all differ."""
    wavelengths = [nm and f"{nm:.0f} nm" for nm in header.wavelengths_nm or ()]
    choices = (header.channel_names, wavelengths)
    return _first_distinct(choices, count) or [f"ch {number}" for number in range(count)]


def channel_colours(header: Header, count: int) -> list[str]:
    """Return the file's colours, or else those of the wavelengths: whichever all differ."""
    by_wavelength = [
        next((colour for most, colour in COLOUR_UP_TO_NM.items() if nm and nm <= most), "gray")
        for nm in header.wavelengths_nm or ()
    ]
    return _first_distinct((header.colours, by_wavelength), count) or list(COLOURS[:count])


def _first_distinct(choices: Sequence[Sequence[Any] | None], count: int) -> list[str] | None:
    fitting = (own for own in choices if own and all(own) and len(own) == len(set(own)) == count)
    return next(map(list, fitting), None)
