"""Score how well a PSF of some width suits an image. Lower is better."""

from collections.abc import Callable, Generator

import numpy as np
from scipy import fft

from napari_delad.image import Array

TILE = 48
SMOOTHING_PX = 1.5


def best_width(
    score: Callable[[float], float], least: float, most: float, ratio: float
) -> Generator[float, None, float]:
    """Search widths that grow by `ratio`, then finely around the best. Yields its progress."""
    best, low, high = least, least, max(most, least * ratio)
    for begun, share, step in ((0.0, 0.7, ratio), (0.7, 0.3, ratio**0.25)):
        widths = np.geomspace(low, high, round(np.log(high / low) / np.log(step)) + 1)
        scores = []
        for width in widths:
            scores.append(score(float(width)))
            yield begun + share * len(scores) / len(widths)
        at = int(np.argmin(scores))
        best, low, high = widths[at], widths[max(at - 1, 0)], widths[min(at + 1, len(widths) - 1)]
    return float(best)


class HaloScore:
    """For a sharp core in a halo, which the spectrum cannot tell from the objects' own size.

    The right inverse filter leaves the surroundings of objects flat, where a wrong one leaves haze
    or a rim. Filters are scaled to pass equal noise, and each tile counts by its logarithm, so
    that one large object at an unusual depth does not outvote many small ones.
    """

    def __init__(self, plane: Array, psf_of: Callable[[float], Array], black: float) -> None:
        """`plane` has bright objects; `black` is the level of an opaque one, or infinity."""
        self._black, self._ground = black, float(np.median(plane))
        self._psf_of, self._spectrum = psf_of, fft.dctn(plane.astype(np.float32), norm="ortho")
        self._frequencies = [np.pi * np.arange(n, dtype=np.float32) / n for n in plane.shape]
        self._k2 = np.add.outer(*(f**2 for f in self._frequencies))
        self._smoothing = np.exp(-0.5 * SMOOTHING_PX**2 * self._k2)
        self._lightly_smoothed = self._spectrum * self._smoothing**0.25
        self._tile = min(TILE, *plane.shape)
        self._calm: list[float] = []

    def __call__(self, radius: float) -> float:
        psf = self._psf_of(radius)
        offsets = np.arange(len(psf), dtype=np.float32) - len(psf) // 2
        down, across = (np.cos(np.outer(f, offsets)) for f in self._frequencies)
        transfer = np.maximum(down @ psf @ across.T, 0.2 / radius)
        if self._blacker_than_black(transfer):
            return np.inf
        inverse = self._smoothing / transfer
        restored = fft.idctn(self._spectrum * inverse, norm="ortho", workers=-1)
        slopes = self._tiles(np.add(*np.square(np.gradient(restored))))
        heights = self._tiles(restored)
        heights = np.square(heights - np.median(heights[:, ::5], axis=1, keepdims=True))
        slopes /= np.mean(inverse**2 * self._k2)
        heights /= np.mean(inverse**2)
        if not self._calm:
            self._calm = [
                factor * float(np.median(squares) + 1e-4 * squares.mean() + 1e-20)
                for factor, squares in ((1, slopes), (2, heights))
            ]
        busy = np.log((1 + slopes / self._calm[0]) * (1 + heights / self._calm[1]))
        return float(np.log(busy.mean(1) + 0.01).mean())

    def _blacker_than_black(self, transfer: Array) -> bool:
        """Whether most objects would absorb more light than there is."""
        if not self._ground < self._black < np.inf:
            return False
        restored = fft.idctn(self._lightly_smoothed / transfer, norm="ortho", workers=-1)
        peaks = np.partition(self._tiles(restored), -5)[:, -5]
        absorbed = (peaks - self._ground) / (self._black - self._ground)
        objects = absorbed[absorbed > 0.3]
        return len(objects) > 2 and bool(np.median(objects) > 1.05)

    def _tiles(self, plane: Array) -> Array:
        side = self._tile
        whole = plane[: len(plane) // side * side, : plane.shape[1] // side * side]
        return whole.reshape(len(whole) // side, side, -1, side).swapaxes(1, 2).reshape(-1, side**2)


class SpectrumScore:
    """For a blur that cuts off fine detail: the misfit of the radial power spectrum to

    ``A (k^2 + knee^2)^-slope |H|^2 + noise^2``, at the best of the usual knees and slopes.
    """

    def __init__(self, power: Array, k2: Array, transfer_of: Callable[[float], Array]) -> None:
        self._transfer_of = transfer_of
        k = np.sqrt(k2).ravel()
        self._rings = np.minimum(k / np.partition(k, 1)[1], 160).astype(int)
        self._counts = np.bincount(self._rings)
        self._used = np.flatnonzero(self._counts)[2:]
        self._power, self._k2 = self._radial(power) + 1e-12, self._radial(k2)
        # Each octave counts alike, and the few samples of the lowest rings for less.
        self._weights = 1 / (self._used + 6)

    def _radial(self, values: Array) -> Array:
        sums = np.bincount(self._rings, values.ravel())
        return np.asarray(sums[self._used] / self._counts[self._used])

    def __call__(self, width: float) -> float:
        slopes = np.linspace(0.7, 1.3, 5)[:, None, None]
        knees = np.array([0, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3])[:, None]
        signal = self._radial(self._transfer_of(width)) * (self._k2 + knees**2) ** -slopes
        signal = signal.reshape(-1, len(self._k2))
        parts = np.stack([signal, np.ones_like(signal)])
        amounts = np.stack([self._power[0] / signal[:, 0], np.full(len(signal), self._power.min())])
        for _ in range(40):  # multiplicative updates of the two amplitudes in Whittle's likelihood
            model = np.einsum("pm,pmr->mr", amounts, parts)
            amounts *= (parts * self._power / model**2 @ self._weights) / (
                parts / model @ self._weights
            )
        return float(np.min((np.log(model) + self._power / model) @ self._weights))
