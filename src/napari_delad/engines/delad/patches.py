"""The default prior: every small patch is sparse in its cosine transform.

    sum_patches sum_k lambda_k log(1 + (A c^2)_k / calm^2) / (2 n)

The c are the patch's n - 1 coefficients other than its mean. They are smoothed derivatives: of the
first order, the Hessian, and higher. A pools the power of neighbouring frequencies, so an edge or a
texture frees its own frequencies and leaves the others held down.
"""

from collections.abc import Iterator
from functools import reduce
from math import exp, pi, prod

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur
from napari_delad.engines.delad.stencil import offsets
from napari_delad.engines.noise import USUAL_SLOPE, Statistics
from napari_delad.settings.recipe import Recipe

SIDE = {2: 4, 3: 3}
WEIGHT = {2: 0.625, 3: 0.3}
NEIGHBOUR_SHARE = 0.12
SPARSE_EXTRA = 2
CALM = 0.095
ROUGH_RELIEF = 0.6  # a scene with a flat spectrum is texture throughout, and far from sparse
HOST_BLOCK, DEVICE_BLOCK = 2**18, 2**24  # coefficients held at once; a CPU wants them in its cache


class Patches:
    """The patches lie at every offset of the grid, which is one long row as for a `Stencil`."""

    def __init__(self, blur: Blur, statistics: Statistics, recipe: Recipe) -> None:
        like, ndim = blur.otf.real, len(blur.grid)
        self._grid, side = blur.grid, SIDE[ndim]
        self._offsets = offsets(blur.grid, range(side))
        index = torch.arange(side).to(like)
        cosines = torch.cos(index[:, None] * (index + 0.5) * (pi / side))
        self._cosines = cosines / cosines.square().sum(1, keepdim=True).sqrt()
        self._basis = reduce(torch.kron, [self._cosines] * ndim)[1:]

        orders = torch.cartesian_prod(*[index] * ndim)[1:]
        lambdas, self.pooling = _weights(orders, side, statistics)
        # Where a sparse scene presses on its ground, an inexact PSF would otherwise ring.
        weight = WEIGHT[ndim] * recipe.strength * (1 + SPARSE_EXTRA * min(recipe.sparsity, 1))
        lambdas *= torch.where(orders.sum(1) == 1, 1, recipe.delad.hessian)
        self.lambdas = lambdas * (weight / side**ndim)
        self._unpooling = self.pooling.T * self.lambdas

        block = (HOST_BLOCK if like.device.type == "cpu" else DEVICE_BLOCK) // side**ndim
        self._count = prod(blur.grid) - self._offsets[-1]
        # A patch across the grid's ends would tie each edge of the frame to the opposite one.
        self._whole = like.new_zeros(blur.grid)
        self._whole[(slice(1 - side),) * ndim] = 1
        self._buffers = like.new_empty(3, side**ndim, min(block, self._count))

    def add_gradient(self, gradient: Tensor, x: Tensor) -> None:
        for start, c, pooled, spare in self._blocks(x):
            c *= torch.mm(self._unpooling, pooled.reciprocal_(), out=spare[1:])
            rows = torch.mm(self._basis.T, c, out=spare)
            for offset, row in zip(self._offsets, rows, strict=True):
                gradient.view(-1).narrow(0, start + offset, len(row)).add_(row)

    def value(self, x: Tensor) -> Tensor:
        sums = [pooled.log_().sum(1) for _, _, pooled, _ in self._blocks(x)]
        return torch.stack(sums).sum(0).dot(self.lambdas) / 2

    def stiffness(self) -> Tensor:
        """The curvature at each frequency where the scene is flat, which is the most it can be."""
        side, ndim = len(self._cosines), len(self._grid)
        total = torch.nn.functional.pad(self._unpooling.sum(1), (1, 0)).view([side] * ndim)
        for axis, n in enumerate(self._grid):
            transform = torch.fft.rfft if axis == ndim - 1 else torch.fft.fft
            total = torch.tensordot(total, transform(self._cosines, n).abs().square(), ([0], [0]))
        return total

    def _blocks(self, x: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Yield the start of each run of patches, their c and 1 + A c^2, and a spare buffer."""
        _, n, block = self._buffers.shape
        side, x = len(self._cosines), x.contiguous()
        for start in range(0, self._count, block):
            length = min(block, self._count - start)
            spare, c, pooled = self._buffers.flatten(1)[:, : n * length].view(3, n, length)
            shape, first = [*[side] * x.ndim, length], x.storage_offset() + start
            spare.view(shape).copy_(x.as_strided(shape, (*x.stride(), 1), first))
            c = torch.mm(self._basis, spare, out=c[1:]).mul_(self._whole.view(-1)[start:][:length])
            torch.mm(self.pooling, torch.mul(c, c, out=spare[1:]), out=pooled[1:])
            yield start, c, pooled[1:].add_(1), spare


def _weights(orders: Tensor, side: int, statistics: Statistics) -> tuple[Tensor, Tensor]:
    """Return each lambda, up to a factor, and A over calm^2. docs/methods.md tells of the fit."""
    variance = statistics.noise**2 + statistics.misfit**2
    correlated = statistics.misfit**2 / variance
    # A soft scene has no fine detail to spare, unless it is the misfit that makes it seem soft.
    soft = statistics.softness * (1 - correlated)
    rough = max(USUAL_SLOPE - statistics.slope, 0)
    k2 = (2 * torch.sin(orders * (pi / 2 / side))).square().sum(1)

    lambdas = k2 ** (0.05 + 0.58 * soft - 0.55 * correlated)
    lambdas *= variance * statistics.cutoff**0.71 * exp(-0.38 * correlated - ROUGH_RELIEF * rough)
    lambdas *= torch.where(orders.sum(1) == 1, exp(0.43 + 0.64 * correlated), 1)
    calm = k2 ** (0.58 * soft - 0.75 * correlated)
    calm *= CALM * statistics.detail * exp(0.77 * correlated - 0.42 * soft)

    apart = (orders[:, None] - orders).abs().sum(2)
    shares = (apart == 0) + NEIGHBOUR_SHARE * exp(2 * correlated) * (apart == 1)
    # A scene's power falls as 1 / k2, so that is how a neighbour's is carried over.
    return lambdas, shares * k2 / (k2 * calm.square())[:, None]
