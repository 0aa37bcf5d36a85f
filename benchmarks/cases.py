"""Benchmark cases and the score that every quality target refers to.

The protocol is that of Levin et al. 2009 as used by SelfDeblur: drop a 15 px
border, take the quarter-pixel shift of least squared error, then PSNR and
Wang's SSIM. SSIM is not subsampled, so on Lai only PSNR compares with papers.
"""

import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import imageio.v3 as iio
import numpy as np
from skimage.metrics import structural_similarity

DATA = Path(os.environ.get("DELAD_DATA", Path(__file__).resolve().parents[2] / "shared/data"))
BORDER = 15


class Case(NamedTuple):
    name: str
    blurred: np.ndarray  # float32 on 0..1
    psf: np.ndarray
    sharp: np.ndarray


def _case(folder: str, blurred: str, kernel: str, sharp: str) -> Case:
    root = DATA / folder
    return Case(
        blurred,
        iio.imread(root / f"blurred/{blurred}.png").astype(np.float32) / 255,
        iio.imread(root / f"kernels/{kernel}.tif"),
        iio.imread(root / f"sharp/{sharp}.png") / 255,
    )


def levin() -> Iterator[Case]:
    for i, k in product(range(1, 5), range(1, 9)):
        yield _case("levin", f"im{i}_kernel{k}", f"kernel{k}", f"im{i}")


def bredell() -> Iterator[Case]:
    for i, k in product(range(4), range(4)):
        yield _case("bredell", f"im{i}_k{k}", f"k{k}", f"im{i}")


def lai() -> Iterator[Case]:
    """Score these with ``studio_range=True``, as published tables do."""
    for path in sorted((DATA / "lai/blurred").glob("*.png")):
        scene, kernel = path.stem.split("_kernel_")
        yield _case("lai", path.stem, f"kernel_{kernel}", scene)


def score(
    result: np.ndarray, sharp: np.ndarray, max_shift: int = 10, studio_range: bool = False
) -> tuple[float, float]:
    """Return PSNR in dB and SSIM of a 2D result on 0..1."""
    result = np.clip(result, 0, 1).astype(np.float64)
    if studio_range:
        result, sharp = (16 + 219 * result) / 255, (16 + 219 * sharp) / 255
    truth = sharp[BORDER:-BORDER, BORDER:-BORDER]
    height, width = truth.shape

    def window(row: int, col: int) -> np.ndarray:
        return result[BORDER + row :, BORDER + col :][:height, :width]

    def shifted(row: float, col: float) -> np.ndarray:
        r, c = int(np.floor(row)), int(np.floor(col))
        a, b = row - r, col - c
        top = (1 - b) * window(r, c) + b * window(r, c + 1)
        return (1 - a) * top + a * ((1 - b) * window(r + 1, c) + b * window(r + 1, c + 1))

    whole = range(-max_shift, max_shift + 1)
    row, col = min(product(whole, whole), key=lambda s: np.mean((window(*s) - truth) ** 2))
    quarters = np.arange(-3, 4) / 4
    candidates = (shifted(*s) for s in product(row + quarters, col + quarters))
    best = min(candidates, key=lambda image: np.mean((image - truth) ** 2))
    ssim = structural_similarity(
        best, truth, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    return float(-10 * np.log10(np.mean((best - truth) ** 2))), float(ssim)


def volume_psnr(result: np.ndarray, truth: np.ndarray) -> float:
    """PSNR over the whole volume, edges included, with no shift or gain fitted."""
    error = np.mean((result.astype(np.float64) - truth) ** 2)
    return float(10 * np.log10(float(truth.max()) ** 2 / error))
