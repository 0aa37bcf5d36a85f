"""A blur applied in place, a slab at a time, so that it needs one spare array and not three."""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur

SLAB_ELEMENTS = 2**19
MOST_SLABS = 32


class SlabBlur:
    """Transforms each plane, then across planes. Unobserved planes are skipped where they can be.

    In 2D the planes are rows.
    """

    def __init__(self, blur: Blur) -> None:
        self.blur = blur
        self._spectrum = torch.empty_like(blur.otf, memory_format=torch.contiguous_format)
        self._slabs = min(-(-prod(blur.grid) // SLAB_ELEMENTS), MOST_SLABS)
        self._all, self._observed = slice(0, blur.grid[0]), blur.window[0]
        floats = torch.view_as_real(self._spectrum).view(-1)
        self.scratch = floats[: prod(blur.grid)].view(blur.grid)
        """Free for the caller to use between calls, which overwrite it."""

    def observe_(self, x: Tensor) -> Tensor:
        """Blur `x`, and return its window. The rest of `x` is left undefined."""
        self._filter(x, self._all, self._observed, adjoint=False)
        return x[self.blur.window]

    def spread_(self, x: Tensor) -> Tensor:
        """Apply the adjoint of `observe_` to the window of `x`, whatever lies around it."""
        planes = x[self._observed]
        for axis, part in enumerate(self.blur.window[1:], 1):
            rows = planes.movedim(axis, 0)
            rows[: part.start], rows[part.stop :] = 0, 0
        self._filter(x, self._observed, self._all, adjoint=True)
        return x

    def _filter(self, x: Tensor, source: slice, target: slice, adjoint: bool) -> None:
        spectrum, blur, in_plane = self._spectrum, self.blur, self.blur.dims[1:]
        spectrum[: source.start], spectrum[source.stop :] = 0, 0
        for part in self._parts(source):
            spectrum[part] = torch.fft.rfftn(x[part], dim=in_plane)
        for part in self._parts(slice(0, spectrum.shape[1])):
            otf = blur.otf[:, part].conj() if adjoint else blur.otf[:, part]
            filtered = torch.fft.fft(spectrum[:, part], dim=0).mul_(otf)
            spectrum[target, part] = torch.fft.ifft(filtered, dim=0)[target]
        for part in self._parts(target):
            x[part] = torch.fft.irfftn(spectrum[part], blur.grid[1:], in_plane)

    def _parts(self, rows: slice) -> Iterator[slice]:
        step = -(-(rows.stop - rows.start) // self._slabs)
        for start in range(rows.start, rows.stop, step):
            yield slice(start, min(start + step, rows.stop))
