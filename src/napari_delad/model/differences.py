"""Finite differences on a periodic grid: the filters F that the priors act on."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations_with_replacement

import torch
from torch import Tensor


def pairs(ndim: int) -> list[tuple[int, int]]:
    """The two axes of each second difference."""
    return list(combinations_with_replacement(range(ndim), 2))


class Differences:
    """A stack of differences: one along each axis, then one for each pair of axes."""

    def __init__(self, like: Tensor) -> None:
        self.ndim = ndim = like.ndim
        self.pairs = pairs(ndim)
        self.values = like.new_empty(ndim + len(self.pairs), *like.shape)
        self._planes = planes = self.values.unbind()
        # A pure second difference steps back again, so that it is centred on its pixel.
        self._seconds = [
            _subtractions(planes[first], plane, second, ahead=first != second)
            for plane, (first, second) in zip(planes[ndim:], self.pairs, strict=True)
        ]

    def per_filter(self, first: float, pure: float, mixed: float) -> list[float]:
        return [first] * self.ndim + [pure if a == b else mixed for a, b in self.pairs]

    def column(self, numbers: Sequence[float]) -> Tensor:
        """One number for each filter, shaped to scale `values`."""
        return self.values.new_tensor(numbers).view(-1, *[1] * self.ndim)

    def __call__(self, x: Tensor) -> Tensor:
        """Fill `values` with F x, and return it."""
        firsts = [_subtractions(x, self._planes[axis], axis, True) for axis in range(self.ndim)]
        for subtractions in firsts + self._seconds:
            for later, earlier, out in subtractions:
                torch.sub(later, earlier, out=out)
        return self.values

    def add_adjoint(self, out: Tensor, z: Tensor, scales: Sequence[float]) -> None:
        """Add the sum of ``scale * F' z`` to `out`. This spoils `values`, which may be `z`."""
        planes = z.unbind()
        for axis in range(self.ndim):
            torch.mul(planes[axis], scales[axis], out=self._planes[axis])
        for index, (first, second) in enumerate(self.pairs, self.ndim):
            _add_transposed(
                self._planes[first], planes[index], second, first != second, scales[index]
            )
        for axis in range(self.ndim):
            _add_transposed(out, self._planes[axis], axis, True, 1)

    def seams(self, stack: Tensor, rows: Sequence[int], depth: int) -> list[Tensor]:
        """The views of a stack like `values` whose differences reach across the ends of the grid.

        The stack holds these `rows` of a grid with `depth` rows.
        """
        views = []
        for plane, axes in zip(stack, [(a,) for a in range(self.ndim)] + self.pairs, strict=True):
            for axis, end in zip(axes, (-1, 0 if axes[0] == axes[-1] else -1), strict=False):
                places = [end] if axis else [n for n, row in enumerate(rows) if row == end % depth]
                views += [plane.select(axis, place) for place in places]
        return views


class Laplacian:
    """Minus the Laplacian, with a weight for each axis, scaled to a largest eigenvalue of 1.

    It is tied to two arrays, since making their views takes as long as a small frame's sums.
    """

    def __init__(self, x: Tensor, out: Tensor, axis_weights: Sequence[float]) -> None:
        self._x, self._out, self._neighbours = x, out, []
        for axis, weight in enumerate(axis_weights):
            to, of, side = out.movedim(axis, 0), x.movedim(axis, 0), -weight / 4 / sum(axis_weights)
            views = (to[1:], of[:-1]), (to[:-1], of[1:]), (to[0], of[-1]), (to[-1], of[0])
            self._neighbours += [(*pair, side) for pair in views]

    def __call__(self, factor: float = 1, add: bool = False) -> Tensor:
        """Set `out` to ``factor L x``, or `add` that to it, and return it."""
        if add:
            self._out.add_(self._x, alpha=factor / 2)
        else:
            torch.mul(self._x, factor / 2, out=self._out)
        for target, source, side in self._neighbours:
            target.add_(source, alpha=factor * side)
        return self._out


def neighbourhood_sum(x: Tensor, spare: Tensor) -> Tensor:
    """Sum over 3 pixels a side. The result is in `x` or in `spare`, and the other is spoiled."""
    for axis in range(x.ndim):
        rows, out = x.movedim(axis, 0), spare.movedim(axis, 0)
        torch.add(rows[:-1], rows[1:], out=out[:-1])
        torch.add(rows[-1], rows[0], out=out[-1])
        out[1:].add_(rows[:-1])
        out[0].add_(rows[-1])
        x, spare = spare, x
    return x


def gradient(x: Tensor, ndim: int = 2) -> Tensor:
    """First differences along the last `ndim` axes of `x`, stacked on a new first axis."""
    out = x.new_empty(ndim, *x.shape)
    for axis, plane in enumerate(out, x.ndim - ndim):
        for later, earlier, target in _subtractions(x, plane, axis, True):
            torch.sub(later, earlier, out=target)
    return out


def gradient_adjoint(z: Tensor) -> Tensor:
    """The adjoint of `gradient`, which is minus the divergence."""
    out = torch.zeros_like(z[0])
    for axis, plane in enumerate(z, out.ndim - len(z)):
        _add_transposed(out, plane, axis, True, 1)
    return out


def power(grid: Sequence[int], scales: Sequence[float], like: Tensor) -> Tensor:
    """The sum of ``scale * |F|^2`` on the real FFT's frequencies, for the first few F."""
    along = []
    for axis, n in enumerate(grid):
        k = torch.arange(n // 2 + 1 if axis == len(grid) - 1 else n, device=like.device)
        symbol = (2 * torch.sin(k.to(like.dtype) * (torch.pi / n))) ** 2
        along.append(symbol.view(-1, *[1] * (len(grid) - 1 - axis)))
    filters = [(axis,) for axis in range(len(grid))] + pairs(len(grid))
    total = like.new_zeros(())
    for scale, axes in zip(scales, filters, strict=False):
        if scale:
            total = total + scale * reduce(torch.mul, (along[axis] for axis in axes))
    return total


def seam_correction(scene: Tensor, weights: Sequence[float]) -> Tensor:
    """The part of ``sum weight F'F scene`` that comes from first differences across the ends.

    This spoils `scene`.
    """
    jumps = [w * (scene.select(axis, -1) - scene.select(axis, 0)) for axis, w in enumerate(weights)]
    scene.zero_()
    for axis, jump in enumerate(jumps):
        scene.select(axis, -1).add_(jump)
        scene.select(axis, 0).sub_(jump)
    return scene


def smooth_part(scene: Tensor) -> Tensor:
    """The smoothest array that jumps across the grid's ends as `scene` does (Moisan 2011).

    This spoils `scene`.
    """
    ones = [1] * scene.ndim
    spectrum = torch.fft.rfftn(seam_correction(scene, ones))
    spectrum /= power(scene.shape, ones, scene).clamp_(min=1e-9)
    spectrum[(0,) * scene.ndim] = 0
    smooth: Tensor = torch.fft.irfftn(spectrum, scene.shape)
    return smooth


def _subtractions(x: Tensor, out: Tensor, axis: int, ahead: bool) -> list[tuple[Tensor, ...]]:
    """The views that give ``x[i + 1] - x[i]``, stored at i if `ahead` and at i + 1 if not."""
    last = x.shape[axis] - 1
    return [
        (x.narrow(axis, 1, last), x.narrow(axis, 0, last), out.narrow(axis, int(not ahead), last)),
        (x.narrow(axis, 0, 1), x.narrow(axis, last, 1), out.narrow(axis, last * ahead, 1)),
    ]


def _add_transposed(out: Tensor, z: Tensor, axis: int, ahead: bool, scale: float) -> None:
    last = z.shape[axis] - 1
    sign = scale if ahead else -scale
    out.sub_(z, alpha=sign)
    out.narrow(axis, int(ahead), last).add_(z.narrow(axis, int(not ahead), last), alpha=sign)
    out.narrow(axis, last * (not ahead), 1).add_(z.narrow(axis, last * ahead, 1), alpha=sign)
