"""DELAD and the fast solver with a known PSF."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
from skimage.restoration import richardson_lucy

from benchmarks.baselines import fft_pair_seconds, plain_delad_seconds
from benchmarks.cases import Case, bredell, lai, levin, score
from benchmarks.large import large_frame
from benchmarks.report import Row
from napari_delad import deconvolve

NAMES = {"delad": "DELAD", "fast": "fast solver"}
TARGETS = {
    ("delad", "Levin"): "35.0 dB",
    ("fast", "Levin"): "36.0 dB, 0.955",
    ("fast", "Lai"): "25.5 dB",
    ("fast", "Bredell"): "25.5 dB",
}


def measure(cases: list[Case], studio_range: bool = False, **settings: object) -> np.ndarray:
    """PSNR, SSIM and seconds of each case."""
    results, times = [], []
    for case in cases:
        start = perf_counter()
        results.append(deconvolve(case.blurred, case.psf, **settings).image)
        times.append(perf_counter() - start)
    scores = [
        score(result, case.sharp, studio_range=studio_range)
        for result, case in zip(results, cases, strict=True)
    ]
    return np.column_stack([scores, times])


def rows() -> Iterator[Row]:
    sets = {"Levin": list(levin()), "Lai": list(lai()), "Bredell": list(bredell())}
    first = sets["Levin"][0]
    deconvolve(first.blurred, first.psf)
    plain = np.mean([plain_delad_seconds(c.blurred, c.psf, 20) for c in sets["Levin"][:8]])
    yield Row("plain DELAD on Levin", f"{plain:.0f} s")
    each = {}
    for method, name in NAMES.items():
        for title, cases in sets.items():
            psnr, ssim, time = measure(cases, title == "Lai", method=method).mean(0)
            target = TARGETS.get((method, title), "")
            yield Row(f"{name} on {title}", f"{psnr:.2f} dB, SSIM {ssim:.4f}", target)
            if title == "Levin":
                each[method] = time
                speed = f"{1000 * time:.0f} ms, {plain / time:,.0f} times plain DELAD"
                yield Row(f"{name}: speed on Levin", speed, "500")

    psnr, ssim, time = measure(sets["Levin"], method="fast", refinement=0).mean(0)
    figures = f"{psnr:.2f} dB, SSIM {ssim:.4f}; {1000 * time:.0f} ms, {plain / time:,.0f} times"
    yield Row("fast solver on Levin, without refinement", figures, "35.2 dB; 2,500")

    start = perf_counter()
    padded = [np.pad(case.blurred, 30, "reflect") for case in sets["Levin"]]
    peer = [richardson_lucy(y, c.psf, 30) for y, c in zip(padded, sets["Levin"], strict=True)]
    time = (perf_counter() - start) / len(peer)
    psnr = np.mean(
        [score(x[30:-30, 30:-30], c.sharp)[0] for x, c in zip(peer, sets["Levin"], strict=True)]
    )
    peer_name = "scikit-image's Richardson-Lucy on Levin, padded, 30 iterations"
    yield Row(peer_name, f"{psnr:.2f} dB, {time / each['fast']:.1f} times the fast solver's time")

    pair = fft_pair_seconds((2560, 2560))
    for method, name in NAMES.items():
        time, peak = large_frame(method)
        ratio = time / 2560**2 / (each[method] / 255**2)
        yield Row(
            f"{name} on 2560x2560",
            f"{time:.1f} s ({time / pair:.0f} FFT pairs), "
            f"{ratio:.2f} times Levin's time per pixel, {peak:.2f} GB",
            "2 times, 3 GB" * (method == "delad"),
        )
