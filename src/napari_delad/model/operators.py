"""The blur operator, in any number of dimensions. It owns padding and centring.

A blur applied a slab at a time, so that it needs one spare array and works in the cache.
"""

from collections.abc import Callable, Sequence
from itertools import count, zip_longest
from math import prod

import torch
from torch import Tensor

from napari_delad.cache import Cache

SLACK = 4  # pixels in which the two ends of the periodic grid can meet unobserved
TAIL_LIGHT = 0.002
LEAST_HALO_MARGIN = 24
COMPACT = 32  # the side up to which a PSF has no halo
LAYER_MARGIN = 36  # keeps the ends of the grid, where trained layers see zeros, off the frame
ALIGNMENT = 8  # of tiles and tight windows, so that coarser grids fall alike on all of them


class Convolution:
    """Convolution with a PSF on a periodic grid so large that no light wraps into the frame.

    The unknown scene covers the whole grid; only `window`, in its middle, is observed. A `tight`
    grid lets a little of a volume's haze wrap, for the unobserved part of the scene to absorb.
    """

    def __init__(
        self,
        psf: Tensor,
        shape: Sequence[int],
        tight: bool = False,
        spare: Sequence[int] = (),
        aligned: bool = False,
    ) -> None:
        """`spare` adds pixels to the axes of the grid. An `aligned` window starts as tiles do."""
        margins, self.aligned = padding(psf, tight, aligned), aligned
        sizes = zip_longest(shape, margins, spare, fillvalue=0)
        self.grid = tuple(_fast_length(sum(parts)) for parts in sizes)
        starts = [(g - n) // 2 for g, n in zip(self.grid, shape, strict=True)]
        for axis in range(len(shape)) if tight else (-2, -1) * aligned:
            starts[axis] = (starts[axis] + ALIGNMENT // 2 - 1) // ALIGNMENT * ALIGNMENT
        self.window = tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))
        self._fades = [2 + k // 4 for k in psf.shape]
        self.dims = tuple(range(-len(shape), 0))
        self.psf, self.otf = psf, self.transfer(psf)
        self.kept = Cache()
        """For what an engine derives from this blur, and can use again on the next frame."""

    def transfer(self, kernel: Tensor) -> Tensor:
        """The spectrum on the grid of a kernel whose origin is index ``n // 2``."""
        for axis, side in enumerate(self.grid):
            if (n := kernel.shape[axis]) > side:
                rows = (torch.arange(n, device=kernel.device) - n // 2 + side // 2) % side
                shape = (*kernel.shape[:axis], side, *kernel.shape[axis + 1 :])
                kernel = kernel.new_zeros(shape).index_add_(axis, rows, kernel)
        spread = kernel.new_zeros(self.grid)
        spread[tuple(slice(n) for n in kernel.shape)] = kernel
        return self.fft(spread.roll([-(n // 2) for n in kernel.shape], self.dims))

    def fft(self, x: Tensor) -> Tensor:
        spectrum: Tensor = torch.fft.rfftn(x, dim=self.dims)
        return spectrum

    def ifft(self, spectrum: Tensor) -> Tensor:
        x: Tensor = torch.fft.irfftn(spectrum, self.grid, self.dims)
        return x

    def filtered(self, x: Tensor, transfer: Tensor) -> Tensor:
        return self.ifft(self.fft(x).mul_(transfer))

    def forward(self, x: Tensor) -> Tensor:
        return self.filtered(x, self.otf)

    def adjoint(self, x: Tensor) -> Tensor:
        return self.filtered(x, self.otf.conj())

    def padded(self, frame: Tensor) -> Tensor:
        """Put `frame` in the window, with zeros around it."""
        x = frame.new_zeros(self.grid)
        x[self.window] = frame
        return x

    def held(self, frame: Tensor) -> Tensor:
        """Put `frame` in the window, and hold each edge outwards."""
        x = frame.new_empty(self.grid)
        x[self.window] = frame
        for axis, part in enumerate(self.window):
            rows = x.movedim(axis, 0)
            seen = rows[part]
            rows[: part.start], rows[part.stop :] = seen[0], seen[-1]
        return x

    def faded(self, frame: Tensor) -> Tensor:
        """Put `frame` in the window, and fade each edge to zero around it."""
        x = self.held(frame)
        for axis, (part, length) in enumerate(zip(self.window, self._fades, strict=True)):
            rows = x.movedim(axis, -1)
            for side, inwards in ((rows[..., : part.start], True), (rows[..., part.stop :], False)):
                fade = (1 - torch.arange(side.shape[-1], device=x.device) / length).clamp_(min=0)
                side.mul_(fade.flip(0) if inwards else fade)
        return x

    def mirrored(self, frame: Tensor) -> Tensor:
        """Put `frame` in the window, and its mirror images around it."""
        x = self.padded(frame)
        for axis, part in enumerate(self.window):
            rows, length = x.movedim(axis, 0), part.stop - part.start
            at = (torch.arange(len(rows), device=x.device) - part.start) % (2 * length)
            source = torch.minimum(at, 2 * length - 1 - at) + part.start
            for side in (slice(part.start), slice(part.stop, None)):
                rows[side] = rows[source[side]]
        return x

    def extended(self, frame: Tensor) -> Tensor:
        """Put `frame` in the window, and fade each edge into the opposite one around it."""
        x = self.padded(frame)
        for axis, part in enumerate(self.window):
            rows = x.movedim(axis, 0)
            after = len(rows) - part.stop
            phase = torch.linspace(0, torch.pi, after + part.start + 2, device=x.device)[1:-1]
            fade = ((1 - phase.cos()) / 2).to(x.dtype).view(-1, *[1] * (x.ndim - 1))
            bridge = torch.lerp(rows[part.stop - 1], rows[part.start], fade)
            rows[part.stop :], rows[: part.start] = bridge[:after], bridge[after:]
        return x


def squared(spectrum: Tensor) -> Tensor:
    """The squared size at each frequency."""
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


def padding(psf: Tensor, tight: bool, aligned: bool = False) -> list[int]:
    """The least by which the grid exceeds the frame on each axis."""
    if psf.ndim == 3 and tight:
        return _tight_margins(psf)
    full = [k - 1 + SLACK for k in psf.shape]
    if psf.ndim == 3:  # sideways, what wraps of a wide halo is too faint to matter
        full[1:] = [min(margin, max(margin // 2, COMPACT + SLACK)) for margin in full[1:]]
    if aligned:
        full = [margin + ALIGNMENT for margin in full]
        full[-2:] = [max(margin, LAYER_MARGIN) for margin in full[-2:]]
    return full


def _fast_length(least: int) -> int:
    """torch's FFT is twice as slow on odd lengths, and best on smooth multiples of 8."""
    unit = 8 if least > 64 else 2
    for length in count(-(-least // unit) * unit, unit):
        if pow(2 * 3 * 5 * 7, 32, length) == 0:  # it has no other prime factor
            break
    return length


def _tight_margins(psf: Tensor) -> list[int]:
    """Room for nearly all the light on both sides, unless that is a wide halo.

    Every plane of a widefield PSF holds as much light as the focal one, so half its depth is needed
    to keep the first plane's light off the last. Sideways its halo fades, and less will do.
    """
    margins = []
    for axis, k in enumerate(psf.shape):
        light = psf.movedim(axis, 0).flatten(1).sum(1).cumsum(0) / psf.sum()
        lit = int(((light > TAIL_LIGHT) & (light < 1 - TAIL_LIGHT)).sum())
        halo = 3 * k // 4 if axis == 0 else k // 3
        margins.append(min(lit + SLACK, max(halo, LEAST_HALO_MARGIN)))
    return margins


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

    def __init__(self, blur: Convolution) -> None:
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
