"""Estimate the kernel from a cartoon of the scene, at one resolution.

The variational rounds treat each difference alone, so on a scene of long lines they gain by
moving a line into the kernel. A cartoon is one image, whose edges have to join up:

    min |y - h * x|^2 + cost (|grad x|_0 + OBJECT_COST |x - background|_0)

The last term is used if the scene is objects on a background, such as filaments, text or mortar.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from napari_delad.model.operators import Convolution, squared
from napari_delad.solvers.blind.filters import differences, laplacian_symbol, transposed
from napari_delad.solvers.blind.quadratic import extrapolated, haze_price, improved_kernel
from napari_delad.solvers.blind.regions import Regions

ROUNDS = 12
FIRST_COST, LAST_COST = 0.02, 0.001  # of one edge pixel, in squared error
OBJECT_COST = 0.5  # of a pixel off the background, over that of an edge pixel
BLOCKS = 6  # along a side, each with its own background
LEAST_SKEWNESS = 1.0
RIDGE = 4.5e-5
MOMENTUM = 0.5


def has_background(regions: Regions) -> bool:
    """Whether the pixels depart from the local median mostly to one side."""
    departure = regions.pixels - _background(regions.pixels)
    return bool(departure.pow(3).mean().abs() > LEAST_SKEWNESS * departure.square().mean() ** 1.5)


def cartoon_rounds(
    regions: Regions, kernel: Tensor, on_background: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel and the loss, admitting ever weaker edges."""
    blur = Convolution(kernel, regions.shape)
    y, known = regions.on_grid(blur)
    y_spectrum, k2 = blur.fft(y), laplacian_symbol(blur.grid, y)
    sharp = y
    for cost in np.geomspace(FIRST_COST, LAST_COST, ROUNDS).tolist():
        background = _background(sharp) if on_background else None
        scene, edges = _cartoon(blur, y_spectrum, k2, background, cost)
        sharp = blur.ifft(scene)
        predicted = blur.ifft(scene * blur.otf)
        residual = (y - predicted).mul_(known)
        y_spectrum = blur.fft(predicted.add_(residual))

        spectrum = blur.fft(edges)
        unexplained = blur.fft(differences(residual) * known)
        unexplained += blur.fft(differences(sharp) - edges) * blur.otf
        ridge = RIDGE * regions.pixels.numel()
        curvature = squared(spectrum).sum((0, 1)) + ridge
        slope = ridge * blur.otf - (spectrum.conj() * unexplained).sum((0, 1))
        solved = improved_kernel(kernel, blur, curvature, slope, haze_price(kernel, curvature))
        kernel = extrapolated(kernel, solved, MOMENTUM)
        blur.otf = blur.transfer(kernel)
        yield kernel, residual.square().mean()


def _background(scene: Tensor) -> Tensor:
    """The medians of blocks, interpolated to every pixel."""
    sample = scene[:, ::2, ::2]
    side = max(min(sample.shape[1:]) // BLOCKS, 1)
    blocks = sample.unfold(1, side, side).unfold(2, side, side).flatten(3)
    medians = blocks.sort().values[..., side**2 // 2]
    return F.interpolate(medians[None], scene.shape[1:], mode="bilinear")[0]


def _cartoon(
    blur: Convolution, y_spectrum: Tensor, k2: Tensor, background: Tensor | None, cost: float
) -> tuple[Tensor, Tensor]:
    """Return the spectrum and the edges of a scene with few of them, by half-quadratic steps."""
    gain, data = squared(blur.otf), y_spectrum * blur.otf.conj()
    scene, coupling = data * (gain + 6 * cost * k2).reciprocal_(), 2 * cost
    symbol = k2 if background is None else k2 + 1
    while True:
        pixels = blur.ifft(scene)
        edges = differences(pixels)
        edges *= torch.addcmul(edges[0].square(), edges[1], edges[1]) > cost / coupling
        pull = transposed(edges)
        if background is not None:
            objects = (pixels - background).square_() > OBJECT_COST * cost / coupling
            pull += torch.where(objects, pixels, background)
        scene = torch.add(data, blur.fft(pull), alpha=coupling)
        scene *= (gain + coupling * symbol).reciprocal_()
        coupling *= 3
        if coupling > 5:
            return scene, edges
