"""Fit the one width of an EDOF, Gaussian or defocus PSF to the image alone."""

from collections.abc import Generator

import numpy as np

from napari_delad.errors import InputError
from napari_delad.events import Step
from napari_delad.image import Array, binned
from napari_delad.pipeline.relay import outcome, relayed
from napari_delad.pipeline.scene import Scene
from napari_delad.psf.build import build_psf
from napari_delad.psf.fit import HaloScore, SpectrumScore, best_width
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe

WORKING_SIDE = 512
SMALLEST_SIDE = 32
# Sharp images are fitted with widths up to these.
SHARP = {"edof": 5.0, "gaussian": 0.8, "defocus": 1.3}


def fit_width(scene: Scene, recipe: Recipe) -> Generator[Step, None, float | None]:
    """Return the width to three figures, or None if the image shows no blur."""
    model, channel = recipe.psf.psf_model, scene.liveliest
    if channel.blank:
        return None
    plane = channel.liveliest.grey
    if min(plane.shape) < SMALLEST_SIDE:
        raise InputError(
            f"A PSF cannot be fitted to an image under {SMALLEST_SIDE} px a side. "
            f"Give {FITTED_SETTING[model]}."
        )

    def psf_of(width: float) -> Array:
        return build_psf(recipe.psf.model_copy(update={FITTED_SETTING[model]: width}))

    if model == "edof":
        black = channel.gauge.scale.of(0) if channel.dark else np.inf
        factor = max(1, min(round(plane.size**0.5 / WORKING_SIDE), min(plane.shape) // 128))
        coarse = channel.gauge.scale.scaled(binned(plane, factor))
        widest = min(min(coarse.shape) / 4, 500 / factor)
        search = best_width(HaloScore(coarse, psf_of, black), 2, widest, 1.35)
        width = factor * (yield from _reported(search))
        if factor > 1 and width < 7 * factor:
            score = HaloScore(channel.gauge.scale.scaled(_busiest_part(plane)), psf_of, black)
            width = yield from _reported(best_width(score, 2, 10 * factor, 1.35))
    else:
        periodogram = channel.gauge.periodogram
        statistics = periodogram.statistics(None)
        if statistics.detail <= 0.06 * statistics.noise and statistics.slope < 2:
            return None
        spectrum = SpectrumScore(
            periodogram.power, periodogram.k2, lambda width: periodogram.transfer(psf_of(width))
        )
        widest = min(periodogram.shape) / (24 if model == "gaussian" else 8)
        width = yield from _reported(best_width(spectrum, SHARP[model] / 2, widest, 1.1))
    return float(f"{width:.3g}") if width > SHARP[model] else None


def missing_width(scene: Scene, recipe: Recipe) -> dict[str, float]:
    """The fitted width as a setting, if the recipe's PSF model has one and leaves it out."""
    name = FITTED_SETTING.get(recipe.psf.psf_model)
    if name is None or getattr(recipe.psf, name) is not None:
        return {}
    width = outcome(fit_width(scene, recipe))
    if width is None:
        raise InputError("No blur of this kind was found in the image.")
    return {name: width}


def _reported(search: Generator[float, None, float]) -> Generator[Step, None, float]:
    return relayed(search, lambda progress: Step("Fitting the PSF", progress))


def _busiest_part(plane: Array) -> Array:
    corners = np.ndindex(*(max(n // WORKING_SIDE, 1) for n in plane.shape))
    parts = [plane[r * WORKING_SIDE :, c * WORKING_SIDE :] for r, c in corners]
    parts = [part[:WORKING_SIDE, :WORKING_SIDE] for part in parts]
    return max(parts, key=lambda part: float(np.abs(np.diff(binned(part, 4))).mean()))
