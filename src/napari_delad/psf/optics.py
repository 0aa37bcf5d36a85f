"""The Gibson-Lanni model, and the confocal and focus-sweep PSFs made from it.

    h(r, z) = | integral_0^1 J0(k NA r rho) exp(i k OPD(rho, z)) rho d rho |^2

OPD is the optical path through sample, coverslip and immersion, less its design value.

Turn radial intensity profiles into pixels.
"""

from collections.abc import Callable
from math import ceil

import numpy as np
from scipy import sparse
from scipy.special import j0

from napari_delad.errors import InputError
from napari_delad.image import Array
from napari_delad.settings.psf import EXCITATION_RATIO, PsfSettings

PANEL_NODES, PANEL_WEIGHTS = np.polynomial.legendre.leggauss(16)
RADIANS_PER_PANEL = 12
MOST_TABLE_ENTRIES = 2**26
PINHOLE_BLOCK = 64


class Objective:
    """An objective with its coverslip and sample, at one wavelength. Lengths are in µm."""

    def __init__(self, optics: PsfSettings, wavelength_nm: float) -> None:
        if optics.na is None:
            raise InputError("Simulating this PSF needs the objective's numerical aperture (na).")
        self.optics, self.na = optics, optics.na
        self.wavenumber = 2000 * np.pi / wavelength_nm
        self.airy_radius = 0.61 * wavelength_nm / 1000 / self.na
        self.focus = self._best_focus() + optics.defocus_um

    def _path(self, index: float, rho: Array) -> Array:
        """The optical path per µm of a medium; imaginary past the critical angle."""
        return np.asarray(np.sqrt(index**2 - (self.na * rho) ** 2 + 0j))

    def _aberration(self, rho: Array) -> Array:
        o = self.optics
        layers = [
            (o.depth_um, o.n_sample or o.n_immersion),
            (o.coverslip_um, o.n_coverslip),
            (o.working_distance_um, o.n_immersion),
            (-o.design_coverslip_um, o.design_n_coverslip),
            (-o.working_distance_um, o.design_n_immersion or o.n_immersion),
        ]
        path = np.sum([thickness * self._path(index, rho) for thickness, index in layers], axis=0)
        return np.asarray(path.real + 1j * np.abs(path.imag))

    def _phase(self, rho: Array, z: Array) -> Array:
        defocus = np.outer(self._path(self.optics.n_immersion, rho), z)
        return np.asarray(self.wavenumber * (self._aberration(rho)[:, None] + defocus))

    def _best_focus(self) -> float:
        """Find the brightest point on the axis, which depth and mismatch move away from z = 0."""
        rho = np.linspace(0, 0.95, 40) * min(1, (self.optics.n_sample or 2) / self.na)
        # Each ring of the pupil focuses where its phase is stationary.
        foci = -np.diff(self._aberration(rho).real) / np.diff(
            self._path(self.optics.n_immersion, rho).real
        )
        if np.ptp(foci) < 1e-3 * self.airy_radius:
            return float(foci.mean())
        z = np.linspace(foci.min(), foci.max(), 401)
        return float(z[self._intensity(np.zeros(1), z)[0].argmax()])

    def _intensity(self, r: Array, z: Array) -> Array:
        ends = self._phase(np.linspace(0, 1, 65), np.array([z.min(), z.max()])).real
        radians = 2 * np.abs(np.diff(ends, axis=0)).sum(0).max()
        radians += self.wavenumber * self.na * r.max()
        panels = ceil(radians / RADIANS_PER_PANEL) + 1
        if panels * len(PANEL_NODES) * max(len(r), len(z)) > MOST_TABLE_ENTRIES:
            raise InputError(
                "This PSF spans too many wavelengths to compute. Check that the pixel size, z step "
                "and sweep are in µm, and that the NA is right."
            )
        rho = (np.add.outer(np.arange(panels), (PANEL_NODES + 1) / 2) / panels).ravel()
        pupil = np.exp(1j * self._phase(rho, z)) * (np.tile(PANEL_WEIGHTS, panels) * rho)[:, None]
        bessel = j0(np.outer(self.wavenumber * self.na * r, rho)) / panels
        return np.asarray((bessel @ pupil.real) ** 2 + (bessel @ pupil.imag) ** 2)

    def intensity(self, r: Array, z: Array, sweep: Array | None = None) -> Array:
        """Return h as (radius, plane), with z counted from the best focus.

        With a `sweep`, each plane is the mean over those offsets from it.
        """

        def exact(radii: Array) -> Array:
            if sweep is None:
                return self._intensity(radii, z + self.focus)
            return np.column_stack(
                [self._intensity(radii, sweep + at).mean(1) for at in z + self.focus]
            )

        return _interpolated(exact, r, self.wavenumber * self.na * r.max())

    def reach(self, z: float) -> float:
        """The radius that holds nearly all the light `z` away from focus."""
        sine = min(self.na / self.optics.n_immersion, 0.9)
        cone = (z + abs(self.optics.defocus_um)) * sine / np.sqrt(1 - sine**2)
        return float(cone + 8 * self.airy_radius)


def _interpolated(profiles: Callable[[Array], Array], r: Array, radians: float) -> Array:
    """Evaluate `profiles` at far fewer radii than `r`, and interpolate.

    An intensity whose field turns by `radians` at most is a polynomial in r^2 of little more than
    that degree, so Chebyshev nodes and the barycentric formula give it to about 1e-8.
    """
    count = ceil(radians + 4 * radians ** (1 / 3)) + 4
    if count >= len(r) or count * len(r) > MOST_TABLE_ENTRIES:
        return profiles(r)
    angles = (np.arange(count) + 0.5) * np.pi / count
    nodes = r.max() * np.cos(angles / 2)
    weights = np.subtract.outer(r**2, nodes**2)
    weights += 1e-100  # a radius may fall on a node
    np.divide(np.sin(angles) * (-1) ** np.arange(count), weights, out=weights)
    return np.asarray(np.maximum(weights @ profiles(nodes) / weights.sum(1, keepdims=True), 0))


def _through_pinhole(emission: Array, r: Array, pinhole: float) -> Array:
    """Convolve radial profiles with a disc: each ring adds the arc of it that the disc covers."""
    rings, light = r[:-1] + r[1] / 2, emission[:-1] + emission[1:]
    blocks = []
    for here in np.array_split(np.maximum(r, 1e-9)[:, None], ceil(len(r) / PINHOLE_BLOCK)):
        near = slice(*np.searchsorted(rings, (here.min() - pinhole, here.max() + pinhole)))
        ring = rings[near]
        arc = np.arccos(np.clip((here**2 + ring**2 - pinhole**2) / (2 * here * ring), -1, 1))
        blocks.append(arc * ring @ light[near])
    return np.concatenate(blocks)


def _sweep_planes(optics: PsfSettings, objective: Objective) -> Array:
    """The foci at evenly spaced moments of the exposure, close enough to miss no detail."""
    if optics.sweep_um is None:
        raise InputError("A focus sweep needs its range in µm (sweep_um).")
    depth_of_field = optics.n_immersion * optics.wavelength_nm / 1000 / objective.na**2
    count = min(max(ceil(4 * optics.sweep_um / depth_of_field), 65), 4001) | 1
    moments = (np.arange(count) + 0.5) / count * 2 - 1
    if optics.sweep == "sinusoidal":
        moments = np.sin(np.pi / 2 * moments)
    return np.asarray(moments * optics.sweep_um / 2)


def optical_psf(optics: PsfSettings, z: Array, shape: tuple[int, int], pixel: Array) -> Array:
    """Return the planes at `z` of the PSF that `optics` describes, on (height, width) pixels."""
    objective = Objective(optics, optics.wavelength_nm)

    def profiles(radii_px: Array) -> Array:
        r = radii_px * pixel[1]
        if optics.psf_model == "focus-sweep":
            return objective.intensity(r, z, _sweep_planes(optics, objective))
        emission = objective.intensity(r, z)
        if optics.psf_model != "confocal":
            return emission
        laser = Objective(optics, optics.excitation_nm or EXCITATION_RATIO * optics.wavelength_nm)
        pinhole = max(optics.pinhole_airy * objective.airy_radius, r[1])
        return np.asarray(laser.intensity(r, z) * _through_pinhole(emission, r, pinhole))

    subdivisions = max(3, ceil(12 * pixel.max() / objective.airy_radius))
    return pixel_average(profiles, shape, min(subdivisions, 64), pixel[0] / pixel[1])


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
