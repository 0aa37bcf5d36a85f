"""Fit the pupil model to the mean of an image's beads, which gives a PSF free of noise.

    mean bead = gain (h(terms, NA) * sphere * Gaussian)(r - shift) + a level for each plane

The Zernike terms, the effective NA and a light sheet's thickness shape h. The Gaussian stands for
what a pupil cannot explain, such as vibration and a camera's crosstalk. The PSF is h * Gaussian.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np
from scipy import fft, ndimage, optimize, special

from napari_delad.errors import InputError, warning
from napari_delad.image import Array
from napari_delad.psf.beads import Beads, MeanBead, average
from napari_delad.psf.build import DEEPEST_VOLUME_PSF, build_psf
from napari_delad.psf.measure import describe_aberrations
from napari_delad.psf.optics import optical_psf
from napari_delad.psf.pupil import Pupil
from napari_delad.settings.psf import ZERNIKE_TERMS, PsfSettings

WINDOW_FWHMS = 4
MOST_REACH = (20, 24, 24)  # voxels on each side of the bead's centre, which bounds the time
MARGIN = 3  # voxels, which keep the FFT's wrapping out of the window
FAINT = 0.03  # the share of the peak below which voxels weigh alike, and the misfit is not taken
POOR_MISFIT = 0.2
NA_RANGE = (0.5, 1.15)  # over 1, since the wavelength may be a guess
FIRST_SPHERICAL = (0, -0.4, 0.4, -0.8, 0.8)
MOST_STEPS = 25
# The FWHM of a bead in Airy radii, and in depths of field, outside which the optics must be wrong.
PLAUSIBLE_WIDTHS, MOST_DEPTHS = (0.2, 4), 10

# The places of the parameters. NA and sheet are logarithms of ratios to the stated values. Shifts
# are in FWHMs and variances in their squares, along z, y and x.
TERMS, NA, SHEET, SHIFT, VARIANCE = slice(0, 5), 5, 6, slice(7, 10), slice(10, 13)


@dataclass(frozen=True)
class FittedPsf:
    """The pupil model, as fitted to beads."""

    psf: Array
    """float32, without the bead's own size, with its focus at n // 2 and a sum of 1."""
    optics: PsfSettings
    """The settings, with the fitted Zernike terms and the effective NA."""
    blur_um: tuple[float, ...]
    """The standard deviation of the extra Gaussian blur along each axis."""
    misfit: float
    """The rms by which the model misses the mean bead beyond its noise, over the bead's rms."""
    beads_used: int
    beads_found: int
    notes: tuple[str, ...] = ()
    """What was read, assumed and left out."""

    @property
    def aberrations(self) -> dict[str, float]:
        """The Zernike terms in radians rms. One plane does not show them, and gives none."""
        terms = dict(zip(ZERNIKE_TERMS, self.optics.zernike, strict=True))
        return terms if self.psf.ndim == 3 else {}

    @property
    def explains_beads(self) -> bool:
        """Whether the model is close enough to the beads to stand for them."""
        return self.misfit <= POOR_MISFIT

    def describe(self) -> str:
        """Say how well the model explains the beads and, if it does, what it found."""
        if not self.explains_beads:
            return warning(
                f"The model does not explain the beads: it misses them by {self.misfit:.0%} beyond "
                "their noise. Check the optics, the kind of microscope and the beads' size. If "
                "they are right, use the distilled PSF."
            )
        blur = ", ".join(
            f"{axis} {1000 * sigma:.0f}"
            for axis, sigma in zip("zyx"[-self.psf.ndim :], self.blur_um, strict=True)
        )
        text = (
            f"The model explains the beads ({self.beads_used} of {self.beads_found} used): it "
            f"misses them by {self.misfit:.0%} beyond their noise, with an effective NA of "
            f"{self.optics.na:.2f} and an extra blur of {blur} nm (sigma)."
        )
        if self.optics.psf_model == "light-sheet" and self.aberrations:
            text += f" The sheet is {self.optics.sheet_um:.2g} µm thick."
        if not any(self.aberrations.values()):
            return text
        return f"{text} Fitted: {describe_aberrations(self.optics.zernike)}"


def fit_pupil(beads: Beads, optics: PsfSettings, bead_um: float) -> FittedPsf:
    """Fit the model to beads of this diameter. `optics` must give the NA and the voxel size."""
    volume = len(beads.volume) > 1
    spacing = np.array([optics.z_step_um if volume else 1, optics.pixel_um, optics.pixel_um])
    _check_plausible(beads.fwhm_px * spacing * (volume, 1, 1), optics, bead_um)
    model = _BeadModel(beads, optics, spacing, bead_um)
    found = model.fitted()
    optics, blur = model.optics_at(found), np.sqrt(found[VARIANCE]) * model.fwhm_um
    optics = optics.with_zernike(np.round(optics.zernike, 3) + 0)
    psf = build_psf(optics, DEEPEST_VOLUME_PSF if volume else None)
    axes = slice(-psf.ndim, None)
    psf = np.maximum(blurred(psf, spacing[axes], sigmas_um=blur[axes]), 0)
    return FittedPsf(
        (psf / psf.sum(dtype=float)).astype(np.float32),
        optics,
        tuple(blur[axes].tolist()),
        model.misfit(found),
        len(beads.usable),
        len(beads.spots),
    )


def _check_plausible(fwhm_um: Array, optics: PsfSettings, bead_um: float) -> None:
    """Refuse optics that are far from the beads, since fitting them would take many minutes."""
    pupil = Pupil(optics, optics.wavelength_nm)
    least, most = np.multiply(PLAUSIBLE_WIDTHS, pupil.airy_radius)
    if not max(least, bead_um / 2) < fwhm_um[1] < most + bead_um:
        raise InputError(
            f"The beads look about {fwhm_um[1]:.2g} µm wide, where these optics give about "
            f"{np.hypot(0.84 * pupil.airy_radius, 0.7 * bead_um):.2g}. Check the pixel size, the "
            "NA and the beads' size."
        )
    if fwhm_um[0] > MOST_DEPTHS * pupil.depth_of_field + bead_um:
        raise InputError(
            f"The beads look about {fwhm_um[0]:.2g} µm deep, where the depth of field is "
            f"{pupil.depth_of_field:.2g}. Check the z step and the NA."
        )


def blurred(
    psf: Array,
    spacing: Array,
    bead_um: float = 0,
    sigmas_um: Array | float = 0,
) -> Array:
    """Convolve a PSF with a solid sphere and a Gaussian."""
    shape = [fft.next_fast_len(n + 2 * MARGIN, real=True) if n > 1 else 1 for n in psf.shape]
    k = _wavenumbers(shape, spacing)
    transfer = _sphere(k, bead_um) * _gaussian(k, np.broadcast_to(sigmas_um, psf.ndim) ** 2)
    whole = fft.irfftn(fft.rfftn(psf, shape) * transfer, shape)
    return np.asarray(whole[tuple(map(slice, psf.shape))])


def _wavenumbers(shape: list[int], spacing: Array) -> list[Array]:
    """Return the radians per µm along each axis of a real FFT, shaped to broadcast."""
    cycles = [*map(fft.fftfreq, shape[:-1], spacing[:-1]), fft.rfftfreq(shape[-1], spacing[-1])]
    return [(2 * np.pi * each).astype(np.float32) for each in np.ix_(*cycles)]


def _sphere(k: list[Array], diameter: float) -> Array:
    v = np.sqrt(sum(each**2 for each in k)).astype(float) * diameter / 2 + 1e-6
    return np.asarray(3 * special.spherical_jn(1, v) / v, np.float32)


def _gaussian(k: list[Array], variances: Array) -> Array:
    return np.asarray(np.exp(sum(-float(v) / 2 * q**2 for q, v in zip(k, variances, strict=True))))


class _BeadModel:
    """The mean bead, and the model of it as a function of the parameters."""

    def __init__(self, beads: Beads, optics: PsfSettings, spacing: Array, bead_um: float) -> None:
        assert optics.na is not None
        self.optics, self.na, self.fwhm_um = optics, optics.na, beads.fwhm_px * spacing
        # Voxels much finer than the bead's image cost time and tell nothing more.
        steps = np.maximum(beads.fwhm_px // 3.5, 1).astype(int)
        mean = _binned(average(beads, WINDOW_FWHMS, with_variance=True), steps)
        self.data, self.variance, self.spacing = mean.values, mean.variance, spacing * steps
        self.volume = len(beads.volume) > 1
        smooth = ndimage.gaussian_filter(self.data, 0.7)
        level = np.maximum(smooth / smooth.max(), 0)
        # Photon noise grows with the light, and so does the model's own error.
        floor = FAINT + 3 * np.sqrt(np.median(self.variance[mean.weights > 0])) / smooth.max()
        self.weights = mean.weights / mean.weights.max() / (level + floor)
        self.lit = level > floor

        margins = [MARGIN + ceil(min(bead_um / 2 / step, 8)) for step in self.spacing]
        self.shape = [
            fft.next_fast_len(n + 2 * margin, real=True) if n > 1 else 1
            for n, margin in zip(self.data.shape, margins, strict=True)
        ]
        self.window = tuple(
            slice(n // 2 - m // 2, n // 2 + m // 2 + 1)
            for n, m in zip(self.shape, self.data.shape, strict=True)
        )
        self.k = _wavenumbers(self.shape, self.spacing)
        # The simulation takes the mean over a pixel's area, and not over a plane's thickness.
        heights = (np.arange(steps[0]) - (steps[0] - 1) / 2) * spacing[0]
        slab = np.mean([np.cos(self.k[0] * float(z)) for z in heights], axis=0)
        self.transfer = _sphere(self.k, bead_um) * slab
        self._spectrum = lru_cache(10)(self._simulated_spectrum)

    def optics_at(self, x: Array) -> PsfSettings:
        sizes = {"na": self.na * np.exp(x[NA]), "sheet_um": self.optics.sheet_um * np.exp(x[SHEET])}
        changed = {name: float(size) for name, size in sizes.items()}
        return self.optics.with_zernike(x[TERMS]).model_copy(update=changed)

    def fitted(self) -> Array:
        """Return the parameters of least weighted squares."""
        low, high = np.zeros((2, VARIANCE.stop))
        low[TERMS], high[TERMS] = -3, 3
        # Without the cones, a higher NA with more blur looks the same.
        highest = min(NA_RANGE[1] if self.volume else 1, 0.999 * self.optics.n_immersion / self.na)
        low[NA], high[NA] = np.log([NA_RANGE[0], highest])
        low[SHEET], high[SHEET] = -2.5, 2.5
        low[SHIFT], high[SHIFT], high[VARIANCE] = -3, 3, 0.2
        free = np.ones(len(low), bool)
        free[SHEET] = self.volume and self.optics.psf_model == "light-sheet"
        free[TERMS] = free[SHIFT.start] = free[VARIANCE.start] = self.volume
        starts = map(self._start, FIRST_SPHERICAL if self.volume else [0])
        start = min(
            (np.clip(x, low, high) for x in starts), key=lambda x: np.square(self._errors(x)).sum()
        )

        def whole(values: Array) -> Array:
            x = start.copy()
            x[free] = values
            return x

        def jacobian(values: Array) -> Array:
            # The steps are large, since the simulation is in single precision.
            steps = np.where(values + 0.004 < high[free], 0.004, -0.004)
            here = self._errors(whole(values))
            moved = [self._errors(whole(values + step)) - here for step in np.diag(steps)]
            return np.asarray(np.transpose(moved) / steps)

        found = optimize.least_squares(
            lambda values: self._errors(whole(values)),
            start[free],
            jacobian,
            (low[free], high[free]),
            method="dogbox",
            x_scale="jac",
            ftol=2e-5,  # small, since noise makes up most of the sum for dim beads
            max_nfev=MOST_STEPS,
        )
        return whole(found.x)

    def misfit(self, x: Array) -> float:
        model = self._bead(x)
        seen = (self.weights > 0) & (self.lit | (model > FAINT * model.max()))
        variance = self.variance[seen]
        # The noise's own sum of squares is uncertain, and chance must not count as a misfit.
        excess = np.square(self._residual(model)[seen]).sum() - variance.sum()
        excess -= 4 * np.linalg.norm(variance)
        signal = np.square(self.data[seen]).sum() - variance.sum()
        return float(np.sqrt(np.clip(excess / signal, 0, 1))) if signal > 0 else 1.0

    def _start(self, spherical: float) -> Array:
        """Return first parameters, which put the brightest plane in the middle."""
        x = np.zeros(VARIANCE.stop)
        x[0], x[NA], x[VARIANCE] = spherical, -0.02, 0.002
        x[VARIANCE.start] *= self.volume
        if spherical:
            profile = self._bead(x).max((1, 2))
            x[SHIFT.start] = (len(profile) // 2 - profile.argmax()) * self.spacing[0]
            x[SHIFT.start] /= self.fwhm_um[0]
        return x

    def _simulated_spectrum(self, parameters: tuple[float, ...]) -> Array:
        x, (planes, rows, columns) = np.array(parameters), self.shape
        z = (np.arange(planes) - planes // 2) * self.spacing[0] - x[-1] * self.fwhm_um[0]
        psf = optical_psf(self.optics_at(x), z, (rows, columns), self.spacing[1:], self.volume)
        return np.asarray(fft.rfftn(psf) * self.transfer)

    def _bead(self, x: Array) -> Array:
        # The shift along z is simulated, since a widefield PSF does not end within the window.
        spectrum = self._spectrum(tuple(x[: SHIFT.start + 1]))
        _, down, across = (x[SHIFT] * self.fwhm_um).tolist()
        moved = np.exp(-1j * (self.k[1] * down + self.k[2] * across))
        blur = _gaussian(self.k, x[VARIANCE] * self.fwhm_um**2)
        return np.asarray(fft.irfftn(spectrum * moved * blur, self.shape)[self.window], float)

    def _residual(self, model: Array) -> Array:
        """Return the data less the model, at the best gain and level of each plane."""
        total = self.weights.sum((1, 2), keepdims=True) + 1e-30
        data, model = (
            each - (each * self.weights).sum((1, 2), keepdims=True) / total
            for each in (self.data, model)
        )
        weighted = self.weights * model
        return np.asarray(data - model * np.vdot(weighted, data) / np.vdot(weighted, model))

    def _errors(self, x: Array) -> Array:
        return np.asarray((self._residual(self._bead(x)) * np.sqrt(self.weights))[self.weights > 0])


def _binned(mean: MeanBead, steps: Array) -> MeanBead:
    """Return the middle of a mean bead, averaged over blocks of `steps` voxels."""
    counts = np.minimum((mean.values.shape // steps - 1) | 1, 2 * np.array(MOST_REACH) + 1)
    if counts.min() < 1 or counts[1] < 5:
        raise InputError("The beads lie too close to each other or to the edge to fit a model.")
    first = (mean.values.shape - counts * steps) // 2
    box = tuple(map(slice, first, first + counts * steps))
    values, weights, variance = (
        each[box].reshape(np.column_stack([counts, steps]).ravel()) for each in mean
    )
    within = (1, 3, 5)
    return MeanBead(values.mean(within), weights.min(within), variance.mean(within) / steps.prod())
