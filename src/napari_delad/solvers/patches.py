"""The default prior: every small patch is sparse in its cosine transform.

    sum_patches sum_k lambda_k log(1 + (A c^2)_k / calm^2) / (2 n)

The c are the patch's n - 1 coefficients other than its mean. They are smoothed derivatives: of the
first order, the Hessian, and higher. A pools the power of neighbouring frequencies, so an edge or a
texture frees its own frequencies and leaves the others held down.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import exp, pi, prod

import torch
from torch import Tensor

from napari_delad.model.noise import USUAL_SLOPE, SpectrumStatistics
from napari_delad.model.operators import Convolution
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.problem import WATCHED_PIXELS

SIDE = {2: 4, 3: 3}
WEIGHT = {2: 0.625, 3: 0.3}
NEIGHBOUR_SHARE = 0.12
SPARSE_EXTRA = 2
CALM = 0.095
ROUGH_RELIEF = 0.6  # a scene with a flat spectrum is texture throughout, and far from sparse
HOST_BLOCK, DEVICE_BLOCK = 2**21, 2**24  # coefficients held at once; a CPU wants them in its cache
MOST_GRIDS = 6  # in such a block, so that a small tile keeps to its budget


class Patches:
    """The patches lie at every offset, but not across the grid's ends, which would tie each edge of
    the frame to the opposite one. Each row of them is a matrix, so a thread keeps to its own.
    """

    def __init__(self, blur: Convolution, statistics: SpectrumStatistics, recipe: Recipe) -> None:
        like, ndim = blur.otf.real, len(blur.grid)
        self._grid, side = blur.grid, SIDE[ndim]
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

        self._starts = [n - side + 1 for n in blur.grid]
        per_row = side**ndim * prod(self._starts[1:])
        block = min(HOST_BLOCK if like.is_cpu else DEVICE_BLOCK, MOST_GRIDS * prod(blur.grid))
        self._rows = max(block // per_row, 1)
        self._buffers = like.new_empty(3, self._rows * per_row)

    def add_gradient(self, gradient: Tensor, x: Tensor) -> None:
        targets = self._windows(gradient)
        for rows, c, pooled in self._blocks(self._windows(x)):
            c *= self._product(self._unpooling, pooled.reciprocal_(), 0)
            target = targets[rows]
            pixels = self._product(self._basis.T, c, 0).view(target.shape)
            for at in product(range(len(self._cosines)), repeat=x.ndim):
                pixel: tuple[slice | int, ...] = (*[slice(None)] * (x.ndim - 1), *at)
                target[pixel].add_(pixels[pixel])

    def value(self, x: Tensor) -> Tensor:
        """It is only for watching, so some rows of a large grid stand for all."""
        every = self._windows(x)
        some = every[:: 1 + x.numel() // WATCHED_PIXELS]
        sums = [pooled.log_().sum((0, 2)) for _, _, pooled in self._blocks(some)]
        return torch.stack(sums).sum(0).dot(self.lambdas) * (len(every) / len(some) / 2)

    def stiffness(self) -> Tensor:
        """The curvature at each frequency where the scene is flat, which is the most it can be."""
        side, ndim = len(self._cosines), len(self._grid)
        total = torch.nn.functional.pad(self._unpooling.sum(1), (1, 0)).view([side] * ndim)
        for axis, n in enumerate(self._grid):
            transform = torch.fft.rfft if axis == ndim - 1 else torch.fft.fft
            total = torch.tensordot(total, transform(self._cosines, n).abs().square(), ([0], [0]))
        return total

    def _windows(self, x: Tensor) -> Tensor:
        """A view of every patch, whose own axes come before the last of the grid."""
        for axis in range(ndim := x.ndim):
            x = x.unfold(axis, len(self._cosines), 1)
        return x.movedim(ndim - 1, -1)

    def _blocks(self, windows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield a few rows of patches at a time, with their c and 1 + A c^2."""
        n = self._basis.shape[1]
        for start in range(0, len(windows), self._rows):
            block = windows[rows := slice(start, start + self._rows)]
            pixels = self._buffer(0, block.shape).copy_(block).view(-1, n, self._starts[-1])
            c = self._product(self._basis, pixels, 1)
            squares = torch.mul(c, c, out=self._buffer(0, c.shape))
            yield rows, c, self._product(self.pooling, squares, 2).add_(1)

    def _product(self, matrix: Tensor, rows: Tensor, buffer: int) -> Tensor:
        out = self._buffer(buffer, (len(rows), len(matrix), rows.shape[2]))
        return torch.bmm(matrix.expand(len(rows), -1, -1), rows, out=out)

    def _buffer(self, number: int, shape: Sequence[int]) -> Tensor:
        return self._buffers[number, : prod(shape)].view(shape)


def _weights(orders: Tensor, side: int, statistics: SpectrumStatistics) -> tuple[Tensor, Tensor]:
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
