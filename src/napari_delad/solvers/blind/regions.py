"""Pick the parts of a large image that say most about its blur."""

from dataclasses import dataclass
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from napari_delad.model.operators import Convolution
from napari_delad.solvers.blind.filters import differences

CELL = 4  # averaging over cells keeps noise and hot pixels from passing for structure
JURY = 6  # crops that it takes to know which are unusual
OVERLAY = 1.6


@dataclass(frozen=True)
class Regions:
    """Equal crops, as (region, row, column)."""

    pixels: Tensor
    weights: Tensor
    """1 where `pixels` was observed, and 0 elsewhere."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[2]

    def on_grid(self, blur: Convolution) -> tuple[Tensor, Tensor]:
        """The pixels and their weights on the periodic grid of `blur`."""
        pixels = torch.stack([blur.extended(x) for x in self.pixels])
        return pixels, torch.stack([blur.padded(x) for x in self.weights])

    def shrunk(self, scale: float) -> "Regions":
        if scale == 1:
            return self
        rows, columns = (_averaging(n, scale).to(self.pixels) for n in self.shape)
        pixels, weights = (rows @ x @ columns.T for x in (self.pixels, self.weights))
        return Regions(pixels, (weights > 0.75).to(pixels))


def cubic(distance: Tensor) -> Tensor:
    """Keys' interpolation weight."""
    d = distance.abs().clamp_max(2)
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)


def _averaging(size: int, scale: float) -> Tensor:
    """The matrix of antialiased bicubic shrinking, which `interpolate` lacks on some devices."""
    weights = cubic(
        (torch.arange(size) + 0.5) * scale - 0.5 - torch.arange(size * scale // 1)[:, None]
    )
    return weights / weights.sum(1, keepdim=True)


def informative_regions(image: Tensor, valid: Tensor | None, side: int, count: int) -> Regions:
    """Return a small image whole, or up to `count` crops with strong edges in both directions."""
    weights = torch.ones_like(image) if valid is None else valid.to(image)
    if image.numel() <= 2 * side**2 and max(image.shape) <= 2 * side:
        return Regions(image[None], weights[None])
    height, width = (min(side, n) for n in image.shape)
    rows, columns = height // CELL - 1, width // CELL - 1
    cells, observed = F.avg_pool2d(torch.stack([image, weights]), CELL)
    edges = torch.stack([cells.diff(dim=0)[:, 1:], cells.diff(dim=1)[1:]]).square()
    edges *= -F.max_pool2d(-observed[None], 2, 1)
    # Edges at a crop's rim are lost to its taper, so only the middle counts.
    down, across = rows // 8, columns // 8
    edges = edges[:, down : edges.shape[1] - down, across : edges.shape[2] - across]
    edges = F.avg_pool2d(edges, (rows - 2 * down, 1), 1)
    merit = F.avg_pool2d(edges, (1, columns - 2 * across), 1).sqrt().prod(0).cpu()
    least = 0.03 * merit.max()
    crops: list[tuple[slice, slice]] = []
    while len(crops) < max(count, JURY) and merit.max() >= least:
        row, column = divmod(int(merit.argmax()), merit.shape[1])
        crops.append(
            (slice(row * CELL, row * CELL + height), slice(column * CELL, column * CELL + width))
        )
        apart, aside = 3 * rows // 4, 3 * columns // 4
        merit[max(row - apart, 0) : row + apart, max(column - aside, 0) : column + aside] = -1
    # A caption or a scale bar is sharp however blurred the scene is.
    crispness = torch.stack([_crispness(image[crop]) for crop in crops]).cpu()
    usual = (crispness <= OVERLAY * crispness.quantile(0.5)).tolist()
    crops = list(compress(crops, usual))[:count]
    return Regions(*(torch.stack([x[crop] for crop in crops]) for x in (image, weights)))


def _crispness(crop: Tensor) -> Tensor:
    """The strongest fine edges over the strongest coarse ones."""
    fine, coarse = (
        torch.linalg.vector_norm(differences(F.avg_pool2d(crop[None], n))[..., :-1, :-1], 4)
        for n in (2, 8)
    )
    ratio: Tensor = fine / (coarse + 1e-9)
    return ratio
