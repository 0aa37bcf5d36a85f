"""Find a microscope's aberrations, and the direction of its scan, from a stack of a specimen.

The terms are fitted on the region with the most detail. They are kept only if they explain a second
region clearly better than the PSF without them does.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from math import hypot
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage

from napari_delad.events import Step, relayed
from napari_delad.image import Array, Box
from napari_delad.model.data_terms import Observation, Poisson
from napari_delad.model.operators import blur_operator
from napari_delad.pipeline.dataset import Channel, Dataset
from napari_delad.pipeline.device_check import working_device
from napari_delad.psf.build import psf_on_grid
from napari_delad.psf.depth import TOLERANCE, at_planes, depth_nodes
from napari_delad.psf.measure import describe_aberrations, measure_core
from napari_delad.settings.psf import MODEL_SETTINGS, ZERNIKE_TERMS, PsfSettings
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.aberrations import PARAMETERS, Parameters, fit_round, misfit
from napari_delad.solvers.richardson_lucy import dark_level_under

PHASE = "Fitting aberrations"
REGION = (32, 80, 80)
LEAST_REGION = (10, 32, 32)
PSF_PLANES, PSF_SIDE, PSF_SAMPLES = 33, 65, 100  # the last counts steps of Nyquist's along a side
# The root sum of squares of a PSF that lies in about 16 voxels. With a sharper one, held-out voxels
# cannot be predicted, and any wider PSF would seem better.
SHARPEST_PSF = 0.25
MOST_ROUNDS, SETTLED = 4, 0.12  # the fit ends once no term moves this far in a round
LARGEST_OTHERS = 0.8  # astigmatism and coma together; it would halve the peak
# After one round the terms have about half their size. Under these they would not be kept.
PROMISING_SPHERICAL, PROMISING_OTHERS = 0.1, 0.2
# By what share a PSF must lower the misfit. A specimen's own asymmetry can
# pass for a small aberration, so terms under LARGE_RAD must do more. training/aberrations.py
# prints the range in which these part simulated stacks with and without aberrations.
CLEAR_GAIN, CLEAR_GAIN_IF_LARGE, LARGE_RAD = 0.02, 0.004, 0.4
STANDARD_ERRORS = 3
REVERSED = (
    "The stack is explained clearly better as scanned towards the objective, so later planes were "
    "taken to lie shallower."
)


Report = tuple[float, Callable[[], Array] | None]
"""The progress from 0 to 1, and a function that simulates the PSF so far."""


class SelfCalibration(NamedTuple):
    settings: dict[str, Any]
    notes: tuple[str, ...]


def self_calibrate(dataset: Dataset, recipe: Recipe) -> Generator[Step, None, SelfCalibration]:
    """Fit each channel of a stack whose PSF is simulated, unless the recipe settles its terms."""
    optics, settings, notes = recipe.psf, dict[str, Any](), list[str]()
    given = optics.channel_aberrations or any(getattr(optics, n) is not None for n in ZERNIKE_TERMS)
    wanted = optics.aberrations == "auto" and "aberrations" in MODEL_SETTINGS[optics.psf_model]
    if given or not wanted or not dataset.stack.volumes or recipe.method == "hs":
        return SelfCalibration({}, ())
    nominal, count = dataset.known_psf(recipe), dataset.channels[-1].number + 1
    assert nominal is not None
    found, tried = np.zeros((count, len(ZERNIKE_TERMS))), False
    # The clearest channel comes first, since it decides the direction for all.
    channels = {channel.number: channel for channel in dataset.channels[::-1]}
    first = dataset.clearest_channel()
    channels = {first.number: first} | {n: c for n, c in channels.items() if n != first.number}
    for done, (number, channel) in enumerate(channels.items()):
        if channel.passes_through or channel.blank or channel.dark or channel.looks_transmitted:
            continue
        if (regions := regions_of(channel, dataset.psf_of(channel, nominal), recipe)) is None:
            continue

        def step(report: Report, done: int = done) -> Step:
            return Step(PHASE, (done + report[0]) / len(channels), kernel=report[1])

        own = optics.model_copy(update=settings).of_channel(number)
        open_direction = not tried and "z_direction" not in recipe.origins
        if open_direction and (yield from relayed(_is_reversed(regions, own), step)):
            settings["z_direction"] = "shallower"
            own = own.model_copy(update=settings)
            notes.append(REVERSED)
        found[number], tried = (yield from relayed(_fit_and_check(*regions, own), step)), True
        which = f" in channel {number}" if count > 1 else ""
        if found[number].any():
            notes.append(f"Fitted to the specimen{which}: {describe_aberrations(found[number])}")
        else:
            notes.append(f"No clear aberration was found{which}.")
    if not found.any():
        settings |= {"aberrations": "none"} if tried else {}
    elif count == 1:
        settings |= dict(zip(ZERNIKE_TERMS, found[0].tolist(), strict=True))
    else:
        settings["channel_aberrations"] = tuple(found.ravel().tolist())
    return SelfCalibration(settings, tuple(notes))


@dataclass(frozen=True)
class Region:
    """A small part of a stack of so many `planes`, which lies at a `span` of them."""

    data: Poisson
    span: slice
    planes: int

    def psf(self, optics: PsfSettings, smooth: bool = False) -> Array:
        """Return a PSF that is cut to what the region can show."""
        assert optics.pixel_um and optics.z_step_um
        widest = int(PSF_SAMPLES * optics.nyquist_um[1] / optics.pixel_um) | 1
        side = min(PSF_SIDE, max(widest, 9))
        shape = (min(2 * len(self.data.observation.y) - 1, PSF_PLANES), side, side)
        spacing = np.array([optics.z_step_um, optics.pixel_um, optics.pixel_um])
        return psf_on_grid(optics, shape, spacing, smooth)

    def middle(self, optics: PsfSettings) -> PsfSettings:
        return at_planes(optics, self.planes, self.span)

    def misfit(self, optics: PsfSettings) -> torch.Tensor:
        """Return each voxel's misfit under these optics."""
        y, psf = self.data.observation.y, self.psf(self.middle(optics))
        nodes = depth_nodes(optics, self.planes)
        by_depth = {at - self.span.start: y.new_tensor(self.psf(own)) for at, own in nodes.items()}
        blur = blur_operator(y.new_tensor(psf), by_depth, y.shape, tight=True)
        return misfit(blur, self.data, measure_core(psf, y.shape))


def fit_terms(
    region: Region, optics: PsfSettings, parameters: Parameters = PARAMETERS
) -> Generator[Report, None, Array]:
    """Fit in rounds until the terms settle. Return zeros if they stay small, or do not settle."""
    middle, none = region.middle(optics), np.zeros(len(ZERNIKE_TERMS))
    core = measure_core(region.psf(middle), region.data.observation.y.shape)

    def padded(terms: Array) -> Array:
        return np.concatenate([terms, none[len(terms) :]])

    def psf(terms: Array, smooth: bool = False) -> Array:
        return region.psf(middle.with_zernike(padded(terms)), smooth)

    terms, count = none, 0
    for number in range(MOST_ROUNDS):
        before = terms
        for terms in fit_round(region.data, partial(psf, smooth=True), before, core, parameters):
            count += 1
            yield 0.7 * count / (MOST_ROUNDS * parameters.iterations), partial(psf, terms)
        swinging = number > 0 and hypot(*(terms - before)[1:]) > LARGEST_OTHERS / 2
        if swinging or hypot(*terms[1:]) > LARGEST_OTHERS:
            terms = terms[:1]  # the others follow the noise or the specimen's shape
        least = PROMISING_SPHERICAL * (1.5 if number else 1)
        if abs(terms[0]) < least and hypot(*terms[1:]) < PROMISING_OTHERS:
            return none
        if len(terms) == len(before) and np.abs(terms - before).max() < SETTLED:
            break
    steady = abs(terms[0] - before[0]) < 2 * SETTLED
    return np.asarray(padded(terms).round(3) + 0) if steady else none


def gains(
    held_out: Region, optics: PsfSettings, terms: Array
) -> Generator[Report, None, list[tuple[Array, float]]]:
    """Return the `_sure_gain` of the terms, and that of their spherical aberration alone.

    Dense specimens show astigmatism and coma poorly, so those may do more harm than good.
    """
    plain, found = held_out.misfit(optics), list[tuple[Array, float]]()
    for candidate in np.unique([terms, np.r_[terms[0], 0 * terms[1:]] + 0], axis=0):
        own = optics.with_zernike(candidate)
        yield 0.8 + 0.1 * len(found), partial(held_out.psf, held_out.middle(own))
        found.append((candidate, _sure_gain(plain, held_out.misfit(own))))
    return found


def _fit_and_check(
    fitted: Region, held_out: Region, optics: PsfSettings
) -> Generator[Report, None, Array]:
    """Return the terms to keep, which may all be 0."""
    terms = yield from fit_terms(fitted, optics)
    if not terms.any():
        return terms
    terms, gain = max((yield from gains(held_out, optics, terms)), key=lambda pair: pair[1])
    needed = CLEAR_GAIN_IF_LARGE if hypot(*terms) > LARGE_RAD else CLEAR_GAIN
    return terms if gain > needed else np.zeros_like(terms)


def _is_reversed(
    regions: tuple[Region, Region], optics: PsfSettings
) -> Generator[Report, None, bool]:
    """Return whether both regions are explained clearly better by a scan in the other direction."""
    psf = regions[0].psf(regions[0].middle(optics))
    if np.linalg.norm(psf - psf[::-1]) < TOLERANCE * np.linalg.norm(psf):
        return False
    other = optics.model_copy(update={"z_direction": "shallower"})
    for region in regions:
        yield 0, None
        if _sure_gain(region.misfit(optics), region.misfit(other)) <= CLEAR_GAIN_IF_LARGE:
            return False
    return True


def _sure_gain(old: torch.Tensor, new: torch.Tensor) -> float:
    """Return the share by which the misfit falls, or 0 if chance could account for that."""
    fall = old - new
    sure = float(fall.mean()) > STANDARD_ERRORS * float(fall.std()) / fall.numel() ** 0.5
    return float(fall.mean() / old.mean()) if sure else 0.0


def regions_of(channel: Channel, psf: Array, recipe: Recipe) -> tuple[Region, Region] | None:
    """Return the two regions with the most detail, or None if the stack is too small or coarse."""
    if np.linalg.norm(psf) > SHARPEST_PSF:
        return None
    patch, scale = channel.clearest_sample, channel.noise.scale
    grey, camera = scale.scaled(patch.grey), channel.noise.camera(psf, recipe.rl.camera_offset)
    detail = np.square(grey - ndimage.uniform_filter(grey, (1, 7, 7)))
    detail /= np.maximum(grey - camera.offset, 0) + camera.pedestal + camera.light
    if (unobserved := patch.unobserved) is not None:
        detail[unobserved] = 0
    if (boxes := most_detailed_boxes(detail)) is None:
        return None
    device, planes = working_device(recipe.device), channel.raw.stack.frame_shape[0]
    dark = dark_level_under([torch.from_numpy(grey)], grey.shape, camera)
    frames = [frame for frame in channel.references if any(p is patch for p in frame.samples)]
    sample = next(
        b for p, b in zip(frames[0].samples, frames[0].summary.samples, strict=True) if p is patch
    )

    def region(box: Box) -> Region:
        y, missing, saturated = (
            None if each is None else torch.tensor(each[box], device=device)
            for each in (grey, patch.missing, patch.saturated)
        )
        assert y is not None
        level = dark.on(box, device)
        pedestal = (level.mean() - camera.offset).clamp_(min=0).add_(camera.pedestal)
        span = slice(sample[0].start + box[0].start, sample[0].start + box[0].stop)
        return Region(Poisson(Observation(y, missing, saturated), level, pedestal), span, planes)

    return region(boxes[0]), region(boxes[1])


def most_detailed_boxes(detail: Array) -> tuple[Box, Box] | None:
    """Return two boxes side by side with the greatest product of `detail`, the richer one first."""
    turned = detail.shape[1] > detail.shape[2]
    detail = detail.swapaxes(1, 2) if turned else detail
    room = (*detail.shape[:2], detail.shape[2] // 2)
    depth, height, width = sides = np.minimum(REGION, room).tolist()
    if np.less(sides, LEAST_REGION).any():
        return None
    top = int(_running_sums(detail.sum((1, 2)), depth).argmax())
    sums = _running_sums(_running_sums(detail[top : top + depth].sum(0), height).T, width)
    best = sums.max(1)
    pair = np.unravel_index(np.triu(np.outer(best, best) + 1e-30, width).argmax(), (len(best),) * 2)
    boxes = []
    for left in sorted(map(int, pair), key=lambda left: -best[left]):
        row = int(sums[left].argmax())
        sideways = slice(row, row + height), slice(left, left + width)
        boxes.append((slice(top, top + depth), *(sideways[::-1] if turned else sideways)))
    return boxes[0], boxes[1]


def _running_sums(values: Array, count: int) -> Array:
    """Return the sums of `count` successive entries along the first axis."""
    totals = np.insert(values.cumsum(0, np.float64), 0, 0, 0)
    return np.asarray(totals[count:] - totals[:-count])
