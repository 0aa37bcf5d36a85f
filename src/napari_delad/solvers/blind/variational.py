"""Mean-field inference on the differences of the image, at one resolution.

Each round updates, in turn,

    w = E[omega](xi),  xi = sqrt(m^2 + v)
    m = (beta H'H + diag w)^-1 beta H'y,  v = 1 / diag(beta H'H + diag w)
    h = argmin |y - h * m|^2 + sum(v) |h|^2  on the simplex

The code divides w by beta throughout, so that float32 serves any noise level.
"""

from collections.abc import Iterator
from math import hypot

import numpy as np
import torch
from torch import Tensor

from napari_delad.model.operators import Convolution, squared
from napari_delad.solvers.blind.filters import differences
from napari_delad.solvers.blind.quadratic import extrapolated, haze_price, improved_kernel
from napari_delad.solvers.blind.regions import Regions

ROUNDS = 10
CG_STEPS = 6
FIRST_DEVIATION, LAST_DEVIATION = 1.0, 0.27  # of a typical difference
ALPHA = 2.0  # over the deviation
MOMENTUM = 0.7
VARIANCE_SHARE = 0.6  # the whole variance spreads the kernel too far
PAPER_BETA, PAPER_ALPHAS = 1e4, (10**2.15, 10**2.4)  # down, across


class Posterior:
    """The Gaussians q(x_n) of both differences, as (filter, region, row, column)."""

    def __init__(self, regions: Regions, kernel: Tensor, weight: float) -> None:
        self.blur = blur = Convolution(kernel, regions.shape)
        pixels, known = regions.on_grid(blur)
        self.known = torch.stack([known * known.roll(-1, axis) for axis in blur.dims])
        self.y = differences(pixels) * self.known
        self.y_spectrum = blur.fft(self.y)
        self.kernel = kernel
        self.w = torch.full_like(self.y, weight)
        self.m = blur.ifft(self.y_spectrum * blur.otf.conj() / (squared(blur.otf) + weight))

    def variance(self, deviation: float) -> Tensor:
        return (self.w + self.kernel.square().sum()).reciprocal_().mul_(deviation**2)

    def xi(self, deviation: float) -> Tensor:
        return self.variance(deviation).addcmul_(self.m, self.m).sqrt_()

    def update_mean(self) -> None:
        """Take a few preconditioned conjugate-gradient steps from the last mean."""
        blur, m, w = self.blur, self.m, self.w
        gain = squared(blur.otf).to(blur.otf)
        residual = blur.ifft(self.y_spectrum * blur.otf.conj() - blur.fft(m).mul_(gain))
        residual.addcmul_(w, m, value=-1)
        preconditioner = (w + 3 * self.kernel.square().sum()).reciprocal_()
        direction = residual * preconditioner
        size = _dot(residual, direction)
        for _ in range(CG_STEPS):
            response = blur.filtered(direction, gain).addcmul_(w, direction)
            length = size / _dot(direction, response)
            m.addcmul_(direction, length)
            residual.addcmul_(response, -length)
            scaled = residual * preconditioner
            size, previous = _dot(residual, scaled), size
            direction = scaled.addcmul_(direction, size / previous)

    def update_kernel(self, deviation: float, momentum: float, paper: bool) -> Tensor:
        """Solve for the kernel, and return the mean squared residual that it started from."""
        blur, kernel = self.blur, self.kernel
        spectrum = blur.fft(self.m)
        predicted = blur.ifft(spectrum * blur.otf)
        residual = (self.y - predicted).mul_(self.known)
        # What was not observed takes its predicted value, which keeps every product circulant.
        self.y_spectrum = blur.fft(predicted.add_(residual))
        variance = _dot(self.variance(deviation), self.known)
        curvature = squared(spectrum).sum((0, 1)) + (1 if paper else VARIANCE_SHARE) * variance
        slope = curvature * blur.otf - (spectrum.conj() * self.y_spectrum).sum((0, 1))
        price = 0 if paper else haze_price(kernel, curvature)
        solved = improved_kernel(kernel, blur, curvature, slope, price)
        self.kernel = extrapolated(kernel, solved, momentum)
        blur.otf = blur.transfer(self.kernel)
        return _dot(residual, residual) / self.known.sum().clamp_min(1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """A product that is never negative; its floor keeps converged steps from dividing 0 by 0."""
    return torch.dot(a.flatten(), b.flatten()).clamp_min(1e-30)


def annealed_rounds(
    regions: Regions, kernel: Tensor, noise: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel and the loss, with alpha and beta set from the image's own differences.

    The assumed noise starts above most differences, so the strongest edges speak first.
    """
    q = Posterior(regions, kernel, ALPHA**2)
    energy = float(q.y.square().sum() / q.known.sum().clamp_min(1))
    typical = max(energy - 2 * noise**2, 1e-8) ** 0.5
    for index, share in enumerate(np.geomspace(FIRST_DEVIATION, LAST_DEVIATION, ROUNDS), 1):
        deviation = hypot(share * typical, 1.5 * noise)
        xi = q.xi(deviation).div_(deviation)
        q.w = (ALPHA * xi).tanh_().div_(xi).square_()
        q.update_mean()
        loss = q.update_kernel(deviation, MOMENTUM if index < ROUNDS else 0, paper=False)
        yield q.kernel, loss


def paper_rounds(regions: Regions, kernel: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel and the loss, by the published update and hyperparameters."""
    q = Posterior(regions, kernel, 1)
    alpha = kernel.new_tensor(PAPER_ALPHAS).view(2, 1, 1, 1)
    deviation = PAPER_BETA**-0.5
    for _ in range(ROUNDS):
        for _ in range(3):
            xi = q.xi(deviation)
            q.w = alpha * (alpha * xi).tanh() / (xi * PAPER_BETA)
            q.update_mean()
        loss = q.update_kernel(deviation, 0, paper=True)
        yield q.kernel, loss
