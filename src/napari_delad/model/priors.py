"""Priors R(x): what a scene costs, whatever was observed. Every solver takes a list of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import product
from math import log, pi, prod

import torch
from torch import Tensor

from napari_delad.cache import Cache
from napari_delad.model.differences import Differences, Laplacian, neighbourhood_sum, power
from napari_delad.model.operators import Grid, dot

SAMPLED_PIXELS = 2**18  # from which a loss is taken that is only to be shown
HOST_BLOCK, DEVICE_BLOCK = 2**21, 2**24  # patch coefficients held at once; a CPU's fit its cache
MOST_GRIDS = 6  # in such a block, so that a small tile keeps to its memory budget


class Prior(ABC):
    """A penalty on a solver's unknown: the scene, or in Richardson-Lucy its square root."""

    @abstractmethod
    def value(self, x: Tensor) -> Tensor:
        """R(x), as a sum over the grid."""

    @abstractmethod
    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        """Add `factor` times the gradient of R at x to `out`."""

    @abstractmethod
    def curvature(self, x: Tensor) -> Tensor | float:
        """A bound on R's second derivative for any array shaped like x, which sets step lengths.

        It is one number, or one for each frequency of the real FFT.
        """

    def reweight(self, x: Tensor) -> None:  # noqa: B027
        """Called before the first step and every few after it.

        A prior that is minimised by iteratively reweighted least squares sets its weights here.
        The other methods then describe the quadratic that majorises it at this x.
        """


@dataclass(eq=False)
class HyperLaplacian(Prior):
    """``sum_F lambda_F sum_i a_i |F x|_i^p``, over the first and second `Differences` F.

    ``a = (calm + busy)^-relief``, where busy is the mean of all ``|F x| / detail`` around a pixel.
    So edges and texture are smoothed less than flat areas. No F reaches across the grid's ends.
    """

    lambdas: Sequence[float]
    typical: Sequence[float]
    """For each F, about the weight that a typical pixel gets."""
    p: float
    detail: float
    rounding: float
    """``|F x|^p`` is rounded off below this share of `detail`."""
    calm: float
    relief: float
    _weights: Tensor = field(init=False)

    def log_relief(self, differences: Tensor, out: Tensor) -> Tensor:
        """Set `out` to ``log(lambda_F / weight)`` for the scene that has these `differences`."""
        total = torch.abs(differences, out=out).sum(0)
        busy = neighbourhood_sum(total, torch.empty_like(total))
        busy.mul_(1 / (self.detail * len(out) * 3**busy.ndim)).add_(self.calm).log_()
        busy.mul_(self.relief).add_((self.p - 2) * log(self.detail))
        out.add_(self.rounding * self.detail).log_()
        return torch.add(busy, out, alpha=2 - self.p, out=out)

    def reweight(self, x: Tensor) -> None:
        f = Differences(x)
        self._weights = self.log_relief(f(x), f.values).neg_().exp_().mul_(f.column(self.lambdas))
        for seam in f.seams(self._weights, range(len(x)), len(x)):
            seam.zero_()

    def value(self, x: Tensor) -> Tensor:
        return dot(Differences(x)(x).square_(), self._weights) / 2

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        f = Differences(x)
        f.add_adjoint(out, f(x).mul_(self._weights), [factor] * len(self.lambdas))

    def curvature(self, x: Tensor) -> Tensor:
        flat = self.calm**-self.relief * self.rounding ** (self.p - 2)
        return power(x.shape, [flat * weight for weight in self.lambdas], x)


class Curvature(Prior):
    """``weight sum rho(|L x|)`` with ``rho'(t) = t / (1 + t / knee)``, for the `Laplacian` L.

    It is quadratic where the scene is calm and linear at sharp objects. Its majoriser is
    ``weight sum w (L x)^2 / 2``. It overwrites `scratch`, an array shaped like x.
    """

    def __init__(
        self, weight: float, knee: float, axis_weights: Sequence[float], scratch: Tensor
    ) -> None:
        self._weight, self._knee, self._axis_weights = weight, knee, axis_weights
        self._scratch, self._w, self._laplacians = scratch, torch.empty_like(scratch), Cache()

    def reweight(self, x: Tensor) -> None:
        # Pooled over neighbours, or the zero crossings on every object's flank would count as calm.
        energy = neighbourhood_sum(self._laplacian(x, self._scratch)().square_(), self._w)
        size = torch.sqrt(energy, out=self._w)
        size.div_(3 ** (x.ndim / 2) * self._knee).add_(1).reciprocal_()

    def value(self, x: Tensor) -> Tensor:
        return dot(self._laplacian(x, self._scratch)().square_(), self._w) * (self._weight / 2)

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        weighted = self._laplacian(x, self._scratch)().mul_(self._w)
        self._laplacian(weighted, out)(factor * self._weight, add=True)

    def curvature(self, x: Tensor) -> float:
        return self._weight

    def _laplacian(self, x: Tensor, out: Tensor) -> Laplacian:
        name, arrays = "into" if out is self._scratch else "from", (id(x), id(out))
        return self._laplacians.get(name, arrays, lambda: Laplacian(x, out, self._axis_weights))


class Patches(Prior):
    """``sum_patches sum_k lambda_k log(1 + (A c^2)_k) / 2``: patches have few cosine terms.

    c is the cosine transform of a patch with this `side`, without its mean and in the order of
    `orders`. A is the `pooling` matrix. The patches lie at every offset, but not across the grid's
    ends, which would tie each edge of the frame to the opposite one.
    """

    def __init__(self, grid: Sequence[int], side: int, lambdas: Tensor, pooling: Tensor) -> None:
        index, ndim = torch.arange(side).to(lambdas), len(grid)
        cosines = torch.cos(index[:, None] * (index + 0.5) * (pi / side))
        self._cosines = cosines / cosines.square().sum(1, keepdim=True).sqrt()
        self._basis = reduce(torch.kron, [self._cosines] * ndim)[1:]
        self.lambdas, self.pooling, self._unpooling = lambdas, pooling, pooling.T * lambdas

        # Each row of patches is a matrix, so that a thread keeps to its own.
        self._starts = [n - side + 1 for n in grid]
        per_row = side**ndim * prod(self._starts[1:])
        block = min(HOST_BLOCK if lambdas.is_cpu else DEVICE_BLOCK, MOST_GRIDS * prod(grid))
        self._rows = max(block // per_row, 1)
        self._buffers = lambdas.new_empty(3, self._rows * per_row)

    @staticmethod
    def orders(side: int, like: Tensor) -> Tensor:
        """The frequency of each term of c along each axis of `like`, in half periods."""
        return torch.cartesian_prod(*[torch.arange(side).to(like)] * like.ndim)[1:]

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        targets = self._windows(out)
        for rows, c, pooled in self._blocks(self._windows(x)):
            c *= self._product(self._unpooling, pooled.reciprocal_(), 0)
            target = targets[rows]
            pixels = self._product(self._basis.T, c, 0).view(target.shape)
            for at in product(range(len(self._cosines)), repeat=x.ndim):
                pixel: tuple[slice | int, ...] = (*[slice(None)] * (x.ndim - 1), *at)
                target[pixel].add_(pixels[pixel], alpha=factor)

    def value(self, x: Tensor) -> Tensor:
        """On a large grid it is estimated from some of the rows."""
        every = self._windows(x)
        some = every[:: 1 + x.numel() // SAMPLED_PIXELS]
        sums = [pooled.log_().sum((0, 2)) for _, _, pooled in self._blocks(some)]
        return torch.stack(sums).sum(0).dot(self.lambdas) * (len(every) / len(some) / 2)

    def curvature(self, x: Tensor) -> Tensor:
        """It is largest where the scene is flat."""
        side, ndim = len(self._cosines), x.ndim
        total = torch.nn.functional.pad(self._unpooling.sum(1), (1, 0)).view([side] * ndim)
        for axis, n in enumerate(x.shape):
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


class Hessian(Prior):
    """`weight` times the sum of the sizes of the Hessian's entries, by Huber's function."""

    def __init__(self, like: Tensor, weight: float, rounding: float) -> None:
        self._f, self._rounding = Differences(like), rounding
        self._weights = self._f.per_filter(0, weight, 2 * weight)

    def value(self, x: Tensor) -> Tensor:
        return _huber(self._f(x), self._rounding).mul_(self._f.column(self._weights)).sum()

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        slopes = self._f(x).clamp_(-self._rounding, self._rounding)
        self._f.add_adjoint(out, slopes, [factor * w / self._rounding for w in self._weights])

    def curvature(self, x: Tensor) -> Tensor:
        return power(x.shape, self._weights, x) / self._rounding


@dataclass(eq=False)
class Sparsity(Prior):
    """``sum weights |x - empty_level|``, by Huber's function."""

    weights: Tensor
    empty_level: float
    rounding: float

    def value(self, x: Tensor) -> Tensor:
        return _huber(x - self.empty_level, self.rounding).mul_(self.weights).sum()

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        slope = (x - self.empty_level).clamp_(-self.rounding, self.rounding)
        out.addcmul_(slope, self.weights, value=factor / self.rounding)

    def curvature(self, x: Tensor) -> Tensor:
        return self.weights.max() / self.rounding


@dataclass(eq=False)
class ReweightedSparsity(Prior):
    """A sparsity whose pull falls with the height ``h = x - empty_level``, to spare objects.

    Its majoriser is ``sum w h^2 / 2``, with ``w = weight (|h| / detail + rounding)^exponent``.
    """

    weight: float
    empty_level: float
    detail: float
    rounding: float
    exponent: float
    _w: Tensor = field(init=False)

    def weights(self, x: Tensor) -> Tensor:
        size = (x - self.empty_level).abs_().div_(self.detail).add_(self.rounding)
        return size.log_().mul_(self.exponent).exp_().mul_(self.weight)

    def reweight(self, x: Tensor) -> None:
        self._w = self.weights(x)

    def value(self, x: Tensor) -> Tensor:
        return dot((x - self.empty_level).square_(), self._w) / 2

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        out.addcmul_(x - self.empty_level, self._w, value=factor)

    def curvature(self, x: Tensor) -> float:
        return float(self.weight * self.rounding**self.exponent)


@dataclass(eq=False)
class Bounds(Prior):
    """Half of `firmness` times the squared distance beyond `floor` and `ceiling`."""

    firmness: float
    floor: Tensor
    ceiling: Tensor

    def value(self, x: Tensor) -> Tensor:
        return x.clamp(self.floor, self.ceiling).sub_(x).square_().sum() * (self.firmness / 2)

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        out.sub_(x.clamp(self.floor, self.ceiling).sub_(x), alpha=factor * self.firmness)

    def curvature(self, x: Tensor) -> float:
        return self.firmness


@dataclass(eq=False)
class Tether(Prior):
    """Half the squared distance from `start`, with a `stiffness` for each frequency."""

    grid: Grid
    stiffness: Tensor
    start: Tensor

    def value(self, x: Tensor) -> Tensor:
        return dot(self.grid.filtered(x - self.start, self.stiffness), x - self.start) / 2

    def add_gradient(self, out: Tensor, x: Tensor, factor: float = 1) -> None:
        out.add_(self.grid.filtered(x - self.start, self.stiffness), alpha=factor)

    def curvature(self, x: Tensor) -> Tensor:
        return self.stiffness


def _huber(x: Tensor, rounding: float) -> Tensor:
    """This overwrites `x`."""
    inner = x.clamp(-rounding, rounding)
    return x.sub_(inner, alpha=0.5).mul_(inner).div_(rounding)
