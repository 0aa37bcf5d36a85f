"""Fitting a PSF's width to simulated frames."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
from scipy.signal import fftconvolve

from benchmarks.report import Row
from napari_delad import Recipe, simulate_psf
from napari_delad.pipeline.dataset import arrange
from napari_delad.pipeline.psf_search import fitted_width
from napari_delad.samples.fluorescence import simulate_fluorescence
from napari_delad.samples.plankton import simulate_plankton
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import with_preset


def frames(model: str) -> Iterator[tuple[np.ndarray, Recipe, float]]:
    if model == "edof":
        for seed, (side, radius, noise) in enumerate(
            [(512, 10, 2), (1024, 25, 1), (1024, 50, 3), (2560, 35, 1), (2560, 65, 2)], 20
        ):
            yield (
                simulate_plankton(seed, side, radius, noise).image,
                with_preset(Recipe(), "edof"),
                radius,
            )
        return
    rng = np.random.default_rng(0)
    for scene in (simulate_plankton(21, 768).truth, simulate_fluorescence(21).truth):
        for width in (2, 3.5, 5) if model == "gaussian" else (3, 6, 11):
            psf = simulate_psf(model, **{FITTED_SETTING[model]: width})
            frame = fftconvolve(scene.astype(float), psf, "valid")
            frame += rng.normal(0, 0.01 * frame.max(), frame.shape)
            yield frame, Recipe().changed(psf_model=model), width


def rows() -> Iterator[Row]:
    for model, name in FITTED_SETTING.items():
        errors, times = [], []
        for frame, recipe, width in frames(model):
            start = perf_counter()
            errors.append(abs(fitted_width(arrange(frame, recipe), recipe)[name] / width - 1))
            times.append(perf_counter() - start)
        measured = f"within {max(errors):.0%}, in at most {max(times):.1f} s"
        yield Row(f"{model}, {len(errors)} frames", measured, "20%, 3 s")
