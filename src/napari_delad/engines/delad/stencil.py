"""A one-channel 3x3 (or 3x3x3) layer as shifted adds, which beats conv2d several times on CPUs.

The grid is treated as one long row, so a tap is a plain offset. Rows then run into each other at
their ends, which lie outside the observed window.
"""

from collections.abc import Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor

CACHED_PIXELS = 2**19  # on a CPU, all taps visit a block this large before the next is read


class Stencil:
    """``out[i] += sum_t weights[t] x[i + offset_t]`` on two fixed buffers, and its gradients."""

    def __init__(self, x: Tensor, out: Tensor) -> None:
        size, shifts = x.numel(), offsets(x.shape)
        block = CACHED_PIXELS if x.device.type == "cpu" else size
        self._blocks = []
        for start in range(0, size, block):
            taps = []
            for shift in shifts:
                first = max(start, -shift)
                length = max(min(start + block, size, size - shift) - first, 0)
                source = x.view(-1)[first + shift : first + shift + length]
                taps.append((source, out.view(-1)[first : first + length]))
            self._blocks.append(taps)

    def add(self, weights: Sequence[Tensor]) -> None:
        for taps in self._blocks:
            for (x, out), weight in zip(taps, weights, strict=True):
                out.addcmul_(x, weight)

    def add_transposed(self, weights: Sequence[Tensor]) -> None:
        """Carry a gradient held in `out` back, adding it to `x`."""
        for taps in self._blocks:
            for (x, out), weight in zip(taps, weights, strict=True):
                x.addcmul_(out, weight)

    def weight_gradient(self) -> Tensor:
        """The gradient of the weights, with the layer's input in `x` and a gradient in `out`."""
        dots = [torch.dot(x, out) for taps in self._blocks for x, out in taps]
        return torch.stack(dots).view(len(self._blocks), -1).sum(0)


def offsets(grid: Sequence[int]) -> list[int]:
    """Where a pixel and its neighbours lie in the one long row."""
    strides = [prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return [
        sum(step * stride for step, stride in zip(steps, strides, strict=True))
        for steps in product((-1, 0, 1), repeat=len(grid))
    ]
