"""Count and size objects as plankton pipelines do: by a cut at a fixed depth under the ground."""

import numpy as np
from scipy import ndimage

CUT, LEAST_DIAMETER = 10, 8


def diameters(frame: np.ndarray) -> np.ndarray:
    """The diameter of a disc of equal area, for each object that is large enough."""
    labels, _ = ndimage.label(frame < np.median(frame[::4, ::4]) - CUT, np.ones((3, 3)))
    sizes = 2 * np.sqrt(np.bincount(labels.ravel())[1:] / np.pi)
    return sizes[sizes >= LEAST_DIAMETER]
