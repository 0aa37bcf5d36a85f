"""Sharpen a kernel on the image itself, by expectation propagation.

Mean-field variances ignore which frequencies the blur has removed, and that leaves the kernel too
thick. Here the sparse prior is summed up as a Gaussian message, "the differences of the scene are
r, give or take 1 / gamma", under which the scene integrates out exactly:

    Y ~ N(H X0, |H|^2 (1 / (gamma k2) + grain) + sigma^2)

at each frequency, where X0 is the scene whose differences are nearest to r and k2 is the symbol
of the Laplacian. The kernel takes Fisher-scoring steps on this likelihood. A repeating pattern
puts peaks in the spectrum, which a kernel would copy; against those, the normal distribution can
be replaced by Student's.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from napari_delad.model.operators import Convolution, squared
from napari_delad.solvers.blind.filters import differences, laplacian_symbol, transposed
from napari_delad.solvers.blind.quadratic import extrapolated, improved_kernel
from napari_delad.solvers.blind.regions import Regions

WARM_UP = 3  # rounds in which only the message settles
DAMPING = 0.8
NEIGHBOUR_SHARE = 0.2  # edges are lines, so a pixel's neighbours hint at its own scale
MODEL_ERROR = 0.0045  # no real blur is exactly one convolution
HAZE_PRICE = 6.5
ROUGHNESS_PRICE = 400.0
SECTORS = 16
TAIL = 4  # degrees of freedom of the robust likelihood
MOMENTUM = 0.7
PATCH = 24
CAUTION = 1.5  # the message moves with the kernel, so whole steps overshoot
SCALES = (0.002, 0.005, 0.014, 0.036, 0.095, 0.25)  # of the Gaussian mixture for differences


class Refinement:
    """The message from the prior, and what is learned along with the kernel."""

    def __init__(
        self, regions: Regions, kernel: Tensor, noise: float, zoom: float, robust: bool = False
    ) -> None:
        self.kernel, self.robust = kernel, robust
        # Pooling blurs the prior, and a kernel that starts far off then stays there.
        self.pooling = 0 if robust else NEIGHBOUR_SHARE
        self.blur = blur = Convolution(kernel, regions.shape)
        self.y, self.known = regions.on_grid(blur)
        self.y_spectrum = blur.fft(self.y)
        self.k2 = laplacian_symbol(blur.grid, kernel)
        self.grainy = zoom == 1 and self._is_grainy(noise)
        self.sigma2 = (noise / zoom) ** 2 + (0 if self.grainy else zoom * MODEL_ERROR**2)
        self.grain = kernel.new_zeros(())
        self.r = kernel.new_zeros(2, *self.y.shape)
        self.gamma = 1 / (3 * differences(self.y).square().mean() + 1e-12)
        self.variances = kernel.new_tensor(SCALES).square()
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
        scene = self.blur.fft(transposed(r)).mul_(1 / self.k2)
        scene[:, 0, 0] = self.y_spectrum[:, 0, 0]
        return scene

    def update_message(self) -> None:
        blur, gain = self.blur, squared(self.blur.otf)
        prior = 1 / (self.gamma * self.k2)
        spread = gain * (prior + self.grain) + self.sigma2
        expected = blur.otf * self.x0
        believed = 1 - self.sigma2 / spread
        for _ in range(2):  # fill in what was not observed
            predicted = blur.ifft(expected + (self.y_spectrum - expected) * believed)
            self.y_spectrum = blur.fft(predicted.lerp_(self.y, self.known))
        scene = self.x0 + (self.y_spectrum - expected) * (blur.otf.conj() * (prior / spread))

        # Take the message back out, which leaves what the data alone say of each difference.
        echo = (1 - gain * prior / spread).mean() / 2
        seen = (differences(blur.ifft(scene)) - echo * self.r) / (1 - echo)
        precision = self.gamma * (1 / echo - 1)
        shrinkage, response = self._shrinkage(seen.square().sum(0), precision)
        self.r.lerp_(seen * ((shrinkage - response) / (1 - response)), DAMPING)
        variance = response / (precision * (1 - response))
        self.gamma = 1 / torch.lerp(1 / self.gamma, variance, DAMPING)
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
        spread = gain * prior + self.sigma2
        error = self.y_spectrum - blur.otf * self.x0
        ratio = squared(error).mean(0) / (pixels * spread)
        trust = (TAIL + 1) / (TAIL + ratio) if self.robust else 1
        excess = trust * ratio - self.known.mean()
        share = prior / spread
        slope = -(self.x0.conj() * error).sum(0) * trust / spread
        slope -= blur.otf * (count * pixels * share * excess)
        curvature = squared(self.x0).sum(0) * trust / spread
        curvature += 1.5 * count * pixels * gain * share**2
        slope[0, 0] = curvature[0, 0] = 0
        curvature *= CAUTION
        roughness = ROUGHNESS_PRICE * self.k2 / kernel.square().sum()
        slope += roughness * blur.otf
        curvature += roughness
        self._learn_scene(gain * share, gain / spread, excess / self.known.mean())
        nearby = F.avg_pool2d(kernel[None], 3, 1, 1)[0]
        price = curvature.mean().sqrt() / (1 + (nearby / (0.03 * kernel.max())).square())
        self.move_to(improved_kernel(kernel, blur, curvature, slope, HAZE_PRICE * price))

    def move_to(self, kernel: Tensor) -> None:
        self.kernel, self.blur.otf = kernel, self.blur.transfer(kernel)

    def _learn_scene(self, signal: Tensor, lever: Tensor, excess: Tensor) -> None:
        """Let the scene take up excess power by direction, lest the kernel copy its stripes."""
        terms = torch.stack([signal * excess, signal.square()]).flatten(1)
        score, information = terms.new_zeros(2, SECTORS).index_add_(
            1, self.sectors.flatten(), terms
        )
        self.stretch *= (score / (2 * information + 10)).clamp(-0.5, 0.5).exp()
        if self.grainy:
            step = (lever * excess).sum() / lever.square().sum()
            self.grain = (self.grain + step / 2).clamp_min(0)


def _sectors(grid: tuple[int, ...]) -> Tensor:
    angle = torch.atan2(torch.fft.fftfreq(grid[0])[:, None], torch.fft.rfftfreq(grid[1]))
    return (angle * (SECTORS / torch.pi)).round().long() % SECTORS


def refined_rounds(
    regions: Regions, kernel: Tensor, noise: float, zoom: float, count: int
) -> Iterator[Tensor]:
    """Yield `count` kernels, on a level whose pixels are `zoom` times those that have `noise`."""
    refinement = Refinement(regions, kernel, noise, zoom)
    for index in range(count):
        refinement.update_message()
        if index >= WARM_UP:
            refinement.update_kernel()
        yield refinement.kernel


def robust_rounds(
    regions: Regions, kernel: Tensor, noise: float, zoom: float, count: int
) -> Iterator[Tensor]:
    """Yield `count` kernels by the robust likelihood, with momentum since `kernel` is far off."""
    refinement = Refinement(regions, kernel, noise, zoom, robust=True)
    for index in range(count):
        refinement.update_message()
        if index >= WARM_UP:
            refinement.update_kernel()
            previous, kernel = kernel, refinement.kernel
            if WARM_UP < index < count - WARM_UP:
                refinement.move_to(extrapolated(previous, kernel, MOMENTUM))
        yield kernel
