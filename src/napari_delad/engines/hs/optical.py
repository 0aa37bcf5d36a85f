"""Fit the blurs that lenses make to the rings of the spectrum.

A smooth kernel leaves few marks on edges, and a free-form estimate of it is mostly noise. A shape
with one width is pinned down by the fall of the power with frequency,

    P = A (k2 + knee^2)^-slope |H|^2 G^2 + sigma^2

where G is a small Gaussian. Up to `SCENE_SOFTNESS` it is the scene's; the rest is blur.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import ceil, log, sqrt

import numpy as np
import torch
from scipy import ndimage
from scipy.special import j1
from torch import Tensor

from napari_delad.engines.blur import squared
from napari_delad.engines.hs.kernels import framed, odd, resampled
from napari_delad.engines.hs.spectrum import Spectrum
from napari_delad.image import Array

SCENE_SOFTNESS = 0.5
SOFTNESS_COSTS = {0.0: 1.0, SCENE_SOFTNESS: 0.0, 0.75: 2.0, 1.1: 8.0}
SCENES = (
    *product((1.0, 1.25, 1.5), (0.0, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0)),
    *product((0.3, 0.5, 0.75), (0.0, 0.25)),
)
"""Slopes and knees. Edges have a slope of 1.5, photographs 1, filaments 0.5 and points 0."""
RING_ERROR = 0.1  # the scene's model describes no ring better than this
LARGE_OBJECTS = 0.012  # cycles per pixel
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


def optical_fits(rings: "Rings", bound: int, start: Tensor | None) -> Iterator[Fit | None]:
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


class Rings:
    """Whittle's likelihood of the ring means, maximised over the scene and the noise."""

    def __init__(self, spectrum: Spectrum, noise: float) -> None:
        self.frequency, ring_power, counts = spectrum.rings()
        self.power = ring_power.clamp_min(noise**2 / 2)  # below this, only the taper's leak is left
        # Narrower rings repeat the scene's quirks, and a few large objects rule the lowest ones.
        error = RING_ERROR**2 * max(1, len(counts) / 170) + (LARGE_OBJECTS / self.frequency) ** 4
        self.trust = 1 / (1 / counts + error)
        self.noise = noise
        k2 = (2 * torch.sin(torch.pi * self.frequency / sqrt(2))) ** 2 * 2
        self.scenes = torch.stack([(k2 + knee**2) ** -slope for slope, knee in SCENES])

    def best(self, transfers: list[Array]) -> tuple[int, float, float]:
        """Return the index of the best transfer, its softness and its deviance."""
        gains = torch.tensor(np.array([np.interp(self.frequency, *t) for t in transfers])).float()
        # Softness barely moves the best width, so only the leading few are tried with each.
        leaders = self.deviances(gains * self._softening(SCENE_SOFTNESS)).argsort()[:6]
        leaders = torch.cat([leaders, leaders[0] + torch.arange(-6, 3)])
        leaders = torch.unique(leaders.clamp(0, len(gains) - 1))
        trials = []
        for softness, cost in SOFTNESS_COSTS.items():
            deviance, place = self.deviances(gains[leaders] * self._softening(softness)).min(0)
            trials.append((int(leaders[place]), softness, float(deviance) + cost))
        return min(trials, key=lambda trial: trial[2])

    def sharp_deviance(self) -> float:
        """The deviance of the best explanation that is no blur."""
        sigmas = (0, 0.3, 0.45, 0.6, 0.7)
        return float(self.deviances(torch.stack([self._softening(s) for s in sigmas])).min())

    def _softening(self, sigma: float) -> Tensor:
        return (-((2 * torch.pi * sigma * self.frequency) ** 2)).exp()

    def deviances(self, gains: Tensor) -> Tensor:
        shapes = (gains[:, None] * self.scenes).clamp_min(1e-12)
        amplitude = (self.power / shapes)[..., :6].log().mean(-1, keepdim=True).exp()
        white = torch.full_like(amplitude, self.noise**2)
        for _ in range(7):
            amplitude *= self._factor(amplitude * shapes, white)
            white *= self._factor(white, amplitude * shapes)
        ratio = self.power / (amplitude * shapes + white)
        return ((ratio - ratio.log() - 1) @ self.trust).nan_to_num(torch.inf).amin(1)

    def _factor(self, part: Tensor, rest: Tensor) -> Tensor:
        """One Fisher-scoring step on the logarithm of a part of the model."""
        inverse = (part + rest).reciprocal_()
        share = part * inverse
        score = inverse.mul_(self.power).sub_(1).mul_(share) @ self.trust
        return (score / (share.square_() @ self.trust + 1e-6)).clamp(-1, 1).exp()[..., None]
