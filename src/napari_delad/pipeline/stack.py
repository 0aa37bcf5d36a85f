"""Split an image into the grey frames that the engines restore, and put them back."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from napari_delad.image import Array, Box, binned, check_axes

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SEEN_SIDE = 1024
FOREIGN_DETAIL = 0.25  # of the luma's power

Index = tuple[int, ...]
"""A frame's position on the stacked axes, channels first."""
Region = tuple[slice, slice]
"""Rows and columns."""


class Stack:
    """An image seen as channels of frames. A frame is a plane, or a volume if `volumes`.

    The image may be lazy; only what is asked for is read.
    """

    def __init__(self, image: Any, axes: str, volumes: bool, dyes: bool = False) -> None:
        """With `dyes`, each colour is a channel of its own. Otherwise the luma is restored."""
        check_axes(axes, image.shape)
        self.image, self.shape, self.axes = image, tuple(image.shape), axes
        self.colour, self.dyes, self.volumes = "S" in axes and not dyes, dyes, volumes
        roles, self._channel_axes = "CSTZYX" if dyes else "CTZYXS", axes.count("C") + dyes
        self._order = sorted(range(len(axes)), key=lambda axis: roles.index(axes[axis]))
        sizes = tuple(self.shape[axis] for axis in self._order)[: len(axes) - self.colour]
        self._counts, self.frame_shape = sizes[: -2 - volumes], sizes[-2 - volumes :]
        self.count = prod(self._counts)

    def place(self, index: Index, box: Box = ()) -> Box:
        """Where a box of a frame lies on the image's own axes."""
        parts = [slice(at, at + 1) for at in index]
        parts += [slice(None)] * (len(self.frame_shape) - len(box))
        parts += [*box, slice(None)]
        return tuple(parts[self._order.index(axis)] for axis in range(len(self.shape)))

    def unarranged(self, frame: Array) -> Array:
        """The image's own layout for one frame, or a box of one."""
        return np.ascontiguousarray(
            frame[(None,) * len(self._counts)].transpose(np.argsort(self._order))
        )

    def channels(self) -> Iterator[list[Index]]:
        """Yield the frames of each channel, which share one scaling and one strength."""
        split = self._channel_axes
        for channel in np.ndindex(self._counts[:split]):
            yield [channel + frame for frame in np.ndindex(self._counts[split:])]

    def neighbours(self, index: Index, count: int) -> list[Index]:
        """The frames nearest in time."""
        if "T" not in self.axes:
            return []
        axis = self._channel_axes + self.axes.count("T") - 1
        times = around(index[axis], self._counts[axis], count)
        return [(*index[:axis], time, *index[axis + 1 :]) for time in times]

    def index_of(self, position: tuple[int, ...]) -> Index:
        """The frame that holds a position given on the image's own axes, less any colour."""
        if self.dyes:
            position = (*position[: self.axes.index("S")], 0, *position[self.axes.index("S") :])
        return tuple(position[axis] for axis in self._order[: len(self._counts)])

    def colours_of(self, index: Index) -> list[Index]:
        """The frames that make up one picture with this one."""
        if not self.dyes:
            return [index]
        at = self._channel_axes - 1
        return [(*index[:at], dye, *index[at + 1 :]) for dye in range(self._counts[at])]

    def arranged(self, block: Array) -> Array:
        """Undo `unarranged`."""
        return np.asarray(block.transpose(self._order)[(0,) * len(self._counts)])

    def pixels(self, index: Index, box: Box = ()) -> Array:
        return self.arranged(np.asarray(self.image[self.place(index, box)]))

    def tones(self, index: Index, box: Box = ()) -> Array:
        """Grey levels, in whatever type they are stored."""
        pixels = self.pixels(index, box)
        return luma(pixels) if self.colour else pixels

    def grey(self, index: Index, box: Box = ()) -> Array:
        return self.tones(index, box).astype(np.float32, copy=False)

    def coloured(self, grey: Array, index: Index, box: Box = ()) -> Array:
        """Give a restored luma the chroma and alpha of its source."""
        if not self.colour:
            return grey
        pixels = self.pixels(index, box).astype(np.float32)
        chroma = pixels[..., :3] - luma(pixels)[..., None]
        pixels[..., :3] = np.nan_to_num(chroma, copy=False, posinf=0, neginf=0) + grey[..., None]
        return pixels


def holds_dyes(stack: Stack) -> bool:
    """Whether the colours are fluorescence channels: on a dark ground, with details of their own.

    In a photograph or a stained section, every colour shows the same outlines.
    """
    if not stack.colour or min(stack.frame_shape[-2:]) < 16:
        return False
    middle = [
        slice(max(n - SEEN_SIDE, 0) // 2, (n + SEEN_SIDE) // 2) for n in stack.frame_shape[-2:]
    ]
    planes = [slice(n // 2, n // 2 + 1) for n in stack.frame_shape[:-2]]
    frames = next(stack.channels())
    pixels = stack.pixels(frames[len(frames) // 2], (*planes, *middle))
    colours = np.moveaxis(pixels.reshape(pixels.shape[-3:])[..., :3], -1, 0).astype(np.float32)
    colours = binned(np.nan_to_num(colours, posinf=0, neginf=0), 2)
    low, ground, high = np.percentile(colours.mean(0), [0.5, 50, 99.9])
    details = np.concatenate([np.diff(colours, axis=axis).reshape(3, -1) for axis in (1, 2)], 1)
    shared = LUMA @ details
    # Restoring the luma would add its details to each colour, whether that has them or not.
    foreign = np.square(details - shared).sum(1).max()
    return bool(ground - low < high - ground and foreign > FOREIGN_DETAIL * np.square(shared).sum())


def around(position: int, length: int, count: int) -> list[int]:
    """The `count` other positions in a series that lie nearest to one."""
    first = max(min(position - count // 2, length - 1 - count), 0)
    return [at for at in range(first, min(first + count + 1, length)) if at != position]


def luma(pixels: Array) -> Array:
    """Written around green, so that grey stored as RGB comes out exactly."""
    red, green, blue = (pixels[..., band].astype(np.float32) for band in range(3))
    with np.errstate(invalid="ignore"):
        return np.asarray(green + LUMA[0] * (red - green) + LUMA[2] * (blue - green))
