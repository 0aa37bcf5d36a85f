"""Evidence on whether a result can be trusted.

The residual depends on the solver and on light from outside the frame as well as on the PSF, so
advice on the PSF rests on the spectrum of the input alone.

Grey levels along a line.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from skimage.metrics import structural_similarity

from napari_delad.errors import InputError
from napari_delad.image import MOST_FRAME_PIXELS, Array, check_size, filled, whole_box
from napari_delad.model.operators import Convolution
from napari_delad.model.spectrum import Periodogram
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import Index, Stack, luma

BLOCK = 16
PATTERNED = 2.0  # block averages of the residual this many times larger than noise would make them
TOO_SMOOTH, NOISY = 1.15, 2.5
AXIAL_BANDS = (0, 0.08, 0.16, 0.3, 0.51)  # cycles per plane
CLEAR = 1  # the least power of a signal that is looked at, over that of the noise
IMPOSSIBLE_RISE = 25  # of a scene's power with frequency
FLICKER = 0.01  # the share of a ring's power that unevenly lit planes can spread along the axis
SECTIONING = 0.01  # the least power that a confocal PSF passes along the axis
CONE_DEPTH = 1.5  # how much less power a widefield stack has near the axis than beside it
CONE_ERRORS = 3  # the standard errors by which that must show
CORRELATED = 6  # neighbouring frequencies that the window makes alike

WRONG_PSF = (
    "The image holds detail that this PSF would have removed, so the PSF is too wide or of the "
    "wrong shape. Look for rims in the result, and try a narrower PSF."
)
MISSING_CONE = (
    "The stack has the out-of-focus haze of a widefield microscope, which this PSF lacks. Try a "
    "widefield PSF."
)
TOO_MUCH = (
    "The residual holds more than noise, so real detail is being smoothed. Lower the strength."
)
TOO_LITTLE = (
    "The residual is below the noise and the ground has grown grainy, so noise is being restored "
    "as detail. Raise the strength."
)
UNEXPLAINED = (
    "Nothing speaks against the PSF, but the residual holds more than noise. Light from outside "
    "the frame or stack does that, so it does not tell which setting to change, if any."
)
SOUND = "The residual looks like noise, as it should. A PSF that leaves some blur would pass too."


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
    stack = scene.stack
    # Of dyes that are stored as colours, the first that shows anything is judged.
    index = next((i for i in stack.colours_of(index) if not scene.channel_of(i).blank), index)
    channel = scene.channel_of(index)
    check_size(stack.frame_shape, "frame to be judged", MOST_FRAME_PIXELS)
    channel.expect(psf := scene.psf_of(channel, psf))
    frame = channel.frame(index).read(whole_box(stack.frame_shape))

    def same_frame(image: Array, what: str) -> Array:
        if image.shape != stack.shape:
            raise InputError(
                f"The {what} has shape {image.shape}, but the input has {stack.shape}."
            )
        return filled(Stack(image, stack.axes, stack.volumes, stack.dyes).grey(index))

    before, after = frame.grey, same_frame(restored, "result")
    blur = Convolution(torch.tensor(psf), after.shape)
    residual = before - blur.forward(blur.extended(torch.tensor(after)))[blur.window].numpy()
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
    periodogram = channel.gauge.periodogram
    power, transfer = periodogram.power / statistics.noise**2, periodogram.transfer(psf)
    rings = _rings(periodogram.shape)
    # A strength of 1 follows the measured noise, so advice only ever leads back towards it.
    if _is_too_wide(power, transfer, rings):
        verdict = WRONG_PSF
    elif _lacks_missing_cone(power, transfer, rings):
        verdict = MISSING_CONE
    elif patterned > PATTERNED or size > TOO_SMOOTH:
        verdict = TOO_MUCH if strength > 1 else UNEXPLAINED
    else:
        verdict = TOO_LITTLE if strength < 1 and size < 1 and gain > NOISY else SOUND

    psnr = ssim = None
    if truth is not None:
        sharp, raw = same_frame(truth, "truth"), filled(stack.grey(index))
        (psnr_raw, ssim_raw), (psnr_new, ssim_new) = _scores(raw, sharp), _scores(after, sharp)
        psnr, ssim = (psnr_raw, psnr_new), (ssim_raw, ssim_new)
    flux = float(after.sum(dtype=np.float64) / (before.sum(dtype=np.float64) or np.nan))
    residual = stack.unarranged(residual[..., None] if stack.colour else residual)
    if "S" in stack.axes:
        residual = residual.squeeze(stack.axes.index("S"))
    return Judgement(residual, size, gain, flux, _spectra(before, after), verdict, psnr, ssim)


def _rings(shape: tuple[int, ...]) -> list[list[Array]]:
    """The flat indices of a periodogram's lateral rings, by axial band. A plane has one band."""
    *depth, rows, columns = shape
    side = min(rows, columns)
    rings = np.rint(side * np.hypot(np.fft.fftfreq(rows)[:, None], np.fft.rfftfreq(columns)))
    bands = np.digitize(abs(np.fft.fftfreq(depth[0] if depth else 1)), AXIAL_BANDS)[:, None, None]
    return [
        [np.flatnonzero((bands == band) & (rings == ring + 1)) for ring in range(side // 2)]
        for band in np.unique(bands)
    ]


def _is_too_wide(power: Array, transfer: Array, rings: list[list[Array]]) -> bool:
    """Whether the scene's power would have to rise steeply just where the PSF's falls.

    `power` is over that of the noise. Medians keep the peaks of a pattern out.
    """
    signal, passed, scene = (
        np.array([[np.median(values.flat[ring]) for ring in band] for band in rings])
        for values in (power - 1, transfer, (power - 1) / transfer)
    )
    clear = (signal > CLEAR) & (signal > FLICKER * signal[0])
    for band, ring in np.argwhere(clear):
        lower = np.s_[: band + 1, : ring + 1]
        rises = scene[band, ring] > IMPOSSIBLE_RISE * scene[lower]
        falls = passed[lower] > IMPOSSIBLE_RISE * passed[band, ring]
        if np.any(rises & falls & clear[lower]):
            return True
    return False


def _lacks_missing_cone(power: Array, transfer: Array, rings: list[list[Array]]) -> bool:
    """Whether the stack loses power towards the axis, as in widefield, and the PSF does not."""
    logarithm = np.log(power + 1e-6)
    # The outermost ring of the top band holds little but noise, whose scatter is that of chance.
    scatter = logarithm.flat[rings[-1][-1]].var() if rings[-1] else 0
    for band in rings[1:]:
        for edge, ring in combinations(range(1, len(band) // 2), 2):
            inner, outer = np.concatenate(band[:edge]), band[ring]
            if transfer.flat[inner].mean() < max(SECTIONING, transfer.flat[outer].mean()):
                continue
            near, beside = logarithm.flat[inner], logarithm.flat[outer]
            error = np.sqrt(CORRELATED * scatter * (1 / len(near) + 1 / len(beside)))
            if beside.mean() - near.mean() > max(np.log(CONE_DEPTH), CONE_ERRORS * error):
                return True
    return False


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


def line_profile(plane: Array, vertices: Array) -> Array:
    """Sample a grey or colour plane once a pixel along (row, column) vertices; NaN outside it."""
    along = np.insert(np.cumsum(np.hypot(*np.diff(vertices, axis=0).T)), 0, 0)
    distances = np.arange(min(along[-1], 4 * sum(plane.shape)) + 0.5)
    points = np.array([np.interp(distances, along, coordinate) for coordinate in vertices.T])
    last = np.array(plane.shape[:2])[:, None] - 1
    inside = np.all((points >= -0.5) & (points <= last + 0.5), axis=0)
    points = np.clip(points, 0, last)
    levels = np.zeros(len(distances))
    for corner in np.ndindex(2, 2):
        at = np.floor(points).astype(int) + np.array(corner)[:, None]
        values = plane[tuple(np.minimum(at, last))]
        levels += np.prod(1 - np.abs(points - at), 0) * (
            luma(values) if plane.ndim == 3 else values
        )
    return np.where(inside, levels, np.nan)
