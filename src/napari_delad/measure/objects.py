"""Find and size dark objects on a light background, such as plankton in a restored frame."""

from dataclasses import dataclass
from math import isfinite
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import ndimage
from skimage.measure import label, regionprops_table

from napari_delad.background.correct import DIMMEST_LIGHT, thinned
from napari_delad.background.water import upper_surface
from napari_delad.errors import InputError
from napari_delad.image import MOST_FRAME_PIXELS, Array, as_array, check_size, luma
from napari_delad.model.validity import FIELD_BIN, unlit_corners
from napari_delad.settings.batch import ObjectSettings

USUAL_CUT, USUAL_BACKGROUND = 10, 215  # grey levels of an 8-bit plankton camera
WHITES = (1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
LENGTHS = ("diameter", "major_axis", "minor_axis")
BOX = ("top", "left", "bottom", "right")
BINS_PER_OCTAVE = 3
EVEN_WITHIN = 0.03  # of the light; a restored frame's background varies less
SMALLEST_UNEVEN_SIDE = 64


@dataclass(frozen=True, eq=False)
class Objects:
    """The objects of one frame.

    Attributes
    ----------
    labels : ndarray
        int32, with the frame's rows and columns. Objects count from 1, and the rest is 0.
    table : pandas.DataFrame
        A row for each object, in the order of the labels. docs/objects.md lists the columns.
    background, cut : float
        The grey level of clear water, and how far under it an object begins.
    """

    labels: Array
    table: pd.DataFrame
    background: float
    cut: float

    def size_spectrum(self) -> pd.DataFrame:
        """Count the objects in classes of diameter, three to a doubling.

        The columns are `from_um`, `to_um` and `count`, or `from_px` and `to_px` without a pixel
        size. The classes' limits are the same for every frame, so spectra can be added.
        """
        unit = "um" if "diameter_um" in self.table else "px"
        classes = np.floor(BINS_PER_OCTAVE * np.log2(self.table[f"diameter_{unit}"].to_numpy()))
        first = classes.min() if len(classes) else 0
        counts = np.bincount((classes - first).astype(int))
        edges = 2 ** ((first + np.arange(len(counts) + 1)) / BINS_PER_OCTAVE)
        return pd.DataFrame({f"from_{unit}": edges[:-1], f"to_{unit}": edges[1:], "count": counts})


def find_objects(
    image: ArrayLike,
    pixel_um: float | None = None,
    *,
    cut: float | None = None,
    min_area_px: int = 15,
    gap_px: int = 2,
) -> Objects:
    """Find the dark objects on a light background, and measure each.

    NaN pixels and the dark corners around a round field of view are never part of an object.
    Light that falls off smoothly across the frame is evened first.

    Parameters
    ----------
    image : array_like
        One plane, grey or RGB, such as a frame that was restored with the preset "edof".
    pixel_um : float, optional
        The side of a pixel. With it, the table has sizes in micrometres as well as in pixels.
    cut : float, optional
        A pixel belongs to an object if it is more than this many of the image's grey levels under
        the background. By default that is 10 on an 8-bit scale, and in proportion on any other.
    min_area_px : int
        Objects of fewer pixels are left out.
    gap_px : int
        Parts with at most this many pixels between them are one object. The gaps add no area.

    Returns
    -------
    Objects
        The `labels` as an image, and a `table` of positions, sizes and opacities.

    Raises
    ------
    InputError
        If the image is not one plane with a light background, or a setting is out of range.

    Examples
    --------
    >>> frame = np.full((64, 64), 215.0)
    >>> frame[10:20, 30:50] = 43
    >>> found = find_objects(frame, pixel_um=22.5)
    >>> found.table[["y", "x", "area_px", "diameter_um", "opacity"]].round(1)
          y     x  area_px  diameter_um  opacity
    0  14.5  39.5      200        359.0      0.8
    """
    settings = ObjectSettings.checked({"cut": cut, "min_area_px": min_area_px, "gap_px": gap_px})
    if pixel_um is not None and not (
        isinstance(pixel_um, Real) and isfinite(pixel_um) and pixel_um > 0
    ):
        raise InputError(f"pixel_um = {pixel_um!r} must be a number above 0.")
    plane = grey_plane(image)
    lit, inner = _field_of_view(plane)
    plane, background = _evened(plane, lit)
    cut = settings.cut or USUAL_CUT * level_size(background)
    labels = _labelled(lit & (plane < background - cut), inner, settings)
    table = _measured(labels, plane, background)
    if pixel_um is not None:
        table["area_um2"] = table["area_px"] * float(pixel_um) ** 2
        for name in LENGTHS:
            table[f"{name}_um"] = table[f"{name}_px"] * float(pixel_um)
    return Objects(labels, table, background, cut)


def grey_plane(image: ArrayLike) -> Array:
    """Return a single plane's grey levels, which for a colour picture are its luma."""
    check_size(getattr(image, "shape", ())[:2], "frame", MOST_FRAME_PIXELS)
    plane = as_array(image)
    if plane.ndim == 3 and plane.shape[-1] in (3, 4):
        return luma(plane)
    if plane.ndim != 2:
        raise InputError(
            f"The image has shape {plane.shape}, but objects are found in one plane at a time. "
            "Give a single frame, such as image[0]."
        )
    return plane.astype(np.float32, copy=False)


def level_size(background: float) -> float:
    """Return how many of a frame's grey levels make one level of an 8-bit camera.

    A result is float32 whatever its camera was, so only its background tells the scale.
    """
    if 2 < background < 256 or background <= 0:
        return 1
    white = next((white for white in WHITES if white / 2 < background <= white), None)
    return background / USUAL_BACKGROUND if white is None else white / 255


def _field_of_view(plane: Array) -> tuple[Array, Array]:
    """Return masks of the finite pixels in the field of view, and of those away from its rim."""
    finite = np.isfinite(plane)
    if (outside := unlit_corners(plane)) is None:
        return finite, finite
    masks = np.stack([outside, ndimage.binary_dilation(outside, np.ones((3, 3)))])
    for axis in (-1, -2):
        masks = masks.take(np.arange(plane.shape[axis]) // FIELD_BIN, axis, mode="clip")
    return finite & ~masks[0], ~masks[1]


def _evened(plane: Array, lit: Array) -> tuple[Array, float]:
    """Return the plane and its background level, after dividing out any smooth uneven light."""
    sample, seen = thinned(plane), thinned(lit)
    level = _background(sample[seen])
    if level > 0 and min(plane.shape) >= SMALLEST_UNEVEN_SIDE:
        light = upper_surface(sample / level, seen, 0)
        if np.ptp(light[seen]) > EVEN_WITHIN:
            plane = plane / np.maximum(upper_surface(plane / level, lit, 0), DIMMEST_LIGHT)
            level = _background(thinned(plane)[seen])
    return plane, level


def _background(values: Array) -> float:
    """The median of the brighter pixels, which holds even if objects cover most of the frame."""
    light = float(np.quantile(values, 0.9)) if values.size else 0.0
    if light > 0:
        return float(np.median(values[values >= 0.85 * light]))
    if values.size and values.min() < 0:
        raise InputError(
            "The background is at or below zero. Objects are found as shadows on a light "
            "background, so give the frame without subtracting that."
        )
    return 0.0  # an unlit frame, which has no shadows


def _labelled(dark: Array, inner: Array, settings: ObjectSettings) -> Array:
    """Number the connected parts of `dark` that are large enough, joining those that lie close.

    A part must reach the `inner` pixels, since the light fades unevenly at a field's rim.
    """
    grown = dark.copy()
    for _ in range(settings.gap_px):  # several times as fast as a general dilation
        grown[1:] |= grown[:-1]
        grown[:, 1:] |= grown[:, :-1]
    parts = label(grown, connectivity=2)[dark]
    large = np.bincount(parts, minlength=1) >= settings.min_area_px
    large &= np.bincount(parts[inner[dark]], minlength=len(large)) > 0
    labels = np.zeros(dark.shape, np.int32)
    labels[dark] = (np.cumsum(large) * large)[parts]
    return labels


def _measured(labels: Array, plane: Array, background: float) -> pd.DataFrame:
    """Tabulate each object's position, size in pixels, opacity and box.

    The moments are those of `regionprops`, but summed for all objects at once. One object at a
    time, those of a bloom would take longer than restoring it.
    """
    boxes = regionprops_table(labels, properties=("label", "bbox"))
    y, x = np.divmod(np.flatnonzero(labels > 0), labels.shape[1])
    owner = labels[y, x] - 1
    area = np.bincount(owner)

    def mean(values: Array) -> Array:
        return np.asarray(np.bincount(owner, values) / area)

    centre_y, centre_x, grey = mean(y), mean(x), mean(plane[y, x])
    down, across = y - centre_y[owner], x - centre_x[owner]
    yy, xx, yx = mean(down**2), mean(across**2), mean(down * across)
    # The covariance's eigenvalues are middle +- spread. An ellipse's axis is 4 deviations long.
    middle, spread = (yy + xx) / 2, np.hypot((yy - xx) / 2, yx)
    return pd.DataFrame(
        {
            "label": boxes["label"],
            "y": centre_y,
            "x": centre_x,
            "area_px": area,
            "diameter_px": 2 * np.sqrt(area / np.pi),
            "major_axis_px": 4 * np.sqrt(middle + spread),
            "minor_axis_px": 4 * np.sqrt(np.maximum(middle - spread, 0)),
            "opacity": np.minimum(1 - grey / (background or 1), 1),
        }
        | {side: boxes[f"bbox-{number}"] for number, side in enumerate(BOX)}
    )
