"""A blur applied in place, a slab at a time, so that it needs one spare array and not three."""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur

SLAB_ELEMENTS = 2**19
MOST_SLABS = 32
FEWEST_OUTER_PLANES = 12


class SlabBlur:
    """Transforms each plane, then across planes, and skips the planes that are not needed.

    It acts on `planes` of the blur's grid. In a volume these end some way beyond the stack, as
    light from further off is a haze that the outer planes can stand in for. In 2D, all rows count.
    """

    def __init__(self, blur: Blur) -> None:
        self.blur, depth, observed = blur, blur.grid[0], blur.window[0]
        outer = depth if len(blur.grid) == 2 else max(observed.start // 2, FEWEST_OUTER_PLANES)
        first, last = max(observed.start - outer, 0), min(observed.stop + outer, depth)
        first -= first % 4  # as for the window: coarser grids then fall alike on every tile
        self.planes, self.shape = slice(first, last), (last - first, *blur.grid[1:])
        self.window = (slice(observed.start - first, observed.stop - first), *blur.window[1:])
        self._spectrum = torch.empty_like(blur.otf, memory_format=torch.contiguous_format)
        self._slabs = min(-(-prod(blur.grid) // SLAB_ELEMENTS), MOST_SLABS)

    def scratch(self, shape: tuple[int, ...]) -> Tensor:
        """An array no larger than the grid, which the next call of any method overwrites."""
        return torch.view_as_real(self._spectrum).view(-1)[: prod(shape)].view(shape)

    def observe_(self, x: Tensor) -> Tensor:
        """Blur `x`, and return its window. The rest of `x` is left undefined."""
        self._transform(x, self.planes)
        self._multiply(self.blur.otf, self.blur.window[0])
        self._transform_back(x[self.window[0]], self.blur.window[0])
        return x[self.window]

    def spread_(self, x: Tensor) -> Tensor:
        """Apply the adjoint of `observe_` to the window of `x`, whatever lies around it."""
        observed = x[self.window[0]]
        for axis, part in enumerate(self.window[1:], 1):
            rows = observed.movedim(axis, 0)
            rows[: part.start], rows[part.stop :] = 0, 0
        self._transform(observed, self.blur.window[0])
        self._multiply(self.blur.otf.conj(), self.planes)
        self._transform_back(x, self.planes)
        return x

    def _transform(self, x: Tensor, planes: slice) -> None:
        self._spectrum[: planes.start], self._spectrum[planes.stop :] = 0, 0
        for part in self._parts(len(x)):
            self._spectrum[planes][part] = torch.fft.rfftn(x[part], dim=self.blur.dims[1:])

    def _multiply(self, transfer: Tensor, wanted: slice) -> None:
        for part in self._parts(transfer.shape[1]):
            filtered = torch.fft.fft(self._spectrum[:, part], dim=0).mul_(transfer[:, part])
            self._spectrum[wanted, part] = torch.fft.ifft(filtered, dim=0)[wanted]

    def _transform_back(self, x: Tensor, planes: slice) -> None:
        for part in self._parts(len(x)):
            x[part] = torch.fft.irfftn(
                self._spectrum[planes][part], x.shape[1:], self.blur.dims[1:]
            )

    def _parts(self, count: int) -> Iterator[slice]:
        step = -(-count // self._slabs)
        return (slice(start, start + step) for start in range(0, count, step))
