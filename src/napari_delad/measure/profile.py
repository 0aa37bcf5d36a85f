"""Grey levels along a line."""

import numpy as np

from napari_delad.image import Array, luma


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
