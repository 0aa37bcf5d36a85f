"""Check the blind selection's and the validity mask's thresholds: `python -m training.thresholds`.

This fits nothing. It sorts seeded, simulated images of known classes, scales one threshold at a
time, and prints the range around its value in which no more images are sorted wrongly.
"""

from collections.abc import Callable, Generator
from dataclasses import fields, replace
from functools import partial
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch
from numpy.random import Generator as Random
from scipy import ndimage
from scipy.signal import fftconvolve

from napari_delad.model import validity
from napari_delad.model.noise import LEAST_NOISE
from napari_delad.psf import shapes
from napari_delad.settings.methods import HsSettings
from napari_delad.solvers.blind import Search, selection
from napari_delad.solvers.blind.kernels import blur_width
from training.scenes import SIDE, general_scene, log_uniform

EACH = 20  # images of each class
FACTORS = (1.1, 1.25, 1.5, 2, 4)  # by which a threshold is multiplied and divided

Case = tuple[str, Callable[[], bool]]
"""An image's class, and a function that says whether the present thresholds sort it rightly."""


def remembered(function: Callable) -> Callable:
    """Cache a function of kernels by their values, and of other arguments by their identity."""
    known = {}

    def cached(*given: object) -> object:
        key = tuple(x.numpy().tobytes() if torch.is_tensor(x) else id(x) for x in given)
        if key not in known:
            known[key] = function(*given), given
        return known[key][0]

    return cached


def finished(steps: Generator) -> object:
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


class ReplayedSearch(Search):
    """A search that finds each candidate once, so that it can choose among them many times."""

    def __init__(self, image: np.ndarray) -> None:
        super().__init__(torch.from_numpy(image).float(), None, LEAST_NOISE, HsSettings(), None)
        self._first, self._found = self.step, {}
        self.spectrum.neg_log_likelihood = remembered(self.spectrum.neg_log_likelihood)

    def _once(self, key: object, steps: Generator) -> Generator:
        if key not in self._found:
            self._found[key] = yield from steps
        return self._found[key]

    def optical_candidates(self) -> Generator:
        return self._once("optical", super().optical_candidates())

    def free_candidate(self, *given: object) -> Generator:
        return self._once(given[1:], super().free_candidate(*given))

    def is_right(self, psf: np.ndarray) -> bool:
        """Whether it finds no blur in a sharp image, or else a kernel with a cosine over 0.7."""
        self.step = self._first
        step = finished(self.run())
        if psf.size == 1 or not step.blur_found:
            return psf.size == 1 and not step.blur_found
        kernel = step.kernel.numpy()
        overlap = fftconvolve(kernel, psf[::-1, ::-1]).max()
        return overlap > 0.7 * np.linalg.norm(kernel) * np.linalg.norm(psf)


def shake(rng: Random) -> np.ndarray:
    path = np.cumsum(ndimage.gaussian_filter1d(rng.normal(size=(2, 300)), 25), 1)
    path -= path.mean(1, keepdims=True)
    path *= rng.uniform(4, 9) / abs(path).max()
    return ndimage.gaussian_filter(np.histogram2d(*path, 23, [(-11.5, 11.5)] * 2)[0], 0.5)


def lens(rng: Random) -> np.ndarray:
    shape, low, high = [(shapes.gaussian, 1.5, 3), (shapes.disc, 3, 7), (shapes.airy, 4, 8)][
        rng.integers(3)
    ]
    return shape(rng.uniform(low, high))


def blurred(scene: np.ndarray, psf: np.ndarray) -> np.ndarray:
    return fftconvolve(np.pad(scene, len(psf) // 2, "reflect"), psf / psf.sum(), "valid")


def blind_cases(rng: Random) -> list[Case]:
    cases = []
    for name, draw in {"sharp": lambda _: np.ones((1, 1)), "lens": lens, "shake": shake}.items():
        for number in range(EACH):
            psf = draw(rng)
            image = blurred(general_scene(rng, glowing=number % 2 == 0), psf)
            image = rng.normal(image / image.max(), log_uniform(rng, 0.002, 0.02))
            cases.append((name, partial(ReplayedSearch(image).is_right, psf)))
    return cases


def has_fill(image: np.ndarray) -> bool:
    runs = validity.zero_runs(image)
    return runs is not None and validity.fill_votes(image, runs) > 0


def has_spikes(image: np.ndarray, psf: np.ndarray, hot: np.ndarray) -> bool:
    """Whether just the `hot` pixels are found."""
    found = validity.spikes(image, validity.least_shoulder(psf))
    return set(zip(*found, strict=True)) == set(map(tuple, hot))


def validity_cases(rng: Random) -> list[Case]:
    cases = []
    for _ in range(EACH):
        psf, photons = shapes.gaussian(rng.uniform(0.6, 2)), log_uniform(rng, 10, 3000)
        scene = general_scene(rng, glowing=True)
        frame = rng.normal(rng.poisson(photons * blurred(scene, psf).clip(0)) + 100, 2)
        filled = ndimage.rotate(frame, rng.uniform(1, 20), reshape=False, order=1)
        sparse = blurred((scene - np.quantile(scene, 0.8)).clip(0), psf).clip(0)
        counted = rng.poisson(photons * sparse).astype(float)
        hot, spiked = rng.integers(SIDE, size=(5, 2)), frame.copy()
        spiked[tuple(hot.T)] += photons * log_uniform(rng, 10, 100)
        beads = np.full((SIDE, SIDE), 100.0)
        for offset in rng.uniform(-90, 90, (20, 2)):
            squares = np.add.outer(*(np.arange(SIDE) - SIDE / 2 - offset[:, None]) ** 2)
            beads += 10 * photons * np.exp(-squares / (2 * 0.6**2))
        cases += [
            ("zero fill", partial(has_fill, filled)),
            ("true zeros", lambda image=counted: not has_fill(image)),
            ("hot pixels", partial(has_spikes, spiked, psf, hot)),
            ("beads", partial(has_spikes, rng.poisson(beads) * 1.0, shapes.gaussian(0.6), [])),
        ]
    return cases


def report(module: ModuleType, name: str, cases: list[Case], skipped: tuple = ()) -> None:
    """Print the errors with the parameters `module.name`, and each threshold's admissible range."""
    chosen = getattr(module, name)

    def errors(**changes: float) -> list[str]:
        with patch.object(module, name, replace(chosen, **changes)):
            return [kind for kind, is_right in cases if not is_right()]

    wrong = errors()
    for kind in dict(cases):
        print(f"{kind}: {EACH - wrong.count(kind)} of {EACH} right")
    for field in (field.name for field in fields(chosen) if field.name not in skipped):
        value, ends = getattr(chosen, field), []
        for sign in (-1, 1):
            end = value
            for trial in (value * factor**sign for factor in FACTORS):
                if len(errors(**{field: trial})) > len(wrong):
                    ends.append(f"{end:.3g}")
                    break
                end = trial
            else:
                ends.append(f"{end:.3g} or {'less' if sign < 0 else 'more'}")
        print(f"  {field} = {value:g}: from {ends[0]} to {ends[1]}", flush=True)


if __name__ == "__main__":
    report(
        validity, "VALIDITY", validity_cases(np.random.default_rng(0)), ("unlit", "field_margin")
    )
    faster = {"overshoot": remembered(selection.overshoot), "blur_width": remembered(blur_width)}
    with patch.multiple(selection, **faster):
        report(selection, "SELECTION", blind_cases(np.random.default_rng(1)))
