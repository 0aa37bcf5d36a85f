"""The level under a frame, below which Richardson-Lucy cannot go."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from napari_delad.image import Box, box_shape, whole_box
from napari_delad.model.noise import Camera

POOL_SIDE = 3  # so that noise and dead pixels do not count as dark parts
TILT_GAIN = 2


class Ramp(NamedTuple):
    """A linear function on a frame."""

    level: float
    """At the frame's first pixel."""
    slopes: tuple[float, ...] = ()

    def on(self, box: Box, device: torch.device) -> Tensor:
        if not self.slopes:
            return torch.full((), self.level, device=device)
        ramp = torch.full(box_shape(box), self.level, device=device)
        for axis, (part, slope) in enumerate(zip(box, self.slopes, strict=True)):
            ramp.movedim(axis, -1).add_(slope * torch.arange(part.start, part.stop, device=device))
        return ramp


def ground_under(samples: Sequence[Tensor], shape: tuple[int, ...], camera: Camera) -> Ramp:
    """Return the channel's offset, lowered for a frame with darker parts, which it would erase.

    `samples` are the frame itself, or parts of one that is too large to hold.

    Light that is mostly a linear gradient gets that gradient as its ground: a blur leaves one as it
    is, yet it may need a negative scene beyond the frame.
    """
    darkest = min(map(_darkest, samples))
    if (frame := samples[0]).shape == shape:
        mean, tilt = float(frame.mean()), _tilt(frame)
        lowest = _darkest(tilt.on(whole_box(shape), frame.device).neg_().add_(frame))
        if TILT_GAIN * (mean - lowest) < mean - darkest:
            return tilt._replace(level=tilt.level + lowest - camera.noise)
    dark_noise = max(camera.noise**2 - camera.gain * camera.light, 0) ** 0.5
    return Ramp(camera.offset + 2 * min(darkest - (camera.offset - 2 * dark_noise), 0))


def _darkest(frame: Tensor) -> float:
    height, width = (min(n, POOL_SIDE) for n in frame.shape[-2:])
    return float(avg_pool2d(frame[None], (height, width), (height, width)).min())


def _tilt(frame: Tensor) -> Ramp:
    """The linear function with a mean of zero that fits `frame` best."""
    level, slopes = 0.0, []
    for axis, n in enumerate(frame.shape):
        position = torch.arange(n, device=frame.device) - (n - 1) / 2
        profile = frame.mean([other for other in range(frame.ndim) if other != axis])
        slopes.append(float(profile.dot(position) / position.dot(position)) if n > 1 else 0.0)
        level -= slopes[-1] * (n - 1) / 2
    return Ramp(level, tuple(slopes))
