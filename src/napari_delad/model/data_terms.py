"""Data terms f(b): how far a blurred scene ``b = H x`` lies from the observation y.

Each leaves out what was not observed, and lets b exceed y where the sensor clipped.
"""

from dataclasses import dataclass, replace
from functools import reduce
from math import gcd, inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from napari_delad.image import Box
from napari_delad.model.operators import Grid, dot, squared

ALL = slice(None)
WINDOW_REACH, WINDOW_SIGMA = 5, 1.5  # SSIM's Gaussian window, in pixels
BLOCK = 16  # pixels that one matrix product filters


@dataclass(frozen=True)
class Observation:
    """A grey frame or volume, and which of its pixels are measurements."""

    y: Tensor
    missing: Tensor | None = None
    """True where nothing was observed; `y` holds a guess there."""
    saturated: Tensor | None = None
    """True where the sensor clipped, so that the light lay beyond `y`."""
    clipped_below: bool = False
    """Whether beyond means below, as it does in an inverted frame."""

    def part(self, box: Box) -> "Observation":
        missing, saturated = (m if m is None else m[box] for m in (self.missing, self.saturated))
        return replace(self, y=self.y[box], missing=missing, saturated=saturated)

    def ignored(self, b: Tensor | None = None, rows: slice = ALL) -> Tensor | None:
        """True where these rows are missing, or clipped with `b` beyond y. None means nowhere.

        Without a `b`, all clipped pixels are ignored.
        """
        missing = None if self.missing is None else self.missing[rows]
        if self.saturated is None:
            return missing
        clipped = self.saturated[rows]
        if b is not None:
            clipped = clipped & ((b > self.y[rows]) != self.clipped_below)
        return clipped if missing is None else clipped | missing

    def mask(self, grid: Grid, b: Tensor | None = None) -> Tensor:
        """M on the whole `grid`: 0 outside the window and on `ignored` pixels, and 1 elsewhere."""
        mask, ignored = self.y.new_zeros(grid.grid), self.ignored(b)
        mask[grid.window] = 1 if ignored is None else ~ignored
        return mask

    def excess(self, b: Tensor, rows: slice = ALL) -> Tensor:
        """``M (b - y)`` on these rows of the frame."""
        excess, ignored = b - self.y[rows], self.ignored(b, rows)
        return excess if ignored is None else excess.masked_fill_(ignored, 0)


@dataclass(frozen=True)
class Gaussian:
    """``f(b) = |M (b - y)|^2 / 2``, for noise of one variance."""

    observation: Observation

    def reflect(self, v: Tensor, rho: float) -> None:
        """Set the frame v to ``2 b - v``, where b minimises ``f(b) + rho |b - v|^2 / 2``."""
        y, ignored = self.observation.y, self.observation.ignored(v)
        v.lerp_(y if ignored is None else torch.where(ignored, v, y), 2 / (1 + rho))


class Poisson:
    """``f(b) = sum M (b - (y - d + p) log(b + p))``, for photon noise.

    d is the `dark_level`, which the camera adds to b. The `pedestal` p stands for read noise.
    """

    def __init__(self, observation: Observation, dark_level: Tensor, pedestal: Tensor) -> None:
        self.observation, self.pedestal = observation, pedestal
        self.dark_level = dark_level.expand(observation.y.shape)
        self.sums = observation.y.new_zeros(3)
        """Running sums of the squared excess of ``b + d`` over y, of that excess, and of b."""
        self._brightest = (
            None if observation.saturated is None else torch.full_like(observation.y, inf)
        )

    def measured(self, grid: Grid) -> Tensor:
        """M on the whole `grid`, with clipped pixels counted in."""
        return replace(self.observation, saturated=None).mask(grid)

    def relative_residual(self, b: Tensor, rows: slice, smooth: bool) -> None:
        """Turn these rows of b into minus the gradient, ``M (y - d - b) / (b + p)``, in place.

        With no data to hold them, clipped pixels would grow spikes. So they may get no brighter
        than the dimmest of the b that were called `smooth`. Early iterates swing, so one of them
        alone might lie far too high.
        """
        model, saturated = b.clamp_(min=0) + self.dark_level[rows], self.observation.saturated
        excess = self.observation.excess(model, rows)
        if self._brightest is not None and saturated is not None:
            brightest = self._brightest[rows]
            if smooth:
                brightest.clamp_(max=torch.maximum(model, self.observation.y[rows]))
            else:
                excess += model.sub_(brightest).clamp_(min=0).mul_(saturated[rows])
        self.sums += torch.stack([dot(excess, excess), excess.sum(), b.sum()])
        torch.div(excess, torch.sub(-self.pedestal, b, out=b), out=b)


class SSIM:
    """``f(b) = sum weights (share (1 - SSIM(b, y)) + squares (b - y)^2 / 2)`` on the whole grid.

    The `weights` hold the mask: where one is 0, b counts as equal to y. With d = b - y, and means
    and variances under a Gaussian window,

        SSIM = (1 - mean_d^2 / (mean_b^2 + mean_y^2 + c1)) (1 - var_d / (var_b + var_y + c2))

    This equals Wang's formula, but keeps its precision in float32 as d becomes small.
    """

    def __init__(
        self, y: Tensor, weights: Tensor, c1: float, c2: float, share: float = 1, squares: float = 0
    ) -> None:
        self.y, self.weights, self._observed = y, weights, weights.sign()
        self._c2, self._share, self._squares, self._bells = c2, share, squares, []
        for n in y.shape:
            reach = min(WINDOW_REACH, (n - 1) // 2)
            bell = torch.exp(-0.5 * (torch.arange(-reach, reach + 1).to(y) / WINDOW_SIGMA) ** 2)
            self._bells.append(bell / bell.sum())
        self._bands = list(map(_band, self._bells, y.shape))
        self._mean_y, mean_yy = self._local(y, y * y)
        self._light_y = self._mean_y.square() + c1
        self._contrast_y = (mean_yy - self._mean_y.square()).clamp_(min=0) + c2
        self._maps = y.new_empty(3, *y.shape)

    def curvature(self, grid: Grid) -> Tensor:
        """The largest second derivative of f at each frequency, where the weights are 1."""
        window = grid.transfer(reduce(lambda a, b: a[..., None] * b, self._bells))
        return (1 - squared(window)).mul_(2 * self._share / self._c2).add_(self._squares)

    def value_and_gradient(self, b: Tensor) -> tuple[Tensor, Tensor]:
        """This overwrites `b`."""
        d = b.sub_(self.y).mul_(self._observed)
        weighted = d * self.weights
        squares = dot(d, weighted) * (self._squares / 2)
        value, gradient = self._dissimilarity(d)
        gradient.mul_(2 * self._share).add_(weighted, alpha=self._squares)
        return self._share * value + squares, gradient

    def _dissimilarity(self, d: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of 1 - SSIM and half its gradient. This overwrites `d`."""
        first, second, third = self._maps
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
        value = dot(by_light, unlike_light) + dot(self.weights, unlike_shape)
        by_light.div_(light)
        torch.addcmul(self.weights, self.weights, unlike_light, value=-1, out=second).div_(contrast)
        torch.addcmul(mean_d, unlike_light, mean_b, value=-1, out=first).mul_(by_light)
        torch.mul(second, unlike_shape, out=third)
        first.addcmul_(second, mean_d, value=-1).addcmul_(third, mean_b)
        gradient, by_dd, by_bb = self._local(first, second, third)
        gradient.addcmul_(by_dd, d).addcmul_(by_bb, d.add_(self.y), value=-1)
        return value, gradient.mul_(self._observed)

    def _local(self, *maps: Tensor) -> list[Tensor]:
        return [reduce(_filtered_and_turned, reversed(self._bands), plane) for plane in maps]


def _band(bell: Tensor, side: int) -> Tensor:
    """The matrix that filters a block of pixels, given with its neighbours on either side."""
    block = gcd(side, BLOCK)
    return torch.stack([pad(bell, (at, block - 1 - at)) for at in range(block)])


def _filtered_and_turned(x: Tensor, band: Tensor) -> Tensor:
    """Filter the last axis, which is periodic, and make it the first. An FFT is half as fast."""
    (block, span), side = band.shape, x.shape[-1]
    reach = (span - block) // 2
    rows = torch.cat([x[..., side - reach :], x, x[..., :reach]], -1).flatten(0, -2)
    windows = rows.unfold(1, span, block).permute(1, 2, 0)
    return torch.bmm(band.expand(len(windows), -1, -1), windows).view(side, *x.shape[:-1])
