"""What the trained layers are told about a frame, in training and in use alike."""

from math import log

import numpy as np

from napari_delad.engines.noise import USUAL_SLOPE, Statistics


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
