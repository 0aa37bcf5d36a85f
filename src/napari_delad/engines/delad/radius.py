"""Let the regions of EDOF frames vote on the blur, through a small trained network.

The network sees a frame reduced so that the halo is about `WORKING_RADIUS` pixels wide, and only
its local contrasts, so it needs no background. Each place says how wide the halo is, what share of
the light stays sharp, and how much its word counts. Clear water, dust and the inside of a large
animal count for little.
"""

from collections.abc import Generator, Sequence
from functools import cache
from math import log
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_delad.engines.delad.landweber import with_weights
from napari_delad.image import Array, binned

WORKING_RADIUS, USUAL_SHARE = 8.0, 0.12
FIRST_GUESS_PX, ROUNDS, SETTLED = 40.0, 5, 0.1
REGION = 24  # places a side
LEAST_SIDE, MOST_SIDE = 24, 512  # of a reduced frame
LINEAR_SWEEP = 1.25  # a linear sweep looks like a sinusoidal one that is this much narrower
AGREEING = log(1.25)


class Voter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.entry = nn.Conv2d(3, 24, 4, 2, 1, padding_mode="replicate")
        self.layers = nn.ModuleList(
            nn.Conv2d(24, 24, 3, 1, n, n, padding_mode="replicate") for n in (1, 2, 4, 1)
        )
        self.exit = nn.Conv2d(24, 4, 1)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """For grey levels as (frame, 1, *sides), return each place's weight and three votes.

        They are the logarithm of the radius over `WORKING_RADIUS`, the logit that a share of the
        light stays sharp, and the logarithm of that share over `USUAL_SHARE`.
        """
        fine, around = (
            F.avg_pool2d(frames, side, 1, side // 2, count_include_pad=False) for side in (3, 9)
        )
        light = around + 0.05 * frames.mean((2, 3), keepdim=True) + 1e-12
        contrasts = torch.cat([frames - fine, frames - around], 1) / light
        maps = torch.cat([(contrasts * 300).asinh() / 2, contrasts[:, 1:].clamp(-1, 1) * 8], 1)
        hidden = self.entry(maps.contiguous(memory_format=torch.channels_last))
        for layer in self.layers:
            hidden = hidden + layer(hidden.relu())
        output = self.exit(hidden.relu())
        return F.softplus(output[:, :1]), output[:, 1:]


def pooled(weights: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean vote of each frame, and the error to expect of its first number."""
    total = weights.sum((2, 3)) + 1e-6
    return (weights * votes).sum((2, 3)) / total, 0.03 + (total[:, 0] / 4).rsqrt()


class Vote(NamedTuple):
    radius_px: float
    sharp_share: float
    error: float
    """Of the radius's logarithm, as the network expects it."""
    regions: int
    agreeing: float
    """The share of the vote that lies within a quarter of the radius."""


def vote(planes: Sequence[Array]) -> Generator[float, None, Vote]:
    """Vote at the scale that the last round has found, until that settles. Yields its progress."""
    radius, smallest = FIRST_GUESS_PX, min(min(plane.shape) for plane in planes)
    for done in range(1, ROUNDS + 1):
        factor = max(min(radius / WORKING_RADIUS, smallest / LEAST_SIDE), 1)
        weights, votes = torch.cat([_regions(plane, factor) for plane in planes], 1).split([1, 3])
        weights = weights[0]
        order = votes[0].argsort()
        middle = votes[0, order[torch.searchsorted(weights[order].cumsum(0), weights.sum() / 2)]]
        near = weights * ((votes[0] - middle).abs() < 2 * AGREEING)
        step, sharp, share = (votes @ near / near.sum()).tolist()
        radius, before = factor * WORKING_RADIUS * float(np.exp(step)), radius
        yield done / ROUNDS
        if abs(log(radius / before)) < SETTLED:
            break
    return Vote(
        radius,
        min(USUAL_SHARE * float(np.exp(share)), 1) * (sharp > 0),
        0.03 + float(near.sum() / 4) ** -0.5,
        int((weights > 0.1 * weights.max()).sum()),
        float(weights @ ((votes[0] - step).abs() < AGREEING).float() / weights.sum()),
    )


def reduced(plane: Array, factor: float) -> Tensor:
    """The plane as (1, 1, *sides), with pixels `factor` times as wide."""
    whole = max(int(factor / 2), 1)
    small = torch.tensor(binned(plane, whole), dtype=torch.float32)[None, None]
    sides = [max(round(n * whole / factor), 2) for n in small.shape[2:]]
    return F.interpolate(small, sides, mode="bilinear", antialias=True)


def _regions(plane: Array, factor: float) -> Tensor:
    """A column for each region: its weight, and its three votes."""
    starts = [max(n - round(MOST_SIDE * factor), 0) // 2 for n in plane.shape]
    middle = plane[tuple(slice(at, n - at) for at, n in zip(starts, plane.shape, strict=True))]
    weights, votes = _voter()(reduced(middle, factor))
    both = torch.cat([weights + 1e-9, weights * votes], 1)
    sums = F.avg_pool2d(both, REGION, ceil_mode=True, divisor_override=1)[0].flatten(1)
    return torch.cat([sums[:1], sums[1:] / sums[:1]])


@cache
def _voter() -> Voter:
    return with_weights(Voter, "radius")
