"""Fit the parameters of self-calibration on simulated stacks: `python -m training.aberrations`.

Starting from the defaults in `Parameters`, each is tried at a lower and at a higher value, and
keeps the one with the least error in the Zernike terms. Other stacks then show how the thresholds
in pipeline/self_calibration.py part true fits from false ones.
"""

import json
from dataclasses import asdict, replace

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage
from scipy.signal import fftconvolve

from napari_delad import Recipe, simulate_psf
from napari_delad.events import outcome
from napari_delad.pipeline import self_calibration
from napari_delad.pipeline.dataset import arrange
from napari_delad.samples.fluorescence import simulate_volume
from napari_delad.settings.psf import ZERNIKE_TERMS
from napari_delad.solvers.aberrations import Parameters
from napari_delad.solvers.problem import FITTED
from training.scenes import log_uniform

SHAPE, SEEN = (24, 72, 120), np.s_[3:-3, 12:-12, 12:-12]
FITTED_CASES, CHECKED_CASES = 12, 24
FACTORS = {"haze_frequency": 3, "modulus_share": 2, "damping": 3, "gain": 1.5, "contrast": 1.5}


def specimen(kind: int, rng: Generator) -> np.ndarray:
    """Filaments and spots, solid nuclei with a grain, or membranes around close-packed cells."""
    if kind == 0:
        return simulate_volume(int(rng.integers(1000)), SHAPE).truth - 100
    grain = np.exp(5 * ndimage.gaussian_filter(rng.normal(size=SHAPE), (0.8, 1.5, 1.5)))
    voxels = np.moveaxis(np.indices(SHAPE), 0, -1)[..., None, :]
    centres = rng.uniform(0, SHAPE, (14, 3))
    nearest = np.sort(np.linalg.norm((voxels - centres) * (1.6, 1, 1), axis=-1), -1)
    inside = nearest[..., 0] < 13 if kind == 1 else nearest[..., 1] - nearest[..., 0] < 2
    return ndimage.gaussian_filter(inside * grain, (0.5, 0.8, 0.8))


def case(number: int, rng: Generator) -> tuple[tuple, Recipe, np.ndarray]:
    """Return a stack's two regions, its recipe and its true terms. One in four has none."""
    na, index = ((1.4, 1.515), (1.2, 1.333), (0.75, 1))[rng.integers(3)]
    lens = Recipe().changed(psf_model="gibson-lanni", na=na, n_immersion=index).psf
    z_step, pixel = np.multiply(lens.nyquist_um, rng.uniform(0.8, 1.4, 2)).tolist()
    optics = {"na": na, "n_immersion": index, "pixel_um": pixel, "z_step_um": z_step}
    terms = np.r_[rng.choice([-1, 1]) * rng.uniform(0.3, 0.9), rng.normal(0, 0.18, 4)]
    terms *= number % 4 > 0
    faults = dict(zip(ZERNIKE_TERMS, terms.tolist(), strict=True))
    psf = simulate_psf("gibson-lanni", SHAPE[0], **optics, **faults)
    light = fftconvolve(specimen(number % 3, rng), psf, "same")[SEEN].clip(0)
    light *= log_uniform(rng, 200, 10_000) / light.max()
    image = rng.poisson(light) + rng.normal(100, 2, light.shape)
    recipe = Recipe().changed(psf_model="gibson-lanni", axes="ZYX", device="cpu", **optics)
    dataset = arrange(image, recipe)
    regions = self_calibration.regions_of(dataset.channels[0], dataset.known_psf(recipe), recipe)
    return regions, recipe, terms


def mean_error(cases: list, parameters: Parameters) -> float:
    errors = []
    for regions, recipe, true in cases:
        terms = outcome(self_calibration.fit_terms(regions[0], recipe.psf, parameters))
        errors.append(np.linalg.norm(terms - true))
    return float(np.mean(errors))


def main() -> None:
    torch.set_num_threads(1)
    rng, best = np.random.default_rng(0), Parameters()
    cases = [case(number, rng) for number in range(FITTED_CASES)]
    least = mean_error(cases, best)
    print(f"The start is {least:.3f} rad off.", flush=True)
    for name, factor in FACTORS.items():
        for value in getattr(best, name) * np.array([factor, 1 / factor]):
            tried = replace(best, **{name: float(f"{value:.2g}")})
            error = mean_error(cases, tried)
            print(f"{name} = {value:.2g}: {error:.3f} rad", flush=True)
            if error < least:
                best, least = tried, error
                break
    stored = json.loads(FITTED.read_text()) | {"aberrations": {n: asdict(best)[n] for n in FACTORS}}
    FITTED.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")

    print("true size, fitted size, error, gain on the held-out region")
    for regions, recipe, true in (case(number, rng) for number in range(CHECKED_CASES)):
        terms, gain = outcome(self_calibration.fit_terms(regions[0], recipe.psf, best)), 0.0
        if terms.any():
            candidates = outcome(self_calibration.gains(regions[1], recipe.psf, terms))
            terms, gain = max(candidates, key=lambda pair: pair[1])
        sizes = np.linalg.norm([true, terms, terms - true], axis=1)
        print(*(f"{size:.2f}" for size in sizes), f"{gain:.4f}", flush=True)


if __name__ == "__main__":
    main()
