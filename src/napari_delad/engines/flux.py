"""Keep the light of each neighbourhood, which a floor under the scene would otherwise add to."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from napari_delad.engines.blur import ALIGNMENT as CELL

SMOOTHINGS = 3
LEAST_LIGHT = 1e-6  # of a cell; below this, the FFT's rounding would set its gain


def local_gain(excess: Tensor, light: Tensor) -> Tensor:
    """The smooth factor on a modelled `light` that takes away its `excess` over the observed.

    It is a Richardson-Lucy step, on cells that fall alike on every tile.
    """
    cells = _smoothed(torch.stack([_cell_sums(excess), _cell_sums(light)]))
    gain = 1 - (cells[:1] / cells[1:].clamp(min=LEAST_LIGHT)).clamp_(-1, 1)
    gain = _smoothed(gain)
    if light.ndim == 3:  # older releases of torch have no trilinear mode on Apple GPUs
        planes = interpolate(gain.flatten(2)[None], scale_factor=(CELL, 1), mode="bilinear")
        gain = planes.view(-1, *gain.shape[2:])
    gain = interpolate(gain[None], scale_factor=CELL, mode="bilinear")[0]
    return gain.view(gain.shape[-light.ndim :])[tuple(map(slice, light.shape))]


def _cell_sums(x: Tensor) -> Tensor:
    for axis, n in enumerate(x.shape):
        whole, rest = x.tensor_split([n - n % CELL], axis)
        sums = torch.unflatten(whole, axis, (n // CELL, CELL)).sum(axis + 1)
        x = torch.cat([sums, rest.sum(axis, keepdim=True)], axis) if n % CELL else sums
    return x


def _smoothed(maps: Tensor) -> Tensor:
    """Let each cell give a quarter to either neighbour, in place. No light leaves at the edges."""
    for axis in list(range(1, maps.ndim)) * SMOOTHINGS:
        flow = maps.diff(dim=axis) / 4
        maps.narrow(axis, 0, flow.shape[axis]).add_(flow)
        maps.narrow(axis, 1, flow.shape[axis]).sub_(flow)
    return maps
