"""First differences of a batch of periodic images, and their spectra."""

import torch
from torch import Tensor

from napari_delad.model.differences import power


def differences(x: Tensor) -> Tensor:
    """The differences down and across, on a new first axis."""
    return torch.stack([x.roll(-1, -2), x.roll(-1, -1)]).sub_(x)


def transposed(z: Tensor) -> Tensor:
    """The adjoint of `differences`."""
    return z[0].roll(1, -2).add_(z[1].roll(1, -1)).sub_(z[0]).sub_(z[1])


def laplacian_symbol(grid: tuple[int, ...], like: Tensor) -> Tensor:
    """The summed power of both differences at each frequency, kept off zero."""
    return power(grid, (1, 1), like).clamp_min_(1e-6)
