"""Sharpen a kernel on the image itself, by expectation propagation.

Mean-field variances ignore which frequencies the blur has removed, and that leaves the kernel too
thick. Here the sparse prior is summed up as a Gaussian message, that the scene's differences are r
with precision gamma. The scene then integrates out exactly, and at each frequency

    Y ~ N(H X0, S)        S = |H|^2 (stretch / (gamma k2) + grain) + sigma2

where X0 is the scene whose differences are nearest to r, and k2 is the symbol of the Laplacian.
Each round updates the message (r, gamma), then takes a Fisher-scoring step on

    min over h >= 0 of  sum(log S + |Y - H X0|^2 / S) + roughness and sparsity penalties

`stretch`, a factor for each direction, and the white `grain` of the scene are learned alongside.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from napari_delad.model.differences import gradient, gradient_adjoint
from napari_delad.model.operators import Convolution, squared
from napari_delad.solvers.blind.kernels import extrapolated, improved_kernel, laplacian_symbol
from napari_delad.solvers.blind.regions import Regions

SECTORS = 16  # directions of `stretch`
PATCH = 24  # pixels over which grain is measured


@dataclass(frozen=True)
class RefinementParameters:
    scales: tuple[float, ...] = (0.002, 0.005, 0.014, 0.036, 0.095, 0.25)  # of the prior's mixture
    pooling: float = 0.2  # weight of each neighbour in a pixel's scale, since edges are lines
    model_error: float = 0.0045  # deviation added to the noise; no blur is exactly a convolution
    sparsity_weight: float = 6.5
    roughness_weight: float = 400.0
    warm_up: int = 3  # rounds in which only the message is updated
    message_step: float = 0.8
    kernel_damping: float = 1.5  # the message moves with the kernel, so whole steps overshoot
    dof: float = 4  # of the robust likelihood
    momentum: float = 0.7  # of the robust rounds


REFINE = RefinementParameters()


def refined_rounds(
    regions: Regions, kernel: Tensor, noise: float, zoom: float, count: int, robust: bool = False
) -> Iterator[Tensor]:
    """Yield `count` kernels, on regions shrunk by `zoom` from an image with this `noise`.

    A repeating pattern puts peaks in the spectrum, which a kernel would copy. `robust` rounds use
    Student's distribution against that, and momentum, since they start far from the answer.
    """
    refinement = Refinement(regions, kernel, noise, zoom, robust)
    for index in range(count):
        refinement.update_message()
        if index >= REFINE.warm_up:
            refinement.update_kernel()
            previous, kernel = kernel, refinement.kernel
            if robust and REFINE.warm_up < index < count - REFINE.warm_up:
                refinement.move_to(extrapolated(previous, kernel, REFINE.momentum))
        yield kernel


class Refinement:
    """The state of the rounds, in the symbols of the equations above."""

    def __init__(
        self, regions: Regions, kernel: Tensor, noise: float, zoom: float, robust: bool
    ) -> None:
        self.kernel, self.robust = kernel, robust
        # Pooling blurs the prior, and a kernel that starts far off then stays there.
        self.pooling = 0 if robust else REFINE.pooling
        self.blur = blur = Convolution(kernel, regions.shape)
        self.y, self.known = regions.on_grid(blur)
        self.y_spectrum = blur.fft(self.y)
        self.k2 = laplacian_symbol(blur)
        self.grainy = zoom == 1 and self._is_grainy(noise)
        self.sigma2 = (noise / zoom) ** 2 + (0 if self.grainy else zoom * REFINE.model_error**2)
        self.grain = kernel.new_zeros(())
        self.r = kernel.new_zeros(2, *self.y.shape)
        self.gamma = 1 / (3 * gradient(self.y).square().mean() + 1e-12)
        self.variances = kernel.new_tensor(REFINE.scales).square()
        self.sectors = _sectors(blur.grid).to(kernel.device)
        self.stretch = kernel.new_ones(SECTORS)
        self.x0 = self._integrated(self.r)

    def _is_grainy(self, noise: float) -> bool:
        """Whether objects stand out of an even, fine texture, which is then taken to be white.

        In a scene that is texture at every scale, grain cannot be told from a thicker kernel.
        """
        rim = len(self.kernel) // 2 + 2
        rows, columns = (slice(part.start + rim, part.stop - rim) for part in self.blur.window)
        if min(self.y[:, rows, columns].shape[1:]) < 3 * PATCH:
            return False

        def evenness(band: Tensor) -> float:
            detail = self.blur.ifft(self.y_spectrum * band)[:, rows, columns]
            floor = noise**2 * float(band.abs().square().mean())
            energy = F.avg_pool2d(detail.square(), PATCH).flatten().cpu() - floor
            return float(energy.quantile(0.25) / energy.mean()) if energy.mean() > 3 * floor else 0

        fine = evenness(self.k2.square() * self.blur.otf.conj())
        return fine > max(0.3, 2.5 * evenness(self.k2 * (-4.5 * self.k2).exp()))

    def _integrated(self, r: Tensor) -> Tensor:
        """X0, the spectrum of the scene whose differences are nearest to `r`."""
        scene = self.blur.fft(gradient_adjoint(r)).mul_(1 / self.k2)
        scene[:, 0, 0] = self.y_spectrum[:, 0, 0]
        return scene

    def update_message(self) -> None:
        blur, gain = self.blur, squared(self.blur.otf)
        prior = 1 / (self.gamma * self.k2)
        s = gain * (prior + self.grain) + self.sigma2
        expected = blur.otf * self.x0
        wiener = 1 - self.sigma2 / s
        for _ in range(2):  # fill in what was not observed
            predicted = blur.ifft(expected + (self.y_spectrum - expected) * wiener)
            self.y_spectrum = blur.fft(predicted.lerp_(self.y, self.known))
        scene = self.x0 + (self.y_spectrum - expected) * (blur.otf.conj() * (prior / s))

        # Dividing the message out leaves the cavity: what the data alone say of each difference.
        feedback = (1 - gain * prior / s).mean() / 2
        cavity = (gradient(blur.ifft(scene)) - feedback * self.r) / (1 - feedback)
        precision = self.gamma * (1 / feedback - 1)
        shrinkage, response = self._shrinkage(cavity.square().sum(0), precision)
        self.r.lerp_(cavity * ((shrinkage - response) / (1 - response)), REFINE.message_step)
        variance = response / (precision * (1 - response))
        self.gamma = 1 / torch.lerp(1 / self.gamma, variance, REFINE.message_step)
        self.x0 = self._integrated(self.r)

    def _shrinkage(self, energy: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean's factor at each pixel under the mixture, and its mean derivative."""
        around = sum(energy.roll(step, axis) for step in (1, -1) for axis in (-1, -2))
        pooled = (energy + self.pooling * around).view(1, -1)
        totals = self.variances + 1 / precision
        odds = -(1 + 4 * self.pooling) * totals.log()
        membership = torch.addcmul(odds[:, None], -0.5 / totals[:, None], pooled).softmax(0)
        factors = self.variances / totals
        mean, square = (torch.stack([factors, factors**2]) @ membership).view(2, *energy.shape)
        response = (mean + (square - mean**2) * energy * (precision / 2)).mean()
        return mean, response.clamp(0.01, 0.95)

    def update_kernel(self) -> None:
        blur, kernel, gain = self.blur, self.kernel, squared(self.blur.otf)
        count, pixels = len(self.y), self.y[0].numel()
        prior = self.stretch[self.sectors] / (self.gamma * self.k2) + self.grain
        s = gain * prior + self.sigma2
        error = self.y_spectrum - blur.otf * self.x0
        ratio = squared(error).mean(0) / (pixels * s)
        weight = (REFINE.dof + 1) / (REFINE.dof + ratio) if self.robust else 1
        excess = weight * ratio - self.known.mean()
        share = prior / s
        slope = -(self.x0.conj() * error).sum(0) * weight / s
        slope -= blur.otf * (count * pixels * share * excess)
        curvature = squared(self.x0).sum(0) * weight / s
        curvature += 1.5 * count * pixels * gain * share**2
        slope[0, 0] = curvature[0, 0] = 0
        curvature *= REFINE.kernel_damping
        roughness = REFINE.roughness_weight * self.k2 / kernel.square().sum()
        slope += roughness * blur.otf
        curvature += roughness
        self._learn_scene(gain * share, gain / s, excess / self.known.mean())
        nearby = F.avg_pool2d(kernel[None], 3, 1, 1)[0]
        penalty = curvature.mean().sqrt() / (1 + (nearby / (0.03 * kernel.max())).square())
        self.move_to(
            improved_kernel(kernel, blur, curvature, slope, REFINE.sparsity_weight * penalty)
        )

    def move_to(self, kernel: Tensor) -> None:
        self.kernel, self.blur.otf = kernel, self.blur.transfer(kernel)

    def _learn_scene(self, by_stretch: Tensor, by_grain: Tensor, excess: Tensor) -> None:
        """Update `stretch` and `grain`, given the derivatives of log S by them.

        Without the stretch, the kernel would copy the scene's stripes.
        """
        terms = torch.stack([by_stretch * excess, by_stretch.square()]).flatten(1)
        score, information = terms.new_zeros(2, SECTORS).index_add_(
            1, self.sectors.flatten(), terms
        )
        self.stretch *= (score / (2 * information + 10)).clamp(-0.5, 0.5).exp()
        if self.grainy:
            step = (by_grain * excess).sum() / by_grain.square().sum()
            self.grain = (self.grain + step / 2).clamp_min(0)


def _sectors(grid: tuple[int, ...]) -> Tensor:
    angle = torch.atan2(torch.fft.fftfreq(grid[0])[:, None], torch.fft.rfftfreq(grid[1]))
    return (angle * (SECTORS / torch.pi)).round().long() % SECTORS
