"""Evidence on whether a result can be trusted.

The residual depends on the solver and on light from outside the frame as well as on the PSF, so
advice on the PSF rests on the spectrum of the input alone.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from skimage.metrics import structural_similarity

from napari_delad.image import Array
from napari_delad.measure.resolution import Resolution, describe_change
from napari_delad.model.operators import Convolution
from napari_delad.model.spectrum import Periodogram

# These follow from a rule.
CLEAR = 1  # a frequency is looked at if its signal has more power than the noise
CONE_ERRORS = 3  # a missing cone must show by three standard errors
# These were chosen by trial.
TOO_SMOOTH = 1.15  # a residual this many times the noise holds detail
PATTERNED = 2.0  # so does one whose local means are this many times those of noise
NOISY = 2.5  # a background that has become this many times rougher is grainy
BLOCK = 16  # the side of the blocks in which roughness is measured
AXIAL_BANDS = (0, 0.08, 0.16, 0.3, 0.51)  # in cycles per plane
IMPOSSIBLE_RISE = 25  # no specimen's power rises by this factor towards finer detail
FLICKER = 0.01  # the share of a ring's power that unevenly lit planes can spread along the axis
SECTIONING = 0.01  # the least power that a confocal PSF passes along the axis
CONE_DEPTH = 1.5  # how many times less power a widefield stack has near the axis than beside it
CORRELATED = 6  # how many neighbouring frequencies the periodogram's window makes alike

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
    "The residual is below the noise and the background has grown grainy, so noise is being "
    "restored as detail. Raise the strength."
)
UNEXPLAINED = (
    "Nothing speaks against the PSF, but the residual holds more than noise. Light from outside "
    "the frame or stack does that, so it does not tell which setting to change, if any."
)
SOUND = "The residual looks like noise, as it should. A PSF that leaves some blur would pass too."


class InputSpectrum(NamedTuple):
    """The input's periodogram, in the layout of a real FFT of `shape`."""

    shape: tuple[int, ...]
    power: Array
    """In units of the noise's power."""
    transfer: Array
    """The share of the power that the PSF passes."""


class Spectra(NamedTuple):
    """The radial power spectra of the input and of the result."""

    cycles_per_pixel: Array
    before: Array
    after: Array

    def frequencies(self, pixel_um: float | None) -> tuple[str, Array]:
        """Return the label and the values of the frequency axis, in µm if that is known."""
        unit = "µm" if pixel_um else "pixel"
        return f"cycles per {unit}", self.cycles_per_pixel / (pixel_um or 1)


@dataclass(frozen=True)
class Judgement:
    residual: Array
    """The frame less the result blurred again, in grey levels."""
    residual_to_noise: float
    noise_gain: float
    flux_ratio: float
    spectra: Spectra
    verdict: str
    psnr: tuple[float, float] | None = None
    """Of the input and of the result, against the truth."""
    ssim: tuple[float, float] | None = None
    resolution: tuple[Resolution, Resolution] = (Resolution(None), Resolution(None))
    """Of the input and of the result."""

    def measures(self, pixel_um: float | None, z_step_um: float | None) -> dict[str, str]:
        """Return each measure as text, under its name."""
        measures = describe_change(*self.resolution, pixel_um, z_step_um) | {
            "Residual": f"{self.residual_to_noise:.2f} times the noise",
            "Noise gain": f"{self.noise_gain:.2f}",
            "Flux ratio": f"{self.flux_ratio:.3f}",
        }
        if self.psnr and self.ssim:
            measures["PSNR"] = "{:.1f} → {:.1f} dB".format(*self.psnr)
            measures["SSIM"] = "{:.3f} → {:.3f}".format(*self.ssim)
        return measures


def judge(
    before: Array,
    after: Array,
    psf: Array,
    noise: float,
    spectrum: InputSpectrum,
    strength: float = 1,
    unobserved: Array | None = None,
) -> Judgement:
    """Judge a restored plane or volume by its input, whose `noise` is in grey levels."""
    blur = Convolution(torch.tensor(psf), after.shape)
    residual = before - blur.forward(blur.extended(torch.tensor(after)))[blur.window].numpy()
    if unobserved is not None:
        residual[unobserved] = 0

    # Near the edge the result does not hold all the light that fell into the frame.
    reaches = [min(k // 2, n // 4) for k, n in zip(psf.shape, after.shape, strict=True)]
    inner = residual[tuple(slice(r, n - r) for r, n in zip(reaches, after.shape, strict=True))]
    size = float(np.sqrt(np.mean(inner**2))) / noise
    patterned = float(ndimage.uniform_filter(inner, 5).std()) * 5 ** (inner.ndim / 2) / noise
    gain = _noise_gain(before, after)
    power, transfer, rings = spectrum.power, spectrum.transfer, _rings(spectrum.shape)
    # A strength of 1 follows the measured noise, so advice only ever leads back towards it.
    if _is_too_wide(power, transfer, rings):
        verdict = WRONG_PSF
    elif _lacks_missing_cone(power, transfer, rings):
        verdict = MISSING_CONE
    elif patterned > PATTERNED or size > TOO_SMOOTH:
        verdict = TOO_MUCH if strength > 1 else UNEXPLAINED
    else:
        verdict = TOO_LITTLE if strength < 1 and size < 1 and gain > NOISY else SOUND
    flux = float(after.sum(dtype=np.float64) / (before.sum(dtype=np.float64) or np.nan))
    return Judgement(residual, size, gain, flux, _spectra(before, after), verdict)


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


def psnr_and_ssim(image: Array, truth: Array) -> tuple[float, float]:
    """Score an image against the truth, over the truth's range. The PSNR is in dB."""
    span = float(np.ptp(truth)) or 1.0
    error = float(np.mean(np.square(image - truth), dtype=np.float64))
    ssim = np.nan
    if min(truth.shape) >= 11:
        ssim = structural_similarity(
            image, truth, data_range=span, gaussian_weights=True, use_sample_covariance=False
        )
    return 10 * np.log10(span**2 / error) if error else np.inf, float(ssim)
