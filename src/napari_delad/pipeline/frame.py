"""One plane or volume, whose background is fixed as a whole and then taken out of any part."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from napari_delad.background.correct import Correction, evening, flat_fielding, usual_level
from napari_delad.background.rolling import flicker_gain, rolling_background
from napari_delad.background.wavelet import binned_background, binning, enlarged
from napari_delad.errors import InputError
from napari_delad.image import Array, Box, binned, filled
from napari_delad.pipeline.gauge import Gauge
from napari_delad.pipeline.stack import Index, Stack
from napari_delad.pipeline.survey import RawFrame, Survey
from napari_delad.pipeline.validity import Patch
from napari_delad.settings.methods import BackgroundSettings

FEWEST_NEIGHBOURS = 2


@dataclass(frozen=True)
class Lighting:
    """What the frames of a channel are corrected with."""

    settings: BackgroundSettings
    flat: Array | None
    neighbours: Sequence[Stack]
    """Other files of a series, for a rolling background."""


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
        return float(np.median([usual_level(patch.grey, patch.missing) for patch in self.samples]))

    def under(self, shoulder: float) -> "Frame":
        """The same frame, with its spikes judged by other optics."""
        raw = RawFrame(self.stack, self.index, shoulder)
        return Frame(raw, self._lighting, self._dark, self._sparse)

    def prepare(self) -> None:
        """Do the slow part of reading now."""
        _ = self.samples if self.raw.held else self._correction

    def read(self, box: Box) -> Patch:
        if not self.raw.held:
            return self._corrected(box)
        grey, *masks = self.samples[0]
        return Patch(grey[box], *(None if mask is None else mask[box] for mask in masks))

    def _finite(self, raw: Array) -> Array:
        if self.survey.complete:
            return raw
        finite = np.isfinite(raw).any() or self.survey.blank
        return filled(raw) if finite else np.full_like(raw, self.survey.low)

    def _corrected(self, box: Box) -> Patch:
        raw = self.raw.read(box)
        grey = self._finite(raw)
        missing = None if grey is raw else ~np.isfinite(raw)
        saturated = raw == np.float32(self.survey.high) if self.survey.saturated else None
        if self._correction is not None:
            grey = self._correction.applied(grey, box)
        return Patch(grey, missing, saturated)

    @cached_property
    def _correction(self) -> Correction | None:
        lighting, low = self._lighting, self.survey.low
        if self.survey.blank or lighting.settings.background == "none":
            return None
        if lighting.flat is not None:
            return flat_fielding(lighting.flat, self.shape)
        if lighting.settings.background == "rolling":
            probe = self.survey.samples[-1]
            level = usual_level(self._finite(self.raw.read(probe)))
            return evening(self._rolling(probe, level), level, self._dark, low)
        factor = binning(self.shape, lighting.settings)
        coarse = self._binned(factor)
        for plane in coarse.reshape(-1, *coarse.shape[-2:]):
            plane[:] = binned_background(plane, factor, self._dark, lighting.settings)
        return evening(partial(enlarged, coarse, factor), usual_level(coarse), self._dark, low)

    def _binned(self, factor: int) -> Array:
        coarse = np.empty((*self.shape[:-2], *(n // factor for n in self.shape[-2:])), np.float32)
        for box in self.raw.blocks():
            bins = (slice(part.start // factor, part.stop // factor) for part in box[-2:])
            coarse[(*box[:-2], *bins)] = binned(self._finite(self.raw.read(box)), factor)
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
