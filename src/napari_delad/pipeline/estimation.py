"""Come by the PSF: given, simulated, fitted or estimated blind."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import sqrt

import numpy as np
import torch

from napari_delad.events import Result, Step
from napari_delad.image import Array
from napari_delad.model.noise import Camera
from napari_delad.pipeline.fitting import fit_width
from napari_delad.pipeline.known import known_psf
from napari_delad.pipeline.scene import Scene
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.blind import KernelStep, estimate_kernel

NAME_THE_KIND = "If you know its kind, such as an EDOF halo, choose that as the PSF."
ESTIMATED = "The PSF was estimated from the image. Look at it, and for rims in the result."
MILDEST = (
    "The image does not show the shape of its blur, so noise was removed and the mildest blur that "
    "it supports was undone: a Gaussian of sigma {sigma:.1f} px."
)
MOST_NOISE_ON_OBJECTS = 1.5  # allowing for more would erase faint objects beside bright ones
SCALE_SAMPLES = 2**18
GLIMPSED_PIXELS = 2**21  # a glimpse of more would take longer than the search


@dataclass(frozen=True)
class FoundPsf:
    psf: Array
    blurred: bool = True
    doubt: float = 1
    """How many times the noise a restoration should allow for, since the PSF is uncertain."""
    settings: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def find_psf(
    scene: Scene, recipe: Recipe, device: torch.device, glimpse: Callable[[Array], Result] | None
) -> Generator[Step, None, FoundPsf]:
    """Yield the steps of any search, and return its outcome. `glimpse` restores with a PSF."""
    fitted: dict[str, float] = {}
    notes: tuple[str, ...] = ()
    name = FITTED_SETTING.get(recipe.psf.psf_model)
    if name is not None and getattr(recipe.psf, name) is None:
        fit = yield from fit_width(scene, recipe)
        if fit is None:
            return _no_blur(scene, f"To restore it all the same, give {name}.")
        fitted, notes = fit.settings, (fit.note,)
    psf = known_psf(scene, recipe.changed(**fitted) if fitted else recipe)
    if psf is not None and recipe.method != "hs":
        return FoundPsf(psf, settings=fitted, notes=notes)

    channel = scene.liveliest
    if channel.blank:
        return _no_blur(scene)
    frame = channel.liveliest
    scaled = channel.gauge.scale.scaled(frame.grey)
    low, high = np.percentile(scaled.flat[:: 1 + scaled.size // SCALE_SAMPLES], [0.05, 99.95])
    span = float(high - low) or 1.0
    noise = channel.gauge.statistics(None, recipe.noise).noise / span
    unobserved = [mask for mask in (frame.missing, frame.saturated) if mask is not None]
    valid = torch.from_numpy(~np.logical_or.reduce(unobserved)).to(device) if unobserved else None
    observed = torch.from_numpy(scaled).to(device).sub_(float(low)).div_(span)
    start = None if psf is None else torch.from_numpy(scene.psf_of(channel, psf)).to(device)

    def kernel(step: KernelStep) -> Array:
        return step.kernel.cpu().numpy()

    for step in estimate_kernel(observed, valid, noise, recipe.hs, start):
        show = step.usable and scene.stack.count == 1 and scaled.size <= GLIMPSED_PIXELS
        snapshot = partial(glimpse, kernel(step)) if show and glimpse else None
        loss = partial(float, step.loss)
        yield Step("Blind HS", step.progress, loss, snapshot, partial(kernel, step))
    if step.blur_found:
        notes += (ESTIMATED,)
    elif step.mild_sigma is not None:
        notes += (f"{MILDEST.format(sigma=step.mild_sigma)} {NAME_THE_KIND}",)
    else:
        return _no_blur(scene)
    camera = channel.gauge.camera(kernel(step), None)
    doubt = step.noise_inflation * _noise_on_objects(camera, scaled)
    return FoundPsf(kernel(step), doubt=doubt, settings=fitted, notes=notes)


def _noise_on_objects(camera: Camera, scaled: Array) -> float:
    """The noise where the light is, over its mean. Photon noise is greatest on bright objects."""
    light = scaled.flat[:: 1 + scaled.size // SCALE_SAMPLES] - camera.offset
    level = (float(np.mean(light**2)) - camera.noise**2) / camera.light
    rise = camera.gain * max(min(level, camera.peak) - camera.light, 0)
    return min(sqrt(1 + rise / camera.noise**2), MOST_NOISE_ON_OBJECTS)


def _no_blur(scene: Scene, advice: str = NAME_THE_KIND) -> FoundPsf:
    return FoundPsf(
        np.ones([1] * len(scene.stack.frame_shape), np.float32),
        blurred=False,
        notes=(f"No blur was found, so the image is unchanged. {advice}",),
    )
