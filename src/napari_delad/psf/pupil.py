"""The pupil function of an objective: the vectorial Gibson-Lanni model with Zernike terms.

At the pupil's radius rho and angle phi, for a focus that lies z deeper than the best one,

    P_m(rho, phi, z) = a_m(rho) exp(i (m phi + k OPD(rho, z) + sum_j c_j Z_j(rho, phi)))
    h(x, y, z)       = sum_m | Fourier transform of P_m |^2

OPD is the optical path through sample, coverslip and immersion, less its design value. The scalar
model has a_0 = 1 alone. The vectorial one is that of a freely rotating dipole, with m from -2 to 2.

References
----------
Gibson and Lanni, J. Opt. Soc. Am. A 9, 154 (1992). Richards and Wolf, Proc. R. Soc. A 253, 358
(1959). Noll, J. Opt. Soc. Am. 66, 207 (1976).
"""

from math import ceil

import numpy as np

from napari_delad.errors import InputError
from napari_delad.image import Array
from napari_delad.settings.psf import PsfSettings

PANEL_NODES, PANEL_WEIGHTS = np.polynomial.legendre.leggauss(16)
RADIANS_PER_PANEL = 12
MOST_TABLE_ENTRIES = 2**26
FOCUS_STEP_UM = 0.02  # to which the best focus is found, counted from the depth
ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)


class Pupil:
    """The pupil at one wavelength. Lengths are in µm, and phases in radians.

    With `refocus`, z = 0 is the brightest point on the axis. Without it, the Zernike terms do not
    move z = 0, so that the PSF changes smoothly with them.
    """

    def __init__(self, optics: PsfSettings, wavelength_nm: float, refocus: bool = True) -> None:
        if optics.na is None:
            raise InputError("Simulating this PSF needs the objective's numerical aperture (na).")
        self.optics, self.na = optics, optics.na
        self.wavenumber = 2000 * np.pi / wavelength_nm
        self.airy_radius = 0.61 * wavelength_nm / 1000 / self.na
        self.depth_of_field = optics.n_immersion * wavelength_nm / 1000 / self.na**2
        # The terms are stated at the emission wavelength, and the same path turns a laser further.
        terms = np.multiply(optics.zernike, optics.wavelength_nm / wavelength_nm)
        self._terms, self.focus = terms * refocus, 0.0
        self.focus = self._best_focus() - optics.defocus_um
        self._terms = terms

    def round_phase(self, rho: Array, z: Array) -> Array:
        """Return the part of the phase that does not depend on phi, as (rho, z).

        It is complex, since light past the critical angle decays with the depth.
        """
        o = self.optics
        layers = [
            (o.depth_um, o.n_sample or o.n_immersion),
            (o.coverslip_um, o.n_coverslip),
            (o.working_distance_um, o.n_immersion),
            (-o.design_coverslip_um, o.design_n_coverslip),
            (-o.working_distance_um, o.design_n_immersion or o.n_immersion),
        ]
        path = np.sum([thickness * index * self._cos(index, rho) for thickness, index in layers], 0)
        phase = self.wavenumber * (path.real + 1j * np.abs(path.imag))
        phase += self._terms[0] * 5**0.5 * (6 * rho**4 - 6 * rho**2 + 1)
        defocus = self.wavenumber * o.n_immersion * self._cos(o.n_immersion, rho).real
        return np.asarray(phase[:, None] - np.outer(defocus, z + self.focus))

    def angular_phase(self, rho: Array, phi: Array) -> Array:
        """Return the phase of astigmatism and coma. The angle phi runs from x towards y."""
        _, straight, oblique, along_x, along_y = self._terms
        astigmatism = 6**0.5 * rho**2 * (straight * np.cos(2 * phi) + oblique * np.sin(2 * phi))
        coma = 8**0.5 * (3 * rho**3 - 2 * rho) * (along_x * np.cos(phi) + along_y * np.sin(phi))
        return np.asarray(astigmatism + coma)

    def amplitudes(self, rho: Array) -> list[tuple[int, Array]]:
        """Return each order m with its a_m."""
        if not self.optics.vectorial:
            return [(0, np.ones(rho.shape, complex))]
        n_i = self.optics.n_immersion
        n_s = self.optics.n_sample or n_i
        cos_i, cos_s = self._cos(n_i, rho), self._cos(n_s, rho)
        # Fresnel's transmission of s and p waves, over the root of cos_i for an aplanatic lens.
        t_s = np.sqrt(cos_i) / (n_i * cos_i + n_s * cos_s)
        t_p = np.sqrt(cos_i) / (n_s * cos_i + n_i * cos_s)
        first, second = t_p * self.na * rho / n_s, (t_p * cos_s - t_s) / 2**0.5
        return [(0, t_p * cos_s + t_s), (1, first), (-1, first), (2, second), (-2, second)]

    def quadrature(self, radius: float, z: Array) -> tuple[Array, Array]:
        """Return nodes and weights for integrals over rho d rho, out to `radius` at planes `z`."""
        ends = self.round_phase(np.linspace(0, 1, 65), np.array([z.min(), z.max()])).real
        radians = 2 * np.abs(np.diff(ends, axis=0)).sum(0).max()
        radians += self.wavenumber * self.na * radius
        panels = ceil(radians / RADIANS_PER_PANEL) + 1
        if panels * len(PANEL_NODES) * max(radians / 2, len(z)) > MOST_TABLE_ENTRIES:
            raise InputError(
                "This PSF spans too many wavelengths to compute. Check that the pixel size, z step "
                "and sweep are in µm, and that the NA is right."
            )
        # A matched index has no kink at the critical angle, and any other gets a panel's end there.
        critical = min((self.optics.n_sample or 2) / self.na, 1)
        edges = np.unique(np.append(np.linspace(0, 1, panels + 1), critical))
        half = np.diff(edges)[:, None] / 2
        rho = (edges[:-1, None] + half * (PANEL_NODES + 1)).ravel()
        return rho, (half * PANEL_WEIGHTS).ravel() * rho

    def reach(self, z: float) -> float:
        """Return the radius that holds nearly all the light `z` away from the focus."""
        sine = min(self.na / self.optics.n_immersion, 0.9)
        cone = (z + abs(self.optics.defocus_um)) * sine / np.sqrt(1 - sine**2)
        return float(cone + 8 * self.airy_radius)

    def _cos(self, index: float, rho: Array) -> Array:
        """Return the cosine of a ray's angle in a medium; imaginary past the critical angle."""
        return np.asarray(np.sqrt(1 - (self.na * rho / index) ** 2 + 1e-12 + 0j))

    def _best_focus(self) -> float:
        """Find the brightest point on the axis, which depth and aberrations move."""
        rho = np.linspace(0, 0.95, 40) * min(1, (self.optics.n_sample or 2) / self.na)
        # Each ring of the pupil focuses where its phase is stationary.
        at_0, at_1 = np.diff(self.round_phase(rho, np.arange(2)).real, axis=0).T
        foci = at_0 / (at_0 - at_1)
        # Astigmatism and coma move the focus too, as does the phase of supercritical light.
        supercritical = self.optics.vectorial and (self.optics.n_sample or 2) < self.na
        spread = (np.abs(self._terms[1:]).sum() + supercritical) * self.depth_of_field
        if np.ptp(foci) + spread < 1e-3 * self.airy_radius:
            return float(foci.mean())
        z = np.linspace(foci.min() - spread, foci.max() + spread, 201)
        rho, weights = self.quadrature(0, z)
        angular = np.exp(1j * self.angular_phase(rho[:, None], ANGLES))
        rings = np.array([angular @ np.exp(1j * m * ANGLES) * a for m, a in self.amplitudes(rho)])

        def brightest(z: Array) -> float:
            fields = rings * weights @ np.exp(1j * self.round_phase(rho, z))
            return float(z[np.square(np.abs(fields)).sum(0).argmax()])

        near = brightest(z) + np.linspace(-1, 1, 81) * max(z[1] - z[0], FOCUS_STEP_UM)
        depth = self.optics.depth_um
        return brightest(
            np.unique(np.round((near - depth) / FOCUS_STEP_UM)) * FOCUS_STEP_UM + depth
        )
