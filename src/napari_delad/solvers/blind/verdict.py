"""Decide which kernel to believe, if any."""

from collections.abc import Sequence
from math import log
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from napari_delad.model.operators import Convolution, squared
from napari_delad.solvers.blind.filters import laplacian_symbol
from napari_delad.solvers.blind.kernels import blur_width, framed, odd, rms_radius
from napari_delad.solvers.blind.optical import Fit
from napari_delad.solvers.blind.regions import Regions
from napari_delad.solvers.blind.rings import LEAST_SPOT, SIGMAS, Rings
from napari_delad.solvers.blind.spectrum import Spectrum

LEAST_RINGS = 6
LEAST_ROUNDNESS = 0.005
LEAST_OPTICAL_WIDTH = 0.85  # sharp images reach this, by their own softness
LEAST_FREE_WIDTH = 1.4  # a free kernel takes that softness in too
LEAST_EVIDENCE = 8.0  # log likelihood over the best milder blur
TEMPERATURE = 6.0  # a real scene strays from its model by more than chance
NARROWNESS = 2.5
MILDER = 0.75  # of a kernel's width; the blurs that it has to beat
RULED_OUT = 4.0  # log likelihood under the best; about three standard errors
SHARP_SIGMA = 0.77  # and it always has to beat those up to this
NYQUIST_SIGMA = 0.84  # 0.21 wavelength / NA, in pixels of wavelength / (4 NA)
OPTICAL_OVERSHOOT, FREE_OVERSHOOT = 0.12, 0.25  # a free kernel's errors ring a little
PEAK_OVERSHOOT = 0.45  # edges stay under it, and spots that are drawn into points do not
FAINTEST_NOISE = 0.001  # of the image's range; less is not worth removing
LEAST_SURPRISE = 0.0013  # about what the spectrum of a sharp scene has
FREE_VALUES = 65  # the log likelihood that a free kernel's many values gain by chance
CONCLUSIVE = 0.4  # of the surprise without a free kernel
PRICE_PER_PIXEL = 0.015  # of the same, for each pixel of a kernel's radius


def clear_rings(spectrum: Spectrum, noise: float) -> int:
    """The number of rings whose power stands above the noise."""
    _, ring_power, counts = spectrum.rings()
    return int((ring_power > noise**2 * (1.3 + 3 / counts.sqrt())).sum())


def has_structure(spectrum: Spectrum, noise: float) -> bool:
    """Whether there is enough above the noise, in more than one direction, to show a blur."""
    return clear_rings(spectrum, noise) >= LEAST_RINGS and spectrum.roundness() > LEAST_ROUNDNESS


def ends_in_noise(spectrum: Spectrum, noise: float) -> bool:
    """Whether the signal has sunk below the noise well before the Nyquist frequency."""
    upper = float(spectrum.power[(spectrum.frequency > 0.3) & (spectrum.frequency < 0.4)].mean())
    return noise > FAINTEST_NOISE and upper < 2 * noise**2


class Overshoot(NamedTuple):
    """The shares of what undoing a kernel changes that lie beyond the levels nearby.

    Removing a real blur returns the surroundings of objects to the background, and removing a
    false one takes them past it. Objects may be bright or dark, so the lesser side is `moats`.
    """

    moats: float
    peaks: float


def overshoot(regions: Regions, kernel: Tensor, noise: float) -> Overshoot:
    """Undo the kernel by a linear filter, and compare with the local least and greatest levels."""
    blur, width = Convolution(kernel, regions.shape), blur_width(kernel)
    spectrum = blur.fft(regions.on_grid(blur)[0])
    # A Gaussian keeps the noise down and, unlike a Wiener filter, adds no ripples of its own.
    smooth = (-(max(2, width / 3) ** 2) / 2 * laplacian_symbol(blur.grid, kernel)).exp()
    inverse = smooth * blur.otf.conj() * (1.001 / (squared(blur.otf) + 0.001))
    rows, columns = blur.window
    before, after = (
        blur.ifft(spectrum * transfer)[:, rows, columns].cpu().numpy()
        for transfer in (smooth, inverse)
    )
    chance = 2 * noise * float(squared(inverse).mean().sqrt())
    nearby = (1, odd(8 * width), odd(8 * width))
    below = ndimage.minimum_filter(before, nearby) - after
    above = after - ndimage.maximum_filter(before, nearby)
    change = np.linalg.norm(after - before) + 1e-12
    shares = (float(np.linalg.norm((side - chance).clip(0)) / change) for side in (below, above))
    return Overshoot(*sorted(shares))


def evident_blur(
    fits: Sequence[Fit], rings: Rings, regions: Regions, expected: bool
) -> Tensor | None:
    """The mean of the optical kernels that no milder blur of any scene can stand in for.

    If a blur is `expected`, as when a PSF was given to start from, the scene is taken as sharp.
    """

    def evident(fit: Fit) -> bool:
        milder = max(MILDER * blur_width(fit.kernel), SHARP_SIGMA) >= SIGMAS
        needed = fit.deviance + LEAST_EVIDENCE * rings.dispersion(fit.deviance)
        sharp, domes, spots = (rings.gaussian_deviances[:, milder].amin(1) < needed).tolist()
        if expected:
            domes = spots = False
        if sharp or domes or (spots and fit.deviance > min(other.deviance for other in fits)):
            return False
        if not (fit.halo or spots):
            return True
        # Spots have the spectrum of a Gaussian blur, so only the pixels can tell the two apart.
        moats, peaks = overshoot(regions, fit.kernel.to(regions.pixels), rings.noise)
        return moats < OPTICAL_OVERSHOOT and not (spots and peaks > PEAK_OVERSHOOT)

    likely = list(filter(evident, fits))
    if not likely:
        return None
    widths = torch.tensor([blur_width(fit.kernel) for fit in likely]).clamp_min(0.1).log()
    deviances = torch.tensor([fit.deviance for fit in likely])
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


def mildest_sigma(rings: Rings) -> float:
    """The Gaussian nearest to a well-sampled microscope's blur that the rings do not rule out."""
    deviances = rings.gaussian_deviances.amin(0)
    least = float(deviances.min())
    allowed = SIGMAS[deviances <= least + RULED_OUT * rings.dispersion(least)]
    narrowest, widest = float(allowed.min()), float(allowed.max())
    if widest > LEAST_SPOT:  # so wide a Gaussian may as well be the objects'
        return NYQUIST_SIGMA
    return min(max(NYQUIST_SIGMA, narrowest), widest)


def is_point(kernel: Tensor) -> bool:
    """Whether a free kernel holds no more than a sharp scene's own softness."""
    return blur_width(kernel) <= LEAST_FREE_WIDTH


def free_form_merit(spectrum: Spectrum, kernel: Tensor, surprise: float, rival: float) -> float:
    """How much more a free kernel explains than it could by copying the scene.

    The longer the kernel and the more irregular the spectrum, the more there is to copy.
    """
    if is_point(kernel):
        return 0
    return rival - surprise - max(_chance(spectrum), PRICE_PER_PIXEL * rms_radius(kernel) * rival)


def is_conclusive(surprise: float, rival: float) -> bool:
    """Whether a free kernel explains so much that it needs neither a check nor a competitor."""
    return surprise < CONCLUSIVE * rival


def may_hide_shake(spectrum: Spectrum, surprise: float, searched: bool) -> bool:
    """Whether enough is unexplained to be worth a first search for a free kernel, or another."""
    return surprise > max(_chance(spectrum), LEAST_SURPRISE * (4 if searched else 2))


def _chance(spectrum: Spectrum) -> float:
    """The surprise that a free kernel can remove from any image, and most from few objects."""
    return max(LEAST_SURPRISE, FREE_VALUES / (spectrum.power.numel() * spectrum.occupancy))
