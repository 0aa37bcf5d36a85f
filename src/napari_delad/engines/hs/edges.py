"""Estimate the kernel from a cartoon of the scene, at one resolution.

The variational rounds treat each difference alone, so on a scene of long lines they gain by
moving a line into the kernel. A cartoon is one image, whose edges have to join up.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from napari_delad.engines.blur import Blur, squared
from napari_delad.engines.hs.filters import differences, laplacian_symbol, transposed
from napari_delad.engines.hs.quadratic import extrapolated, haze_price, improved_kernel
from napari_delad.engines.hs.regions import Regions

ROUNDS = 12
FIRST_COST, LAST_COST = 0.02, 0.001  # of one edge pixel, in squared error
RIDGE = 4.5e-5
MOMENTUM = 0.5


def cartoon_rounds(regions: Regions, kernel: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel and the loss, admitting ever weaker edges."""
    blur = Blur(kernel, regions.shape)
    y, known = regions.on_grid(blur)
    y_spectrum, k2 = blur.forward(y), laplacian_symbol(blur.grid, y)
    for cost in np.geomspace(FIRST_COST, LAST_COST, ROUNDS).tolist():
        scene, edges = _cartoon(blur, y_spectrum, k2, cost)
        predicted = blur.inverse(scene * blur.otf)
        residual = (y - predicted).mul_(known)
        y_spectrum = blur.forward(predicted.add_(residual))

        spectrum = blur.forward(edges)
        unexplained = blur.forward(differences(residual) * known)
        unexplained += blur.forward(differences(blur.inverse(scene)) - edges) * blur.otf
        ridge = RIDGE * regions.pixels.numel()
        curvature = squared(spectrum).sum((0, 1)) + ridge
        slope = ridge * blur.otf - (spectrum.conj() * unexplained).sum((0, 1))
        solved = improved_kernel(kernel, blur, curvature, slope, haze_price(kernel, curvature))
        kernel = extrapolated(kernel, solved, MOMENTUM)
        blur.otf = blur.transfer(kernel)
        yield kernel, residual.square().mean()


def _cartoon(blur: Blur, y_spectrum: Tensor, k2: Tensor, cost: float) -> tuple[Tensor, Tensor]:
    """Return the spectrum and the edges of a scene with few of them, by half-quadratic steps."""
    gain, data = squared(blur.otf), y_spectrum * blur.otf.conj()
    scene, coupling = data * (gain + 6 * cost * k2).reciprocal_(), 2 * cost
    while True:
        edges = differences(blur.inverse(scene))
        edges *= torch.addcmul(edges[0].square(), edges[1], edges[1]) > cost / coupling
        scene = torch.add(data, blur.forward(transposed(edges)), alpha=coupling)
        scene *= (gain + coupling * k2).reciprocal_()
        coupling *= 3
        if coupling > 5:
            return scene, edges
