"""Estimate a kernel of any shape, coarse to fine.

`coarse_to_fine` works through a pyramid of shrunken regions. On each level it runs the variational
method, the cartoon method (an L0 prior on the edges), or the rounds of `refine`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, hypot, log, sqrt
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from napari_delad.model.differences import gradient, gradient_adjoint
from napari_delad.model.operators import Convolution, squared
from napari_delad.solvers.blind import kernels
from napari_delad.solvers.blind.kernels import extrapolated, improved_kernel, odd, resampled
from napari_delad.solvers.blind.refine import refined_rounds
from napari_delad.solvers.blind.regions import Regions

RATIO = sqrt(2)  # between the levels
LEVEL_COST = 0.3  # for the progress: a level's fixed time, over that for the finest one's pixels
PAPER_BETA, PAPER_ALPHAS = 1e4, (10**2.15, 10**2.4)  # as published; down, across

Method = Literal["annealed", "cartoon", "robust", "paper"]
Rounds = Iterator[tuple[Tensor, Tensor]]
"""The kernel and the mean squared residual after each round."""


@dataclass(frozen=True)
class PyramidParameters:
    first_side: int = 5  # of the kernel on the coarsest level
    cartoon_first_side: int = 9
    room: int = 5  # pixels by which the kernel can outgrow its extent on one level
    slack: int = 2  # pixels beyond the bound, since a coarse kernel is thicker than the true one
    coarse_refinements: int = 12  # rounds on each level but the finest
    final_refinements: tuple[int, ...] = (16, 16)  # the kernel is centred again before each pass
    robust_rounds: tuple[tuple[float, int], ...] = ((2.0, 40), (RATIO, 20), (1.0, 20))  # by zoom
    robust_sigma: float = 3.0  # of the robust search's first kernel, in pixels of the image
    sparsity_weight: float = 0.001


@dataclass(frozen=True)
class VariationalParameters:
    rounds: int = 10
    cg_steps: int = 6
    first_sigma: float = 1.0  # the assumed noise, over the image's typical difference
    last_sigma: float = 0.27
    alpha: float = 2.0  # over the assumed noise
    momentum: float = 0.7
    variance_share: float = 0.6  # of sum(v); all of it spreads the kernel too far


@dataclass(frozen=True)
class CartoonParameters:
    rounds: int = 12
    first_cost: float = 0.02  # of one edge pixel, in squared error
    last_cost: float = 0.001
    object_cost: float = 0.5  # of a pixel off the background, over that of an edge pixel
    blocks: int = 6  # along a side, each with its own background
    least_skewness: float = 1.0  # of a scene of objects on a background
    ridge: float = 4.5e-5  # for each pixel
    momentum: float = 0.5


PYRAMID, VARIATIONAL, CARTOON = PyramidParameters(), VariationalParameters(), CartoonParameters()


@dataclass(frozen=True)
class LevelKernel:
    """The kernel so far, on a level whose pixels are `zoom` times those of the image."""

    kernel: Tensor
    zoom: float
    progress: float
    loss: Tensor
    level_done: bool


def coarse_to_fine(
    regions: Regions, noise: float, bound: int, start: Tensor | None, method: Method
) -> Iterator[LevelKernel]:
    """Yield the kernel after each round. Its side follows its extent, up to `bound`."""
    if method == "robust":
        yield from _robust_search(regions, noise, bound)
        return
    if start is None:
        first_side = PYRAMID.cartoon_first_side if method == "cartoon" else PYRAMID.first_side
        depth = max(0, ceil(log(bound / first_side, RATIO) - 0.3))
        size = odd(ceil(bound / RATIO**depth))
        kernel = regions.pixels.new_zeros(size, size)
        kernel[size // 2 : size // 2 + 2, size // 2 : size // 2 + 2] = 0.25
    else:
        depth = 1
        kernel = _zoomed(start, 1 / RATIO, bound / RATIO)
    zooms = [RATIO**level for level in range(depth, -1, -1)]
    passes = () if method == "paper" else PYRAMID.final_refinements
    done, total = 0.0, sum(LEVEL_COST + 1 / zoom for zoom in zooms) + len(passes) / 2

    on_background = method == "cartoon" and _has_background(regions)
    for zoom in zooms:
        if done:
            kernel = _zoomed(kernel, RATIO, bound / zoom)
        rounds = _rounds(regions.shrunk(1 / zoom), kernel, noise, zoom, method, on_background)
        for kernel, loss in rounds:
            yield LevelKernel(kernel, zoom, done / total, loss, False)
        kernel, done = kernels.pruned(kernel), done + LEVEL_COST + 1 / zoom
        yield LevelKernel(kernel, zoom, done / total, loss, True)

    for count in passes:
        for refined in refined_rounds(regions, _centred_on_pixel(kernel, bound), noise, 1, count):
            done += 1 / (2 * count)
            yield LevelKernel(refined, 1, min(done / total, 1), loss, False)
        kernel = refined


def _robust_search(regions: Regions, noise: float, bound: int) -> Iterator[LevelKernel]:
    """Refine a blob on the finest levels. On coarser ones a pattern's lines merge into waves."""
    before, loss = PYRAMID.robust_rounds[0][0], regions.pixels.new_zeros(())
    kernel = kernels.gaussian_kernel(PYRAMID.robust_sigma / before, bound).to(regions.pixels)
    done, total = 0.0, sum(count / zoom**2 for zoom, count in PYRAMID.robust_rounds)
    for zoom, count in PYRAMID.robust_rounds:
        first = resampled(kernel, odd(bound / zoom), before / zoom, kernels.middle(kernel))
        for kernel in refined_rounds(regions.shrunk(1 / zoom), first, noise, zoom, count, True):
            done += 1 / zoom**2
            yield LevelKernel(kernel, zoom, min(done / total, 1), loss, False)
        before = zoom


def _rounds(
    level: Regions, kernel: Tensor, noise: float, zoom: float, method: Method, on_background: bool
) -> Rounds:
    if method == "paper":
        yield from paper_rounds(level, kernel)
    elif method == "cartoon":
        yield from cartoon_rounds(level, kernel, on_background)
    else:
        for estimate, loss in annealed_rounds(level, kernel, noise / zoom):
            yield estimate, loss
        if zoom > 1:
            for refined in refined_rounds(level, estimate, noise, zoom, PYRAMID.coarse_refinements):
                yield refined, loss


def _side(kernel: Tensor, zoom: float, bound: float) -> int:
    return odd(min(ceil(bound) + PYRAMID.slack, kernels.extent(kernel) * zoom + PYRAMID.room))


def _zoomed(kernel: Tensor, zoom: float, bound: float) -> Tensor:
    return resampled(kernel, _side(kernel, zoom, bound), zoom, kernels.middle(kernel))


def _centred_on_pixel(kernel: Tensor, bound: int) -> Tensor:
    """Put the centroid on a pixel now, while the blur that this adds can still be refined away."""
    origin = kernels.centroid(kernel)
    origin = origin + (kernels.middle(kernel) - origin).round()
    return resampled(kernel, _side(kernel, 1, bound), 1, origin)


def _sparsity_penalty(kernel: Tensor, curvature: Tensor) -> Tensor:
    """A reweighted L1 penalty on the kernel, which is highest where the kernel is faint."""
    scale = PYRAMID.sparsity_weight * curvature.mean() * kernel.square().sum()
    return scale / (kernel / kernel.max() + 0.05)


class Posterior:
    """Mean-field inference with the hyperbolic-secant prior (Castro-Macías et al., ICIP 2024).

    The image's differences are ``y = h * x + noise``, of deviation sigma = beta^-1/2. The
    prior on each sharp difference is ``sech(alpha x)``. With q(x) = N(m, v), each round updates

        w = sigma^2 alpha tanh(alpha xi) / xi        xi = sqrt(m^2 + v)
        m = (H'H + diag w)^-1 H'y                    v = sigma^2 / (|h|^2 + w)
        h = argmin |y - h * m|^2 + sum(v) |h|^2      h >= 0, scaled to sum to 1

    This w is the paper's over beta, so that float32 serves any noise level. The arrays are
    (direction, region, row, column).
    """

    def __init__(self, regions: Regions, kernel: Tensor, weight: float) -> None:
        self.blur = blur = Convolution(kernel, regions.shape)
        pixels, known = regions.on_grid(blur)
        self.known = torch.stack([known * known.roll(-1, axis) for axis in blur.dims])
        self.y = gradient(pixels) * self.known
        self.y_spectrum = blur.fft(self.y)
        self.kernel = kernel
        self.w = torch.full_like(self.y, weight)
        self.m = blur.ifft(self.y_spectrum * blur.otf.conj() / (squared(blur.otf) + weight))

    def v(self, sigma: float) -> Tensor:
        return (self.w + self.kernel.square().sum()).reciprocal_().mul_(sigma**2)

    def xi(self, sigma: float) -> Tensor:
        return self.v(sigma).addcmul_(self.m, self.m).sqrt_()

    def update_mean(self) -> None:
        """Take a few preconditioned conjugate-gradient steps from the last mean."""
        blur, m, w = self.blur, self.m, self.w
        gain = squared(blur.otf).to(blur.otf)
        residual = blur.ifft(self.y_spectrum * blur.otf.conj() - blur.fft(m).mul_(gain))
        residual.addcmul_(w, m, value=-1)
        preconditioner = (w + 3 * self.kernel.square().sum()).reciprocal_()
        direction = residual * preconditioner
        size = _dot(residual, direction)
        for _ in range(VARIATIONAL.cg_steps):
            response = blur.filtered(direction, gain).addcmul_(w, direction)
            length = size / _dot(direction, response)
            m.addcmul_(direction, length)
            residual.addcmul_(response, -length)
            scaled = residual * preconditioner
            size, previous = _dot(residual, scaled), size
            direction = scaled.addcmul_(direction, size / previous)

    def update_kernel(self, sigma: float, momentum: float, paper: bool) -> Tensor:
        """Solve for the kernel, and return the mean squared residual that it started from."""
        blur, kernel = self.blur, self.kernel
        spectrum = blur.fft(self.m)
        predicted = blur.ifft(spectrum * blur.otf)
        residual = (self.y - predicted).mul_(self.known)
        # What was not observed takes its predicted value, which keeps every product circulant.
        self.y_spectrum = blur.fft(predicted.add_(residual))
        variance = _dot(self.v(sigma), self.known)
        share = 1 if paper else VARIATIONAL.variance_share
        curvature = squared(spectrum).sum((0, 1)) + share * variance
        slope = curvature * blur.otf - (spectrum.conj() * self.y_spectrum).sum((0, 1))
        penalty = 0 if paper else _sparsity_penalty(kernel, curvature)
        solved = improved_kernel(kernel, blur, curvature, slope, penalty)
        self.kernel = extrapolated(kernel, solved, momentum)
        blur.otf = blur.transfer(self.kernel)
        return _dot(residual, residual) / self.known.sum().clamp_min(1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """A dot product that is known to be >= 0. Its floor keeps converged steps from 0 / 0."""
    return torch.dot(a.flatten(), b.flatten()).clamp_min(1e-30)


def annealed_rounds(regions: Regions, kernel: Tensor, noise: float) -> Rounds:
    """Variational rounds with the sparser weight ``w = (sigma tanh(alpha xi) / xi)^2``.

    Sigma starts above most of the image's differences and falls, so that the strongest edges shape
    the kernel first. Alpha is inversely proportional to it.
    """
    p = VARIATIONAL
    q = Posterior(regions, kernel, p.alpha**2)
    energy = float(q.y.square().sum() / q.known.sum().clamp_min(1))
    typical = max(energy - 2 * noise**2, 1e-8) ** 0.5
    for index, share in enumerate(np.geomspace(p.first_sigma, p.last_sigma, p.rounds), 1):
        sigma = hypot(share * typical, 1.5 * noise)
        xi = q.xi(sigma).div_(sigma)
        q.w = (p.alpha * xi).tanh_().div_(xi).square_()
        q.update_mean()
        loss = q.update_kernel(sigma, p.momentum if index < p.rounds else 0, paper=False)
        yield q.kernel, loss


def paper_rounds(regions: Regions, kernel: Tensor) -> Rounds:
    """Variational rounds with the published weight, alpha and beta."""
    q = Posterior(regions, kernel, 1)
    alpha = kernel.new_tensor(PAPER_ALPHAS).view(2, 1, 1, 1)
    sigma = PAPER_BETA**-0.5
    for _ in range(VARIATIONAL.rounds):
        for _ in range(3):
            xi = q.xi(sigma)
            q.w = alpha * (alpha * xi).tanh() / (xi * PAPER_BETA)
            q.update_mean()
        loss = q.update_kernel(sigma, 0, paper=True)
        yield q.kernel, loss


def cartoon_rounds(regions: Regions, kernel: Tensor, on_background: bool) -> Rounds:
    """Alternate between a piecewise flat scene x and the kernel h, as `cost` falls:

        x = argmin |y - h * x|^2 + cost (|grad x|_0 + object_cost |x - background|_0)
        h = argmin |grad y - h * edges(x)|^2 + ridge |h|^2,  h >= 0

    The variational rounds treat each difference alone, so on a scene of long lines they gain by
    moving a line into the kernel. Here the edges belong to one image, and have to join up. The
    background term is used `on_background`: for objects such as filaments, text or mortar.
    """
    blur = Convolution(kernel, regions.shape)
    y, known = regions.on_grid(blur)
    y_spectrum, k2 = blur.fft(y), kernels.laplacian_symbol(blur)
    x = y
    for cost in np.geomspace(CARTOON.first_cost, CARTOON.last_cost, CARTOON.rounds).tolist():
        background = _background(x) if on_background else None
        scene, edges = _cartoon(blur, y_spectrum, k2, background, cost)
        x = blur.ifft(scene)
        predicted = blur.ifft(scene * blur.otf)
        residual = (y - predicted).mul_(known)
        y_spectrum = blur.fft(predicted.add_(residual))

        spectrum = blur.fft(edges)
        unexplained = blur.fft(gradient(residual) * known)
        unexplained += blur.fft(gradient(x) - edges) * blur.otf
        ridge = CARTOON.ridge * regions.pixels.numel()
        curvature = squared(spectrum).sum((0, 1)) + ridge
        slope = ridge * blur.otf - (spectrum.conj() * unexplained).sum((0, 1))
        solved = improved_kernel(
            kernel, blur, curvature, slope, _sparsity_penalty(kernel, curvature)
        )
        kernel = extrapolated(kernel, solved, CARTOON.momentum)
        blur.otf = blur.transfer(kernel)
        yield kernel, residual.square().mean()


def _has_background(regions: Regions) -> bool:
    """Whether the pixels depart from the local median mostly to one side."""
    departure = regions.pixels - _background(regions.pixels)
    skewness = departure.pow(3).mean().abs() / departure.square().mean() ** 1.5
    return bool(skewness > CARTOON.least_skewness)


def _background(scene: Tensor) -> Tensor:
    """The medians of blocks, interpolated to every pixel."""
    sample = scene[:, ::2, ::2]
    side = max(min(sample.shape[1:]) // CARTOON.blocks, 1)
    blocks = sample.unfold(1, side, side).unfold(2, side, side).flatten(3)
    medians = blocks.sort().values[..., side**2 // 2]
    return F.interpolate(medians[None], scene.shape[1:], mode="bilinear")[0]


def _cartoon(
    blur: Convolution, y_spectrum: Tensor, k2: Tensor, background: Tensor | None, cost: float
) -> tuple[Tensor, Tensor]:
    """Solve for x by half-quadratic splitting, and return its spectrum and its edges."""
    gain, data = squared(blur.otf), y_spectrum * blur.otf.conj()
    scene, coupling = data * (gain + 6 * cost * k2).reciprocal_(), 2 * cost
    symbol = k2 if background is None else k2 + 1
    while True:
        pixels = blur.ifft(scene)
        edges = gradient(pixels)
        edges *= torch.addcmul(edges[0].square(), edges[1], edges[1]) > cost / coupling
        pull = gradient_adjoint(edges)
        if background is not None:
            objects = (pixels - background).square_() > CARTOON.object_cost * cost / coupling
            pull += torch.where(objects, pixels, background)
        scene = torch.add(data, blur.fft(pull), alpha=coupling)
        scene *= (gain + coupling * symbol).reciprocal_()
        coupling *= 3
        if coupling > 5:
            return scene, edges
