"""DELAD's loss and its gradient: a sum over pixels, so that no weight depends on the image's size.

sum weights (ssim (1 - SSIM(H x, y)) + squared (H x - y)^2 / 2) + penalties(x)
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur
from napari_delad.engines.refinement.ssim import Dissimilarity


class Penalty(Protocol):
    def add_gradient(self, gradient: Tensor, x: Tensor) -> None: ...

    def value(self, x: Tensor) -> Tensor: ...


class Loss:
    def __init__(
        self,
        blur: Blur,
        dissimilarity: Dissimilarity,
        penalties: Sequence[Penalty],
        ssim: float = 1,
        squared: float = 0,
    ) -> None:
        self._blur, self._dissimilarity, self._penalties = blur, dissimilarity, penalties
        self._ssim, self._squared = ssim, squared
        self._data_value = dissimilarity.y.new_zeros(())

    def gradient(self, x: Tensor) -> Tensor:
        blurred = self._blur(x)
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
