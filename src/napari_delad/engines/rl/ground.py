"""The level under a frame, below which Richardson-Lucy cannot go."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from napari_delad.engines.camera import Camera

POOL_SIDE = 3  # so that noise and dead pixels do not count as dark parts
TILT_GAIN = 2


def ground_under(observed: Tensor, camera: Camera) -> Tensor:
    """Return the channel's offset, lowered for a frame with darker parts, which it would erase.

    Light that is mostly a linear gradient gets that gradient as its ground: a blur leaves one as it
    is, yet it may need a negative scene beyond the frame.
    """
    mean, noise = observed.mean(), camera.noise
    dark_noise = max(noise**2 - camera.gain * camera.light, 0) ** 0.5
    darkest = _darkest(observed)
    tilt = _tilt(observed)
    lowest = _darkest(observed - tilt)
    if TILT_GAIN * (mean - lowest) < mean - darkest:
        return tilt.add_(lowest - noise)
    shortfall: Tensor = (darkest - (camera.offset - 2 * dark_noise)).clamp(max=0)
    return shortfall.mul_(2).add_(camera.offset)


def _darkest(frame: Tensor) -> Tensor:
    height, width = (min(n, POOL_SIDE) for n in frame.shape[-2:])
    return avg_pool2d(frame[None], (height, width), (height, width)).min()


def _tilt(frame: Tensor) -> Tensor:
    """The linear function with a mean of zero that fits `frame` best."""
    tilt = torch.zeros_like(frame)
    for axis, n in enumerate(frame.shape):
        if n > 1:
            position = torch.linspace(-1, 1, n, device=frame.device)
            profile = frame.mean([other for other in range(frame.ndim) if other != axis])
            slope = profile.dot(position) / position.dot(position)
            tilt.movedim(axis, -1).add_(slope * position)
    return tilt
