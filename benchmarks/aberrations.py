"""Self-calibration: what it finds on the suites and on real stacks, and the time that it adds."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
from scipy.signal import fftconvolve

from benchmarks.cases import DATA
from benchmarks.report import Row
from benchmarks.specimens import tool
from napari_delad import Result, deconvolve
from napari_delad.io.images import read_image

LARGE = (64, 1024, 1024)


def with_and_without(image: object, **settings: object) -> tuple[Result, Result, float]:
    """Return the result with the fit, the one without it, and the ratio of their times."""
    start = perf_counter()
    fitted, middle = deconvolve(image, **settings), perf_counter()
    plain = deconvolve(image, aberrations="none", **settings)
    return fitted, plain, (middle - start) / (perf_counter() - middle)


def found(result: Result) -> str:
    return ", ".join(f"{value:.2f}" for value in result.aberrations.values()) or "none"


def rows() -> Iterator[Row]:
    specimens, data = tool("specimens"), DATA / "specimens"
    for case in (*specimens.stacks(data), *specimens.aberrated(data)):
        fitted, plain, ratio = with_and_without(case.image, **case.settings)
        after, before = (specimens.psnr_at_best_gain(r.image, case)["dB"] for r in (fitted, plain))
        measured = f"{found(fitted)}; {after:.2f} dB from {before:.2f}; {ratio:.2f} times the time"
        yield Row(case.name, measured, "3 times the time")

    path = next((DATA / "fluorescence/neubias_confocal_widefield").glob("*.tif"))
    raw, (fitted, plain, _) = read_image(path).pixels, with_and_without(path)
    images = {"raw": raw, "without the fit": plain.image, "with it": fitted.image}
    matches = (
        f"{name} {np.corrcoef(image[:, 1].ravel(), raw[:, 0].ravel())[0, 1]:.3f}"
        for name, image in images.items()
    )
    yield Row("NEUBIAS nucleus: widefield's correlation with confocal", "; ".join(matches))

    psf = tool("imaging").widefield_psf((41, 101), **specimens.STACK, spherical=0.7)
    scene = read_image(data / "stacks/pollen.tif").pixels.astype(np.float32)
    scene = np.pad(scene, [(0, n - m) for n, m in zip(LARGE, scene.shape, strict=True)], "reflect")
    light = fftconvolve(scene, psf, "same")
    image = tool("imaging").photographed(light * (1000 / light.max()), np.random.default_rng(0))
    del scene, light
    fitted, _, ratio = with_and_without(image, preset="widefield", **specimens.STACK)
    yield Row(
        "x".join(map(str, LARGE)), f"{found(fitted)}; {ratio:.2f} times the time", "1.3 times"
    )
