"""A polynomial through the ground that ignores objects, and which side of it they lie on."""

import numpy as np
from numpy.polynomial.legendre import legvander

from napari_delad.image import Array

SAMPLES_PER_SIDE = 64


def robust_spread(residual: Array) -> float:
    """The deviation of the ground about its estimate, unmoved by objects on a third of it."""
    return float(2.6 * np.quantile(np.abs(residual), 0.3))


def polynomial_trend(plane: Array, degrees: tuple[int, ...] = (2, 2, 2, 4, 4, 4)) -> Array:
    """Fit ever more flexible surfaces, each to the pixels that the last one explained."""
    picks = [np.unique(np.linspace(0, n - 1, SAMPLES_PER_SIDE).astype(int)) for n in plane.shape]
    samples = plane[np.ix_(*picks)].astype(np.float64).ravel()
    level = np.median(samples)
    residual = samples - level
    for degree in degrees:
        down, across = (legvander(np.linspace(-1, 1, n), degree) for n in plane.shape)
        used = np.add.outer(range(degree + 1), range(degree + 1)) <= degree
        basis = np.kron(down[picks[0]], across[picks[1]])[:, used.ravel()]
        ground = np.abs(residual) <= 3 * robust_spread(residual)
        design = basis[ground]
        # The ridge keeps the surface level under large objects, where nothing holds it.
        normal = design.T @ design + 1e-4 * len(design) * np.eye(basis.shape[1])
        weights = np.zeros(used.shape)
        weights[used] = np.linalg.solve(normal, design.T @ (samples[ground] - level))
        residual = samples - level - basis @ weights[used]
    return np.asarray(level + down @ weights @ across.T)


def objects_are_dark(image: Array) -> bool:
    """Objects are the long tail of what is left when the trend is taken away."""
    stride = max(1, max(image.shape[-2:]) // 256)
    plane = image[..., ::stride, ::stride].mean(tuple(range(image.ndim - 2)))
    return bool(np.mean((plane - polynomial_trend(plane, (2, 2))) ** 3) < 0)
