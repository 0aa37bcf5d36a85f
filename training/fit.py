"""Fit a solver's parameters to simulated images, by Gauss-Newton steps on their mean PSNR."""

import json
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage
from scipy.signal import fftconvolve
from torch import Tensor

from napari_delad import deconvolve, gibson_lanni
from napari_delad.solvers.methods import METHODS
from napari_delad.solvers.problem import FITTED, Iterate, Problem
from training.general import lens, noisy, shake
from training.scenes import general_scene, log_uniform

ROUNDS = 2
PROBE = 0.1  # the step of the finite differences, in the logarithm of a parameter
RIDGE = 0.01  # the price of the squared logarithm of a parameter's change, beside log(error)
HELD_OUT = 4  # every fourth case is only scored


class Case(NamedTuple):
    problem: Problem
    truth: Tensor
    """On the scale of the problem."""


def posed(image: np.ndarray, psf: np.ndarray, truth: np.ndarray, method: str) -> Case:
    """The problem that a run of `method` poses for this image, with all that it measures."""
    problems = []

    def record(problem: Problem, recipe: object) -> Any:
        problems.append(problem)
        yield Iterate("", 1, None, lambda: problem.blur.padded(problem.observed))

    with patch.dict(METHODS, {method: METHODS[method]._replace(restore=record)}):
        deconvolve(image.astype(np.float32), psf, method=method, objects="bright", device="cpu")
    (problem,) = problems
    usual = image < np.percentile(image, 90)  # since hot pixels have been replaced
    scale = np.polyfit(image[usual], problem.observed.numpy()[usual], 1)
    return Case(problem, torch.tensor(np.polyval(scale, truth), dtype=torch.float32))


def exposed(light: np.ndarray, photons: bool, rng: Generator) -> tuple[np.ndarray, float]:
    """Return a noisy image and its camera's offset. One in six is clipped."""
    peak = np.percentile(light, 99.9)
    gain = peak / log_uniform(rng, 20, 10_000) * photons
    read_noise = gain * log_uniform(rng, 0.3, 6) or peak * log_uniform(rng, 0.002, 0.05)
    grain = rng.uniform(0.3, 0.55) * (not photons and rng.random() < 0.3)
    image = noisy(light, gain, read_noise, grain, rng) + (offset := 20 * read_noise)
    return np.minimum(image, np.percentile(image, 99 if rng.random() < 1 / 6 else 100)), offset


def plane(scene: np.ndarray, glowing: bool, method: str, rng: Generator) -> Case:
    blur = shake if not glowing and rng.random() < 0.6 else lens
    true, model = (kernel / kernel.sum() for kernel in blur(rng))
    seen = np.s_[48:-48, 48:-48]
    image, offset = exposed(fftconvolve(scene, true, "same")[seen], glowing, rng)
    return posed(image, model, scene[seen] + offset, method)


def stack(method: str, rng: Generator) -> Case:
    """A widefield stack, cut from a specimen with a few layers or with layers throughout."""
    specimen, thick = np.zeros((28, 64, 64)), rng.random() < 0.5
    for depth in rng.integers(0, 28, 12) if thick else rng.integers(10, 18, 3):
        specimen[depth] += general_scene(rng, True)[:64, :64] ** 2
    specimen = ndimage.gaussian_filter1d(specimen, rng.uniform(0.6, 2), 0)
    spacing = (rng.uniform(0.18, 0.3), *[rng.uniform(0.07, 0.11)] * 2)
    psf = gibson_lanni((27, 41, 41), spacing, na=rng.uniform(1, 1.3), n_immersion=1.333)
    seen = np.s_[6:-6, 12:-12, 12:-12]
    image, offset = exposed(fftconvolve(specimen, psf, "same")[seen], True, rng)
    return posed(image, psf, specimen[seen] + offset, method)


def fit(
    name: str, start: Any, left: set[str], cases: Sequence[Case], solve: Callable[..., Tensor]
) -> None:
    """Fit all parameters but those `left` as they are, and write them to fitted.json.

    ``solve(problem, parameters)`` gives the scene on the grid. Each parameter keeps its sign.
    """
    names = [field.name for field in fields(start) if field.name not in left]

    def parameters(logs: np.ndarray) -> Any:
        values = {n: getattr(start, n) * np.exp(log) for n, log in zip(names, logs, strict=True)}
        whole = {n for n in names if start.__annotations__[n] is int}
        return replace(
            start, **{n: round(v) if n in whole else float(f"{v:.3g}") for n, v in values.items()}
        )

    def error(case: Case, logs: np.ndarray) -> np.ndarray:
        scene = solve(case.problem, parameters(logs))[case.problem.blur.window]
        return (scene - case.truth).numpy().ravel().astype(float)

    def decibels(some: Sequence[Case], logs: np.ndarray) -> float:
        return float(np.mean([-10 * np.log10(np.mean(error(case, logs) ** 2)) for case in some]))

    held_out, used = cases[::HELD_OUT], [c for n, c in enumerate(cases) if n % HELD_OUT]
    logs, units = np.zeros(len(names)), np.eye(len(names))
    for _ in range(ROUNDS):
        normal, slope = RIDGE * units, RIDGE * logs
        for case in used:
            e = error(case, logs)
            jacobian = np.stack([error(case, logs + PROBE * unit) - e for unit in units]) / PROBE
            normal = normal + jacobian @ jacobian.T / (e @ e * len(used))
            slope = slope + jacobian @ e / (e @ e * len(used))
        step = np.linalg.solve(normal, slope)
        logs = max(
            (logs - share * step for share in (0, 0.5, 1)), key=lambda at: decibels(used, at)
        )
    for label, some in (("fitted", used), ("held-out", held_out)):
        gain = decibels(some, logs) - decibels(some, 0 * logs)
        print(f"{name}: {gain:+.3f} dB over the start on {len(some)} {label} cases", flush=True)
    result, stored = parameters(logs), json.loads(FITTED.read_text())
    stored[name] = {n: getattr(result, n) for n in names}
    FITTED.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")
