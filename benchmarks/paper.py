"""DELAD's published schedule on Levin. It takes about a quarter of an hour."""

from collections.abc import Iterator

from benchmarks.cases import levin
from benchmarks.nonblind import measure
from benchmarks.report import Row


def rows() -> Iterator[Row]:
    psnr, ssim, _ = measure(list(levin()), method="delad", schedule="paper").mean(0)
    yield Row("the paper's schedule on Levin", f"{psnr:.2f} dB, SSIM {ssim:.4f}", "34.35 dB, 0.954")
