"""The trained network: four preconditioned Landweber steps, each followed by a small layer.

    z(k) = x(k-1) + G_k (y - H x(k-1))        G_k = (H'H + N D_k)^-1 H'
    x(k) = z(k) + C_k(z(k), z(k) - x(k-1), s_k)

``N`` is the power of the noise over that of the scene's detail, and ``D_k`` a polynomial in the
frequency with learned coefficients. ``s_k`` is the deviation of the noise that ``G_k`` lets into
``z(k)``. The layer ``C_k`` works at half size and hands its features on to the next. For EDOF
frames, ``s_k`` gives way to ``y`` itself, and each ``x(k)`` is kept within 0..1.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from math import log
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_delad.image import Array
from napari_delad.model.noise import BAND_K2, USUAL_SLOPE, SpectrumStatistics

STAGES, CONDITIONS = 4, 6
WIDTHS = {"general": 32, "edof": 24}
POOL = 4  # it is also how far the last three convolutions reach
BAND_PIXELS = 80_000
OUTLINE_STEP = 0.1  # the detail of an EDOF scene, as a share of the light
LEAST_EDOF_NOISE = 5e-4
WEIGHTS = Path(__file__).with_name("weights")
Kind = Literal["general", "edof"]
Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Inputs:
    """A batch of frames on a periodic grid, with what is known of their noise."""

    start: Tensor
    """x(0), as (frame, *grid). The sides of a plane are even."""
    step: Callable[[Tensor, Tensor], Tensor]
    """Returns ``G_k (y - H x)``, given x and ``N D_k``."""
    passed: Tensor
    """The diagonal of H'H on the frequencies of the real FFT."""
    k2: Tensor
    """The symbol of the Laplacian on those frequencies."""
    noise_power: Tensor
    """``N``, on those frequencies or as one number for each frame."""
    detail: Tensor
    """The deviation of the scene's detail, which `noise_power` is relative to."""
    guide: Tensor
    """On the half-size grid: an EDOF frame itself, or else the noise over its usual deviation."""
    conditions: Tensor
    """Numbers that describe each frame's spectrum and PSF, as (frame, `CONDITIONS`)."""


class Layer(nn.Module):
    """One ``C_k``. Without biases, its output scales with its input."""

    def __init__(self, width: int, edof: bool) -> None:
        super().__init__()
        bias = edof
        self.entry = nn.Conv2d(9, width, 3, padding=1, bias=bias)
        self.near = nn.Conv2d(width, width, 3, padding=1, bias=bias)
        self.far = nn.Conv2d(width, width, 3, padding=2, dilation=2, bias=bias)
        self.exit = nn.Conv2d(width, 4, 3, padding=1, bias=False)
        self.gains = nn.Linear(CONDITIONS, width)
        self.damping = nn.Linear(CONDITIONS, 3)
        # The halo around an object tells its depth in the sweep, so an EDOF layer looks further.
        self.wide = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=n, dilation=n, padding_mode="replicate")
            for n in (1, 2) * edof
        )

    def forward(self, maps: Tensor, features: list[Tensor], conditions: Tensor) -> Tensor:
        """Return the change to the scene, at half size, and renew the `features`.

        These are kept in bands of rows, so that a CPU works on a large plane within its cache.
        """
        depth, width = maps.shape[2:]
        rows = max(BAND_PIXELS // width // POOL, 4) * POOL if maps.is_cpu else depth
        tops, gains = range(0, depth, rows), 1 + self.gains(conditions)
        hidden = []
        for top in tops:
            first = max(top - 1, 0)
            band = maps[:, :, first : top + rows + 1].contiguous(memory_format=torch.channels_last)
            band = self._entered(band, gains)[:, :, top - first :][:, :, :rows]
            hidden.append((band + features.pop(0) if features else band).relu_())
        if self.wide:
            wide = torch.cat([F.avg_pool2d(band, POOL, ceil_mode=True) for band in hidden], 2)
            wide = self.wide[1](self.wide[0](wide).relu_())

        changes, above = [], hidden[0][:, :, :0]
        for top in tops:
            own, skip = hidden.pop(0), above.shape[2]
            band = torch.cat([above, own, *(below[:, :, :POOL] for below in hidden[:1])], 2)
            mixed, above = self.near(band), own[:, :, -POOL:]
            if self.wide:
                first = max((top - skip) // POOL - 1, 0)
                context = wide[:, :, first : (top + rows) // POOL + 2]
                context = F.interpolate(context, scale_factor=POOL, mode="bilinear")
                mixed += context[:, :, top - skip - POOL * first :][:, :, : band.shape[2], :width]
            band = self.far(mixed.relu_()).add_(band)
            features.append(band[:, :, skip : skip + rows])
            changes.append(self.exit(band.relu())[:, :, skip : skip + rows])
        return torch.cat(changes, 2)

    def _entered(self, maps: Tensor, gains: Tensor) -> Tensor:
        """The gains of a single frame go into the kernel, which saves a pass over the features."""
        if len(gains) > 1:
            scaled: Tensor = self.entry(maps) * gains[..., None, None]
            return scaled
        bias = None if self.entry.bias is None else self.entry.bias * gains[0]
        return F.conv2d(maps, self.entry.weight * gains.view(-1, 1, 1, 1), bias, padding=1)


class LandweberNetwork(nn.Module):
    """The general network sees only local differences, so it suits any grey level and contrast.

    The one for EDOF frames sees absorption itself, which runs from 0 in clear water to 1.
    """

    def __init__(self, kind: Kind) -> None:
        super().__init__()
        self.absolute = kind == "edof"
        self.layers = nn.ModuleList(Layer(WIDTHS[kind], self.absolute) for _ in range(STAGES))

    def forward(self, inputs: Inputs) -> Iterator[Tensor]:
        """Yield x(1) to x(4). For EDOF, what lies beyond 0..1 is then to be cut off."""
        x, features, k2 = inputs.start, list[Tensor](), inputs.k2
        dims, each = tuple(range(1, x.ndim)), (-1, *[1] * (x.ndim - 1))
        k = k2.sqrt()
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            a, b, c = (part.view(each) for part in layer.damping(inputs.conditions).exp().T)
            damping = (torch.addcmul(b, c, k2) * k2).addcmul_(a, k) * inputs.noise_power + 1e-9
            x = x.clamp(0, 1) if self.absolute else x
            change, guide = inputs.step(x, damping), inputs.guide
            z = x + change
            if not self.absolute:
                through = inputs.noise_power * inputs.passed / (inputs.passed + damping).square()
                guide = through.mean(dims, keepdim=True).sqrt() * inputs.detail * guide
            maps = self._maps(z, change if number else torch.zeros_like(z), guide)
            cleaning = layer(maps, features, inputs.conditions).movedim(1, -1).unflatten(-1, (2, 2))
            yield (x := z + cleaning.transpose(2, 3).reshape(z.shape))

    def _maps(self, z: Tensor, change: Tensor, guide: Tensor) -> Tensor:
        """The layer's nine inputs at half size. A volume's planes become a batch."""
        height, width = (n // 2 for n in z.shape[-2:])
        maps = z.new_empty(z.shape[:-2].numel(), 9, height, width)
        for number, (source, down, across) in enumerate(product((z, change), (0, 1), (0, 1))):
            maps[:, number] = source[..., down::2, across::2].flatten(0, -3)
        maps[:, 8] = guide.expand(*z.shape[:-2], height, width).flatten(0, -3)
        if not self.absolute:
            level = maps[:, :4].mean(1, keepdim=True)
            maps[:, :4] -= F.avg_pool2d(level, 3, 1, 1, count_include_pad=False)
        return maps


@cache
def trained_network(kind: Kind, device: torch.device) -> LandweberNetwork:
    return with_weights(lambda: LandweberNetwork(kind), kind).to(device)


def with_weights(build: Callable[[], Module], name: str) -> Module:
    """Build a network and give it the shipped weights of that name, frozen."""
    with torch.device("meta"):  # so that torch's random numbers are left as they were
        network = build()
    with np.load(WEIGHTS / f"{name}.npz", allow_pickle=False) as stored:
        state = {key: torch.tensor(stored[key], dtype=torch.float32) for key in stored}
    network.load_state_dict(state, assign=True)
    return network.requires_grad_(False)


def general_conditions(statistics: SpectrumStatistics, psf_norm: float) -> list[float]:
    """Describe the spectrum and the PSF by numbers that stay within the range of the training."""
    variance = statistics.noise**2 + statistics.misfit**2
    numbers = [
        log(variance / statistics.detail**2) / 4 + 0.5,
        statistics.slope - USUAL_SLOPE,
        statistics.softness - 0.5,
        log(statistics.cutoff) / 2,
        statistics.misfit**2 / variance,
        log(psf_norm) + 1.5,
    ]
    return [float(number) for number in np.clip(numbers, -1.5, 1.5)]


def edof_conditions(bands: Sequence[float], psf: Array) -> list[float]:
    """Describe the `noise_bands`, as shares of the light, and how strong the PSF's core is."""
    noise = np.log(np.maximum(bands, LEAST_EDOF_NOISE))
    row = psf[len(psf) // 2]
    peak, beside = float(row[len(row) // 2]), float(row[len(row) // 2 - 1])
    numbers = [*((noise + 5.2) / 1.5), log(peak) / 1.5 + 2.4, 3 * beside / peak - 0.5]
    return [float(number) for number in np.clip(numbers, -2, 2)]


def edof_noise_power(bands: Sequence[float], k2: Tensor) -> Tensor:
    """``N`` at each frequency: a power law between the bands, and level beyond them."""
    powers = 2 * np.log(np.maximum(bands, LEAST_EDOF_NOISE) / OUTLINE_STEP)
    log_k2, total = k2.clamp(min=BAND_K2[-1]).log_(), k2.new_full(k2.shape, powers[0])
    for (high, low), rise in zip(pairwise(np.log(BAND_K2)), np.diff(powers), strict=True):
        total.add_((high - log_k2).clamp_(0, high - low), alpha=rise / (high - low))
    return total.exp_()
