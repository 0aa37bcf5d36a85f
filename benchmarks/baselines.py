"""The two yardsticks that speed targets are ratios of. Run them beside what you time."""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len

PAPER_EPOCHS = 2000


def fft_pair_seconds(shape: tuple[int, ...]) -> float:
    """Time one forward and inverse real FFT: the least that a convolution costs."""
    x, times = torch.rand(shape), []
    for _ in range(15):
        start = time.perf_counter()
        torch.fft.irfftn(torch.fft.rfftn(x), s=shape)
        times.append(time.perf_counter() - start)
    return min(times)


def plain_delad(blurred: np.ndarray, psf: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each epoch's estimate of DELAD written straight from the paper in stock torch."""
    torch.manual_seed(0)
    y = torch.tensor(blurred, dtype=torch.float32)[None, None]
    (height, width), pad = blurred.shape, max(psf.shape) // 2
    size = [next_fast_len(n + 2 * pad, real=True) for n in blurred.shape]
    kernel = torch.zeros(size)
    kernel[: psf.shape[0], : psf.shape[1]] = torch.tensor(psf)
    otf = torch.fft.rfft2(kernel.roll([-(n // 2) for n in psf.shape], (0, 1)))

    def blur(x: torch.Tensor, otf: torch.Tensor) -> torch.Tensor:
        x = F.pad(x, (pad, size[1] - width - pad, pad, size[0] - height - pad), "replicate")
        x = torch.fft.irfft2(torch.fft.rfft2(x) * otf, s=size)
        return x[..., pad : pad + height, pad : pad + width]

    bell = torch.exp(-((torch.arange(11.0) - 5) ** 2) / 4.5)
    window = torch.outer(bell, bell)[None, None] / bell.sum() ** 2

    def mean(x: torch.Tensor) -> torch.Tensor:
        return F.conv2d(x, window, padding=5)

    mean_y = mean(y)
    var_y = mean(y * y) - mean_y**2
    start, *corrections = images = [torch.rand_like(y).requires_grad_() for _ in range(4)]
    convs = torch.nn.ModuleList(torch.nn.Conv2d(n, 1, 3, padding=1) for n in (1, 1, 1, 3))
    optimiser = torch.optim.RMSprop([*images, *convs.parameters()], lr=0.05)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [1000, 1500], 0.2)

    for _ in range(PAPER_EPOCHS):
        x, stages = start, []
        for conv, m in zip(convs, corrections, strict=False):
            x = conv(F.relu(x + 0.8 * blur(y - blur(x, otf), otf.conj()) + m)).sigmoid()
            stages.append(x)
        x = convs[3](torch.cat(stages, 1)).sigmoid()
        b = blur(x, otf)
        mean_b = mean(b)
        luminance = (2 * mean_b * mean_y + 1e-4) / (mean_b**2 + mean_y**2 + 1e-4)
        covariance = mean(b * y) - mean_b * mean_y
        structure = (2 * covariance + 9e-4) / (mean(b * b) - mean_b**2 + var_y + 9e-4)
        hessian = x.diff(2, -1).abs().sum() + x.diff(2, -2).abs().sum()
        hessian = hessian + 2 * x.diff(1, -1).diff(1, -2).abs().sum()
        optimiser.zero_grad()
        (1e-6 * hessian - (luminance * structure).mean()).backward()
        optimiser.step()
        schedule.step()
        yield x.detach()[0, 0].numpy()


def plain_delad_seconds(blurred: np.ndarray, psf: np.ndarray, sample: int = 50) -> float:
    """Time the whole plain run from a sample of its epochs, which all cost the same."""
    epochs = plain_delad(blurred, psf)
    list(islice(epochs, 5))
    start = time.perf_counter()
    list(islice(epochs, sample))
    return (time.perf_counter() - start) / sample * PAPER_EPOCHS
