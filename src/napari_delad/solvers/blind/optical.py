"""Fit the blurs that lenses make to the rings of the spectrum.

A smooth kernel leaves few marks on edges, and a free-form estimate of it is mostly noise. A shape
with one width is pinned down by the fall of the power with frequency.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from math import ceil, log, sqrt

import numpy as np
import torch
from scipy import ndimage
from scipy.special import j1
from torch import Tensor

from napari_delad.image import Array
from napari_delad.model.operators import squared
from napari_delad.solvers.blind.kernels import framed, odd, resampled
from napari_delad.solvers.blind.rings import SCENE_SOFTNESS, Rings

START_CREDIT = 10.0


@dataclass(frozen=True)
class Family:
    """Kernels of one shape, at widths from `least` to `most` that rise by the factor `step`."""

    profile: Callable[[Array], Array]
    """The brightness at a radius, which is given in widths like `reach` and `span`."""
    reach: float
    span: float
    """The side that holds the bulk of the kernel."""
    least: float
    most: float
    step: float
    cost: float = 0
    halo: bool = False

    def widths(self, bound: int) -> list[float]:
        count = log(min(self.most, (bound + 1) / self.span) / self.least, self.step)
        return [self.least * self.step**index for index in range(int(count + 1))]

    def draw(self, width: float) -> Array:
        """Average the profile over each pixel of one quadrant, and mirror that."""
        n = ceil(self.reach * width) + 1
        fine = 8 if n < 32 else 4
        along = ((np.arange(n * fine, dtype=np.float32) + 0.5) / fine - 0.5) / width
        quadrant = self.profile(np.hypot(along[:, None], along)).reshape(n, fine, n, fine)
        return np.pad(quadrant.mean((1, 3)), (n - 1, 0), "reflect")


FAMILIES = (
    Family(lambda r: np.exp(-r * r / 2), 4, 4, 0.4, 16, 1.06),
    Family(lambda r: 1.0 * (r < 1), 1, 2, 1.5, 40, 1.035, cost=1),
    Family(lambda r: (j1(3.8317 * r) / r) ** 2, 3, 2, 2.5, 24, 1.07, cost=1),
    # The means of discs whose radius sweeps sinusoidally and linearly, as in an EDOF exposure.
    Family(lambda r: np.sqrt((1 - r * r).clip(0)) / r, 1, 1.8, 3, 90, 1.09, cost=2, halo=True),
    Family(lambda r: (1 - r).clip(0) / r, 1, 1.6, 4, 90, 1.12, cost=8, halo=True),
)


@dataclass(frozen=True)
class Fit:
    """The best kernel of a family."""

    kernel: Tensor
    deviance: float
    halo: bool


def optical_fits(rings: Rings, bound: int, start: Tensor | None) -> Iterator[Fit | None]:
    """Yield the best fit of each family, and None along the way so that the caller can stop."""
    for family in FAMILIES:
        transfers = []
        for width in (widths := family.widths(bound)):
            transfers.append(_family_transfer(family, width))
            if len(transfers) % 4 == 0:
                yield None
        if widths:
            index, softness, deviance = rings.best(transfers)
            kernel = _softened(family.draw(widths[index]), softness, bound)
            yield Fit(kernel, deviance + family.cost, family.halo)
    if start is not None:
        zooms = np.geomspace(0.5, 2, 33).tolist()
        sizes = [min(bound, odd(len(start) * zoom + 2)) for zoom in zooms]
        kernels = [
            resampled(start.cpu(), size, zoom, torch.zeros(2)).numpy()
            for size, zoom in zip(sizes, zooms, strict=True)
        ]
        yield None
        index, softness, deviance = rings.best([_ring_transfer(kernel) for kernel in kernels])
        yield Fit(_softened(kernels[index], softness, bound), deviance - START_CREDIT, False)


def gaussian(sigma: float, bound: int) -> Tensor:
    """A Gaussian kernel of at most `bound` pixels a side."""
    reach = min(ceil(3 * sigma), bound // 2)
    profile = (-0.5 * (torch.arange(-reach, reach + 1) / max(sigma, 1e-3)).square()).exp()
    return profile.outer(profile) / profile.sum() ** 2


def _softened(shape: Array, softness: float, bound: int) -> Tensor:
    if softness > SCENE_SOFTNESS:
        shape = ndimage.gaussian_filter(np.pad(shape, 3), sqrt(softness**2 - SCENE_SOFTNESS**2))
    return framed(torch.from_numpy(shape).float(), min(bound, len(shape)))


@cache
def _family_transfer(family: Family, width: float) -> Array:
    return _ring_transfer(family.draw(width))


def _ring_transfer(kernel: Array) -> Array:
    """The frequencies of rings and the mean ``|H|^2`` on them, as two rows."""
    n = 128 if len(kernel) < 20 else 256 if len(kernel) < 48 else 512
    gain = squared(torch.fft.rfft2(torch.from_numpy(kernel / kernel.sum()).float(), (n, n)))
    labels, counts, frequency = _ring_labels(n)
    return np.asarray(torch.stack([frequency, torch.bincount(labels, gain.flatten()) / counts]))


@cache
def _ring_labels(n: int) -> tuple[Tensor, Tensor, Tensor]:
    frequency = torch.hypot(torch.fft.fftfreq(n)[:, None], torch.fft.rfftfreq(n)).flatten()
    labels = (frequency * n).round().long()
    counts = torch.bincount(labels)
    return labels, counts, torch.bincount(labels, frequency) / counts
