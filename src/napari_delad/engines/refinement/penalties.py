"""The paper's two priors, and the bounds. ``|.|`` is rounded into Huber's function near zero."""

from dataclasses import dataclass

from torch import Tensor

from napari_delad.engines.blur import Blur
from napari_delad.engines.differences import Differences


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

    blur: Blur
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
