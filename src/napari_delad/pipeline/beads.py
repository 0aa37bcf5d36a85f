"""Open an image of beads and settle its optics, for the API, the command and the dock alike."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from napari_delad.errors import InputError, warning
from napari_delad.image import MOST_FRAME_PIXELS, Array, as_source, check_axes, check_size
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.io.recipes import combined
from napari_delad.pipeline.resolve import Resolver
from napari_delad.psf.bead_fit import FittedPsf, fit_pupil
from napari_delad.psf.beads import find_beads
from napari_delad.settings.beads import BeadSettings
from napari_delad.settings.psf import MODE_MODELS, PsfSettings
from napari_delad.settings.recipe import CHOSEN, Recipe

if TYPE_CHECKING:
    from napari_delad.measure.beads import BeadReport

BeadSource = ArrayLike | str | os.PathLike[str]
LAYOUTS = {2: "YX", 3: "ZYX", 4: "CZYX"}
MOST_GUESSED_CHANNELS = 4


def fit_beads(image: BeadSource, bead_um: float | None = None, **settings: Any) -> FittedPsf:
    """Fit the microscope's pupil model to beads, which gives a PSF free of noise.

    Parameters
    ----------
    image : array_like or path
        One channel's plane or stack of sparse fluorescent beads, or a file that holds one.
    bead_um : float, optional
        The beads' diameter. Without it, their size stays in the PSF.
    **settings
        `na`, `pixel_um`, `z_step_um`, `wavelength_nm`, `psf_model` and the other PSF settings in
        docs/settings.md, as far as the file does not state them.

    Returns
    -------
    FittedPsf
        The `psf` on the image's voxels, its `aberrations`, and its `misfit`. Check
        `explains_beads`, or read `describe()`, before you use it.

    Examples
    --------
    >>> from napari_delad import simulate_psf
    >>> optics = {"na": 1.2, "n_immersion": 1.333, "pixel_um": 0.1, "z_step_um": 0.25}
    >>> bead = simulate_psf("gibson-lanni", 11, spherical=0.4, **optics)
    >>> fit = fit_beads(np.random.default_rng(0).poisson(100 + 1e6 * bead), **optics)
    >>> fit.explains_beads, round(fit.aberrations["spherical"], 1)
    (True, 0.4)
    """
    return open_beads(image, combined(None, None, settings)).fitted(bead_um)


def measure_beads(image: BeadSource, bead_um: float | None = None, **settings: Any) -> "BeadReport":
    """Report on a microscope's health from an image of beads.

    Parameters
    ----------
    image : array_like or path
        A plane or stack of sparse fluorescent beads, with any channels, or a file that holds one.
    bead_um : float, optional
        The beads' diameter. Without it, the widths include the beads' size.
    **settings
        `axes` and the optics, as for `fit_beads`. Without optics the report has no theory and no
        aberrations, and says so.

    Returns
    -------
    BeadReport
        A `table` with a row for each bead, a `summary` for each channel and axis, the `fits` and a
        `verdict`. Printing it gives the whole report.

    Examples
    --------
    >>> y, x = np.ogrid[-32:32, -32:32]
    >>> report = measure_beads(100 + 900 * np.exp(-(x**2) / 8 - y**2 / 18), pixel_um=0.05)
    >>> report.summary["fwhm_um"].round(2).tolist()
    [0.35, 0.24]
    >>> report.verdict[:52]
    'The PSF is asymmetric: the beads are 50% wider along'
    """
    return open_beads(image, combined(None, None, settings)).report(bead_um)


@dataclass(frozen=True)
class BeadImage:
    """An image of beads, with the settings that were typed, read or assumed for it."""

    pixels: Any
    axes: str
    header: Header
    optics: PsfSettings
    notes: tuple[str, ...]

    @property
    def channel_count(self) -> int:
        return int(self.pixels.shape[self.axes.index("C")]) if "C" in self.axes else 1

    @property
    def spacing_um(self) -> tuple[float | None, ...]:
        """The voxel's size along z, y and x, as far as it is known."""
        pixel = self.optics.pixel_um
        sides = (pixel, pixel) if pixel else self.header.oblong_pixel_um or (None, None)
        return self.optics.z_step_um if "Z" in self.axes else None, *sides

    def channel(self, number: int) -> Array:
        """Read one channel as YX or ZYX."""
        pixels = self.pixels[tuple(number if axis == "C" else slice(None) for axis in self.axes)]
        check_size(pixels.shape, "bead image", 4 * MOST_FRAME_PIXELS)
        axes = self.axes.replace("C", "")
        return np.asarray(pixels).transpose([axes.index(a) for a in "ZYX" if a in axes])

    def lacking(self, number: int) -> str:
        """Return what a model of this channel needs and does not have; "" if nothing."""
        optics, modes = self.optics, self.optics.channel_modes
        if modes and modes[number] not in MODE_MODELS:
            return f"a kind of microscope that has one, which {modes[number]} is not"
        needed = {"the NA (na)": optics.na, "a square pixel's size (pixel_um)": optics.pixel_um}
        if "Z" in self.axes:
            needed["the z step (z_step_um)"] = optics.z_step_um
        missing = " and ".join(
            ", ".join(n for n, value in needed.items() if not value).rsplit(", ", 1)
        )
        if missing or optics.psf_model in MODE_MODELS.values():
            return missing
        return f"one of these as psf_model: {', '.join(MODE_MODELS.values())}"

    def fitted(self, bead_um: float | None, number: int | None = None) -> FittedPsf:
        """Fit the model to a channel, whose `number` is needed only if there are several."""
        bead_um = BeadSettings.checked({"bead_um": bead_um}).bead_um
        number = self.only_channel() if number is None else number
        if lacking := self.lacking(number):
            raise InputError(f"Fitting a model to beads needs {lacking}.")
        fit = fit_pupil(
            find_beads(self.channel(number)), self.optics.of_channel(number), bead_um or 0
        )
        unsized = ["The beads' size (bead_um) is not known, so it stays in the PSF."]
        return replace(fit, notes=(*self.notes, *unsized * (bead_um is None)))

    def report(self, bead_um: float | None) -> "BeadReport":
        """Measure every channel that shows beads. Only if none does is that an error."""
        # Imported here so that a PSF does not wait for pandas.
        from napari_delad.measure.beads import ChannelBeads, bead_report

        bead_um = BeadSettings.checked({"bead_um": bead_um}).bead_um
        channels, notes = [], list(self.notes)
        for number in range(self.channel_count):
            try:
                if self.optics.passes_through(number):
                    raise InputError("It is transmitted light.")
                beads = find_beads(self.channel(number))
            except InputError as error:
                if self.channel_count == 1:
                    raise
                notes.append(f"Channel {number} was left out. {error}")
                continue
            if lacking := self.lacking(number):
                notes.append(f"No theory and no aberrations are given: a model needs {lacking}.")
            optics = None if lacking else self.optics.of_channel(number)
            channels.append(ChannelBeads(number, beads, optics))
        if not channels:
            raise InputError(" ".join(notes[len(self.notes) :]))
        return bead_report(channels, self.spacing_um, bead_um, list(dict.fromkeys(notes)))

    def only_channel(self) -> int:
        if self.channel_count > 1:
            raise InputError(
                f"The image has the axes {self.axes}, and a PSF comes from one channel. "
                "Give that alone, or if its planes are depths, give the axes as ZYX."
            )
        return 0


def open_beads(image: BeadSource, recipe: Recipe, header: Header | None = None) -> BeadImage:
    """Settle the axes and optics of an image of beads. `header` is for an array that has one."""
    if isinstance(image, str | os.PathLike):
        pixels, header = open_image(os.fspath(image))
    else:
        pixels, header = as_source(image), header or Header()
    shape = pixels.shape
    guess = "CYX" if len(shape) == 3 and shape[0] <= MOST_GUESSED_CHANNELS else None
    stated = recipe.axes or header.axes or guess or LAYOUTS.get(len(shape), "")
    axes = stated.replace("S", "C")
    if not {"Y", "X"} <= set(axes) <= set("CZYX") or len(set(axes)) < len(axes):
        raise InputError(
            f"The image has the shape {shape} and the axes {stated or 'of no bead image'}. Beads "
            "must be a plane or a stack, with or without channels. Give one time point, or if its "
            "planes are depths, give the axes as ZYX."
        )
    check_axes(axes, shape)
    resolver = Resolver(recipe.only(*CHOSEN), shape, replace(header, axes=axes))
    try:
        notes = resolver.resolved().notes
    except InputError as error:  # what refuses a run leaves the widths measurable
        notes = (warning(str(error)),)
    opened = BeadImage(pixels, axes, header, resolver.recipe().psf, notes)
    for name, values in opened.optics.channel_lists().items():
        if len(values) != opened.channel_count:
            raise InputError(
                f"{name} is given for {len(values)} channels, and the image has "
                f"{opened.channel_count}."
            )
    return opened
