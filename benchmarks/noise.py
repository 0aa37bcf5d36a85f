"""The automatic strength, on images and blurs that no constant was fitted to."""

from collections.abc import Iterator

import numpy as np
from scipy.signal import fftconvolve
from skimage import color, data

from benchmarks.report import Row
from napari_delad import deconvolve, simulate_psf
from napari_delad.samples.fluorescence import simulate_fluorescence
from napari_delad.samples.plankton import simulate_plankton

NOISES = (0.002, 0.01, 0.05)
STRENGTHS = (0.125, 0.25, 0.5, 0.7, 1.4, 2, 4, 8)


def scenes() -> dict[str, np.ndarray]:
    microtubules = simulate_fluorescence(seed=7, side=300).truth
    return {
        "astronaut": color.rgb2gray(data.astronaut())[:300, 100:400],
        "cat": color.rgb2gray(data.chelsea())[:, 80:380],
        "galaxies": color.rgb2gray(data.hubble_deep_field())[300:600, 300:600],
        "gravel": data.gravel()[:300, :300] / 255,
        "retina": color.rgb2gray(data.retina())[400:1000:2, 100:700:2],
        "simulated plankton": simulate_plankton(seed=7, side=300).truth / 255,
        "simulated microtubules": microtubules / microtubules.max(),
    }


def psfs() -> list[np.ndarray]:
    return [
        simulate_psf("gaussian", sigma_px=1.8),
        simulate_psf("defocus", radius_px=5.5),
        simulate_psf("edof", radius_px=12),
        simulate_psf("gibson-lanni", na=1.0, pixel_um=0.08),
    ]


def rows() -> Iterator[Row]:
    rng, kernels = np.random.default_rng(0), psfs()
    for turn, noise in enumerate(NOISES):
        found: dict[str, list[tuple[float, float]]] = {"fast": [], "delad": []}
        for number, scene in enumerate(scenes().values()):
            psf = kernels[(number + turn) % len(kernels)]
            truth = scene[22:-22, 22:-22]
            blurred = fftconvolve(np.pad(scene, 40, "reflect"), psf, "same")[62:-62, 62:-62]
            blurred += rng.normal(0, noise, truth.shape)
            for method, outcomes in found.items():
                results = [
                    deconvolve(blurred, psf, method=method, strength=strength).image
                    for strength in (1, *STRENGTHS)
                ]
                given, *scores = (
                    -10 * np.log10(np.mean((x - truth) ** 2)) for x in (blurred, *results)
                )
                outcomes.append((scores[0] - given, max(scores) - scores[0]))
        for method, outcomes in found.items():
            gain, shortfall = np.transpose(outcomes)
            yield Row(
                f"{method}, {noise:.1%} noise, worst of {len(gain)} images",
                f"{gain.min():+.1f} dB over the input, "
                f"{shortfall.max():.2f} dB under the best strength",
                "above 0; 0.7 dB",
            )
