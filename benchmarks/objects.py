"""Count and size objects as plankton pipelines do: by a cut at a fixed depth under the ground."""

import numpy as np
from scipy import ndimage

CUT, LEAST_DIAMETER = 10, 8


def diameters(frame: np.ndarray, bridged: bool = True, least: float = LEAST_DIAMETER) -> np.ndarray:
    """The diameter of a disc of equal area, for each object that is large enough.

    If `bridged`, parts up to 2 px apart are one object, as the cells of a diatom chain are.
    """
    cut, square = frame < np.median(frame[::4, ::4]) - CUT, np.ones((3, 3))
    labels, _ = ndimage.label(ndimage.binary_dilation(cut, square) if bridged else cut, square)
    sizes = 2 * np.sqrt(np.bincount(labels[cut]) / np.pi)
    return sizes[sizes >= least]
