"""Split an image into the grey frames that the engines restore, and put them back."""

from collections.abc import Iterator

import numpy as np

from napari_delad.image import MOST_FRAME_PIXELS, Array, check_axes, check_size

LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Index = tuple[int, ...]
"""A frame's position on the stacked axes, channels first."""
Region = tuple[slice, slice]
"""Rows and columns."""
WHOLE: Region = (slice(None), slice(None))


class Stack:
    """An image seen as channels of frames. A frame is a plane, or a volume if `volumes`."""

    def __init__(self, image: Array, axes: str, volumes: bool) -> None:
        check_axes(axes, image.shape)
        spatial = "ZYX" if volumes else "YX"
        self.shape, self.axes, self.colour = image.shape, axes, "S" in axes
        rank = "CTZYXS"
        self._order = sorted(range(image.ndim), key=lambda axis: rank.index(axes[axis]))
        self._stacked = image.ndim - len(spatial) - self.colour
        self._frames = self.arranged(image)
        self.frame_shape = self._frames.shape[self._stacked :][: len(spatial)]
        check_size(self.frame_shape, "volume" if volumes else "plane", MOST_FRAME_PIXELS)
        self.count = int(np.prod(self._frames.shape[: self._stacked]))

    def arranged(self, image: Array) -> Array:
        """A view of an array like the image, indexed by frame."""
        return image.transpose(self._order)

    def unarranged(self, frame: Array) -> Array:
        """The image's own layout for one frame, or a region of one."""
        return np.ascontiguousarray(
            frame[(None,) * self._stacked].transpose(np.argsort(self._order))
        )

    def channels(self) -> Iterator[list[Index]]:
        """Yield the frames of each channel, which share one scaling and one strength."""
        split = self.axes.count("C")
        sizes = self._frames.shape[: self._stacked]
        for channel in np.ndindex(sizes[:split]):
            yield [channel + frame for frame in np.ndindex(sizes[split:])]

    def index_of(self, position: tuple[int, ...]) -> Index:
        """The frame that holds a position given on the image's own axes."""
        return tuple(position[axis] for axis in self._order[: self._stacked])

    def pixels(self, index: Index, region: Region = WHOLE) -> Array:
        frame: Array = self._frames[index]
        return frame[(..., *region, slice(None)) if self.colour else (..., *region)]

    def grey(self, index: Index, region: Region = WHOLE) -> Array:
        pixels = self.pixels(index, region)
        return luma(pixels) if self.colour else pixels.astype(np.float32, copy=False)

    def coloured(self, grey: Array, index: Index, region: Region = WHOLE) -> Array:
        """Give a restored luma the chroma and alpha of its source."""
        if not self.colour:
            return grey
        pixels = self.pixels(index, region).astype(np.float32)
        chroma = pixels[..., :3] - luma(pixels)[..., None]
        pixels[..., :3] = np.nan_to_num(chroma, copy=False, posinf=0, neginf=0) + grey[..., None]
        return pixels


def luma(pixels: Array) -> Array:
    """Written around green, so that grey stored as RGB comes out exactly."""
    red, green, blue = (pixels[..., band].astype(np.float32) for band in range(3))
    with np.errstate(invalid="ignore"):
        return np.asarray(green + LUMA[0] * (red - green) + LUMA[2] * (blue - green))
