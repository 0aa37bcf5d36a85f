"""Choose each channel's method from what its own frames show."""

from functools import cache
from math import log
from typing import NamedTuple

import numpy as np

from napari_delad.image import Array, binned
from napari_delad.model.noise import Camera, SpectrumStatistics, photon_limited
from napari_delad.pipeline.channel import Channel
from napari_delad.psf.measure import SHAKEN, is_halo, lopsidedness
from napari_delad.settings.methods import DeladSettings, FastSettings
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.delad.network import WEIGHTS

RIVALS = ("rl", "fast")
DELAD_MARGIN_DB = 0.2
CLEAREST_DB = 2.0  # a larger advantage makes the choice no surer


class Choice(NamedTuple):
    method: str
    reason: str = ""
    """It completes "… was chosen, as"."""


def choose_method(channel: Channel, psf: Array, recipe: Recipe) -> Choice:
    if recipe.delad != DeladSettings() or (channel.dark and recipe.empty_ground and is_halo(psf)):
        return Choice("delad")
    if channel.dark or recipe.sparsity:
        return Choice("fast", "the objects are dark or sparse")
    camera = channel.gauge.camera(psf, recipe.rl.camera_offset)
    if psf.ndim == 3:
        if photon_limited(camera):
            return Choice("rl", "the volume shows photon noise")
        return Choice("fast", "the volume shows no photon noise")
    if recipe.fast != FastSettings():
        return Choice("fast", "its settings were given")
    statistics = channel.gauge.statistics(psf, recipe.noise)
    if not photon_limited(camera):
        if lopsidedness(psf) > SHAKEN:
            return Choice("fast", "the blur is a shake")
        if statistics.misfit > statistics.noise:
            return Choice("fast", "what the PSF cannot explain outweighs the noise")
    gains = expected_gains(
        evidence(channel.gauge.scale.scaled(channel.liveliest.grey), psf, statistics, camera)
    )
    if gains.max() <= DELAD_MARGIN_DB:
        return Choice("delad")
    reason = "it does better than DELAD on scenes with this spectrum, noise and sparsity"
    return Choice(RIVALS[int(gains.argmax())], reason)


def evidence(
    plane: Array, psf: Array, statistics: SpectrumStatistics, camera: Camera
) -> list[float]:
    """Numbers that describe a scaled plane's spectrum, noise, PSF and sparsity."""
    thin = plane[(slice(None, None, 1 + min(plane.shape) // 512),) * 2]
    light = np.sort(binned(thin, min(4, *thin.shape)), axis=None)
    ground, middle, bright = (light[int(share * len(light))] for share in (0.1, 0.5, 0.9))
    return [
        statistics.slope,
        statistics.softness,
        log(statistics.cutoff),
        log(camera.peak / camera.light),
        log(camera.peak / camera.noise),
        log(statistics.detail / camera.peak),
        log(camera.core.norm),
        lopsidedness(psf),
        log(max((middle - ground) / camera.peak, 1e-3)),
        log(max((bright - ground) / camera.peak, 1e-3)),
        float(photon_limited(camera)),
    ]


def terms(standard: Array) -> Array:
    """The terms of a quadratic in the standardised evidence, which lies along the last axis."""
    padded = np.insert(np.clip(standard, -2.5, 2.5), 0, 1, axis=-1)
    first, second = np.triu_indices(padded.shape[-1])
    return np.asarray(padded[..., first] * padded[..., second])


def expected_gains(numbers: list[float]) -> Array:
    """In dB, of each of the `RIVALS` over DELAD, as fitted by training/choice.py."""
    mean, deviation, weights = _fitted()
    return np.asarray(terms((np.array(numbers) - mean) / deviation) @ weights)


@cache
def _fitted() -> tuple[Array, Array, Array]:
    with np.load(WEIGHTS / "choice.npz", allow_pickle=False) as stored:
        return stored["mean"], stored["deviation"], stored["weights"]
