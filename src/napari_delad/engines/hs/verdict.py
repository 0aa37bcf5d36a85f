"""Decide which kernel to believe, if any."""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur, squared
from napari_delad.engines.hs.filters import differences, laplacian_symbol
from napari_delad.engines.hs.kernels import blur_width, framed
from napari_delad.engines.hs.optical import Fit
from napari_delad.engines.hs.regions import Regions
from napari_delad.engines.hs.spectrum import Spectrum

LEAST_RINGS = 6
LEAST_ROUNDNESS = 0.005
LEAST_OPTICAL_WIDTH = 0.85  # sharp images reach this, by their own softness
LEAST_FREE_WIDTH = 1.4  # a free kernel takes that softness in too
LEAST_EVIDENCE = 8.0  # log likelihood over the best kernel that is no blur
TEMPERATURE = 6.0  # a real scene strays from its model by more than chance
NARROWNESS = 2.5
LEAST_HALO_SHARPENING = 0.1
HALO_MARGIN = 8.0
PERFECT_SURPRISE = 1.57  # what chance alone leaves of `Spectrum.surprise`
LEAST_EXPLAINED = 0.15  # of the surprise that remains
PRICE_PER_VALUE = 0.25
TYPICAL_DIFFERENCE = 0.05


def has_structure(spectrum: Spectrum, noise: float) -> bool:
    """Whether there is enough above the noise, in more than one direction, to show a blur."""
    _, ring_power, counts = spectrum.rings()
    clear = int((ring_power > noise**2 * (1.3 + 3 / counts.sqrt())).sum())
    return clear >= LEAST_RINGS and spectrum.roundness() > LEAST_ROUNDNESS


def sharpening(regions: Regions, kernel: Tensor, noise: float) -> float:
    """How much sparser the differences get by a Wiener filter, beyond what its smoothing does.

    Sparsity is the logarithm of the ratio of the 2-norm to the 1-norm, with the noise taken out.
    """
    blur = Blur(kernel, regions.shape)
    spectrum = blur.forward(regions.on_grid(blur)[0])
    k2, gain = laplacian_symbol(blur.grid, kernel), squared(blur.otf)
    inverse = 1 / (gain + k2 * (noise / TYPICAL_DIFFERENCE) ** 2 + 1e-4)
    rim = min(regions.shape) // 16
    rows, columns = (slice(part.start + rim, part.stop - rim) for part in blur.window)

    def sparsity(transfer: Tensor) -> float:
        energy = differences(blur.inverse(spectrum * transfer))[..., rows, columns].square().sum(0)
        floor = noise**2 * (transfer.abs().square() * k2).mean()
        one_norm = (energy + floor).sqrt().mean() - 1.38 * floor.sqrt()  # 1.38 for pure noise
        two_norm = (energy.mean() - floor).clamp_min(1e-12).sqrt()
        return float((two_norm / one_norm.clamp_min(1e-6)).log())

    return sparsity(blur.otf.conj() * inverse) - sparsity(gain * inverse)


def optical_blur(
    fits: Sequence[Fit], sharp: float, regions: Regions, noise: float
) -> Tensor | None:
    """The mean of the likely optical kernels, if that is a blur and beats the deviance `sharp`."""
    # A halo around points has the spectrum of sharp edges, so the edges have to confirm it.
    likely = [fit for fit in fits if fit.deviance < sharp - LEAST_EVIDENCE]
    likely = [
        fit
        for fit in likely
        if not fit.halo
        or sharpening(regions, fit.kernel.to(regions.pixels), noise) > LEAST_HALO_SHARPENING
    ]
    if not likely:
        return None
    widths = torch.tensor([blur_width(fit.kernel) for fit in likely]).clamp_min(0.1).log()
    deviances = torch.tensor([fit.deviance for fit in likely])
    halos = torch.tensor([fit.halo for fit in likely])
    if (widths[~halos] > log(1.5)).any():  # round objects mimic a halo around a plain blur
        deviances += HALO_MARGIN * halos
    # A small blur is easily confused with a soft scene, and too wide a kernel rings.
    odds = -deviances / TEMPERATURE - NARROWNESS * widths.clamp_max(log(2))
    # The mean of unlike kernels would be neither of them.
    alike = (widths - widths[deviances.argmin()]).abs() < log(1.7)
    weights = odds.masked_fill(~alike, -torch.inf).softmax(0)
    shares = [(float(w), fit.kernel) for w, fit in zip(weights, likely, strict=True) if w > 0.05]
    size = max(len(kernel) for _, kernel in shares)
    mean = torch.stack([share * framed(kernel, size) for share, kernel in shares]).sum(0)
    mean /= mean.sum()
    return mean if blur_width(mean) > LEAST_OPTICAL_WIDTH else None


def free_form_wins(spectrum: Spectrum, kernel: Tensor, surprise: float, rival: float) -> bool:
    """Whether a free kernel explains more than its many values would by chance.

    It must also explain a fair part of what is irregular, or it has only copied a pattern.
    """
    chance = max(0.002, 100 / spectrum.power.numel())
    needed = max(chance, LEAST_EXPLAINED * (surprise - PERFECT_SURPRISE))
    return rival - surprise > needed and blur_width(kernel) > LEAST_FREE_WIDTH


def price_of_growth(spectrum: Spectrum, first: Tensor, second: Tensor) -> float:
    """How much more a second kernel must explain for being larger, and so freer, than the first."""
    return PRICE_PER_VALUE * max(second.numel() - first.numel(), 0) / spectrum.power.numel()


def is_settled(surprise: float, rival: float) -> bool:
    """Whether so little is left to explain that a second search is not worth its time."""
    return surprise - PERFECT_SURPRISE < max(0.02, 0.45 * (rival - PERFECT_SURPRISE))
