"""Find the beads in an image, and average them into a PSF."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.interpolate import make_interp_spline

from napari_delad.errors import InputError
from napari_delad.image import MOST_FRAME_PIXELS, Array, as_array, check_size, filled
from napari_delad.psf.measure import fwhm, robust_sigma

SIGMAS_ABOVE_NOISE = 8
WIDEST_CORE_PX = 64
HALO_FWHMS = 16
"""How far from a bead its rings and out-of-focus cones are looked for."""
FAINT = 0.1
"""Beside a bead, anything below this share of its height is taken for its halo."""


class Spot(NamedTuple):
    centre: Array
    """Along z, y and x, to a fraction of a voxel."""
    height: float
    width: float
    """The lateral FWHM in pixels, averaged over directions."""
    length: float
    """The lateral FWHM along the longest direction."""
    depth: float
    """The axial FWHM in planes."""
    core: tuple[slice, ...]


def without_background(stack: Array) -> tuple[Array, float]:
    """Return the volume less its median and its hot pixels, and the noise of one voxel."""
    volume = filled(stack.astype(np.float32))
    volume -= np.median(volume)
    cross = np.array([[[0, 1, 0], [1, 0, 1], [0, 1, 0]]], np.float32) / 4
    around = ndimage.correlate(volume, cross, mode="mirror")
    # Where most pixels count nothing, the spread is zero and yet a single count is noise.
    noise = max(robust_sigma(volume - around), 0.5 * (stack.dtype.kind in "ui"))
    hot = volume > 12 * np.abs(around) + SIGMAS_ABOVE_NOISE * noise
    return np.where(hot, around, volume), noise


def find_spots(volume: Array, noise: float) -> list[Spot]:
    """Peaks, brightest first, that fall to half their height before meeting a brighter one."""
    smooth = ndimage.gaussian_filter(volume, 1)
    top = smooth.max(0)
    # Smoothing leaves 0.28 of the noise of a plane, and less of a volume's.
    floor = SIGMAS_ABOVE_NOISE * max(robust_sigma(smooth), 0.28 * noise)
    peaks = np.argwhere(
        (top == ndimage.maximum_filter(top, 5)) & (top > max(floor, top.max() / 500))
    )
    claimed = np.zeros(top.shape, bool)
    spots: list[Spot] = []
    for y, x in peaks[np.argsort(-top[tuple(peaks.T)], kind="stable")]:
        if claimed[y, x]:
            continue
        near = tuple(slice(max(at - WIDEST_CORE_PX, 0), at + WIDEST_CORE_PX + 1) for at in (y, x))
        parts, _ = ndimage.label(top[near] > top[y, x] / 2)
        part = parts == parts[y - near[0].start, x - near[1].start]
        on_a_slope = claimed[near][part].any() or top[near][part].max() > top[y, x]
        if on_a_slope or any(_is_halo(spot, y, x, top[y, x]) for spot in spots):
            continue
        claimed[near] |= part
        corner = np.array([side.start for side in near])
        spots.append(_measured(smooth, np.argwhere(part) + corner))
    return spots


def _is_halo(spot: Spot, y: int, x: int, height: float) -> bool:
    return bool(
        height < FAINT * spot.height
        and np.hypot(y - spot.centre[1], x - spot.centre[2]) < HALO_FWHMS * spot.width
    )


def _measured(smooth: Array, pixels: Array) -> Spot:
    """Measure the spot whose projection is above half its height at `pixels`."""
    first, last = pixels.min(0), pixels.max(0)
    core = (slice(None), *map(slice, first, last + 1))
    box = smooth[core]
    height = float(box.max())
    cap = np.maximum(box - height / 2, 0)
    moments = np.cov(pixels.T, aweights=cap.max(0)[tuple((pixels - first).T)], bias=True)
    # The cap of a Gaussian above half its height has a deviation of 0.196 of the FWHM.
    short, long = np.sqrt(np.maximum(np.linalg.eigvalsh(moments), 0.1)) / 0.196
    centre = np.add(ndimage.center_of_mass(cap), (0, *first))
    return Spot(centre, height, float(np.sqrt(short * long)), float(long), fwhm(box)[0], core)


SMALLEST_SIDE = 9
APART_FWHMS = 3
SMOOTHING_PX = (0, 1, 2, 4)
SIGNIFICANT_SIGMAS = 3.5


class DistilledPsf(NamedTuple):
    psf: Array
    """float32, with odd sides, centred at n // 2 and summing to 1."""
    beads_used: int
    beads_found: int
    fwhm_px: tuple[float, ...]
    fwhm_um: tuple[float, ...] | None
    """None unless the spacing was given."""

    def describe(self) -> str:
        """Give the number of beads and the widths in words."""
        widths, unit = (self.fwhm_um, "µm") if self.fwhm_um else (self.fwhm_px, "px")
        named = zip("zyx"[-len(widths) :], widths, strict=True)
        sizes = ", ".join(f"{axis} {width:.3g}" for axis, width in named)
        return f"Averaged {self.beads_used} of {self.beads_found} beads. FWHM: {sizes} {unit}."


def distil_psf(stack: ArrayLike, spacing_um: Sequence[float] | None = None) -> DistilledPsf:
    """Average the isolated, whole and unsaturated beads of an image into a PSF.

    Parameters
    ----------
    stack : array_like
        A YX or ZYX image of beads that are smaller than the resolution.
    spacing_um : sequence of float, optional
        The voxel's size on each axis, to give the widths in µm.

    Returns
    -------
    DistilledPsf
        The PSF, the number of beads and the widths.

    Examples
    --------
    >>> y, x = np.ogrid[-32:32, -32:32]
    >>> bead = 100 + 900 * np.exp(-(x**2 + y**2) / 8)
    >>> distil_psf(np.random.default_rng(0).poisson(bead)).beads_used
    1
    """
    image = _checked(stack, spacing_um)
    beads = find_beads(image)
    psf = _cropped(_denoised(*_without_offset(*average(beads)[:2])))
    psf = (psf / psf.sum()).astype(np.float32).reshape(psf.shape[-image.ndim :])
    widths = fwhm(psf)
    sizes = None if spacing_um is None else tuple(np.multiply(widths, spacing_um).tolist())
    return DistilledPsf(psf, len(beads.usable), len(beads.spots), widths, sizes)


class Beads(NamedTuple):
    volume: Array
    """The image as ZYX, less its background and hot pixels."""
    spots: list[Spot]
    usable: list[Spot]
    left_out: str
    """How many spots were left out for each reason, in words."""

    @property
    def fwhm_px(self) -> Array:
        """A rough FWHM of the typical bead along z, y and x."""
        return np.asarray(np.median([(b.depth, b.width, b.width) for b in self.usable], axis=0))


def find_beads(stack: ArrayLike) -> Beads:
    """Find the spots of a plane or stack, and those that are isolated, whole and unsaturated."""
    image = _checked(stack, None)
    raw = image.reshape(-1, *image.shape[-2:])
    volume, noise = without_background(raw)
    spots = find_spots(volume, noise)
    if not spots:
        raise InputError("No bead stands out from the noise. Use a brighter image of beads.")
    reasons = _rejection_reasons(spots, raw)
    usable = [spot for spot, reason in zip(spots, reasons, strict=True) if reason is None]
    left_out = ", ".join(f"{n} {reason}" for reason, n in Counter(filter(None, reasons)).items())
    if not usable:
        raise InputError(
            f"No bead is usable: {left_out}. Image sparser beads, unsaturated and away from the "
            "edges, with planes on both sides of the focus."
        )
    return Beads(volume, spots, usable, left_out)


def _checked(stack: ArrayLike, spacing_um: Sequence[float] | None) -> Array:
    check_size(getattr(stack, "shape", ()), "bead image", 4 * MOST_FRAME_PIXELS)
    image = as_array(stack, "bead image")
    if image.ndim > 3 or min(image.shape[-2:]) < SMALLEST_SIDE:
        raise InputError(
            f"The bead image has shape {image.shape}. Choose one grey plane or stack, of one "
            f"channel and at least {SMALLEST_SIDE} px a side."
        )
    if spacing_um is not None and not (
        np.shape(spacing_um) == (image.ndim,) and all(0 < step < np.inf for step in spacing_um)
    ):
        raise InputError(f"The spacing {spacing_um} must give a positive size for each axis.")
    return image


def _positions(spots: list[Spot]) -> Array:
    """A row of y, x and height for each spot."""
    return np.array([(*spot.centre[1:], spot.height) for spot in spots])


def _neighbours(spot: Spot, positions: Array) -> Array:
    """The lateral offsets of the other spots that are bright enough to matter."""
    offsets = positions[positions[:, 2] > FAINT * spot.height, :2] - spot.centre[1:]
    return np.asarray(offsets[offsets.any(1)])


def _clearance(spot: Spot, positions: Array) -> float:
    return float(np.linalg.norm(_neighbours(spot, positions), axis=1).min(initial=np.inf))


def _rejection_reasons(spots: list[Spot], raw: Array) -> list[str | None]:
    """Return why each spot is no usable bead, or None. Most spots are taken to be single beads."""
    ceiling = float(raw.max(where=np.isfinite(raw), initial=0))
    reasons = [_saturated_or_cut(spot, raw, ceiling) for spot in spots]
    intact = [spot for spot, reason in zip(spots, reasons, strict=True) if reason is None]
    if not intact:
        return reasons
    sizes = np.array([(spot.width, spot.length, spot.depth, spot.height) for spot in intact])
    width, length, depth = np.quantile(sizes[:, :3], 0.5, axis=0, method="lower")
    # Weighted so that many specks of dirt do not outvote a few beads.
    height = np.quantile(sizes[:, 3], 0.5, weights=np.sqrt(sizes[:, 3]), method="inverted_cdf")
    positions = _positions(spots)

    def outlier_reason(spot: Spot) -> str | None:
        widest = 1.05 if spot.height > 1.6 * height else 1.2
        if spot.length > widest * length or spot.depth > 1.3 * depth:
            return "clumped"
        if spot.height < 0.25 * height:
            return "too faint"
        return "too close to another" if _clearance(spot, positions) < APART_FWHMS * width else None

    return [reason or outlier_reason(spot) for spot, reason in zip(spots, reasons, strict=True)]


def _saturated_or_cut(spot: Spot, raw: Array, ceiling: float) -> str | None:
    at_ceiling = np.count_nonzero(raw[spot.core] == ceiling)
    full_scale = ceiling >= 127 and np.log2(ceiling + 1).is_integer()
    # Without clipping, a rescaled image has one voxel at full scale, and a bead midway between
    # voxels has two equal ones on each axis.
    if at_ceiling > (1 if full_scale else 8 if len(raw) > 1 else 4):
        return "saturated"
    room = np.minimum(spot.centre, np.subtract(raw.shape, 1) - spot.centre)
    if room[1:].min() < 1.5 * spot.width or (len(raw) > 1 and room[0] < 0.75 * spot.depth):
        return "cut by the edge"
    return None


class MeanBead(NamedTuple):
    values: Array
    weights: Array
    """The sum of the squared heights of the beads behind each voxel."""
    variance: Array
    """An estimate of each voxel's noise, good only in sums. It is 0 unless asked for."""


def average(beads: Beads, fwhms: float = HALO_FWHMS, with_variance: bool = False) -> MeanBead:
    """Return the least-squares mean of the aligned beads, out to so many `fwhms`.

    A bead counts only inside the image, and only where no other spot is nearer.
    """
    centres, positions = np.array([bead.centre for bead in beads.usable]), _positions(beads.spots)
    room = np.maximum(centres, np.subtract(beads.volume.shape, 1) - centres).max(0)
    depth, width, _ = beads.fwhm_px
    radius = min(fwhms * width, max(_clearance(bead, positions) for bead in beads.usable) / 2)
    reach = np.minimum(room, (fwhms * depth, radius, radius)).astype(int)
    offsets = [np.arange(-n, n + 1) for n in reach]
    lateral = np.stack(np.meshgrid(*offsets[1:], indexing="ij"), -1)
    volume = beads.volume - _haze(beads.volume, positions, radius)
    total, weights, variance = np.zeros((3, *(2 * reach + 1)))
    for bead in beads.usable:
        grid = [at + each for at, each in zip(bead.centre, offsets, strict=True)]
        patch, inside = sampled(volume, grid)
        others = _neighbours(bead, positions)
        for other in others[np.linalg.norm(others, axis=1) < 2 * radius]:
            inside &= lateral @ other <= other @ other / 2
        total += inside * bead.height * patch
        weights += inside * bead.height**2
        if with_variance:
            variance += inside * bead.height**2 * sampled(volume, grid, variance=True)[0]
    weights *= np.linalg.norm(lateral, axis=-1) <= radius
    share = np.divide(1, weights, out=np.zeros_like(total), where=weights > 0)
    return MeanBead(total * share, weights, variance * share**2)


def _haze(volume: Array, positions: Array, radius: float) -> Array:
    """Each plane's level far from every spot. It changes with depth, as at a coverslip."""
    vacant = np.ones(volume.shape[1:], bool)
    vacant[tuple(np.rint(positions[:, :2]).astype(int).T)] = False
    distance = ndimage.distance_transform_edt(vacant)
    far = distance >= min(radius, np.quantile(distance, 0.9))
    return np.asarray(volume.mean((1, 2), np.float64, keepdims=True, where=far), np.float32)


def sampled(volume: Array, positions: list[Array], variance: bool = False) -> tuple[Array, Array]:
    """Return the volume on a grid, by quintic splines, and which points lie inside it.

    With `variance`, the values are those of the noise's variance.
    """
    spans = [slice(max(int(at[0]) - 4, 0), int(at[-1]) + 6) for at in positions]
    patch, inside = volume[tuple(spans)], np.array(True)
    if variance:
        # The fourth difference along every axis passes white noise, and next to nothing of a bead.
        for axis in np.flatnonzero(np.array(patch.shape) > 4):
            patch = ndimage.correlate1d(patch, np.array([1, -4, 6, -4, 1]) / 70**0.5, axis)
        patch = np.square(patch, dtype=float)
    for at, span, n in zip(positions, spans, patch.shape, strict=True):
        knots = span.start + np.arange(n)
        spline = make_interp_spline(knots, np.eye(n), k=5 if n > 5 else min(n - 1, 1))
        shares = spline(np.clip(at, knots[0], knots[-1]))
        # Each product takes the first axis and puts its result last, so three restore the order.
        patch = np.tensordot(patch, shares**2 if variance else shares, (0, 1))
        inside = np.logical_and.outer(inside, (at > knots[0] - 0.5) & (at < knots[-1] + 0.5))
    return patch, inside


def _without_offset(mean: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Subtract the tilted plane that fits the rim near the focus, which no cone reaches."""
    z, y, x = np.indices(mean.shape) - np.reshape(mean.shape, (3, 1, 1, 1)) // 2
    radius = np.hypot(y, x)
    in_focus = (weights > 0) & (np.abs(z) <= fwhm(mean)[0])
    rim = in_focus & (radius >= np.quantile(radius[in_focus], 0.7))
    terms = np.stack([np.ones(rim.sum()), y[rim], x[rim]], 1)
    level, tilt_y, tilt_x = np.linalg.lstsq(terms, mean[rim])[0]
    return mean - level - tilt_y * y - tilt_x * x, weights, rim


def _denoised(mean: Array, weights: Array, rim: Array) -> Array:
    """Smooth each voxel within its plane just enough to lift it above the noise, or zero it.

    The cones of a widefield PSF hold most of its light, yet lie below the noise of one voxel.
    """
    psf, pending = np.zeros_like(mean), weights > 0
    for scale in SMOOTHING_PX:
        sigmas = (0, scale, scale)
        light = ndimage.gaussian_filter(mean * weights * pending, sigmas, mode="constant")
        share = ndimage.gaussian_filter(weights * pending, sigmas, mode="constant") + 1e-300
        score = light / np.sqrt(share)
        found = pending & (score > SIGNIFICANT_SIGMAS * robust_sigma(score[rim]))
        psf[found] = light[found] / share[found]
        pending &= ~found
    # Dilated first so that the dark rings do not cut off the bright ones.
    parts, _ = ndimage.label(ndimage.maximum_filter(psf > 0, (1, 3, 3)))
    return np.where(parts == parts.flat[psf.argmax()], psf, 0)


def _cropped(psf: Array) -> Array:
    """Cut away the zeros, equally on both sides."""
    if not psf.any():
        raise InputError("The beads are too faint to average. Use a brighter image of beads.")
    middle = np.array(psf.shape) // 2
    reach = np.abs(np.argwhere(psf) - middle).max(0)
    return np.asarray(psf[tuple(map(slice, middle - reach, middle + reach + 1))])
