"""Fit the one width of an EDOF, Gaussian or defocus PSF to the image alone."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

import numpy as np

from napari_delad.background.wavelet import objects_are_dark
from napari_delad.errors import InputError
from napari_delad.events import Step
from napari_delad.image import Array
from napari_delad.model.noise import measure_noise
from napari_delad.model.spectrum import best_width, width_score
from napari_delad.pipeline.channel import Channel
from napari_delad.pipeline.halo import voted_radius
from napari_delad.pipeline.relay import outcome, relayed
from napari_delad.pipeline.scene import Scene
from napari_delad.psf.build import build_psf
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import FIELDS, Recipe
from napari_delad.solvers.delad.radius import first_guess

SMALLEST_SIDE = 32
# Sharp images are fitted with widths up to these.
SHARP = {"edof": 4.0, "gaussian": 0.8, "defocus": 1.3}
MOSTLY_SHARP = 0.55
T = TypeVar("T")


class Fit(NamedTuple):
    settings: dict[str, float]
    note: str


def fit_width(scene: Scene, recipe: Recipe) -> Generator[Step, None, Fit | None]:
    """Return the width to three figures, or None if the image shows no blur."""
    model, channel = recipe.psf.psf_model, scene.liveliest
    name = FITTED_SETTING[model]
    if channel.blank:
        return None
    if min(scene.stack.frame_shape) < SMALLEST_SIDE:
        raise InputError(
            f"A PSF cannot be fitted to an image under {SMALLEST_SIDE} px a side. Give {name}."
        )
    if model == "edof":
        return (yield from _fit_halo(channel, recipe))

    def transfer(width: float) -> Array:
        return periodogram.transfer(build_psf(recipe.psf.model_copy(update={name: width})))

    periodogram = channel.gauge.periodogram
    statistics = measure_noise(periodogram, None)
    if statistics.detail <= 0.06 * statistics.noise and statistics.slope < 2:
        return None
    score = width_score(periodogram.power, periodogram.k2, transfer)
    widest = min(periodogram.shape) / (24 if model == "gaussian" else 8)
    width = _rounded((yield from _reported(best_width(score, SHARP[model] / 2, widest, 1.1))))
    note = f"{FIELDS[name].title} fitted to the image: {width:g}."
    return Fit({name: width}, note) if width > SHARP[model] else None


def _fit_halo(channel: Channel, recipe: Recipe) -> Generator[Step, None, Fit | None]:
    planes = [plane for frame in channel.references for plane in frame.uncorrected()]
    dark = objects_are_dark(planes[0]) if recipe.objects == "auto" else recipe.objects == "dark"
    if not dark or min(frame.survey.low for frame in channel.references) < 0:
        # The networks know only shadows in a light.
        low, high = min(map(np.min, planes)), max(map(np.max, planes))
        planes = [(plane - low if dark else high - plane) + (high - low) for plane in planes]
    guess, title = first_guess(planes), FIELDS["radius_px"].title
    if guess is None or guess.sharp_share > MOSTLY_SHARP:
        return None
    if guess.sharp_share:
        radius, share = _rounded(guess.radius_px), recipe.psf.sharp_share or guess.sharp_share
        note = f"{title} fitted to the image: {radius:g}, and {share:.0%} of the light stays sharp."
        return Fit({"radius_px": radius, "sharp_share": _rounded(share)}, note)
    vote = yield from _reported(voted_radius(planes, guess.radius_px, recipe))
    if vote is None or vote.radius_px <= SHARP["edof"]:
        return None
    note = (
        f"{title} fitted to the image: {_rounded(vote.radius_px):g}. Of the {vote.regions} regions "
        f"that voted, {vote.agreeing:.0%} came within a quarter of that."
    )
    return Fit({"radius_px": _rounded(vote.radius_px)}, note)


def missing_width(scene: Scene, recipe: Recipe) -> dict[str, float]:
    """The fitted width as a setting, if the recipe's PSF model has one and leaves it out."""
    name = FITTED_SETTING.get(recipe.psf.psf_model)
    if name is None or getattr(recipe.psf, name) is not None:
        return {}
    fit = outcome(fit_width(scene, recipe))
    if fit is None:
        raise InputError("No blur of this kind was found in the image.")
    return fit.settings


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _reported(search: Generator[float, None, T]) -> Generator[Step, None, T]:
    return relayed(search, lambda progress: Step("Fitting the PSF", progress))
