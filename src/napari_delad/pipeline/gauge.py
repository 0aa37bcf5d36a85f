"""The scaling, noise and camera of some frames, from which the engines set their weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log
from typing import Any, TypeVar

import numpy as np

from napari_delad.background.correct import illumination_level
from napari_delad.cache import Cache
from napari_delad.image import Array, StoredArray
from napari_delad.model.noise import (
    BAND_K2,
    Camera,
    SpectrumStatistics,
    measure_camera,
    measure_noise,
    noise_bands,
)
from napari_delad.model.spectrum import Periodogram
from napari_delad.model.validity import Patch
from napari_delad.settings.recipe import Recipe

# Between these changes in its signal, a frame goes over from its channel's weights to its own. At a
# hundredth, the channel's would make it worse, and a sudden switch would put a step in a fade.
ALIKE, UNLIKE = 6, 18
# A frame keeps its channel's weights if this share of the lit blocks keeps its contrast.
STEADY_SHARE, STEADY_CHANGE, LIT_DEVIATIONS, BLOCKS = 0.25, 1.3, 3, 16
T = TypeVar("T", SpectrumStatistics, Camera)


@dataclass(frozen=True)
class Scale:
    """Maps grey levels to about 0..1 with bright objects; the span is negative for dark ones."""

    origin: float
    span: float

    @property
    def dark(self) -> bool:
        return self.span < 0

    def of(self, level: float) -> float:
        return (level - self.origin) / self.span

    def scaled(self, grey: Array) -> Array:
        scaled: Array = np.subtract(grey, np.float32(self.origin), order="C")
        scaled /= np.float32(self.span)
        return scaled


@dataclass(frozen=True)
class Measures:
    """What a channel's frames are restored by."""

    scale: Scale
    statistics: SpectrumStatistics
    camera: Camera | None
    """None where no engine needs it."""
    sharp: bool = False
    """Whether no blur was found, so that frames pass through as they are."""
    doubt: float = 1
    """That of the PSF, as `Gauge.statistics` takes it."""
    signal: float | None = None
    """`Gauge.signal` of the frames that were measured."""
    contrasts: tuple[float, ...] = ()
    """`Gauge.contrasts` of those frames."""
    method: str | None = None
    """The channel's own, which the recipe lacks if channels differ in it."""


class Gauge:
    """Each quantity is measured when it is first needed."""

    def __init__(self, patches: Sequence[Patch], dark: bool, sparse: bool) -> None:
        self._patches, self._dark, self._sparse = patches, dark, sparse
        self._greys = [patch.grey for patch in patches]
        self._kept = Cache()

    @cached_property
    def scale(self) -> Scale:
        low, high = float(min(map(np.min, self._greys))), float(max(map(np.max, self._greys)))
        span = high - low or 1.0
        return Scale(high, -span) if self._dark else Scale(low, span)

    def on(self, scale: Scale) -> "Gauge":
        """The same frames, measured on another `scale`."""
        other = Gauge(self._patches, self._dark, self._sparse)
        other.scale = scale
        return other

    @cached_property
    def signal(self) -> float:
        """The greatest contrast; for silhouettes the light, so that clear water is no outlier."""
        measure = np.mean if self._dark and self._sparse else np.std
        return max(abs(float(measure(each.values, dtype=np.float64))) for each in self._patches)

    @cached_property
    def contrasts(self) -> tuple[float, ...]:
        """The deviation within each block of a coarse grid, in grey levels, in a typical frame."""
        maps = []
        for grey in self._greys:
            step = max(min(grey.shape[-2:]) // 256, 1)
            thin = grey.reshape(-1, *grey.shape[-2:])[:: 1 + grey.size // 2**22, ::step, ::step]
            rows, columns = (max(min(BLOCKS, n // 8), 1) for n in thin.shape[1:])
            height, width = thin.shape[1] // rows, thin.shape[2] // columns
            cut = thin[:, : rows * height, : columns * width]
            maps.append(cut.reshape(-1, rows, height, columns, width).std((0, 2, 4)).ravel())
        return tuple(map(float, np.median(maps, axis=0)))

    @cached_property
    def periodogram(self) -> Periodogram:
        frames = [self.scale.scaled(grey) for grey in self._greys]
        return Periodogram(frames, [patch.missing for patch in self._patches])

    @cached_property
    def _bands(self) -> tuple[float, ...]:
        """Deep shadows have less noise than the water, and are left out."""
        found = []
        for patch in self._patches:
            shaded = patch.grey < illumination_level(patch.grey, dark=True) / 2
            unobserved = patch.unobserved
            found.append(
                noise_bands(patch.grey, shaded if unobserved is None else shaded | unobserved)
            )
        return tuple(float(band) / abs(self.scale.span) for band in np.median(found, 0))

    def statistics(
        self, psf: Array | None, noise: float | None, doubt: float = 1
    ) -> SpectrumStatistics:
        """Measure the frames for this PSF.

        A `noise` in grey levels overrides the measured one. With an uncertain PSF, the noise and
        misfit together are taken to be at least `doubt` times the noise.
        """
        statistics = measure_noise(self.periodogram, psf, self._sparse)
        if noise is not None:
            noise = max(noise / abs(self.scale.span), 1e-5)
            statistics = replace(statistics, noise=noise, misfit=0, bands=(noise,) * len(BAND_K2))
        elif self._dark and self._sparse and self._greys[0].ndim == 2:
            statistics = replace(statistics, bands=self._bands)
        least = statistics.noise * max(doubt**2 - 1, 0) ** 0.5
        return replace(statistics, misfit=max(statistics.misfit, least))

    def camera(self, psf: Array, offset: float | None) -> Camera:
        def measured() -> Camera:
            frames = [self.scale.scaled(grey) for grey in self._greys]
            given = None if offset is None else self.scale.of(offset)
            unobserved = [patch.unobserved for patch in self._patches]
            return measure_camera(frames, psf, self.scale.of(0), given, unobserved)

        return self._kept.get("camera", (StoredArray(psf), offset), measured)

    def measures(self, psf: Array | None, recipe: Recipe, doubt: float = 1) -> Measures:
        """All that the recipe's method needs. Without a `psf`, the frames are sharp."""
        camera = None
        if (
            psf is not None
            and recipe.method != "hs"
            and (recipe.method, recipe.fast.refinement) != ("fast", 0)
        ):
            camera = self.camera(psf, recipe.rl.camera_offset)
        statistics = self.statistics(psf, recipe.noise, doubt)
        return Measures(
            self.scale, statistics, camera, psf is None, doubt, self.signal, self.contrasts
        )


def adapted(usual: Measures, gauge: Gauge, psf: Array, recipe: Recipe) -> Measures:
    """The measures for a frame, given its `gauge`: the `usual` ones, unless it is far unlike."""
    if not usual.signal or not gauge.signal:
        return usual
    share = (abs(log(gauge.signal / usual.signal)) - log(ALIKE)) / log(UNLIKE / ALIKE)
    if share <= 0 or _holds_steady_objects(usual, gauge):
        return usual
    if share >= 1:
        return gauge.measures(psf, recipe, usual.doubt)
    own = gauge.on(usual.scale).measures(psf, recipe, usual.doubt)
    camera = usual.camera and own.camera and _between(usual.camera, own.camera, share)
    statistics = _between(usual.statistics, own.statistics, share)
    return replace(usual, statistics=statistics, camera=camera)


def _holds_steady_objects(usual: Measures, gauge: Gauge) -> bool:
    """Whether only part of the frame has changed, as when a bright object blinks."""
    before, now = np.array(usual.contrasts), np.array(gauge.contrasts)
    if before.shape != now.shape:
        return False
    noise = min(usual.statistics.noise * abs(usual.scale.span), np.quantile(before, 0.25))
    lit = before > LIT_DEVIATIONS * noise
    steady = (now < STEADY_CHANGE * before) & (before < STEADY_CHANGE * now)
    return bool(lit.any() and steady[lit].mean() >= STEADY_SHARE)


def _between(first: T, second: T, share: float) -> T:
    mixed: dict[str, Any] = {
        name: value + share * (getattr(second, name) - value)
        for name, value in vars(first).items()
        if isinstance(value, int | float)
    }
    return replace(first, **mixed)
