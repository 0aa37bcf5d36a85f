"""Let ``device="auto"`` take a GPU only once it has restored a tiny image as the CPU does.

torch lists GPUs for which it has no kernels, and some of its releases give wrong results on one.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage

from napari_delad.device import choose_device
from napari_delad.errors import warning
from napari_delad.image import Array

TOLERANCE_DB = 0.05


class Case(NamedTuple):
    """A simulated image, with its truth and the settings that restore it."""

    image: Array
    truth: Array
    settings: dict[str, Any]

    def psnr(self, device: str) -> float:
        """Restore the image on a device, and return the result's PSNR."""
        from napari_delad.pipeline.run import deconvolve  # which itself asks for a device

        result = deconvolve(self.image, **self.settings | {"device": device}).image
        error = np.mean(np.square(result - self.truth, dtype=float))
        return float(10 * np.log10(float(np.ptp(self.truth)) ** 2 / error))


def smallest_case() -> Case:
    """Return a case that takes FFTs, convolutions and the matrix products of the patch prior."""
    rng = np.random.default_rng(0)
    truth = np.kron(rng.uniform(50, 250, (6, 6)), np.ones((8, 8)))
    image = ndimage.gaussian_filter(truth, 1.5) + rng.normal(size=truth.shape)
    return Case(image, truth, {"sigma_px": 1.5, "method": "delad", "steps": 2})


@cache
def fault_of(device: str) -> str | None:
    """Return why a device cannot be trusted, or None if it can."""
    if device == "cpu":
        return None
    case = smallest_case()
    try:
        there = case.psnr(device)
    except (RuntimeError, NotImplementedError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    difference = there - case.psnr("cpu")
    return None if abs(difference) <= TOLERANCE_DB else f"it is {difference:+.2f} dB off the CPU"


def working_device(name: str) -> torch.device:
    """Return the device of that name. For "auto", the CPU stands in for a faulty GPU."""
    device = choose_device(name)
    return choose_device("cpu") if name == "auto" and fault_of(device.type) else device


def device_warnings(name: str) -> tuple[str, ...]:
    """Say so if "auto" passes over a GPU."""
    if name != "auto" or not (fault := fault_of(kind := choose_device(name).type)):
        return ()
    return (warning(f"The {kind} device failed a test ({fault}), so the CPU was used."),)
