"""One channel's frames, and the few that stand for them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from napari_delad.background.wavelet import objects_are_dark, polynomial_trend, robust_spread
from napari_delad.image import Array, StoredArray, filled
from napari_delad.model.validity import UNKNOWN_SHOULDER, Patch, least_shoulder
from napari_delad.pipeline.frame import Frame, Lighting
from napari_delad.pipeline.gauge import ALIKE, Gauge
from napari_delad.pipeline.stack import Index, Stack
from napari_delad.pipeline.survey import RawFrame
from napari_delad.psf.measure import is_halo
from napari_delad.settings.recipe import Recipe

REFERENCE_FRAMES = 4


class Channel:
    """Its polarity and its `gauge` come from a few frames, when they are first needed."""

    def __init__(self, stack: Stack, frames: list[Index], recipe: Recipe, lighting: Lighting):
        self.stack, self.frames, self._lighting = stack, frames, lighting
        self._sparse, self._objects = recipe.sparsity > 0, recipe.objects
        self.shoulder = UNKNOWN_SHOULDER
        self.first = RawFrame(stack, frames[0], self.shoulder)
        self._references: list[Frame] = []
        self._latest: Frame | None = None

    def frame(self, index: Index) -> Frame:
        for frame in (*self._references, self._latest):
            if frame is not None and frame.stack is self.stack and frame.index == index:
                return frame
        self._latest = frame = self._framed(self._raw(index))
        return frame

    def forget(self) -> None:
        """Let go of the reference frames, unless that is all there is to restore."""
        if len(self.frames) > 1:
            self._start_over([])

    def expect(self, psf: Array | None) -> None:
        """Judge spikes, and the ground under shadows, by this PSF; None if it is not known."""
        halo, shoulder = None, least_shoulder(psf)
        if psf is not None and self._sparse and is_halo(psf) and self.dark:
            halo, shoulder = psf, min(shoulder, UNKNOWN_SHOULDER)
        old, new = (
            each if each is None else StoredArray(each) for each in (self._lighting.halo, halo)
        )
        if shoulder != self.shoulder or old != new:
            first = self.first if shoulder == self.shoulder else None
            self.shoulder, self._latest = shoulder, None
            self._lighting = replace(self._lighting, halo=halo)
            self._start_over([frame.under(shoulder, halo) for frame in self._references])
            self.first = first or self.first

    def _start_over(self, references: list[Frame]) -> None:
        self._references = references
        self.first = RawFrame(self.stack, self.frames[0], self.shoulder)
        for held in ("_lit", "gauge", "liveliest"):
            vars(self).pop(held, None)

    def look_over(self) -> Iterator[None]:
        """Survey a large first frame in steps, between which a run can be stopped."""
        return self.first.look_over()

    @cached_property
    def dark(self) -> bool:
        matters = self._sparse or self._lighting.settings.background != "none"
        if self._objects != "auto" or not matters:
            return self._objects == "dark"
        raw = self._lit[len(self._lit) // 2]
        return objects_are_dark(filled(raw.read(raw.survey.samples[0])))

    @cached_property
    def transmitted(self) -> bool:
        """Whether this is brightfield or phase contrast: an even ground with darker parts in it."""
        grey = self.liveliest.grey
        plane = grey[len(grey) // 2] if grey.ndim == 3 else grey
        plane = plane[(slice(None, None, 1 + min(plane.shape) // 512),) * 2]
        residual = plane - polynomial_trend(plane, (2, 2))
        darkest, brightest = np.percentile(residual, [0.3, 99.7])
        return bool(-darkest > max(0.6 * brightest, 4.5 * robust_spread(residual)))

    @property
    def references(self) -> list[Frame]:
        if not self._references:
            self._references = list(map(self._framed, self._lit))
        return self._references

    def measure_with(self, others: Sequence["Channel"]) -> None:
        """Take reference frames from the same channel of other files too."""
        for other in others:
            other.dark = self.dark
        lit = [channel.references for channel in (self, *others) if not channel.blank]
        share = -(-REFERENCE_FRAMES // max(len(lit), 1))
        self._references = [frame for own in lit for frame in own[:share]]

    def _framed(self, raw: RawFrame) -> Frame:
        return Frame(raw, self._lighting, self.dark, self._sparse)

    def _raw(self, index: Index) -> RawFrame:
        if index == self.first.index:
            return self.first
        return RawFrame(self.stack, index, self.shoulder)

    @cached_property
    def _lit(self) -> list[RawFrame]:
        """From each of a few equal spans of the channel, a lit frame near its middle."""
        picks, count = [], len(self.frames)
        for span in np.array_split(range(count), min(REFERENCE_FRAMES, count)):
            frames = (self._raw(self.frames[at]) for at in np.roll(span, -(len(span) // 2)))
            picks.append(next((raw for raw in frames if not raw.survey.blank), None))
        return [raw for raw in picks if raw is not None] or [self.first]

    @property
    def blank(self) -> bool:
        return self.references[0].survey.blank

    @property
    def samples(self) -> list[Patch]:
        return [patch for frame in self.references for patch in frame.samples]

    @cached_property
    def liveliest(self) -> Patch:
        """The sample with the most contrast, on which a PSF is estimated."""
        samples = self.samples
        return max(samples, key=lambda patch: patch.grey.std()) if len(samples) > 1 else samples[0]

    @cached_property
    def gauge(self) -> Gauge:
        if len(self.references) == 1:
            return self.references[0].gauge
        # One frame in which something flashes must not set the weights of all.
        usual = sorted(frame.gauge.signal for frame in self.references)[len(self.references) // 2]
        typical = [frame for frame in self.references if frame.gauge.signal <= ALIKE * usual]
        patches = [patch for frame in typical for patch in frame.samples]
        return Gauge(patches, self.dark, self._sparse)
