"""How well a scene and a round blur explain the mean power on each ring of the spectrum.

    P = A S |H|^2 G^2 + sigma^2

S is the spectrum of the scene and G a small Gaussian. Up to `SCENE_SOFTNESS`, G is the scene's;
the rest is blur. Soft objects lose power with frequency much as blurred ones do, so they are
among the scenes, and a blur is evident only as far as none of them can stand in for it.
"""

from functools import cached_property
from itertools import product
from math import pi, sqrt

import numpy as np
import torch
from torch import Tensor

from napari_delad.image import Array
from napari_delad.solvers.blind.spectrum import Spectrum

SCENE_SOFTNESS = 0.5
SOFTNESS_COSTS = {0.0: 1.0, SCENE_SOFTNESS: 0.0, 0.75: 2.0, 1.1: 8.0}
SHARP_SCENES = (
    *product((1.0, 1.25, 1.5), (0.0, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0)),
    *product((0.3, 0.5, 0.75), (0.0, 0.25)),
)
"""Slopes and knees. Edges have a slope of 1.5, photographs 1, filaments 0.5 and points 0."""
SOFT_SLOPES = (1.75, 2.0, 2.25, 2.5)
"""A filled sphere, such as a nucleus, has a slope of 2, and a paraboloid 2.5."""
SOFT_RADII = np.geomspace(4, 48, 10)  # in pixels
LEAST_SPOT = 3.0
"""The sigma of the smallest Gaussian spot that counts as an object, and not as a blurred point."""
SIGMAS = torch.tensor([0, 0.3, *(0.5 * 1.15 ** np.arange(21))]).float()
"""The Gaussian blurs that every scene is tried with."""
RING_ERROR = 0.1  # the scene's model describes no ring better than this
LARGE_OBJECTS = 0.012  # cycles per pixel


class Rings:
    """Whittle's likelihood of the ring means, maximised over the scene and the noise."""

    def __init__(self, spectrum: Spectrum, noise: float) -> None:
        self.frequency, ring_power, counts = spectrum.rings()
        self.power = ring_power.clamp_min(noise**2 / 2)  # below this, only the taper's leak is left
        # Narrower rings repeat the scene's quirks, and a few large objects rule the lowest ones.
        error = RING_ERROR**2 * max(1, len(counts) / 170) + (LARGE_OBJECTS / self.frequency) ** 4
        self.trust = 1 / (1 / counts + error)
        self.noise = noise
        k2 = (2 * torch.sin(pi * self.frequency / sqrt(2))) ** 2 * 2
        self._sharp = torch.stack([(k2 + knee**2) ** -slope for slope, knee in SHARP_SCENES])

    def best(self, transfers: list[Array]) -> tuple[int, float, float]:
        """Return the index, softness and deviance of the best transfer for a sharp scene."""
        gains = torch.tensor(np.array([np.interp(self.frequency, *t) for t in transfers])).float()
        # Softness barely moves the best width, so only the leading few are tried with each.
        first = self._deviances(gains * self._softening(SCENE_SOFTNESS), self._sharp)
        leaders = first.argsort()[:6]
        leaders = torch.cat([leaders, leaders[0] + torch.arange(-6, 3)])
        leaders = torch.unique(leaders.clamp(0, len(gains) - 1))
        trials = []
        for softness, cost in SOFTNESS_COSTS.items():
            deviances = self._deviances(gains[leaders] * self._softening(softness), self._sharp)
            deviance, place = deviances.min(0)
            trials.append((int(leaders[place]), softness, float(deviance) + cost))
        return min(trials, key=lambda trial: trial[2])

    @cached_property
    def gaussian_deviances(self) -> Tensor:
        """The deviance of each of `SIGMAS`, in rows for the best sharp scene, domes and spots."""
        k = 2 * pi * self.frequency
        gains = torch.split(self._softening(SIGMAS), 4)
        kinds = (self._sharp, _domes(k), _spots(k))
        return torch.stack([torch.cat([self._deviances(g, kind) for g in gains]) for kind in kinds])

    def dispersion(self, deviance: float) -> float:
        """How many times more than by chance the rings stray from a fit with this deviance."""
        return max(1, 2 * deviance / len(self.power))

    def _softening(self, sigma: Tensor | float) -> Tensor:
        angle = 2 * pi * torch.as_tensor(sigma)[..., None] * self.frequency
        return (-angle.square()).clamp_min(-40).exp()

    def _deviances(self, gains: Tensor, scenes: Tensor) -> Tensor:
        shapes = (gains[:, None] * scenes).clamp_min(1e-12)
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


def _domes(k: Tensor) -> Tensor:
    """The spectra of domes at `k` radians a pixel, which are level up to their size."""
    x = torch.from_numpy(SOFT_RADII).float()[:, None] * k / 2
    # The knee is abrupt if the objects are of one size, and gradual if they differ.
    return torch.cat([(1 + x**n) ** (-2 * slope / n) for slope, n in product(SOFT_SLOPES, (2, 6))])


def _spots(k: Tensor) -> Tensor:
    """The spectra of Gaussian spots, of mixed widths and of one, whose fall needs a finer grid."""
    x2 = (torch.from_numpy(np.geomspace(LEAST_SPOT, 24, 70)).float()[:, None] * k).square()
    mixed = [(1 + x2[::7] / order) ** -order for order in (4, 8, 16)]
    return torch.cat([*mixed, (-x2).clamp_min(-40).exp()])
