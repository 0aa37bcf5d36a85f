"""One plane or volume, whose background is fixed as a whole and then taken out of any part."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from napari_delad.background.correct import (
    Correction,
    background_correction,
    flat_field_correction,
    flicker_gain,
    illumination_level,
    median_level,
    part_of,
    rolling_background,
)
from napari_delad.background.water import BIN, clear_water, large_shadows
from napari_delad.background.wavelet import binned_background, binning, enlarged, wavelet_levels
from napari_delad.errors import InputError
from napari_delad.image import Array, Box, binned, filled, whole_box
from napari_delad.model.validity import FIELD_BIN, Patch, unlit_corners
from napari_delad.pipeline.gauge import Gauge
from napari_delad.pipeline.stack import Index, Stack
from napari_delad.pipeline.survey import RawFrame, Survey
from napari_delad.settings.methods import BackgroundSettings

FEWEST_NEIGHBOURS = 2
CROWDED = 0.975  # of the light, which a frame usually lets through


@dataclass(frozen=True)
class Lighting:
    """What the frames of a channel are corrected with."""

    settings: BackgroundSettings
    flat: Array | None
    neighbours: Sequence[Stack]
    """Other files of a series, for a rolling background."""
    halo: Array | None = None
    """The PSF, if it is that of a focus sweep over dark objects."""


class Frame:
    """Nothing is read until it is needed, and pickling leaves the pixels behind."""

    def __init__(self, raw: RawFrame, lighting: Lighting, dark: bool, sparse: bool) -> None:
        self.raw, self._lighting, self._dark, self._sparse = raw, lighting, dark, sparse
        self.stack, self.index, self.shape = raw.stack, raw.index, raw.shape

    def __getstate__(self) -> dict[str, Any]:
        return {name: kept for name, kept in vars(self).items() if name not in ("samples", "gauge")}

    @property
    def survey(self) -> Survey:
        return self.raw.survey

    @cached_property
    def samples(self) -> list[Patch]:
        """The whole frame if it is held, or else parts that stand for it."""
        return [self._corrected(box) for box in self.survey.samples]

    @cached_property
    def gauge(self) -> Gauge:
        return Gauge(self.samples, self._dark, self._sparse)

    @cached_property
    def ground(self) -> float:
        solved = self._lighting.settings.background in ("wavelet", "rolling")
        if solved and self._through_a_sweep and self.correction is not None:
            return self.correction.level
        return float(np.median([median_level(patch.grey, patch.missing) for patch in self.samples]))

    def under(self, shoulder: float, halo: Array | None) -> "Frame":
        """The same frame, with its spikes and its ground judged by other optics."""
        same = shoulder == self.raw.shoulder
        raw = self.raw if same else RawFrame(self.stack, self.index, shoulder)
        return Frame(raw, replace(self._lighting, halo=halo), self._dark, self._sparse)

    def uncorrected(self) -> list[Array]:
        """The samples as finite grey levels, with their background still in them."""
        return [self._finite(self.raw.read(box), box) for box in self.survey.samples]

    def unmeasured(self, box: Box) -> Array | None:
        """True on fill and outside the lit field, which come back as they were."""
        masks = [mask for mask in (self.raw.fill(box), self._outside(box)) if mask is not None]
        return np.logical_or.reduce(masks) if masks else None

    def prepare(self) -> None:
        """Do the slow part of reading now."""
        _ = self.samples if self.raw.held else self.correction

    def read(self, box: Box) -> Patch:
        if not self.raw.held:
            return self._corrected(box)
        grey, *masks = self.samples[0]
        return Patch(grey[box], *(None if mask is None else mask[box] for mask in masks))

    @property
    def _through_a_sweep(self) -> bool:
        return (
            self._lighting.halo is not None and self.survey.low >= 0 and min(self.shape) >= 8 * BIN
        )

    @cached_property
    def _field(self) -> tuple[Array, Array] | None:
        """The bins outside a round field of view, and the light of the nearest ones inside."""
        if not (self._dark and self._sparse and self.raw.held and len(self.shape) == 2):
            return None
        plane = self.raw.read(whole_box(self.shape))
        if (outside := unlit_corners(plane)) is None:
            return None
        return outside, filled(np.where(outside, np.nan, binned(plane, FIELD_BIN)))

    def _outside(self, box: Box) -> Array | None:
        if self._field is None:
            return None
        outside = self._field[0]
        for axis, part in enumerate(box):
            bins = np.arange(part.start, part.stop) // FIELD_BIN
            outside = outside.take(bins, axis, mode="clip")
        return outside

    def _finite(self, raw: Array, box: Box) -> Array:
        if self._field is not None and (outside := self._outside(box)) is not None:
            raw = np.where(outside, enlarged(self._field[1], FIELD_BIN, box), raw)
        if self.survey.complete:
            return raw
        finite = np.isfinite(raw).any() or self.survey.blank
        return filled(raw) if finite else np.full_like(raw, self.survey.low)

    def _corrected(self, box: Box) -> Patch:
        raw, missing = self.raw.read(box), self._outside(box)
        grey = self._finite(raw, box)
        if not self.survey.complete and not (finite := np.isfinite(raw)).all():
            missing = ~finite if missing is None else missing | ~finite
        saturated = raw == np.float32(self.survey.high) if self.survey.saturated else None
        if self.correction is not None:
            grey = self.correction.applied(grey, box)
        return Patch(grey, missing, saturated)

    @cached_property
    def correction(self) -> Correction | None:
        lighting, low = self._lighting, self.survey.low
        if self.survey.blank or lighting.settings.background == "none":
            return None
        if lighting.flat is not None:
            return flat_field_correction(lighting.flat, self.shape)
        if lighting.settings.background == "rolling":
            probe = self.survey.samples[-1]
            grey = self._finite(self.raw.read(probe), probe)
            common = self._rolling(probe, illumination_level(grey, self._dark))
            if self._through_a_sweep and self.raw.held:
                return self._dirt_and_water(grey, common(probe))
            return background_correction(common, median_level(grey), self._dark, low)
        if self._through_a_sweep and lighting.settings.background == "wavelet":
            factor = BIN if self.raw.held else max(BIN, binning(self.shape, lighting.settings))
            rounds = lighting.settings.wavelet_rounds
            water = self._clear_water(coarse := self._binned(factor), factor, rounds)
            if self.raw.held and median_level(coarse / water.clip(1e-12)) < CROWDED:
                factor //= 2  # the gaps between the objects of a bloom are small
                water = self._clear_water(self._binned(factor), factor, rounds)
            return background_correction(
                partial(enlarged, water, factor), median_level(water), True, low
            )
        factor = binning(self.shape, lighting.settings)
        coarse = self._binned(factor)
        for plane in coarse.reshape(-1, *coarse.shape[-2:]):
            plane[:] = binned_background(plane, factor, self._dark, lighting.settings)
        return background_correction(
            partial(enlarged, coarse, factor), median_level(coarse), self._dark, low
        )

    def _clear_water(self, coarse: Array, factor: int, rounds: int) -> Array:
        halo, seen = self._lighting.halo, None
        assert halo is not None
        if (outside := self._outside(whole_box(self.shape))) is not None:
            seen = ~outside[::factor, ::factor][: len(coarse), : coarse.shape[1]]
        return clear_water(coarse, halo, factor, self._levels(factor), rounds, seen)

    def _levels(self, factor: int) -> int:
        return max(wavelet_levels(self.shape, self._lighting.settings) - factor.bit_length() + 1, 1)

    def _dirt_and_water(self, grey: Array, common: Array) -> Correction:
        """Divide by the dirt that the neighbours have in `common`, and by the frame's own water."""
        box, halo = whole_box(self.shape), self._lighting.halo
        assert halo is not None
        if (outside := self._outside(box)) is not None:
            common = np.where(outside, grey, common)
        water, share = large_shadows(common, halo, self._levels(BIN), 1)
        if share.any():
            common += (enlarged(water, BIN, box) - common) * enlarged(share, BIN, box)
        ratio = binned(grey, BIN) / np.maximum(binned(common, BIN), 0.02 * water.max())
        own = self._clear_water(ratio, BIN, rounds=0)
        common *= enlarged(own, BIN, box)
        return background_correction(
            partial(part_of, common), median_level(water * own), True, self.survey.low
        )

    def _binned(self, factor: int) -> Array:
        coarse = np.empty((*self.shape[:-2], *(n // factor for n in self.shape[-2:])), np.float32)
        for box in self.raw.blocks():
            bins = (slice(part.start // factor, part.stop // factor) for part in box[-2:])
            coarse[(*box[:-2], *bins)] = binned(self._finite(self.raw.read(box), box), factor)
        return coarse

    def _rolling(self, probe: Box, level: float) -> "partial[Array]":
        """Neighbours that are damaged or blank are left out, and the rest freed of flicker."""
        count, stack = self._lighting.settings.rolling_frames, self.stack
        nearby = [(stack, index) for index in stack.neighbours(self.index, count)]
        others = []
        for other, index in nearby or [(each, self.index) for each in self._lighting.neighbours]:
            with suppress(InputError):
                if gain := flicker_gain(other.tones(index, probe), level, self._dark):
                    others.append((other, index, gain))
        if len(others) < FEWEST_NEIGHBOURS:
            raise InputError(
                f"A rolling background needs at least {FEWEST_NEIGHBOURS} other frames of the same "
                "size: along T, or else in other files. For one frame, choose 'wavelet'."
            )
        return partial(_common_ground, others, self._dark)


def _common_ground(others: list[tuple[Stack, Index, float]], dark: bool, box: Box) -> Array:
    frames = [stack.tones(index, box) for stack, index, _ in others]
    return rolling_background(frames, [gain for *_, gain in others], dark)
