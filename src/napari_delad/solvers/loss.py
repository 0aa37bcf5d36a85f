"""DELAD's data term, 1 - SSIM(b, y), with its gradient written out.

With d = b - y, and local means and variances under an 11 px Gaussian window,

    SSIM = (1 - mean_d^2 / (mean_b^2 + mean_y^2 + C1)) (1 - var_d / (var_b + var_y + C2))

This equals Wang's formula, but keeps its precision in float32 as d becomes small.

DELAD's loss and its gradient: a sum over pixels, so that no weight depends on the image's size.

sum weights (ssim (1 - SSIM(H x, y)) + squared (H x - y)^2 / 2) + penalties(x)

The paper's two priors, and the bounds. ``|.|`` is rounded into Huber's function near zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from napari_delad.model.differences import Differences
from napari_delad.model.operators import Convolution

WINDOW_REACH, WINDOW_SIGMA = 5, 1.5
BLOCK = 16


class Dissimilarity:
    """The sum of 1 - SSIM times `weights`. Where a weight is 0, b counts as equal to y."""

    def __init__(self, blur: Convolution, y: Tensor, weights: Tensor, c1: float, c2: float) -> None:
        self.y, self.weights = y, weights
        self._observed = weights.sign()
        bells = []
        for n in blur.grid:
            reach = min(WINDOW_REACH, (n - 1) // 2)
            bell = torch.exp(-0.5 * (torch.arange(-reach, reach + 1).to(y) / WINDOW_SIGMA) ** 2)
            bells.append(bell / bell.sum())
        self.window = blur.transfer(reduce(lambda a, b: a[..., None] * b, bells))
        self._bands = list(map(_band, bells, blur.grid))
        self._mean_y, mean_yy = self._local(y, y * y)
        self._light_y = self._mean_y.square() + c1
        self._contrast_y = (mean_yy - self._mean_y.square()).clamp_(min=0) + c2
        self._maps = y.new_empty(3, *y.shape)

    def __call__(self, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value and its gradient. `b` is overwritten."""
        first, second, third = self._maps
        d = b.sub_(self.y).mul_(self._observed)
        torch.mul(d, d, out=second)
        torch.add(d, self.y, out=third).square_()
        mean_d, var_d, contrast = self._local(d, second, third)
        mean_b = mean_d + self._mean_y
        var_d.addcmul_(mean_d, mean_d, value=-1)
        contrast.addcmul_(mean_b, mean_b, value=-1).clamp_(min=0).add_(self._contrast_y)
        light = torch.addcmul(self._light_y, mean_b, mean_b)
        unlike_light = torch.mul(mean_d, mean_d, out=third).div_(light)
        unlike_shape = var_d.div_(contrast)

        # Half the derivatives by the local means of d, d^2 and b^2, the last with its sign flipped.
        by_light = torch.addcmul(self.weights, self.weights, unlike_shape, value=-1)
        value = torch.dot(by_light.view(-1), unlike_light.view(-1))
        value += torch.dot(self.weights.view(-1), unlike_shape.reshape(-1))
        by_light.div_(light)
        torch.addcmul(self.weights, self.weights, unlike_light, value=-1, out=second).div_(contrast)
        torch.addcmul(mean_d, unlike_light, mean_b, value=-1, out=first).mul_(by_light)
        torch.mul(second, unlike_shape, out=third)
        first.addcmul_(second, mean_d, value=-1).addcmul_(third, mean_b)
        gradient, by_dd, by_bb = self._local(first, second, third)
        gradient.addcmul_(by_dd, d).addcmul_(by_bb, d.add_(self.y), value=-1)
        return value, gradient.mul_(self._observed).mul_(2)

    def _local(self, *maps: Tensor) -> list[Tensor]:
        return [reduce(_filtered_and_turned, reversed(self._bands), plane) for plane in maps]


def _band(bell: Tensor, side: int) -> Tensor:
    """The matrix that filters a block of pixels, given with its neighbours on either side."""
    block = gcd(side, BLOCK)
    return torch.stack([pad(bell, (at, block - 1 - at)) for at in range(block)])


def _filtered_and_turned(x: Tensor, band: Tensor) -> Tensor:
    """Filter the last axis, which is periodic, and make it the first. That beats an FFT twofold."""
    (block, span), side = band.shape, x.shape[-1]
    reach = (span - block) // 2
    rows = torch.cat([x[..., side - reach :], x, x[..., :reach]], -1).flatten(0, -2)
    windows = rows.unfold(1, span, block).permute(1, 2, 0)
    return torch.bmm(band.expand(len(windows), -1, -1), windows).view(side, *x.shape[:-1])


class Penalty(Protocol):
    def add_gradient(self, gradient: Tensor, x: Tensor) -> None: ...

    def value(self, x: Tensor) -> Tensor: ...


class Loss:
    def __init__(
        self,
        blur: Convolution,
        dissimilarity: Dissimilarity,
        penalties: Sequence[Penalty],
        ssim: float = 1,
        squared: float = 0,
    ) -> None:
        self._blur, self._dissimilarity, self._penalties = blur, dissimilarity, penalties
        self._ssim, self._squared = ssim, squared
        self._data_value = dissimilarity.y.new_zeros(())

    def gradient(self, x: Tensor) -> Tensor:
        blurred = self._blur.forward(x)
        residual = blurred - self._dissimilarity.y
        weighted = residual * self._dissimilarity.weights
        squares = torch.dot(residual.view(-1), weighted.view(-1))
        del residual
        unlike, by_blurred = self._dissimilarity(blurred)
        self._data_value = self._ssim * unlike + self._squared / 2 * squares
        by_blurred.mul_(self._ssim).add_(weighted, alpha=self._squared)
        gradient = self._blur.adjoint(by_blurred)
        for penalty in self._penalties:
            penalty.add_gradient(gradient, x)
        return gradient

    def value(self, x: Tensor) -> Tensor:
        """The loss at the `x` whose gradient was taken last."""
        return sum((penalty.value(x) for penalty in self._penalties), self._data_value)


class Hessian:
    """``weight`` times the sum of the sizes of the Hessian's entries."""

    def __init__(self, like: Tensor, weight: float, rounding: float) -> None:
        self._differences, self._rounding = Differences(like), rounding
        self._weights = self._differences.per_filter(0, weight, 2 * weight)

    def add_gradient(self, gradient: Tensor, x: Tensor) -> None:
        slopes = self._differences(x).clamp_(-self._rounding, self._rounding)
        self._differences.add_adjoint(gradient, slopes, [w / self._rounding for w in self._weights])

    def value(self, x: Tensor) -> Tensor:
        sizes = _huber(self._differences(x), self._rounding)
        return sizes.mul_(self._differences.column(self._weights)).sum()


@dataclass(frozen=True)
class Sparsity:
    """The sum of `weights` times the distance from the ground."""

    weights: Tensor | float
    ground: float
    rounding: float

    def add_gradient(self, gradient: Tensor, x: Tensor) -> None:
        slope = (x - self.ground).clamp_(-self.rounding, self.rounding)
        gradient.add_(slope.mul_(self.weights), alpha=1 / self.rounding)

    def value(self, x: Tensor) -> Tensor:
        return _huber(x - self.ground, self.rounding).mul_(self.weights).sum()


@dataclass(frozen=True)
class Bounds:
    """Half of `firmness` times the squared distance beyond `floor` and `ceiling`."""

    firmness: float
    floor: Tensor
    ceiling: Tensor

    def add_gradient(self, gradient: Tensor, x: Tensor) -> None:
        gradient.sub_(x.clamp(self.floor, self.ceiling).sub_(x), alpha=self.firmness)

    def value(self, x: Tensor) -> Tensor:
        return x.clamp(self.floor, self.ceiling).sub_(x).square_().sum() * (self.firmness / 2)


@dataclass(frozen=True)
class Tether:
    """Half the squared distance from `start`, with a `stiffness` for each frequency."""

    blur: Convolution
    stiffness: Tensor
    start: Tensor

    def add_gradient(self, gradient: Tensor, x: Tensor) -> None:
        gradient += self.blur.filtered(x - self.start, self.stiffness)

    def value(self, x: Tensor) -> Tensor:
        return self.blur.filtered(x - self.start, self.stiffness).mul_(x - self.start).sum() / 2


def _huber(x: Tensor, rounding: float) -> Tensor:
    """This overwrites `x`."""
    inner = x.clamp(-rounding, rounding)
    return x.sub_(inner, alpha=0.5).mul_(inner).div_(rounding)
