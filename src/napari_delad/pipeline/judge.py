"""Evidence on whether a result can be trusted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from skimage.metrics import structural_similarity

from napari_delad.engines.blur import Blur
from napari_delad.engines.noise import Periodogram
from napari_delad.errors import InputError
from napari_delad.image import MOST_FRAME_PIXELS, Array, check_size, filled, whole_box
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import Index, Stack

BLOCK = 16
PATTERNED = 2.0  # block averages of the residual this many times larger than noise would make them
TOO_SMOOTH, NOISY = 1.15, 2.5

WRONG_PSF = (
    "The residual shows the outlines of objects, so the PSF may be wrong: too wide, or not the "
    "same across the image. Look for rims in the result, and try a narrower PSF."
)
TOO_MUCH = (
    "The residual holds more than noise, so real detail is being smoothed. Lower the strength."
)
TOO_LITTLE = (
    "The residual is below the noise and the ground has grown grainy, so noise is being restored "
    "as detail. Raise the strength."
)
SOUND = "The residual looks like noise, as it should. If haze remains, try a wider PSF."


class Spectra(NamedTuple):
    cycles_per_pixel: Array
    before: Array
    after: Array


@dataclass(frozen=True)
class Judgement:
    residual: Array
    """The frame less the result blurred again, in grey levels, with the image's axes."""
    residual_to_noise: float
    noise_gain: float
    flux_ratio: float
    spectra: Spectra
    verdict: str
    psnr: tuple[float, float] | None
    """Of the input and of the result, against the truth."""
    ssim: tuple[float, float] | None


def judge(
    scene: Scene, restored: Array, psf: Array, index: Index, strength: float, truth: Array | None
) -> Judgement:
    """Judge one frame of `restored`, a result for the scene's image."""
    stack, channel = scene.stack, scene.channel_of(index)
    check_size(stack.frame_shape, "frame to be judged", MOST_FRAME_PIXELS)
    frame, psf = channel.frame(index).read(whole_box(stack.frame_shape)), scene.psf_of(channel, psf)

    def same_frame(image: Array, what: str) -> Array:
        if image.shape != stack.shape:
            raise InputError(
                f"The {what} has shape {image.shape}, but the input has {stack.shape}."
            )
        return filled(Stack(image, stack.axes, stack.volumes).grey(index))

    before, after = frame.grey, same_frame(restored, "result")
    blur = Blur(torch.tensor(psf), after.shape)
    residual = before - blur(blur.extended(torch.tensor(after)))[blur.window].numpy()
    for unobserved in (frame.missing, frame.saturated):
        if unobserved is not None:
            residual[unobserved] = 0

    # Near the edge the result does not hold all the light that fell into the frame.
    reaches = [min(k // 2, n // 4) for k, n in zip(psf.shape, after.shape, strict=True)]
    inner = residual[tuple(slice(r, n - r) for r, n in zip(reaches, after.shape, strict=True))]
    statistics = channel.gauge.statistics(psf, None)
    noise = statistics.noise * abs(channel.gauge.scale.span)
    size = float(np.sqrt(np.mean(inner**2))) / noise
    patterned = float(ndimage.uniform_filter(inner, 5).std()) * 5 ** (inner.ndim / 2) / noise
    gain = _noise_gain(before, after)
    if (patterned > PATTERNED or statistics.misfit > 3 * statistics.noise) and strength < 3:
        verdict = WRONG_PSF
    elif patterned > PATTERNED or size > TOO_SMOOTH:
        verdict = TOO_MUCH
    else:
        verdict = TOO_LITTLE if size < 1 and gain > NOISY else SOUND

    psnr = ssim = None
    if truth is not None:
        sharp, raw = same_frame(truth, "truth"), filled(stack.grey(index))
        (psnr_raw, ssim_raw), (psnr_new, ssim_new) = _scores(raw, sharp), _scores(after, sharp)
        psnr, ssim = (psnr_raw, psnr_new), (ssim_raw, ssim_new)
    flux = float(after.sum(dtype=np.float64) / (before.sum(dtype=np.float64) or np.nan))
    residual = (
        stack.unarranged(residual[..., None])[..., 0]
        if stack.colour
        else stack.unarranged(residual)
    )
    return Judgement(residual, size, gain, flux, _spectra(before, after), verdict, psnr, ssim)


def _noise_gain(before: Array, after: Array) -> float:
    """How much rougher the calmest quarter of the input has become."""

    def roughness(image: Array) -> Array:
        plane = image.reshape(-1, image.shape[-1])
        fine = np.square(plane - ndimage.uniform_filter(plane, 9))
        return np.asarray(ndimage.uniform_filter(fine, BLOCK)[::BLOCK, ::BLOCK])

    rough_before, rough_after = roughness(before), roughness(after)
    calm = rough_before <= np.quantile(rough_before, 0.25)
    return float(np.sqrt(np.abs(rough_after[calm].mean() / (rough_before[calm].mean() or np.nan))))


def _spectra(before: Array, after: Array) -> Spectra:
    curves = []
    for image in (before, after):
        periodogram = Periodogram([image[len(image) // 2] if image.ndim == 3 else image])
        rows, columns = periodogram.shape
        cycles = np.hypot(np.fft.fftfreq(rows)[:, None], np.fft.rfftfreq(columns))
        count = min(rows, columns, 128)
        rings = np.rint(cycles * count).astype(int).ravel()
        power = np.bincount(rings, periodogram.power.ravel()) / np.maximum(np.bincount(rings), 1)
        curves.append(power[1 : count // 2 + 1])
    return Spectra(np.arange(1, len(curves[0]) + 1) / count, *curves)


def _scores(image: Array, truth: Array) -> tuple[float, float]:
    span = float(np.ptp(truth)) or 1.0
    error = float(np.mean(np.square(image - truth), dtype=np.float64))
    ssim = np.nan
    if min(truth.shape) >= 11:
        ssim = structural_similarity(
            image, truth, data_range=span, gaussian_weights=True, use_sample_covariance=False
        )
    return 10 * np.log10(span**2 / error) if error else np.inf, float(ssim)
