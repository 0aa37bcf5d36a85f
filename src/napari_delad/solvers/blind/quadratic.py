"""The kernel's quadratic program, ``min h'Ch - 2h'b`` with ``h >= 0`` and ``sum h = 1``."""

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from napari_delad.model.operators import Convolution

STEPS = 10
RELAXATION = 1.6
HAZE_PRICE = 0.001


def haze_price(kernel: Tensor, curvature: Tensor) -> Tensor:
    """A cost of mass that is highest where the kernel is faint."""
    return HAZE_PRICE * curvature.mean() * kernel.square().sum() / (kernel / kernel.max() + 0.05)


def extrapolated(before: Tensor, after: Tensor, momentum: float) -> Tensor:
    """Step past `after`, since an image fitted to the old kernel holds the new one back."""
    ahead = torch.lerp(before, after, 1 + momentum).clamp_min_(0)
    return ahead / ahead.sum()


def improved_kernel(
    kernel: Tensor,
    blur: Convolution,
    curvature: Tensor,
    slope: Tensor,
    price: Tensor | float = 0,
) -> Tensor:
    """Solve the program by ADMM, from the current `kernel`.

    `curvature` and `slope` are the spectra of C and of ``Ch - b`` on the grid of `blur`; `price`
    is the cost of mass at each pixel. C is Toeplitz, so its inverse is a small FFT. The sum
    is fixed afterwards by scaling: as a constraint it subtracts a level in every round, which
    wears the kernel down to a point.
    """
    size = len(kernel)
    n = next_fast_len(2 * size - 1, real=True)
    lags = torch.arange(1 - size, size, device=kernel.device)
    pixels = lags[size // 2 : size // 2 + size]
    correlation = blur.ifft(curvature.to(slope))
    penalty = correlation[0, 0].clamp_min(1e-20)
    toeplitz = kernel.new_zeros(n, n)
    toeplitz[lags[:, None], lags] = correlation[lags[:, None], lags]
    damping = penalty / (torch.fft.rfft2(toeplitz).real.clamp_min(0) + penalty)
    margin = (0, n - size, 0, n - size)
    gradient = F.pad((blur.ifft(slope)[pixels[:, None], pixels] + price) / penalty, margin)

    change, dual, solution = torch.zeros_like(gradient), torch.zeros_like(gradient), kernel
    for _ in range(STEPS):
        free = torch.fft.irfft2(torch.fft.rfft2(change - dual - gradient).mul_(damping), (n, n))
        dual = torch.lerp(change, free, RELAXATION).add_(dual)
        solution = (kernel + dual[:size, :size]).clamp_min_(0)
        change = F.pad(solution - kernel, margin)
        dual -= change
    total = solution.sum()
    return torch.where(total > 1e-6, solution / total, kernel)
