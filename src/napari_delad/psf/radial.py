"""Turn radial intensity profiles into pixels."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from napari_delad.image import Array

MOST_SUBPIXELS = 2**22


def pixel_average(
    profiles: Callable[[Array], Array],
    shape: tuple[int, int],
    subdivisions: int,
    aspect: float,
) -> Array:
    """Average radial profiles over each pixel, as a camera does.

    `profiles` maps radii, in pixel widths, to an array of (radius, plane). `aspect` is a pixel's
    height over its width. The result is (plane, row, column).
    """
    rows, columns = (n // 2 + 1 for n in shape)
    subdivisions = max(1, min(subdivisions, int(np.sqrt(MOST_SUBPIXELS / (rows * columns)))))
    inside = (np.arange(subdivisions) + 0.5) / subdivisions - 0.5
    y = aspect * np.add.outer(np.arange(rows), inside)
    x = np.add.outer(np.arange(columns), inside)
    step = 0.25 / subdivisions
    position = (np.sqrt(y[:, None, :, None] ** 2 + x[None, :, None, :] ** 2) / step).ravel()
    below = position.astype(np.int32)
    fraction = position - below
    table = profiles(np.arange(below.max() + 2) * step)
    interpolation = sparse.csr_array(
        (
            np.column_stack([1 - fraction, fraction]).ravel(),
            np.column_stack([below, below + 1]).ravel(),
            np.arange(rows * columns + 1) * 2 * subdivisions**2,
        ),
        shape=(rows * columns, len(table)),
    )
    quadrant = (interpolation @ table).T.reshape(-1, rows, columns).astype(np.float32)
    row, column = (np.abs(np.arange(n) - n // 2) for n in shape)
    return np.asarray(quadrant[:, row][:, :, column])
