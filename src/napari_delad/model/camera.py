"""Measure the camera behind photon-limited data from how its noise grows with the light.

variance = gain (level - offset + pedestal)

The pedestal is the light whose photon noise would equal the noise in the dark.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from napari_delad.image import Array
from napari_delad.model.noise import LEAST_NOISE
from napari_delad.psf.measure import Core, measure_core

BLOCK_SIDE = 8
MOST_BLOCKS = 20_000  # of each frame
FEWEST_BLOCKS = 24
THIRD_DIFFERENCE = np.array([1, -3, 3, -1]) / 20**0.5
LUCK = 0.4  # how far the lowest blocks of an even ground lie under it, in a pixel's deviations
GROUND_QUANTILE = 0.25
HAZE_DEPTH = {2: 2, 3: 12}  # a stack's haze is far more even than a plane's
LEAST_PEDESTAL = 0.02  # of the mean light; keeps ratios finite on exact zeros
LARGEST_PEDESTAL = 0.25  # of the brightest level; a larger one would only slow Richardson-Lucy down


@dataclass(frozen=True)
class Camera:
    """All on the scale of the frames that were measured."""

    offset: float
    """The level without light, or that of an even ground if the frames have one."""
    gain: float
    """The rise in level for one photon; 0 if the noise does not grow with the light."""
    pedestal: float
    noise: float
    """The deviation at the mean level."""
    light: float
    """The mean level above the offset."""
    peak: float
    """The brightest level above the offset, over a few pixels."""
    core: Core
    """The PSF as these frames sample it."""

    def relative_variance(self, levels: Tensor) -> Tensor:
        """The noise's variance at these `levels`, over that at the mean level."""
        return (levels - (self.offset + self.light)).mul_(self.gain / self.noise**2).add_(1)


def photon_limited(camera: Camera) -> bool:
    """Whether photon noise outweighs all other noise in the bright parts."""
    return camera.gain * camera.peak > camera.noise**2 - camera.gain * camera.light


def measure_camera(
    frames: Sequence[Array],
    psf: Array,
    zero: float,
    offset: float | None,
    unobserved: Sequence[Array | None] = (),
) -> Camera:
    """`zero` is the value of grey level 0 in `frames`.

    An `offset` overrides the measured one, unless it lies above the light as in inverted frames.
    """
    blocks = starmap(_blocks, zip_longest(frames, unobserved))
    levels, variances, observed, means = map(np.concatenate, zip(*blocks, strict=True))
    brightest = float(levels.max())
    if observed.any():
        levels, variances = levels[observed], variances[observed]
    gain, intercept = _photon_transfer(levels, variances)
    mean = float(means.mean())

    def variance_at(level: float) -> float:
        return max(gain * level + intercept, 0)

    if offset is None or offset > mean:
        darkest, ground = map(float, np.quantile(levels, [0.002, GROUND_QUANTILE]))
        darkest = min(darkest + LUCK * variance_at(darkest) ** 0.5, ground)
        # Under haze or a textured scene, the dark level lies further down than any block.
        offset = darkest - HAZE_DEPTH[psf.ndim] * (ground - darkest)
        for bound in (zero, -intercept / gain if gain else -np.inf):
            if bound <= ground:
                offset = max(offset, min(bound, darkest))
    noise = max(variance_at(mean) ** 0.5, LEAST_NOISE)
    light = max(mean - offset, noise / 100)
    peak = max(brightest - offset, light)
    pedestal = min(variance_at(offset) / gain if gain else np.inf, LARGEST_PEDESTAL * peak)
    if np.count_nonzero(variances) < min(FEWEST_BLOCKS, len(variances) / 2):
        pedestal = 0  # a few points on a ground without any noise
    pedestal = max(pedestal, LEAST_PEDESTAL * light)
    return Camera(offset, gain, pedestal, noise, light, peak, measure_core(psf, frames[0].shape))


def _blocks(frame: Array, unobserved: Array | None) -> tuple[Array, Array, Array, Array]:
    """Measure small squares: their mean, and their variance at the finest scale.

    Also return whether each is wholly observed, and the mean of the frame's observed pixels.
    """
    fine = level = _squares(frame).astype(np.float64)
    for axis in (1, 2):
        if fine.shape[axis] > 3:
            # Each pixel counts in the level as much as it does in the variance.
            fine = sliding_window_view(fine, 4, axis) @ THIRD_DIFFERENCE
            level = sliding_window_view(level, 4, axis) @ THIRD_DIFFERENCE**2
    observed = np.ones(len(level), bool)
    if unobserved is not None and not unobserved.all():
        observed[:], frame = ~_squares(unobserved).any((1, 2)), frame[~unobserved]
    mean = np.array([frame.mean(dtype=np.float64)])
    return level.mean((1, 2)), np.square(fine).mean((1, 2)), observed, mean


def _squares(frame: Array) -> Array:
    height, width = (min(n, BLOCK_SIDE) for n in frame.shape[-2:])
    squares = sliding_window_view(frame, (height, width), (-2, -1))
    squares = squares[..., ::height, ::width, :, :]
    count = squares.size // (height * width)
    picks = np.linspace(0, count - 1, min(count, MOST_BLOCKS)).astype(int)
    return np.asarray(squares[np.unravel_index(picks, squares.shape[:-2])])


def _photon_transfer(levels: Array, variances: Array) -> tuple[float, float]:
    """Fit ``variance = gain level + intercept``, with a gain of 0 if the rise is not clear."""
    noisy = variances > 0  # clipped or blanked parts say nothing of the camera
    if np.count_nonzero(noisy) < FEWEST_BLOCKS:
        return 0.0, float(variances.mean())
    levels, variances = levels[noisy], variances[noisy]
    design = np.column_stack([levels, np.ones_like(levels)])
    model = np.full_like(levels, variances.mean())
    least = np.quantile(variances, 0.1) + 1e-4 * variances.mean()
    for _ in range(8):
        # Blocks that hold sharp detail must not pass for noisy ones.
        capped = np.minimum(variances, 5 * model)
        weighted = design / model[:, None]
        covariance = np.linalg.pinv(weighted.T @ weighted)
        gain, intercept = covariance @ (weighted.T @ (capped / model))
        model = np.maximum(gain * levels + intercept, least)
    if gain < 4 * np.std(capped / model) * covariance[0, 0] ** 0.5:
        return 0.0, float(capped.mean())
    return float(gain), float(intercept)
