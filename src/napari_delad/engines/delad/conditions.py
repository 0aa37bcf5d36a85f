"""What the trained layers are told about a frame, in training and in use alike."""

from collections.abc import Sequence
from itertools import pairwise
from math import log

import numpy as np
from torch import Tensor

from napari_delad.engines.noise import BAND_K2, USUAL_SLOPE, Statistics
from napari_delad.image import Array

OUTLINE_STEP = 0.1  # the detail of an EDOF scene, as a share of the light
LEAST_EDOF_NOISE = 5e-4


def general_conditions(statistics: Statistics, psf_norm: float) -> list[float]:
    """Describe the spectrum and the PSF by numbers that stay within the range of the training."""
    variance = statistics.noise**2 + statistics.misfit**2
    numbers = [
        log(variance / statistics.detail**2) / 4 + 0.5,
        statistics.slope - USUAL_SLOPE,
        statistics.softness - 0.5,
        log(statistics.cutoff) / 2,
        statistics.misfit**2 / variance,
        log(psf_norm) + 1.5,
    ]
    return [float(number) for number in np.clip(numbers, -1.5, 1.5)]


def edof_conditions(bands: Sequence[float], psf: Array) -> list[float]:
    """Describe the `noise_bands`, as shares of the light, and how strong the PSF's core is."""
    noise = np.log(np.maximum(bands, LEAST_EDOF_NOISE))
    row = psf[len(psf) // 2]
    peak, beside = float(row[len(row) // 2]), float(row[len(row) // 2 - 1])
    numbers = [*((noise + 5.2) / 1.5), log(peak) / 1.5 + 2.4, 3 * beside / peak - 0.5]
    return [float(number) for number in np.clip(numbers, -2, 2)]


def edof_noise_power(bands: Sequence[float], k2: Tensor) -> Tensor:
    """``N`` at each frequency: a power law between the bands, and level beyond them."""
    powers = 2 * np.log(np.maximum(bands, LEAST_EDOF_NOISE) / OUTLINE_STEP)
    log_k2, total = k2.clamp(min=BAND_K2[-1]).log_(), k2.new_full(k2.shape, powers[0])
    for (high, low), rise in zip(pairwise(np.log(BAND_K2)), np.diff(powers), strict=True):
        total.add_((high - log_k2).clamp_(0, high - low), alpha=rise / (high - low))
    return total.exp_()
