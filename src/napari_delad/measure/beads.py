"""The health of a microscope, from beads: widths, asymmetry, aberrations and channel shifts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import hypot
from textwrap import fill
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage, signal, spatial

from napari_delad.errors import InputError
from napari_delad.image import Array
from napari_delad.psf.bead_fit import FittedPsf, blurred, fit_pupil
from napari_delad.psf.beads import Beads, Spot, sampled
from napari_delad.psf.build import psf_on_grid
from napari_delad.psf.measure import NOTICEABLE_RAD, fwhm
from napari_delad.settings.psf import PsfSettings

PER_FWHM, REACH_FWHMS = 16, 2  # how finely and how far a profile is sampled
TOP = 0.85  # the share of its height above which a profile's centroid is its peak
POSITION, WIDTHS, ELLIPSE = slice(0, 3), slice(3, 6), slice(6, 8)
DIRECTIONS = np.radians([0, 45, 90, 135])
# Beyond these, a width is called wide or narrow, a bead asymmetric and a channel shifted.
WIDE, NARROW, ASYMMETRIC, SHIFTED_FWHMS = 1.25, 0.85, 0.15, 0.25
LARGEST_BEAD_FWHMS = 0.8  # the diameter up to which its share of a width is known without optics
FEWEST_VOXELS = 2  # across a FWHM


@dataclass(frozen=True)
class BeadReport:
    """What an image of beads tells of its microscope. Printing it gives the report.

    Lengths are in µm, in columns that end in "_um". Along an axis whose step is unknown they are in
    voxels, and the columns end in "_px". docs/beads.md lists the columns.
    """

    table: pd.DataFrame
    """A row for each usable bead of each channel: its position, widths and asymmetry."""
    summary: pd.DataFrame
    """A row for each channel and axis: the median width against theory, and the shift."""
    fits: dict[int, FittedPsf]
    """The fitted model of each channel whose optics are known."""
    verdict: str
    details: tuple[str, ...]
    """For each channel, its beads, asymmetry and fit in words."""
    notes: tuple[str, ...]
    """What was read, assumed and left out."""

    def __str__(self) -> str:
        parts = (fill(text, 100) for text in (*self.details, " ".join(self.notes)) if text)
        return "\n\n".join([fill(self.verdict, 100), self.widths_text(), *parts])

    def table_csv(self) -> str:
        """Return the table of the beads as CSV."""
        return str(self.table.to_csv(index=False, float_format="%.6g", lineterminator="\n"))

    def widths_text(self) -> str:
        """Return the summary as aligned text, without its empty columns."""
        shown = self.summary.dropna(axis="columns", how="all")
        return str(shown.to_string(index=False, na_rep="", float_format="{:.3f}".format))


class ChannelBeads(NamedTuple):
    number: int
    beads: Beads
    optics: PsfSettings | None
    """None if they are too little known for a model."""


def bead_report(
    channels: Sequence[ChannelBeads],
    spacing_um: Sequence[float | None],
    bead_um: float | None,
    notes: Sequence[str] = (),
) -> BeadReport:
    """Measure the beads of each channel. `spacing_um` is along z, y and x; None where unknown."""
    steps = np.array([step or np.nan for step in spacing_um])
    measured = [_Channel(*channels[0], None, steps, bead_um)]
    measured += [_Channel(*each, measured[0], steps, bead_um) for each in channels[1:]]
    if bead_um is None:
        notes = [*notes, "The beads' size (bead_um) is not known, so the widths include it."]
    notes = [*notes, *dict.fromkeys(note for each in measured for note in each.limits())]
    several = len(channels) > 1 or channels[0].number > 0
    verdicts = [f"Channel {each.number}: " * several + each.verdict() for each in measured]
    return BeadReport(
        pd.concat([each.table() for each in measured], ignore_index=True),
        pd.concat([each.summary() for each in measured], ignore_index=True),
        {each.number: each.fit for each in measured if each.fit},
        " ".join(verdicts),
        tuple(f"Channel {each.number}: " * several + each.details() for each in measured),
        tuple(notes),
    )


def measure_bead(volume: Array, centre: Array, guess: Array, aspect: float = 1) -> Array:
    """Return a bead's `POSITION` and `WIDTHS` in voxels along z, y and x, and its `ELLIPSE`.

    `guess` is a rough FWHM on each axis, and `aspect` a pixel's height over its width. The ellipse
    is (b, c) in ``1 / FWHM^2 ~ 1 + b cos(2 phi) + c sin(2 phi)``, with phi from x towards y.
    """
    units = guess * (1, aspect**-0.5, aspect**0.5) / PER_FWHM
    far = np.arange(-REACH_FWHMS * PER_FWHM, REACH_FWHMS * PER_FWHM + 1)
    # Each profile is a mean of its close neighbours, which lowers the noise and keeps the width.
    near = np.array([-1, 0, 1]) * PER_FWHM / 8

    def around(*offsets: Array) -> Array:
        axes = zip(centre, units, offsets, strict=True)
        values, inside = sampled(volume, [at + unit * steps for at, unit, steps in axes])
        return np.where(inside, values, np.nan)

    depth = np.nan
    if len(volume) > 1:
        # Spherical aberration skews the profile, and so parts the focus from the centroid.
        depth, focus = _width_and_peak(around(far, near, near).mean((1, 2)))
        centre = np.add(centre, (focus * units[0], 0, 0))
    plane = around(near * (len(volume) > 1), far, far).mean(0)
    # Coma skews the plane likewise, and the profiles are to cross at its peak.
    core = np.nan_to_num(plane) * (np.hypot(far[:, None], far) <= PER_FWHM / 2)
    top = np.maximum(core - TOP * core.max(), 0)
    peak = np.reshape(ndimage.center_of_mass(top) if top.any() else [far[-1]] * 2, (2, 1, 1))
    across = []
    for turn in np.exp(1j * DIRECTIONS):
        points = (far + 1j * near[:, None]) * turn
        lines = ndimage.map_coordinates(
            plane, peak + np.array([points.imag, points.real]), order=1, cval=np.nan
        )
        across.append(_width_and_peak(lines.mean(0))[0])
    x, rising, y, falling = inverse = np.power(across, -2.0)
    ellipse = np.array([x - y, rising - falling]) / (2 * inverse.mean())
    return np.concatenate([centre, units * (depth, across[2], across[0]), ellipse])


def _width_and_peak(profile: Array) -> tuple[float, float]:
    """Return the FWHM of a profile's middle peak, and the peak's distance from the middle.

    Both are in samples. The width is NaN if the profile does not fall to half on both sides.
    """
    known = np.isfinite(profile)
    if known.sum() < PER_FWHM:
        return np.nan, 0
    at = np.flatnonzero(known) - len(profile) // 2
    # A local quartic evens out the noise, which would raise the peak, and keeps the peak's height.
    line = signal.savgol_filter(profile[known], PER_FWHM - 3, 4)
    middle = np.where(np.abs(at) <= PER_FWHM / 2, line, 0)
    peak, half, width = int(middle.argmax()), middle.max() / 2, 0.0
    for side in (line[peak:], line[peak::-1]):
        if half <= 0 or not (below := int((side < half).argmax())):
            return np.nan, 0
        width += below - (half - side[below]) / (side[below - 1] - side[below])
    return width, float(np.average(at, weights=np.maximum(middle - TOP * middle.max(), 0)))


def _model_widths(psf: Array) -> Array:
    """Return the widths of a simulated PSF, measured as those of a bead are."""
    psf = psf.reshape(-1, *psf.shape[-2:])
    centre = ndimage.center_of_mass(np.maximum(psf - psf.max() / 2, 0))
    return measure_bead(psf, np.array(centre), np.array(fwhm(psf)))[WIDTHS]


def _asymmetry(b: Array, c: Array) -> tuple[Array, Array]:
    """Return by what share an ellipse is longer than wide, and its long axis in degrees."""
    size = np.minimum(np.hypot(b, c), 0.99)
    return np.sqrt((1 + size) / (1 - size)) - 1, np.degrees(np.arctan2(-c, -b)) / 2 % 180


def matched_shifts(ours: Array, theirs: Array, reach: float) -> Array:
    """Return how far each position lies from its partner in `theirs`; none if too few have one.

    The shifts of partners agree laterally within about `reach`.
    """
    tree = spatial.KDTree(theirs[:, 1:])
    # The nearest bead may be another, so the shift that most beads agree on is found first.
    nearest = tree.query(ours[:, 1:], list(range(1, min(len(theirs), 4) + 1)))[1]
    offsets = (ours[:, None, 1:] - theirs[nearest, 1:]).reshape(-1, 2)
    votes = spatial.KDTree(offsets).query_ball_point(offsets, reach, return_length=True)
    usual = offsets[np.lexsort((np.linalg.norm(offsets, axis=1), -votes))[0]]
    distances, partners = tree.query(ours[:, 1:] - usual)
    shifts = (ours - theirs[partners])[distances < 2 * reach]
    # One pair proves nothing, unless its two images overlap.
    enough = len(shifts) >= max(min(len(ours), len(theirs)) / 2, 2)
    return np.asarray(shifts if enough or np.hypot(*usual) < 3 * reach else shifts[:0])


class _Channel:
    """The measurements of one channel. Widths and shifts are in voxels, along z, y and x."""

    def __init__(
        self,
        number: int,
        beads: Beads,
        optics: PsfSettings | None,
        reference: "_Channel | None",
        steps: Array,
        bead_um: float | None,
    ) -> None:
        self.number, self.beads, self.steps, self.bead_um = number, beads, steps, bead_um
        self.axes = {axis: i for i, axis in enumerate("zyx") if i or len(beads.volume) > 1}
        self.rows = np.array(list(map(self._measure, beads.usable)))
        typical = pd.DataFrame(self.rows).median().to_numpy()
        self.widths, self.ellipse = typical[WIDTHS], typical[ELLIPSE]
        self.reference, self.shifts = number, np.empty((0, 3))
        if reference is not None:
            self.reference = reference.number
            positions = self.rows[:, POSITION], reference.rows[:, POSITION]
            self.shifts = matched_shifts(*positions, beads.fwhm_px[1])
        self.fit, self.refusal = None, ""
        try:
            self.fit = None if optics is None else fit_pupil(beads, optics, bead_um or 0)
        except InputError as error:
            optics, self.refusal = None, f"No model was fitted. {error}"
        unknown: Array = np.full(3, np.nan)
        self.theory, self.expected = self._in_theory(optics) if optics else (unknown, unknown)
        self.corrected = self._without_bead()

    def _measure(self, bead: Spot) -> Array:
        """Measure a bead above the median of its own surroundings, since light can be uneven."""
        guess, volume = self.beads.fwhm_px, self.beads.volume
        first = np.maximum(bead.centre - 5 * guess, 0).astype(int)
        box = volume[tuple(map(slice, first, (bead.centre + 5 * guess + 1).astype(int)))]
        level = np.nanmedian(box[round(bead.centre[0]) - first[0]])
        aspect = float(np.nan_to_num(self.steps[1] / self.steps[2], nan=1))
        found = measure_bead(box - level, bead.centre - first, guess, aspect)
        found[POSITION] += first
        return found

    def _in_theory(self, optics: PsfSettings) -> tuple[Array, Array]:
        """Return the widths of a point and of a bead under ideal optics, on the same voxels."""
        guess, steps = self.beads.fwhm_px, np.nan_to_num(self.steps, nan=1)
        shape = (2 * np.ceil(REACH_FWHMS * guess).astype(int) + 7).tolist()
        shape[0] = shape[0] if "z" in self.axes else 1
        point = psf_on_grid(optics.with_zernike([0] * 5), tuple(shape), steps)
        return _model_widths(point), _model_widths(blurred(point, steps, self.bead_um or 0))

    def _without_bead(self) -> Array:
        """Return the widths that a point would have; NaN where that cannot be told."""
        if self.bead_um is None:
            return np.full(3, np.nan)
        if self.fit is not None and self.fit.explains_beads:
            # The model gives the bead's share, and the widths themselves stay the measured ones.
            psf = self.fit.psf
            bead = blurred(psf, self.steps[-psf.ndim :], self.bead_um)
            return np.asarray(self.widths * _model_widths(psf) / _model_widths(bead))
        # Variances add, and a sphere's is a twentieth of its diameter squared.
        diameter = self.bead_um / self.steps
        small = np.where(diameter < LARGEST_BEAD_FWHMS * self.widths, diameter, np.nan)
        return np.asarray(np.sqrt(self.widths**2 - 8 * np.log(2) * small**2 / 20))

    @property
    def ratios(self) -> Array:
        """The widths over those of theory: of a point if they are known, and else of a bead."""
        known = np.isfinite(self.corrected)
        return np.asarray(
            np.where(known, self.corrected / self.theory, self.widths / self.expected)
        )

    def table(self) -> pd.DataFrame:
        centres, widths = self.rows[:, POSITION], self.rows[:, WIDTHS]
        columns = {"channel": self.number, "bead": np.arange(len(centres))}
        columns |= {axis: centres[:, i] for axis, i in self.axes.items()}
        columns["height"] = np.array([bead.height for bead in self.beads.usable])
        for axis, i in self.axes.items():
            unit, step = ("um", self.steps[i]) if self.steps[i] > 0 else ("px", 1)
            columns[f"fwhm_{axis}_{unit}"] = widths[:, i] * step
        columns["asymmetry"], columns["long_axis_deg"] = _asymmetry(*self.rows[:, ELLIPSE].T)
        return pd.DataFrame(columns)

    def summary(self) -> pd.DataFrame:
        lengths = {
            "fwhm": self.widths,
            "spread": pd.DataFrame(self.rows[:, WIDTHS]).std().to_numpy(),
            "without_bead": self.corrected,
            "theory": self.theory,
        }
        columns = {"channel": self.number, "axis": list("zyx"), "fwhm_px": self.widths}
        columns |= {f"{name}_um": self.steps * values for name, values in lengths.items()}
        columns |= {
            "ratio": self.ratios,
            "shift_px": self.shift,
            "shift_um": self.shift * self.steps,
        }
        return pd.DataFrame(columns).iloc[list(self.axes.values())]

    @property
    def shift(self) -> Array:
        return np.asarray(pd.DataFrame(self.shifts).median())

    def verdict(self) -> str:
        faults = list(self._faults())
        if faults:
            return " ".join(faults)
        if np.isnan([*self.ellipse, *self.widths[list(self.axes.values())]]).any():
            return "The beads could not be measured whole. Image a larger volume around them."
        if np.isnan(self.ratios).all():
            return "The PSF is nearly round. Without the optics, its widths cannot be judged."
        text = f"The PSF is nearly round, and within {WIDE - 1:.0%} of the widths in theory."
        return (
            f"The microscope is in good order. {text}"
            if self.fit and self.fit.aberrations
            else text
        )

    def _faults(self) -> Iterator[str]:
        if self.refusal:
            yield self.refusal
        if _asymmetry(*self.ellipse)[0] > ASYMMETRIC:
            yield (
                f"The PSF is asymmetric: {self._shape()}. Look for astigmatism, vibration, a DIC "
                "prism left in, a scanner that is out of step, or a laser's linear polarisation."
            )
        ratios = {axis: self.ratios[i] for axis, i in self.axes.items()}
        if wide := [f"{r - 1:.0%} along {axis}" for axis, r in ratios.items() if r > WIDE]:
            unsized = " The beads' own size may be the cause." * (self.bead_um is None)
            yield (
                f"The PSF is wider than in theory, by {', '.join(wide)}.{unsized} Check that the "
                "lens is clean, its iris open, and the immersion and the coverslip right."
            )
        if narrow := [f"{1 - r:.0%} along {axis}" for axis, r in ratios.items() if r < NARROW]:
            yield (
                f"The PSF is narrower than these optics allow, by {', '.join(narrow)}. Check the "
                "voxel size, the NA, the wavelength, the kind of microscope and the beads' size."
            )
        if self.fit is not None and not self.fit.explains_beads:
            yield "The model does not explain the beads, so their aberrations are not known."
        elif self.fit is not None:
            terms = self.fit.optics.zernike
            sizes = abs(terms[0]), hypot(*terms[1:3]), hypot(*terms[3:])
            named = zip(("spherical aberration", "astigmatism", "coma"), sizes, strict=True)
            if large := [
                f"{name} ({size:.2f} rad)" for name, size in named if size > NOTICEABLE_RAD
            ]:
                yield f"The optics have {' and '.join(large)}."
        shift = self.shift
        far = [a for a, i in self.axes.items() if abs(shift[i]) > SHIFTED_FWHMS * self.widths[i]]
        if far:
            yield (
                f"It is shifted against channel {self.reference} by {self._lengths(shift, far)}. "
                "Register the channels before you measure colocalisation."
            )

    def details(self) -> str:
        beads = self.beads
        left_out = f" (left out: {beads.left_out})" if beads.left_out else ""
        text = f"{len(beads.usable)} of {len(beads.spots)} beads were measured{left_out}. "
        text += f"FWHM: {self._lengths(self.widths, list(self.axes))}; {self._shape()}."
        if len(self.shifts):
            shift = self._lengths(self.shift, list(self.axes))
            text += f" Shift against channel {self.reference}: {shift}."
        return f"{text} {self.fit.describe()}" if self.fit else text

    def limits(self) -> Iterator[str]:
        """Yield what the report lacks or may have wrong."""
        if "z" not in self.axes:
            yield "One plane gives no axial width and no aberrations."
        if unknown := [axis for axis, i in self.axes.items() if np.isnan(self.steps[i])]:
            yield f"Lengths along {', '.join(unknown)} are in px, since the step is not known."
        if coarse := [axis for axis, i in self.axes.items() if self.widths[i] < FEWEST_VOXELS]:
            yield f"The voxels are too coarse along {', '.join(coarse)}, so that width reads high."
        if cut := [axis for axis, i in self.axes.items() if np.isnan(self.widths[i])]:
            yield f"The beads do not fall to half their height along {', '.join(cut)}."
        if self.bead_um and np.isnan(self.corrected[2]) and self.steps[2] > 0:
            yield "The beads are too large to take their size out of the widths without a model."
        if self.reference != self.number and not len(self.shifts):
            yield f"Channels {self.reference} and {self.number} share too few beads for a shift."

    def _shape(self) -> str:
        share, angle = map(float, _asymmetry(*self.ellipse))
        if not share > 0.05:
            return "the beads are round" if share >= 0 else "the beads' shape is not known"
        where = {0: "along x than along y", 3: "along y than along x"}.get(round(angle / 30) % 6)
        where = where or f"at {angle:.0f}° from x towards y than across"
        return f"the beads are {share:.0%} wider {where}"

    def _lengths(self, voxels: Array, axes: list[str]) -> str:
        return ", ".join(
            f"{axis} {voxels[i] * self.steps[i]:.3f} µm"
            if self.steps[i] > 0
            else f"{axis} {voxels[i]:.2f} px"
            for axis, i in self.axes.items()
            if axis in axes
        )
