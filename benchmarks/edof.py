"""The time and memory of one simulated 2560x2560 EDOF frame, with its background."""

from collections.abc import Iterator

from benchmarks.baselines import fft_pair_seconds
from benchmarks.large import SIDE, large_frame
from benchmarks.report import Row


def rows() -> Iterator[Row]:
    time, peak = large_frame("edof")
    pairs = time / fft_pair_seconds((SIDE, SIDE))
    figures = f"{time:.2f} s, {pairs:.0f} FFT pairs, {peak:.2f} GB"
    yield Row("the `edof` preset, radius given", figures, "50 pairs, 2 GB")
