"""Fit the round blurs that lenses make to the mean power on each ring of the spectrum.

A smooth kernel leaves few marks on edges, so a free-form estimate of it is mostly noise. But a
shape with one width is pinned down by the fall of the power with frequency:

    P = A S |H|^2 G^2 + sigma^2

S is the spectrum of the scene and G a small Gaussian, which counts as the scene's own up to
`scene_softness` and as blur beyond. Soft objects lose power with frequency much as blurred ones do,
so they are among the scenes, and a blur is evident only if none of them fits as well.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from math import hypot, log, pi, sqrt

import numpy as np
import torch
from scipy import fft, ndimage
from torch import Tensor

from napari_delad.image import Array
from napari_delad.model.spectrum import bin_means, deviances, power_laws
from napari_delad.psf.shapes import airy, disc, gaussian, swept_disc
from napari_delad.solvers.blind.kernels import framed, odd, resampled
from napari_delad.solvers.blind.regions import Spectrum

SHARP_SCENES = (
    *product((1.0, 1.25, 1.5), (0.0, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0)),
    *product((0.3, 0.5, 0.75), (0.0, 0.25)),
)
"""Slopes and knees. Edges have a slope of 1.5, photographs 1, filaments 0.5 and points 0."""
DOME_SLOPES = (1.75, 2.0, 2.25, 2.5)  # a filled sphere such as a nucleus has 2, a paraboloid 2.5
DOME_RADII = np.geomspace(4, 48, 10)  # in pixels
SIGMAS = np.array([0, 0.3, *(0.5 * 1.15 ** np.arange(21))], np.float32)
"""The Gaussian blurs that every scene is tried with."""


@dataclass(frozen=True)
class OpticalParameters:
    """A cost is added to a fit's deviance, as minus the logarithm of its prior odds."""

    scene_softness: float = 0.5  # the sigma of G, in pixels, that a sharp scene has
    softness_costs: tuple[tuple[float, float], ...] = ((0, 1), (0.5, 0), (0.75, 2), (1.1, 8))
    family_costs: tuple[float, ...] = (0, 1, 1, 2, 8)  # in the order of `FAMILIES`
    start_cost: float = -10  # of the PSF that the user gave
    least_spot: float = 3.0  # the sigma from which a spot is an object and not a blurred point
    ring_error: float = 0.1  # relative error of the scene's model on a ring
    large_objects: float = 0.012  # cycles a pixel below which a few objects rule a ring


OPTICAL = OpticalParameters()


@dataclass(frozen=True)
class Family:
    """Kernels of one shape, at widths from `least` to `most` that rise by the factor `step`."""

    draw: Callable[[float], Array]
    span: float  # the side that holds the bulk of the kernel, in widths
    least: float
    most: float
    step: float
    halo: bool = False

    def widths(self, bound: int) -> list[float]:
        count = log(min(self.most, (bound + 1) / self.span) / self.least, self.step)
        return [self.least * self.step**index for index in range(int(count + 1))]


FAMILIES = (
    # Averaging over a pixel, as the other shapes do, adds a variance of 1/12.
    Family(lambda sigma: gaussian(hypot(sigma, 12**-0.5)), 4, 0.4, 16, 1.06),
    Family(disc, 2, 1.5, 40, 1.035),
    Family(airy, 2, 2.5, 24, 1.07),
    Family(partial(swept_disc, sweep="sinusoidal"), 1.8, 3, 90, 1.09, halo=True),
    Family(partial(swept_disc, sweep="linear"), 1.6, 4, 90, 1.12, halo=True),
)


@dataclass(frozen=True)
class Fit:
    """The best kernel of a family."""

    kernel: Tensor
    deviance: float
    halo: bool


class Rings:
    """The ring means of a spectrum, and the deviance of blurs on them at the best scene."""

    def __init__(self, spectrum: Spectrum, noise: float) -> None:
        self.frequency, power, counts = spectrum.rings
        self.power = power.clip(noise**2 / 2)  # below this, only the taper's leak is left
        self.noise = noise
        # The errors of neighbouring rings are alike, so more rings than 170 add no information.
        error = OPTICAL.ring_error**2 * max(1, len(counts) / 170)
        self._weights = 1 / (1 / counts + error + (OPTICAL.large_objects / self.frequency) ** 4)
        k2 = 2 * (2 * np.sin(pi * self.frequency / sqrt(2))) ** 2
        self._sharp = power_laws(k2, SHARP_SCENES)

    def best(self, transfers: list[Array]) -> tuple[int, float, float]:
        """Return the index, softness and deviance of the best transfer for a sharp scene."""
        gains = np.array([np.interp(self.frequency, *t) for t in transfers], np.float32)
        # Softness barely moves the best width, so only the leading few are tried with each.
        first = self._deviances(gains * self._softening(OPTICAL.scene_softness), self._sharp)
        leaders = first.argsort()[:6]
        leaders = np.union1d(leaders, (leaders[0] + np.arange(-6, 3)).clip(0, len(gains) - 1))
        trials = []
        for softness, cost in OPTICAL.softness_costs:
            found = self._deviances(gains[leaders] * self._softening(softness), self._sharp)
            trials.append((int(leaders[found.argmin()]), softness, float(found.min()) + cost))
        return min(trials, key=lambda trial: trial[2])

    @cached_property
    def gaussian_deviances(self) -> Array:
        """The deviance of each of `SIGMAS`, in rows for the best sharp scene, domes and spots."""
        k, gains = 2 * pi * self.frequency, self._softening(SIGMAS[:, None])
        return np.array([self._deviances(gains, s) for s in (self._sharp, _domes(k), _spots(k))])

    def dispersion(self, deviance: float) -> float:
        """How many times more than by chance the rings stray from a fit with this deviance."""
        return max(1, 2 * deviance / len(self.power))

    def _softening(self, sigma: Array | float) -> Array:
        """G^2 on the rings."""
        return np.asarray(np.exp(-np.square(2 * pi * sigma * self.frequency).clip(max=40)))

    def _deviances(self, gains: Array, scenes: Array) -> Array:
        return deviances(self.power, gains, scenes, self._weights, self.noise, steps=8)


def _domes(k: Array) -> Array:
    """The spectra of domes at `k` radians a pixel, which are level up to their size."""
    x = np.outer(DOME_RADII, k / 2)
    # The knee is abrupt if the objects are of one size, and gradual if they differ.
    kinds = [(1 + x**n) ** (-2 * slope / n) for slope, n in product(DOME_SLOPES, (2, 6))]
    return np.concatenate(kinds, dtype=np.float32)


def _spots(k: Array) -> Array:
    """The spectra of Gaussian spots, of mixed widths and of one, whose fall needs a finer grid."""
    x2 = np.outer(np.geomspace(OPTICAL.least_spot, 24, 70), k) ** 2
    kinds = [*((1 + x2[::7] / order) ** -order for order in (4, 8, 16)), np.exp(-x2)]
    return np.concatenate(kinds).clip(1e-17).astype(np.float32)


def optical_fits(rings: Rings, bound: int, start: Tensor | None) -> Iterator[Fit | None]:
    """Yield the best fit of each family, and None along the way so that the caller can stop."""
    for family, cost in zip(FAMILIES, OPTICAL.family_costs, strict=True):
        transfers = []
        for width in (widths := family.widths(bound)):
            transfers.append(_family_transfer(family, width))
            if len(transfers) % 4 == 0:
                yield None
        if widths:
            index, softness, deviance = rings.best(transfers)
            kernel = _softened(family.draw(widths[index]), softness, bound)
            yield Fit(kernel, deviance + cost, family.halo)
    if start is not None:
        zoomed = [
            resampled(start.cpu(), min(bound, odd(len(start) * z + 2)), z, torch.zeros(2)).numpy()
            for z in np.geomspace(0.5, 2, 33).tolist()
        ]
        yield None
        index, softness, deviance = rings.best([_ring_transfer(kernel) for kernel in zoomed])
        yield Fit(_softened(zoomed[index], softness, bound), deviance + OPTICAL.start_cost, False)


def _softened(shape: Array, softness: float, bound: int) -> Tensor:
    """The kernel that `shape` makes with the part of G that is not the scene's."""
    if softness > OPTICAL.scene_softness:
        sigma = sqrt(softness**2 - OPTICAL.scene_softness**2)
        shape = ndimage.gaussian_filter(np.pad(shape, 3), sigma)
    return framed(torch.from_numpy(shape).float(), min(bound, len(shape)))


@cache
def _family_transfer(family: Family, width: float) -> Array:
    return _ring_transfer(family.draw(width))


def _ring_transfer(kernel: Array) -> Array:
    """The frequencies of rings and the mean ``|H|^2`` on them, as two rows."""
    n = 128 if len(kernel) < 20 else 256 if len(kernel) < 48 else 512
    gain = np.abs(fft.rfft2((kernel / kernel.sum()).astype(np.float32), (n, n))) ** 2
    labels, counts, frequency = _ring_labels(n)
    return np.array([frequency, np.bincount(labels, gain.ravel()) / counts])


@cache
def _ring_labels(n: int) -> list[Array]:
    """The ring of each frequency of an n x n grid, and each ring's size and mean frequency."""
    frequency = np.hypot(fft.fftfreq(n)[:, None], fft.rfftfreq(n)).ravel()
    labels = np.rint(frequency * n).astype(int)
    return [labels, *bin_means(labels, frequency)]
