"""DELAD's data term, 1 - SSIM(b, y), with its gradient written out.

With d = b - y, and local means and variances under an 11 px Gaussian window,

    SSIM = (1 - mean_d^2 / (mean_b^2 + mean_y^2 + C1)) (1 - var_d / (var_b + var_y + C2))

This equals Wang's formula, but keeps its precision in float32 as d becomes small.
"""

from functools import reduce
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from napari_delad.engines.blur import Blur

WINDOW_REACH, WINDOW_SIGMA = 5, 1.5
BLOCK = 16


class Dissimilarity:
    """The sum of 1 - SSIM times `weights`. Where a weight is 0, b counts as equal to y."""

    def __init__(self, blur: Blur, y: Tensor, weights: Tensor, c1: float, c2: float) -> None:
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
