"""Measure noise and detail from an image's spectrum, so that no weight has to be typed.

With ``k2`` the symbol of the discrete Laplacian, the periodogram is fitted by

    P = A k2^-slope exp(-c k2) (|H|^2 + eps) + sigma^2

The first factors are the spectrum of the sharp scene, and ``sigma`` is the white noise. ``eps``
takes up power at frequencies that the PSF should have removed, which comes from an imperfect PSF
or from correlated noise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product, zip_longest

import numpy as np
from scipy import fft, ndimage

from napari_delad.image import Array

PATCH_SIDE = {2: 256, 3: 64}
MOST_PATCHES_PER_AXIS = {2: 10, 3: 4}
LEAST_NOISE = 2e-4  # of the image's range; float32 cannot invert a blur much further
BIN_ERROR = 0.05  # a power law describes no bin better than this, however many samples it has
USUAL_SLOPE = 1.5
STEEPEST_SLOPE, MOST_SOFTNESS = 3.0, 2.5
# For the parameters of the fit: how firmly a prior holds each, and its lower bound.
FIRMNESS = np.array([0, 10, 10, 0, 0])
LOWEST = np.array([-np.inf, 0.5, 0, -np.inf, -np.inf])
NYQUIST_K2 = 4.0
MISFIT_WEIGHT = 1.37  # correlated errors do more harm than white noise of the same size
GROUND_SCALES = 3
BAND_K2 = (6.8, 2.47, 0.68, 0.17)  # in the middle of each of `noise_bands`
SCATTERED = 0.005  # so few missing pixels change no spectrum
FADE = 9  # pixels


@dataclass(frozen=True)
class Statistics:
    """What the engines set their weights from, for an image scaled to 0..1."""

    noise: float
    misfit: float  # deviation of what the PSF cannot explain, beyond white noise
    detail: float  # typical difference between neighbours in the sharp scene
    slope: float
    cutoff: float  # the k2 at which the blurred scene sinks into the noise
    softness: float  # how much faster than by `slope` the scene's spectrum falls there
    bands: tuple[float, ...] = ()  # the `noise_bands` of dark objects on an empty ground


class Periodogram:
    """The mean power spectrum of Hann-windowed patches; it does not depend on the PSF."""

    def __init__(self, frames: Sequence[Array], missing: Sequence[Array | None] = ()) -> None:
        """The windows fade out towards the `missing` pixels of each frame."""
        shape, ndim = frames[0].shape, frames[0].ndim
        masked = list(zip_longest(frames, missing))
        self._sample = masked[len(frames) // 2]
        self.shape = tuple(min(n, PATCH_SIDE[ndim]) for n in shape)
        self.tapers = [np.hanning(n + 2)[1:-1] for n in self.shape]
        window = reduce(np.multiply.outer, self.tapers).astype(np.float32)
        starts = [
            np.linspace(0, n - side, min(round(2 * n / side) - 1, MOST_PATCHES_PER_AXIS[ndim]))
            for n, side in zip(shape, self.shape, strict=True)
        ]
        corners = list(product(*(start.astype(int) for start in starts)))
        power = np.zeros((*self.shape[:-1], self.shape[-1] // 2 + 1))
        energy, whole = 1e-20, float(np.square(window).sum())
        for (frame, mask), corner in product(masked, corners):
            box = tuple(slice(c, c + n) for c, n in zip(corner, self.shape, strict=True))
            patch, own = frame[box], window
            if mask is not None and mask[box].mean() > SCATTERED:
                own = window * _fade(mask[box])
            power += np.abs(fft.rfftn((patch - patch.mean()) * own)) ** 2
            energy += whole if own is window else float(np.square(own).sum())
        self.power = power / energy
        frequencies = [*map(fft.fftfreq, self.shape[:-1]), fft.rfftfreq(self.shape[-1])]
        self.k2 = reduce(np.add.outer, [(2 * np.sin(np.pi * f)) ** 2 for f in frequencies])

    @cached_property
    def ground_noise(self) -> list[float]:
        return _ground_noise(*self._sample)

    def transfer(self, psf: Array) -> Array:
        """Return ``|H|^2`` as the window smears it, which fills in the zeros of ``H``."""
        # Lags past the window have no weight, so they may wrap onto each other.
        reaches = [min(n, side) for n, side in zip(psf.shape, self.shape, strict=True)]
        size = [fft.next_fast_len(n + r - 1, True) for n, r in zip(psf.shape, reaches, strict=True)]
        spectrum = fft.rfftn(psf.astype(np.float64), size, workers=-1)
        lagged = fft.irfftn(spectrum.real**2 + spectrum.imag**2, size, workers=-1)
        for axis, (taper, reach) in enumerate(zip(self.tapers, reaches, strict=True)):
            overlap = np.correlate(taper, taper, "full")[len(taper) - 1 :]
            rows = np.moveaxis(lagged, axis, -1)
            folded = np.zeros((*rows.shape[:-1], len(taper)))
            for lags in (np.arange(reach), np.arange(1 - reach, 0)):
                folded[..., lags] += rows[..., lags] * (overlap[abs(lags)] / overlap[0])
            lagged = np.moveaxis(folded, -1, axis)
        return np.asarray(np.maximum(fft.rfftn(lagged).real, 1e-12))

    def statistics(self, psf: Array | None, sparse: bool = False) -> Statistics:
        """Fit the model for a blur by `psf`, or for an unknown blur.

        Compression and demosaicing move noise to scales of a few pixels, where the fit takes it for
        detail. The calm parts of the image are believed instead if the scene is `sparse`, so that
        they are empty, or if the spectrum never levels off into a floor.
        """
        transfer = np.ones_like(self.k2) if psf is None else self.transfer(psf)
        # The lowest frequencies say little about noise; use them only as far as the blur demands.
        lowest = min(0.05, self.k2[transfer < 0.5].min(initial=1) / 2)
        band = self.k2 > max(lowest, (4 * np.pi / max(self.shape)) ** 2)
        if np.count_nonzero(band) < 8:
            return Statistics(0.01, 0.0, 0.2, USUAL_SLOPE, 1.0, 0.0)
        k2, transfer = self.k2[band], transfer[band]
        labels = (3 * np.log(k2 / k2.min())).astype(int) * 32 + (-np.log(transfer)).astype(int)
        counts = np.bincount(labels)
        power, transfer, k2 = (
            np.bincount(labels, values)[counts > 0] / counts[counts > 0]
            for values in (self.power[band] + LEAST_NOISE**2, transfer, k2)
        )
        counts = counts[counts > 0]
        fitted = _fit(power, transfer, k2, counts, may_misfit=psf is not None)
        no_floor = max(1 - 4 * fitted.noise**2 / np.sort(power)[len(power) // 20], 0)
        if not sparse and no_floor == 0:
            return fitted
        least = max(self.ground_noise)
        if not sparse:
            removed = 1 - np.average(transfer, weights=counts) if psf is not None else 0
            least = no_floor * removed * min(least, 3 * self.ground_noise[0])
        if least <= fitted.noise:
            return fitted
        least += (MISFIT_WEIGHT - 1) * 0.7 * (least - fitted.noise)
        return _fit(np.maximum(power, least**2), transfer, k2, counts, may_misfit=False)


def _fade(missing: Array) -> Array:
    """0 on a missing region, rising smoothly to 1 beside it."""
    observed = ndimage.uniform_filter(ndimage.uniform_filter(1 - missing.astype("f4"), FADE), FADE)
    rise = np.clip(2 * observed / max(observed.max(), 1e-6) - 1, 0, 1)
    return np.asarray(rise * rise * (3 - 2 * rise))


def _ground_noise(frame: Array, missing: Array | None) -> list[float]:
    """The white noise that would make the frame's calmer parts as rough, at 2, 4 and 8 pixels."""
    deviations = []
    for diagonal in _haar_diagonals(frame, missing, GROUND_SCALES):
        runs = diagonal[: diagonal.size // 32 * 32].reshape(-1, 32).mean(1)
        deviations.append(float(np.sqrt(np.quantile(runs, 0.35))) if len(runs) > 7 else 0.0)
    return deviations


def noise_bands(plane: Array, missing: Array | None = None) -> tuple[float, ...]:
    """The white noise that would make empty parts of a plane as rough, at 2, 4, 8 and 16 pixels."""
    deviations = []
    for diagonal in _haar_diagonals(plane, missing, len(BAND_K2)):
        squares = np.sort(diagonal[:: 1 + len(diagonal) // 2**16])
        # The smaller 70% of a Gaussian's squares have a mean of 0.31 of its variance.
        calm = squares[: int(0.7 * len(squares))]
        deviations.append(float(np.sqrt(calm.mean() / 0.31)) if len(calm) > 7 else 0.0)
    # Correlated noise rises less from each scale to the next. What rises more is the objects'.
    rise = np.inf
    for scale in range(1, len(deviations)):
        if deviations[scale - 1]:
            rise = min(deviations[scale] / deviations[scale - 1], max(rise, 1) * 1.1)
            deviations[scale] = deviations[scale - 1] * rise
    return tuple(deviations)


def _haar_diagonals(frame: Array, missing: Array | None, scales: int) -> Iterator[Array]:
    """Yield the squared diagonal details at each scale, of some rows of a large frame."""

    def some_rows(array: Array) -> Array:
        rows = array.reshape(-1, array.shape[-1])
        if len(rows) <= 1024:
            return rows
        bands = rows[: len(rows) // 64 * 64].reshape(-1, 64, rows.shape[1])
        return bands[:: len(bands) // 8].reshape(-1, rows.shape[1])

    plane = some_rows(frame)
    if missing is not None:
        plane = np.where(some_rows(missing), np.nan, plane)
    for _ in range(scales):
        even = plane[: len(plane) // 2 * 2, : plane.shape[1] // 2 * 2]
        a, b, c, d = even[::2, ::2], even[::2, 1::2], even[1::2, ::2], even[1::2, 1::2]
        diagonal = np.square((a - b - c + d) / 2).ravel()
        yield diagonal[np.isfinite(diagonal)]
        plane = (a + b + c + d) / 2


def _fit(power: Array, transfer: Array, k2: Array, counts: Array, may_misfit: bool) -> Statistics:
    trust = 1 / (4 / counts + BIN_ERROR**2)
    log_k2 = np.log(k2)

    def scene_at(theta: Array, k2: Array) -> Array:
        return np.asarray(np.exp(theta[0] - theta[1] * np.log(k2) - theta[2] * k2))

    def solve(start: Array, free: list[int]) -> tuple[Array, float]:
        """Maximise Whittle's likelihood over (log A, slope, c, log sigma^2, log eps)."""
        theta = start.copy()
        for _ in range(40):
            scene, white = scene_at(theta, k2), np.exp(theta[3])
            leaked = scene * np.exp(theta[4])
            signal = scene * transfer + leaked
            model = signal + white
            rows = np.array(
                [signal, -log_k2 * signal, -k2 * signal, np.full_like(k2, white), leaked]
            )
            rows /= model
            information = (rows * trust) @ rows.T + np.diag(1 + FIRMNESS)
            score = rows @ (trust * (power / model - 1))
            score[1:3] -= FIRMNESS[1:3] * (theta[1:3] - (USUAL_SLOPE, 0))
            # A parameter that presses on its bound stays there, so that the others can settle.
            moving = [i for i in free if LOWEST[i] < theta[i] or score[i] > 0]
            step = np.linalg.solve(information[np.ix_(moving, moving)], score[moving])
            largest = np.abs(step).max()
            theta[moving] += step / max(1, largest)
            theta = np.maximum(theta, LOWEST)
            if largest < 5e-3:
                break
        return theta, float(np.average(np.log(model) + power / model, weights=counts))

    floor = np.average(np.log(power), weights=counts * k2**2)
    amplitude = np.average(np.log(power * k2**USUAL_SLOPE / transfer), weights=transfer * trust)
    plain, deviance = solve(np.array([amplitude, USUAL_SLOPE, 0, floor, -np.inf]), [0, 1, 3])
    theta, _ = solve(plain, [0, 1, 2, 3])
    noise, misfit = max(np.exp(theta[3] / 2), LEAST_NOISE), 0.0
    if may_misfit:
        leaky, leaky_deviance = solve(np.array([*plain[:4], plain[3] - plain[0] - 2]), [0, 1, 3, 4])
        gain = max(deviance - leaky_deviance, 0)
        belief = gain**2 / (gain**2 + 0.015**2)
        misfit = np.sqrt(belief * np.exp(leaky[4]) * scene_at(leaky, np.array(NYQUIST_K2)))

    signal = scene_at(theta, k2) * transfer
    passed = signal / (signal + noise**2 + misfit**2)
    cutoff = np.exp(np.average(log_k2, weights=counts / k2 * passed**2 * (1 - passed) + 1e-30))
    detail = max(np.sqrt(scene_at(theta, cutoff) * cutoff), 0.05 * noise)
    slope = min(plain[1], STEEPEST_SLOPE)
    softness = np.clip(theta[1] + theta[2] * cutoff - slope, 0, MOST_SOFTNESS)
    numbers = np.array([noise, MISFIT_WEIGHT * misfit, detail, slope, cutoff, softness]).tolist()
    return Statistics(*numbers)
