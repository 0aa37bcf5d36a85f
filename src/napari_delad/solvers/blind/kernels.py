"""Measure, resample and solve for square kernels that have odd sides and sum to 1."""

from math import ceil, log, pi, sqrt

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.fft import next_fast_len
from torch import Tensor

from napari_delad.model.differences import power
from napari_delad.model.operators import Convolution
from napari_delad.psf.shapes import gaussian

TAIL = 0.01  # the share of the mass at each end that does not count towards the extent
FAINT = 0.05  # of the peak for a pixel, and of the mass for an island
HALF_GAIN = sqrt(log(2) / 2) / pi  # cycles a pixel at which a Gaussian of sigma 1 passes half
ADMM_STEPS, RELAXATION = 10, 1.6


def odd(size: float) -> int:
    return int(size) // 2 * 2 + 1


def gaussian_kernel(sigma: float, bound: int) -> Tensor:
    """A Gaussian out to three sigmas, but of at most `bound` pixels a side."""
    bell = torch.from_numpy(gaussian(max(sigma, 1e-3))).float()
    return framed(bell, min(2 * ceil(3 * sigma) + 1, odd(bound)))


def offsets(kernel: Tensor) -> Tensor:
    return torch.arange(len(kernel), device=kernel.device).to(kernel) - len(kernel) // 2


def centroid(kernel: Tensor) -> Tensor:
    return _profiles(kernel) @ offsets(kernel)


def extent(kernel: Tensor) -> int:
    """The side of the smallest box that holds nearly all of the mass."""
    first, last = _ends(kernel)
    return int((last - first).max()) + 1


def middle(kernel: Tensor) -> Tensor:
    """The offset from the centre of the box that holds nearly all of the mass."""
    first, last = _ends(kernel)
    return (first + last) / 2 - len(kernel) // 2


def _profiles(kernel: Tensor) -> Tensor:
    return torch.stack([kernel.sum(1), kernel.sum(0)])


def _ends(kernel: Tensor) -> tuple[Tensor, Tensor]:
    mass = _profiles(kernel).cumsum(1)
    return (mass < TAIL).sum(1), (mass < 1 - TAIL).sum(1)


def framed(kernel: Tensor, size: int) -> Tensor:
    """Crop or pad any 2D kernel about its origin."""
    top, left = (size // 2 - n // 2 for n in kernel.shape)
    bottom, right = size - kernel.shape[0] - top, size - kernel.shape[1] - left
    kernel = F.pad(kernel, (left, right, top, bottom))
    return kernel / kernel.sum()


def cubic(distance: Tensor) -> Tensor:
    """Keys' cubic interpolation weight."""
    d = distance.abs().clamp_max(2)
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)


def resampled(kernel: Tensor, size: int, zoom: float, origin: Tensor) -> Tensor:
    """Magnify the kernel about the offset `origin`, which moves to the centre."""
    steps = torch.arange(size, device=kernel.device).to(kernel) - size // 2
    positions = steps / zoom + origin[:, None]
    rows, columns = cubic((positions[..., None] - offsets(kernel)) * min(zoom, 1))
    kernel = (rows @ kernel @ columns.T).clamp_min(0)
    return kernel / kernel.sum()


def centred(kernel: Tensor, zoom: float = 1) -> Tensor:
    """Magnify the kernel and put its centroid on the centre, in a frame that holds all of it."""
    origin = centroid(kernel)
    size = odd(zoom * (len(kernel) + 2 * float(origin.abs().max())) + 2)
    # Clipping the interpolation's undershoot moves the centroid a little.
    origin = origin + centroid(resampled(kernel, size, zoom, origin)) / zoom
    return resampled(kernel, size, zoom, origin)


def trimmed(kernel: Tensor, bound: int) -> Tensor:
    """Drop the empty margin, and what lies beyond `bound` if that is next to nothing.

    A lopsided path can fit within the bound and still need a wider frame around its centroid.
    """
    distance = (torch.arange(len(kernel)) - len(kernel) // 2).abs()
    rings = torch.maximum(distance[:, None], distance).flatten()
    outside = 1 - torch.bincount(rings, kernel.flatten().cpu()).cumsum(0)
    whole, most = (2 * int((outside > share).sum()) + 1 for share in (1e-4, TAIL / 2))
    return framed(kernel, min(whole, max(most, bound)))


def pruned(kernel: Tensor) -> Tensor:
    """Zero the faint pixels, and the islands that hold little of the mass."""
    values, touching = kernel.cpu().numpy(), np.ones((3, 3))
    labels, _ = ndimage.label(values > FAINT * values.max(), touching)
    mass = np.bincount(labels.ravel(), values.ravel())
    mass[0] = 0
    kept = ndimage.binary_dilation((mass >= min(FAINT, mass.max()))[labels], touching)
    kernel = kernel * torch.from_numpy(kept).to(kernel)
    return kernel / kernel.sum()


def rms_radius(kernel: Tensor) -> float:
    """The root mean square distance of the light from its centroid."""
    variances = _profiles(kernel) @ offsets(kernel).square() - centroid(kernel).square()
    return float(variances.sum().clamp_min(0).sqrt())


def blur_width(kernel: Tensor) -> float:
    """The sigma of the Gaussian that halves contrast where the kernel first does."""
    n = max(256, len(kernel))
    gain = torch.fft.rfft2(kernel.cpu(), (n, n)).abs()
    frequency = torch.hypot(torch.fft.fftfreq(n)[:, None], torch.fft.rfftfreq(n))
    return HALF_GAIN / float(frequency.masked_fill(gain > 0.5, torch.inf).min())


def laplacian_symbol(blur: Convolution) -> Tensor:
    """k2, the summed ``|D|^2`` of both first differences on the blur's grid, kept off zero."""
    return power(blur.grid, (1, 1), blur.otf.real).clamp_min_(1e-6)


def extrapolated(before: Tensor, after: Tensor, momentum: float) -> Tensor:
    """Step past `after`, since an image fitted to the old kernel holds the new one back."""
    ahead = torch.lerp(before, after, 1 + momentum).clamp_min_(0)
    return ahead / ahead.sum()


def improved_kernel(
    kernel: Tensor,
    blur: Convolution,
    curvature: Tensor,
    slope: Tensor,
    penalty: Tensor | float = 0,
) -> Tensor:
    """Minimise ``h'Ch - 2 h'(b - penalty)`` over h >= 0 by ADMM, starting from `kernel`.

    `curvature` and `slope` are the spectra of C and of ``Ch - b`` on the grid of `blur`. C is
    Toeplitz, so its inverse is a small FFT. The result is scaled to sum to 1 afterwards: as a
    constraint, the sum subtracts a level in every round, which wears the kernel down to a point.
    """
    size = len(kernel)
    n = next_fast_len(2 * size - 1, real=True)
    lags = torch.arange(1 - size, size, device=kernel.device)
    pixels = lags[size // 2 : size // 2 + size]
    correlation = blur.ifft(curvature.to(slope))
    rho = correlation[0, 0].clamp_min(1e-20)
    toeplitz = kernel.new_zeros(n, n)
    toeplitz[lags[:, None], lags] = correlation[lags[:, None], lags]
    damping = rho / (torch.fft.rfft2(toeplitz).real.clamp_min(0) + rho)
    margin = (0, n - size, 0, n - size)
    gradient = F.pad((blur.ifft(slope)[pixels[:, None], pixels] + penalty) / rho, margin)

    change, dual, solution = torch.zeros_like(gradient), torch.zeros_like(gradient), kernel
    for _ in range(ADMM_STEPS):
        free = torch.fft.irfft2(torch.fft.rfft2(change - dual - gradient).mul_(damping), (n, n))
        dual = torch.lerp(change, free, RELAXATION).add_(dual)
        solution = (kernel + dual[:size, :size]).clamp_min_(0)
        change = F.pad(solution - kernel, margin)
        dual -= change
    total = solution.sum()
    return torch.where(total > 1e-6, solution / total, kernel)
