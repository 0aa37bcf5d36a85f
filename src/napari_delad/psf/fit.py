"""Score how well a PSF of some width suits an image. Lower is better."""

from collections.abc import Callable, Generator

import numpy as np

from napari_delad.image import Array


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
