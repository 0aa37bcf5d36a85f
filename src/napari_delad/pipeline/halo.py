"""Let the regions of EDOF frames vote on the halo's radius.

A frame that is restored with a rough radius still shows its objects' true outlines. Blurring those
with each candidate radius then tells which one leaves the halos that the frame has.
"""

from collections.abc import Generator, Sequence
from math import log
from typing import NamedTuple

import numpy as np
import torch

from napari_delad.background.water import clear_water
from napari_delad.device import choose_device
from napari_delad.image import Array, binned
from napari_delad.model.noise import noise_bands
from napari_delad.model.operators import Convolution
from napari_delad.psf.build import build_psf
from napari_delad.psf.sweep import halo_misfits
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.delad import absorption_stages

WORKING_RADIUS, LEAST_SIDE, MOST_SIDE = 20, 64, 640  # of a reduced frame
FACTORS = np.geomspace(1 / 2.5, 2.5, 13)  # of the last radius, which a round tries
ROUNDS, SETTLED = 5, log(1.07)
WIDEST_PX = 300
GLARE = 0.04  # what is this much brighter than the water, such as a caption, is no shadow
TELLING = log(0.5)  # a region votes if the model explains over half of it
AGREEING = log(1.25)


class Vote(NamedTuple):
    radius_px: float
    regions: int
    agreeing: float
    """The share of the regions that, by themselves, come within a quarter of the radius."""


def voted_radius(
    planes: Sequence[Array], radius: float, recipe: Recipe
) -> Generator[float, None, Vote | None]:
    """Improve on a rough `radius`, and yield the progress. A vote that ends at a bound is None."""
    for done in range(ROUNDS):
        parts = []
        for plane in planes:
            parts.append(_misfits(plane, radius, recipe))
            yield (done + len(parts) / len(planes)) / ROUNDS
        misfits = np.concatenate(parts)
        if not len(misfits := misfits[misfits.min(1) < TELLING]):
            return None
        step = _lowest(misfits.sum(0))
        radius *= float(np.exp(step))
        if radius > WIDEST_PX:
            return None
        if abs(step) < SETTLED:
            break
    if abs(step) >= log(FACTORS[-2]):
        return None
    own = np.array([_lowest(region) for region in misfits])
    return Vote(radius, len(own), float(np.mean(np.abs(own - step) < AGREEING)))


def _misfits(plane: Array, radius: float, recipe: Recipe) -> Array:
    """A row for each region in the middle of a plane, and a column for each of the `FACTORS`."""
    factor = max(min(round(radius / WORKING_RADIUS), min(plane.shape) // LEAST_SIDE), 1)
    starts = [max(n - MOST_SIDE * factor, 0) // 2 for n in plane.shape]
    small = binned(plane[tuple(slice(at, -at or None) for at in starts)], factor)
    small = small[: len(small) // 2 * 2, : small.shape[1] // 2 * 2]
    psf = build_psf(recipe.psf.model_copy(update={"radius_px": radius / factor}))
    # A polynomial ground alone, since a more pliant one would take up part of the halos.
    water = clear_water(binned(small, 2), psf, 2, levels=0, rounds=0).repeat(2, 0).repeat(2, 1)
    seen, device = 1 - small / np.maximum(water, 0.02 * water.max()), choose_device(recipe.device)
    seen[seen < -GLARE] = 0
    blur = Convolution(torch.from_numpy(psf).to(device), seen.shape)
    *_, sharp = absorption_stages(torch.from_numpy(seen).to(device), blur, noise_bands(seen))
    halving = 2 if radius / factor > 10 else 1
    seen, shadows = (binned(each, halving) for each in (seen, sharp[blur.window].cpu().numpy()))
    return halo_misfits(seen, shadows, list(FACTORS * radius / factor / halving), recipe.psf.sweep)


def _lowest(misfits: Array) -> float:
    """The logarithm of the best factor, by a parabola through it and its neighbours."""
    at = int(np.clip(misfits.argmin(), 1, len(misfits) - 2))
    before, middle, after = misfits[at - 1 : at + 2]
    shift = np.clip((before - after) / max(2 * (before - 2 * middle + after), 1e-9), -1, 1)
    return log(FACTORS[at]) + float(shift) * log(FACTORS[1] / FACTORS[0])
