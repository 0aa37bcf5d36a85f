"""Measure, resample and tidy square kernels with odd sides."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from napari_delad.solvers.blind.regions import cubic

TAIL = 0.01  # the share of the mass at each end that does not count towards the extent
FAINT = 0.05  # of the peak for a pixel, and of the mass for an island
HALF_GAIN = 0.1874  # a Gaussian of sigma 1 passes half the contrast at this frequency


def odd(size: float) -> int:
    return int(size) // 2 * 2 + 1


def offsets(kernel: Tensor) -> Tensor:
    return torch.arange(len(kernel), device=kernel.device).to(kernel) - len(kernel) // 2


def centroid(kernel: Tensor) -> Tensor:
    return _profiles(kernel) @ offsets(kernel)


def extent(kernel: Tensor) -> int:
    """The side of the smallest box that holds nearly all of the mass."""
    first, last = _ends(kernel)
    return int((last - first).max()) + 1


def middle(kernel: Tensor) -> Tensor:
    """The offset of that box."""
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
    """Drop the haze and the light islands."""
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
