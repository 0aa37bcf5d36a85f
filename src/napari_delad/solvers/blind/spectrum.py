"""The power spectrum of the image, and how well a kernel explains it."""

from functools import cache

import numpy as np
import torch
from scipy.special import gammaincinv
from torch import Tensor

from napari_delad.image import Array
from napari_delad.model.operators import squared
from napari_delad.solvers.blind.filters import laplacian_symbol
from napari_delad.solvers.blind.regions import Regions

LOWEST_RING = 3  # the taper mixes the rings below it
HIGHEST_FREQUENCY = 0.66
STREAK = 8  # times the geometric mean of a ring
BLOCK = 16
KNOTS = 7
FIT_STEPS, FIT_TOLERANCE = 30, 1e-4
TAIL = 2  # degrees of freedom of the likelihood, so that the peaks of a pattern cannot rule it
KERNEL_ERROR = 0.04


def _polynomials(size: int) -> Tensor:
    """Orthonormal columns that span the cubics."""
    return torch.from_numpy(np.linalg.qr(np.vander(np.linspace(-1, 1, size), 4))[0]).float()


class Spectrum:
    """The mean periodogram of the regions. It lives on the host, where the small fits are quick."""

    def __init__(self, regions: Regions) -> None:
        # Differences have a nearly flat spectrum, so little of it leaks through a light taper.
        pixels = regions.pixels
        slopes = torch.stack([pixels.diff(dim=1)[:, :, 1:], pixels.diff(dim=2)[:, 1:]])
        rows, columns = (_polynomials(n - 1).to(pixels) for n in regions.shape)
        slopes -= rows @ (rows.T @ slopes @ columns) @ columns.T  # uneven light is no blur
        taper = torch.from_numpy(np.outer(*(_flat_top(n - 1) for n in regions.shape))).float()
        self.shape, self.count = regions.shape, len(pixels)
        total = squared(torch.fft.rfft2(slopes * taper.to(pixels), self.shape)).sum((0, 1)).cpu()
        energy = slopes.square().sum(0)
        energy = torch.nn.functional.avg_pool2d(energy, min(BLOCK, *energy.shape[1:])).cpu() + 1e-12
        self.occupancy = float(energy.mean().square() / energy.square().mean())
        """The share of the area over which the differences are spread."""
        self.k2 = laplacian_symbol(self.shape, total)
        self.power = total / (self.count * taper.square().sum() * self.k2) + 1e-12
        self.down, self.across = torch.meshgrid(
            torch.fft.fftfreq(self.shape[0]), torch.fft.rfftfreq(self.shape[1]), indexing="ij"
        )
        self.frequency = torch.hypot(self.down, self.across)
        self.lowest = (LOWEST_RING - 0.5) / min(self.shape)

    def noise_floor(self) -> float:
        """The deviation of white noise that has the power of the quietest part of the spectrum."""
        cells = torch.nn.functional.adaptive_avg_pool2d(self.power[None], (8, 4))
        return float(cells.flatten().quantile(0.1).sqrt())

    def roundness(self) -> float:
        """How evenly the differences spread over directions: 0 for stripes, 1 at most."""
        frequencies = torch.stack([self.down.flatten(), self.across.flatten()])
        least, most = torch.linalg.eigvalsh(frequencies * self.power.flatten() @ frequencies.T)
        return float(least / most)

    def rings(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the frequency, the mean power and the number of samples of each ring."""
        band = (self.frequency > self.lowest) & (self.frequency < HIGHEST_FREQUENCY)
        frequency, values = self.frequency[band], self.power[band]
        labels = (frequency * min(self.shape)).round().long() - LOWEST_RING
        labels.clamp_min_(0)
        counts = torch.bincount(labels).clamp_min(1).float()
        # Straight edges and patterns put streaks across a ring, which a lens does not.
        typical = (torch.bincount(labels, values.log()) / counts).exp()
        values = torch.minimum(values, STREAK * typical[labels])
        frequency, values = (torch.bincount(labels, x) / counts for x in (frequency, values))
        return frequency, values, counts * self.count

    def surprise(self, kernel: Tensor, noise: float) -> float:
        """Whittle's negative log likelihood per frequency, less what chance leaves of it.

        The scene may have any smooth radial profile and any smooth preference for directions, so
        a kernel earns credit only for the ripples and streaks that scenes do not have.
        """
        band = self.frequency > max(self.lowest, 0.015)
        observed, basis = self.power[band], self._scene_basis(band)
        transfer = self._transfer(kernel.cpu())[band]
        # An estimate has its ripples in the right places sooner than at the right depth.
        basis = torch.cat([basis, transfer.log()[None] / 4])
        weighted = basis * transfer
        ridge = torch.eye(len(basis) + 1)
        scene = torch.linalg.solve(
            weighted @ basis.T + 0.01 * ridge[1:, 1:], weighted @ (observed / transfer).log()
        )
        theta = torch.cat([scene, torch.tensor([noise**2]).log()])
        rows = observed.new_empty(len(theta), len(observed))
        for _ in range(FIT_STEPS):
            signal, white = (theta[:-1] @ basis).clamp_max(20).exp() * transfer, theta[-1].exp()
            ratio = observed / (signal + white)
            torch.mul(basis, signal / (signal + white), out=rows[:-1])
            rows[-1] = white / (signal + white)
            score = rows @ (ratio * (TAIL + 1) / (TAIL + ratio) - 1)
            step = torch.linalg.solve(rows @ rows.T + ridge, score * (TAIL + 2) / TAIL)
            if step @ score < FIT_TOLERANCE * len(observed):
                break
            theta += step.clamp(-1.5, 1.5)
        return _mean_loss(ratio) - _chance_loss(self.count)

    def _scene_basis(self, band: Tensor) -> Tensor:
        radial = self.frequency[band].log()
        radial = (radial - radial.min()) * (KNOTS - 1) / (radial.max() - radial.min())
        angle = torch.atan2(self.down[band], self.across[band])
        tents = [(1 - (radial - knot).abs()).clamp_min(0) for knot in range(KNOTS)]
        waves = [wave(order * angle) for order in (2, 4, 6, 8) for wave in (torch.cos, torch.sin)]
        axes = zip((self.down, self.across), self.shape, strict=True)
        return torch.stack(tents + waves + [(-((f[band] * n / 1.5) ** 2)).exp() for f, n in axes])

    def _transfer(self, kernel: Tensor) -> Tensor:
        """``|H|^2``, with its zeros filled in as far as an estimated kernel misplaces them."""
        gain = squared(torch.fft.rfft2(kernel, self.shape))
        down, across = (torch.fft.fftfreq(n) * n for n in self.shape)
        near = (-(down[:, None] ** 2 + across**2) / 8).exp()
        smooth = torch.fft.rfft2(torch.fft.irfft2(gain, self.shape) * near).real.clamp_min(0)
        transfer: Tensor = gain + KERNEL_ERROR * torch.minimum(smooth, gain.mean()) + 1e-6
        return transfer


def _mean_loss(ratio: Tensor) -> float:
    """Student's form of Whittle's loss, from the ratios of the observed power to the model's."""
    return float(((TAIL + 1) * (ratio / TAIL).log1p() - ratio.log()).mean())


@cache
def _chance_loss(count: int) -> float:
    """The loss of a perfect model. The mean of `count` periodograms has a gamma distribution."""
    ratio = torch.from_numpy(gammaincinv(count, (np.arange(4096) + 0.5) / 4096) / count)
    return min(_mean_loss(scale * ratio) for scale in np.linspace(1, 1.5, 26).tolist())


def _flat_top(length: int) -> Array:
    """A Tukey window. Importing SciPy's would add most of a second to every start."""
    inwards = 0.5 - np.abs(np.linspace(-0.5, 0.5, length))
    return np.asarray(np.sin(np.pi / 2 * np.minimum(8 * inwards, 1)) ** 2)
