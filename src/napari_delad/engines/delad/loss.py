"""DELAD's loss and its gradient: a sum over pixels, so that no weight depends on the image's size.

    ssim (1 - SSIM(H x, y)) + squared (H x - y)^2 / 2 + sum_F w_F huber(F x) + w_0 huber(x - ground)

Huber's function is quadratic within `rounding` and has slope 1 beyond, so it tends to ``|.|``.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur
from napari_delad.engines.delad.ssim import Dissimilarity
from napari_delad.engines.differences import Differences


@dataclass(frozen=True)
class Terms:
    """The weight of each term of the loss."""

    ssim: float
    c1: float
    c2: float
    squared: float
    filters: list[float]
    local: Tensor | None
    """A further factor for each filter and pixel."""
    sparse: Tensor | float | None
    ground: float
    rounding: float


class Loss:
    def __init__(
        self, blur: Blur, differences: Differences, y: Tensor, observed: Tensor, terms: Terms
    ) -> None:
        self._blur, self._differences, self._terms = blur, differences, terms
        self._y, self._observed = y, observed
        self._dissimilarity = Dissimilarity(blur, y, observed, terms.c1, terms.c2)
        self._data_value = y.new_zeros(())

    def gradient(self, x: Tensor) -> Tensor:
        terms, rounding = self._terms, self._terms.rounding
        blurred = self._blur(x)
        residual = torch.sub(blurred, self._y).mul_(self._observed)
        unlike, by_blurred = self._dissimilarity(blurred)
        squares = torch.dot(residual.view(-1), residual.view(-1))
        self._data_value = terms.ssim * unlike + terms.squared / 2 * squares
        gradient = self._blur.adjoint(
            by_blurred.mul_(terms.ssim).add_(residual, alpha=terms.squared)
        )

        slopes = self._differences(x).clamp_(-rounding, rounding)
        if terms.local is not None:
            slopes.mul_(terms.local)
        self._differences.add_adjoint(gradient, slopes, [w / rounding for w in terms.filters])
        if terms.sparse is not None:
            slope = torch.sub(x, terms.ground, out=residual).clamp_(-rounding, rounding)
            gradient.add_(slope.mul_(terms.sparse), alpha=1 / rounding)
        return gradient

    def value(self, x: Tensor) -> Tensor:
        """The loss at the `x` whose gradient was taken last."""
        terms, total = self._terms, self._data_value.clone()
        for index, plane in enumerate(self._differences(x)):
            local = 1 if terms.local is None else terms.local[index]
            total += terms.filters[index] * self._huber(plane).mul_(local).sum()
        if terms.sparse is not None:
            total += self._huber(x - terms.ground).mul_(terms.sparse).sum()
        return total

    def _huber(self, x: Tensor) -> Tensor:
        inner = x.clamp(-self._terms.rounding, self._terms.rounding)
        return x.sub_(inner, alpha=0.5).mul_(inner).div_(self._terms.rounding)
