"""A blur applied a slab at a time, so that it needs one spare array and works in the cache."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur, squared

SLAB_ELEMENTS = {2: 2**20, 3: 2**19}  # a volume has less memory to spare
MOST_SLABS = 32
FEWEST_OUTER_PLANES = 12


class SlabBlur:
    """Transforms each plane, then across planes, and skips the planes that are not needed.

    It acts on `planes` of the blur's grid. In a volume these end some way beyond the stack, as
    light from further off is a haze that the outer planes can stand in for. In 2D, all rows count.
    To blur, `put` every slab, `observe`, and `get` the `seen_slabs`. For the adjoint, `put` those,
    `spread`, and `get` every slab.
    """

    def __init__(self, blur: Blur) -> None:
        self._blur, depth, observed = blur, blur.grid[0], blur.window[0]
        outer = depth if len(blur.grid) == 2 else max(observed.start // 2, FEWEST_OUTER_PLANES)
        first, last = max(observed.start - outer, 0), min(observed.stop + outer, depth)
        first -= first % 4  # as for the window: coarser grids then fall alike on every tile
        self.planes, self.shape = slice(first, last), (last - first, *blur.grid[1:])
        self.window = (slice(observed.start - first, observed.stop - first), *blur.window[1:])

        # An FFT across planes leaves that axis innermost, so the transfer is stored likewise.
        blur.otf = blur.otf.movedim(0, -1).contiguous().movedim(-1, 0)
        self._spectrum = torch.empty_like(blur.otf, memory_format=torch.contiguous_format)
        count = min(-(-prod(blur.grid) // SLAB_ELEMENTS[len(blur.grid)]), MOST_SLABS)
        thickness = -(-depth // count)
        self.slabs = _parts(slice(0, last - first), thickness)
        self.seen_slabs = _parts(self.window[0], thickness)
        self._columns = [x.flatten(1).chunk(count, 1) for x in (self._spectrum, blur.otf)]

    def scratch(self, shape: tuple[int, ...]) -> Tensor:
        """An array no larger than the grid, in the memory that holds what was `put`."""
        return torch.view_as_real(self._spectrum).view(-1)[: prod(shape)].view(shape)

    def put(self, slab: slice, x: Tensor) -> None:
        self._spectrum[self.planes][slab] = torch.fft.rfftn(x, dim=self._blur.dims[1:])

    def get(self, slab: slice) -> Tensor:
        spectrum, dims = self._spectrum[self.planes][slab], self._blur.dims[1:]
        x: Tensor = torch.fft.irfftn(spectrum, self.shape[1:], dims)
        return x

    def observe(self) -> None:
        self._filter(self.planes, self._blur.window[0], lambda otf: otf)

    def spread(self) -> None:
        self._filter(self._blur.window[0], self.planes, torch.conj)

    def sharpen(self, x: Tensor, damping: float) -> None:
        """Wiener-filter `x`, the whole grid, and keep its light. Then `get` any slab."""

        def wiener(otf: Tensor) -> Tensor:
            passed = squared(otf).add_(damping)
            return otf.conj() * passed.reciprocal_().mul_(1 + damping)

        grid = slice(0, len(x))
        for slab in _parts(grid, self.slabs[0].stop):
            self._spectrum[slab] = torch.fft.rfftn(x[slab], dim=self._blur.dims[1:])
        self._filter(grid, self.planes, wiener)

    def _filter(self, given: slice, wanted: slice, transfer: Callable[[Tensor], Tensor]) -> None:
        self._spectrum[: given.start], self._spectrum[given.stop :] = 0, 0
        for columns, otf in zip(*self._columns, strict=True):
            filtered = torch.fft.fft(columns, dim=0).mul_(transfer(otf))
            columns[wanted] = torch.fft.ifft(filtered, dim=0)[wanted]


def _parts(span: slice, most: int) -> list[slice]:
    return [slice(at, min(at + most, span.stop)) for at in range(span.start, span.stop, most)]
