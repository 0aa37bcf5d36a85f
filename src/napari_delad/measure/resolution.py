"""The resolution of one image, by single-image Fourier ring correlation (FRC).

Rieger et al. split an image's photons into two halves at random, and correlate the halves on rings
of spatial frequency. With P the image's power on a ring and N that of its white noise, the mean
over all splits is (P - N) / (P + N), so no split is drawn here. It falls to the usual threshold of
1/7 where the image's correlation with the noise-free scene, sqrt(1 - N / P), falls to 1/2.

A restored image has no white noise. docs/report.md says how that same correlation is then found.
"""

from itertools import pairwise
from math import inf, isfinite
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import fft, ndimage

from napari_delad.errors import InputError
from napari_delad.image import Array, Box, as_source, binned, central_box, filled, luma

LEAST_CORRELATION = 0.5  # with the scene; that is an FRC of 1/7
NYQUIST, CORNER = 0.5, 0.65  # in cycles per pixel; the corners of a spectrum show its noise best
LEAST_SIDE, LEAST_PLANES, LEAST_RINGS = 32, 8, 3
PLANE_SIDE, STACK_SIDE, STACK_PLANES, SEARCHED_SIDE = 1024, 256, 128, 4096
SPREAD, LEAKAGE = 4, 4  # from so many rings away, the window leaks under LEAKAGE / distance^6
TINY = 1e-30
# These were chosen by trial, with benchmarks/resolution.py.
ERRORS, LEAST_EXCESS = 4, 0.05  # signal must exceed the noise by so many errors, and by this share
SMOOTHING = 0.03  # rings within this share of their frequency are averaged
GAP = 1.25  # a dip that ends within this factor in frequency is a zero of the objects' own shape
RISE = 1.5  # power that rises by this factor towards finer detail is amplified noise
NOTICEABLE = 0.02  # the least share of the gradient's energy that counts as such noise
FLAT = 1.6  # white noise varies by less than this factor
LEVEL = 1.2  # a specimen's power falls by more than this factor within `GAP`
SHELF_FROM = 0.35  # below this share of the detail's limit, a specimen's own power may be level
CLIFF = 50  # a cut-off takes the power down by this factor within `GAP`
FALL = 5  # a fall in power by this factor is no ripple
DETAIL_SHARE = 0.9  # of the gradient's energy, which a denoised image's resolved rings hold
GREATEST_GAIN = 1.3  # a restoration is never credited with more
LATERAL_BAND = 0.05  # a stack is measured laterally below this axial frequency
AXIAL_BANDS = (0.1, 0.3, 0.6)  # and axially between these shares of its lateral limit


class Resolution(NamedTuple):
    """The finest resolved periods, in pixels and in planes. None where there is none."""

    lateral: float | None
    axial: float | None = None


def describe_change(
    before: Resolution, after: Resolution, pixel_um: float | None, z_step_um: float | None
) -> dict[str, str]:
    """Return "0.31 → 0.28 µm" or the like, under the name of each direction that was measured."""
    lines = {}
    units = {"Lateral": (pixel_um, "px"), "Axial": (z_step_um, "planes")}
    for (name, (step, unit)), *periods in zip(units.items(), before, after, strict=True):
        if any(periods):
            sizes = (f"{period * (step or 1):.3g}" if period else "none" for period in periods)
            lines[f"{name} resolution"] = f"{' → '.join(sizes)} {'µm' if step else unit}"
    return lines or {"Resolution": "not measurable: the frame is too small, blank, or only noise"}


class _Spectrum(NamedTuple):
    """Means over rings or planes of frequency. Entry i lies at (i + 1) steps."""

    step: float
    """In cycles per sample."""
    power: Array
    error: Array
    """The relative standard error of `power`."""
    raw_power: Array | None
    cross_power: Array | None


def measure_resolution(
    image: Any,
    pixel_um: float = 1,
    z_step_um: float | None = None,
    *,
    raw: Any = None,
    direction: Literal["lateral", "axial"] = "lateral",
) -> float:
    """Measure the finest period that an image resolves, by single-image Fourier ring correlation.

    Parameters
    ----------
    image : array_like
        A plane (YX), a colour picture (YXS) or a stack (ZYX). It may be lazy. Of a large one, the
        part with the most contrast is measured.
    pixel_um : float
        The pixel size. Left out, the answer is in pixels.
    z_step_um : float, optional
        The distance between planes, which the axial resolution needs.
    raw : array_like, optional
        The camera's image that `image` was restored from. Give it for any processed image: only
        then can detail be told reliably from noise that the processing has shaped.
    direction : {"lateral", "axial"}
        Across the planes, or along the optical axis of a stack.

    Returns
    -------
    float
        The period in µm. It is never under two pixels, or two planes.

    Raises
    ------
    InputError
        If the image is blank, too small, or shows nothing but noise.

    References
    ----------
    Rieger, Droste, Gerritsma, ten Brink and Stallinga, Opt. Express 32, 21767 (2024).

    Examples
    --------
    >>> from napari_delad import deconvolve, measure_resolution
    >>> from napari_delad.samples import load_sample
    >>> image = load_sample("fluorescence").image[128:384, 128:384]
    >>> before = measure_resolution(image, pixel_um=0.065)
    >>> restored = deconvolve(image, sigma_px=2.2).image
    >>> measure_resolution(restored, pixel_um=0.065, raw=image) <= before
    True
    """
    if direction not in ("lateral", "axial"):
        raise InputError(f"direction = {direction!r} must be 'lateral' or 'axial'.")
    axial = direction == "axial"
    name, step = ("z_step_um", z_step_um) if axial else ("pixel_um", pixel_um)
    if step is None or not (isfinite(step) and step > 0):
        raise InputError(f"The {direction} resolution needs a positive {name}, and got {step}.")
    image = as_source(image)
    if axial and (len(shape := _grey_shape(image)) < 3 or shape[0] < LEAST_PLANES):
        raise InputError(f"The axial resolution needs a stack of {LEAST_PLANES} planes or more.")
    if period := resolution_in_pixels(image, None if raw is None else as_source(raw))[axial]:
        return period * step
    raise InputError(
        f"The image has no {direction} resolution: it is blank, or shows nothing but noise."
    )


def resolution_in_pixels(image: Any, raw: Any = None) -> Resolution:
    """Measure a plane or stack, which was restored from `raw` if that is given."""
    shape = _grey_shape(image)
    if len(shape) > 3 or min(shape[-2:]) < LEAST_SIDE:
        raise InputError(
            f"The image has shape {tuple(image.shape)}. Resolution is measured on one plane (YX) "
            f"or stack (ZYX) of at least {LEAST_SIDE} px a side."
        )
    if raw is not None and raw.shape != image.shape:
        raise InputError(f"The raw image has shape {raw.shape}, but the image has {image.shape}.")
    box = _clearest_box(image if raw is None else raw)
    parts = [_grey(each, box) for each in (image, raw) if each is not None]
    if not all(map(np.ptp, parts)):
        return Resolution(None)
    transforms = list(map(_transform, parts))
    planes, rows, columns = parts[0].shape
    radial = np.hypot(fft.fftfreq(rows)[:, None], fft.rfftfreq(columns))
    axial, side = np.abs(fft.fftfreq(planes)), min(rows, columns)

    rings = np.rint(radial * side).astype(int)
    lateral = _averaged([t[axial < LATERAL_BAND] for t in transforms], rings, side, CORNER)
    limit = _limit(lateral)
    if limit is None and raw is None:
        limit = _limit_of_points(lateral, transforms[0][0], rings)
    if limit is None or planes < LEAST_PLANES:
        return Resolution(limit and 1 / limit)

    # A widefield microscope passes its finest axial detail away from the axis.
    levels, limits = np.rint(axial * planes).astype(int)[:, None], []
    white = _has_white_noise(lateral.power if lateral.raw_power is None else lateral.raw_power)
    for low, high in pairwise(AXIAL_BANDS):
        if (band := (radial >= low * limit) & (radial < high * limit)).any():
            spectrum = _averaged([t[:, band] for t in transforms], levels, planes, NYQUIST)
            limits.append(_limit(spectrum, axial=True, white=white))
    finest = max(filter(None, limits), default=None)
    return Resolution(1 / limit, finest and 1 / finest)


def _grey_shape(image: Any) -> tuple[int, ...]:
    colour = len(image.shape) > 2 and image.shape[-1] in (3, 4)
    return tuple(image.shape[: len(image.shape) - colour])


def _grey(image: Any, box: Box) -> Array:
    """Read a box, whose first slice is of the planes, as a finite stack."""
    ndim = len(_grey_shape(image))
    pixels = np.asarray(image[box[-ndim:]])
    grey = luma(pixels) if pixels.ndim > ndim else pixels
    return filled(grey.astype(np.float64).reshape(-1, *grey.shape[-2:]))


def _clearest_box(image: Any) -> Box:
    """Return the whole of a small image, and otherwise the part with the most local contrast."""
    planes, *shape = (1, *_grey_shape(image))[-3:]
    side = STACK_SIDE if planes >= LEAST_PLANES else PLANE_SIDE
    depth, searched = central_box([planes], STACK_PLANES), central_box(shape, SEARCHED_SIDE)
    if max(shape) <= side:
        return (*depth, *searched)
    factor, contrast = min(*shape, side) // 32, np.zeros(())
    for plane in {planes // 4, planes // 2, 3 * planes // 4}:
        small = binned(_grey(image, (slice(plane, plane + 1), *searched))[0], factor)
        contrast = contrast + np.abs(ndimage.laplace(small))
    # The Gaussian puts the detail in the middle of the box, where the window keeps it.
    contrast = ndimage.gaussian_filter(contrast, side / factor / 4)
    middle = np.unravel_index(contrast.argmax(), contrast.shape)
    starts = (
        max(min(part.start + int(at) * factor - side // 2, n - side), 0)
        for part, at, n in zip(searched, middle, shape, strict=True)
    )
    return (*depth, *(slice(start, start + side) for start in starts))


def _transform(stack: Array) -> Array:
    """Return the FFT of a stack whose edges are faded, since a cut edge has every frequency."""
    window = np.ones(())
    for length, faded in zip(stack.shape, (0.5, 0.25, 0.25), strict=True):
        from_edge = 0.5 - np.abs((np.arange(length) + 0.5) / length - 0.5)
        window = window[..., None] * np.sin(np.pi / 2 * np.minimum(from_edge / faded, 1)) ** 2
    centred = stack - np.average(stack, weights=window)
    return np.asarray(fft.rfftn((centred * window / np.ptp(stack)).astype(np.float32)))


def _averaged(transforms: list[Array], rings: Array, length: int, highest: float) -> _Spectrum:
    """Average an image's transform, and any raw image's, over each ring and those near it."""
    numbers = np.arange(1, int(highest * length) + 1)
    reach, rings = (
        (SMOOTHING * numbers).astype(int),
        np.broadcast_to(rings, transforms[0].shape).ravel(),
    )

    def sums(values: Array | None) -> Array:
        each = np.bincount(rings, values, 2 * length)[: numbers[-1] + 1]
        # A running sum from the faint end keeps the digits of the faint rings.
        beyond = np.cumsum(np.pad(each, (0, length))[::-1])[::-1]
        return np.asarray(beyond[numbers - reach] - beyond[numbers + reach + 1])

    def mean(first: Array, second: Array) -> Array:
        return np.asarray(sums((first * second.conj()).real.ravel()) / counts)

    counts, (image, *raw) = np.maximum(sums(None), 1), transforms
    paired = (mean(raw[0], raw[0]) + TINY, mean(raw[0], image)) if raw else (None, None)
    # The window makes about two neighbouring frequencies alike.
    return _Spectrum(1 / length, mean(image, image) + TINY, np.sqrt(2 / counts), *paired)


def _limit(spectrum: _Spectrum, axial: bool = False, white: bool = False) -> float | None:
    """Return the highest resolved frequency. With `white`, the noise is known to be so."""
    power, error, raw_power = spectrum.power, spectrum.error, spectrum.raw_power
    amplified = _amplified_from(power, error)
    ring, cliff = _noise_crossing(power[:amplified], error[:amplified])
    if not ring and (raw_power is not None or power[:LEAST_RINGS].mean() > FALL * power.min()):
        ring = _noise_crossing(power, error)[0]  # a sharpened scene of points rises from the start
    edge = NYQUIST / spectrum.step
    if raw_power is not None:
        alone = _limit(_Spectrum(spectrum.step, raw_power, error, None, None), axial, white) or inf
        ring = min(ring or inf, _supported(spectrum), GREATEST_GAIN * alone / spectrum.step)
    elif not (white or _has_white_noise(power)):
        energy = np.cumsum(_gradient_energy(power, 1 if axial else 2))
        detail = float(np.searchsorted(energy, DETAIL_SHARE * energy[-1]) + 1)
        inside = int((1 - SMOOTHING) * ring) - SPREAD // 2
        if not (cliff and FALL * power[inside] > power[int(inside / GAP)]):  # a hard cut-off
            ring = min(ring, _shelf(power[: int(ring)], int(detail * SHELF_FROM)))
        if not ((cliff or amplified) and ring < edge):
            ring = min(ring, detail)
    least = LEAST_RINGS if len(power) > LEAST_SIDE / 2 else 1
    return min(ring, edge) * spectrum.step if ring >= least else None


def _gradient_energy(power: Array, ndim: int = 2) -> Array:
    """Return each ring's part of the summed squared gradient, up to a factor."""
    return np.asarray(power * np.arange(1.0, len(power) + 1) ** (ndim + 1))


def _floor(power: Array, error: Array) -> float:
    """Return the mean of the rings that cannot be told from the lowest one."""
    lowest = power <= (power * (1 + ERRORS / 2 * error)).min() * (1 + ERRORS / 2 * error)
    return float(np.average(power[lowest], weights=error[lowest] ** -2))


def _crossing(margin: Array) -> float:
    """Return the ring at which `margin` falls below 0 and stays there, between two rings."""
    for index in np.flatnonzero(margin < 0):
        if (margin[index : int((index + 1) * GAP) + 1] < 0).all():
            last = margin[index - 1]
            return float(index + last / (last - margin[index])) if index else 0
    return len(margin)


def _noise_crossing(power: Array, error: Array) -> tuple[float, bool]:
    """Return the ring at which the FRC falls to 1/7, and whether the power has a cut-off there.

    The noise is the lowest power, plus what the window lets leak out of coarser rings.
    """
    rings = np.arange(1.0, len(power) + 1)
    tail = np.r_[np.zeros(SPREAD), LEAKAGE / np.arange(SPREAD, len(power) + SPREAD) ** 6.0]
    noise = _floor(power, error) + np.convolve(power * rings, tail)[: len(power)] / rings
    needed = np.maximum(1 / (1 - LEAST_CORRELATION**2), 1 + ERRORS * error)
    ring = _crossing(np.log(power / (needed * noise)))
    last, energy = int(ring), _gradient_energy(power)  # `last` indexes the first ring beyond
    if not 1 < last < len(power):
        return ring, False
    first = min(int(last / GAP), last - SPREAD)
    steep = first >= LEAST_RINGS and power[first] > CLIFF * power[last]
    # A Gaussian also ends steeply, but only long after its detail has faded.
    cliff = steep and energy[last // 2 : last].sum() > NOTICEABLE * energy.sum()
    # The window widens a cut-off, whose place is where half of the amplitude is left.
    inside = last - (SPREAD - 1 if cliff else 2)
    if cliff or energy[inside] > CLIFF / 10 * energy[last]:
        ring = min(ring, inside + _crossing(np.log(4 * power[inside:] / power[inside])))
    return ring, bool(cliff)


def _has_white_noise(power: Array) -> bool:
    """Whether the outer rings are level."""
    levels = [part.mean() for part in np.array_split(power[int(0.7 * len(power)) :], 2)]
    return bool(max(levels) < FLAT * min(levels))


def _amplified_from(power: Array, error: Array) -> int | None:
    """Return the first ring at which the power has risen as no specimen's does, if there is one.

    Evenly spaced cells make it rise too, but far below the ring at which it sinks into white noise.
    """
    upper, energy = power * (1 + ERRORS * error), _gradient_energy(power)
    white = _has_white_noise(power)
    raised = white and power[-LEAST_RINGS:].mean() > LEVEL * _floor(power, error)
    if white and not raised:
        upper[: int(SHELF_FROM * _noise_crossing(power, error)[0])] = inf
    envelope = [upper[int(n / GAP) : int((n + 1) * GAP) + 1].max() for n in range(len(power))]
    risen = np.flatnonzero(power > RISE * np.minimum.accumulate(envelope))
    if energy[risen].sum() > NOTICEABLE * energy.sum():
        return int(risen[0])
    # However narrow a dip is, white noise lies above it only if it was amplified.
    return int(upper.argmin()) + 1 if raised else None


def _shelf(power: Array, start: int) -> float:
    """Return the ring at which a falling spectrum levels out: that is noise, filtered later on."""
    for ring in range(max(start, 4 * LEAST_RINGS), int(len(power) / GAP**2)):
        middle = round(ring * GAP)
        near, far = power[ring:middle].mean(), power[middle : round(middle * GAP)].mean()
        if near < LEVEL * far and power[:LEAST_RINGS].mean() > CLIFF * near:
            return ring
    return inf


def _supported(spectrum: _Spectrum) -> float:
    """Return the ring up to which the raw image bears a restored one out.

    With r the raw image's correlation with the scene, and c that with the restored image, a
    restoration with the least error has the correlation r / c with the scene. A linear filter has
    c = 1, and gains nothing. No ring counts unless the raw image holds signal there.
    """
    _, power, error, raw_power, cross_power = spectrum
    assert raw_power is not None and cross_power is not None
    excess = raw_power / _floor(raw_power, error) - 1
    r2, c2 = excess / (1 + excess), cross_power**2 / (power * raw_power)
    signal = excess - np.maximum(ERRORS * error, LEAST_EXCESS)
    margin = np.min([r2 - LEAST_CORRELATION**2 * c2, signal, c2 - LEAST_EXCESS], axis=0)
    ring, cliff = _noise_crossing(raw_power, error)
    return min(_crossing(margin), ring if cliff else ring * GREATEST_GAIN)


def _limit_of_points(spectrum: _Spectrum, transform: Array, rings: Array) -> float | None:
    """Return where amplified noise rises out of a level spectrum, if that is one of points.

    Points and white noise have the same spectrum, but only points have heavy tails.
    """
    if (end := _amplified_from(spectrum.power, spectrum.error)) is None or end < 4 * LEAST_RINGS:
        return None
    end = int(end / GAP)
    coarse = fft.irfft2(transform * (rings <= end))
    middle = coarse[central_box(coarse.shape, min(coarse.shape) // 2)]
    middle = middle - middle.mean()
    heavy = np.mean(middle**4) > 4.5 * np.mean(middle**2) ** 2
    return min(end * spectrum.step, NYQUIST) if heavy else None
