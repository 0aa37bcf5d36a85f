"""Keep each object's light, which a floor under the scene would otherwise add to.

What an engine is given, and what it yields.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

from torch import Tensor

from napari_delad.image import Box
from napari_delad.model.noise import Camera, SpectrumStatistics
from napari_delad.model.operators import LAYER_MARGIN, Convolution, padding

SMOOTHINGS = 2
LARGEST_GAIN = 1000  # the FFT's rounding of a larger one would show all over the frame


def local_gain(blur: Convolution, excess: Tensor, light: Tensor) -> Tensor:
    """The factor on a scene that takes away the `excess` of its blurred `light` over the observed.

    It is a Richardson-Lucy step, on smoothed data so that the noise does not come back.
    """
    ratio = _smoothed(excess).div_(_smoothed(light).clamp_(min=1e-7)).clamp_(-LARGEST_GAIN, 1)
    return blur.adjoint(blur.held(_smoothed(ratio))).neg_().add_(1)


def _smoothed(x: Tensor) -> Tensor:
    """Let each pixel give a quarter to either neighbour, in place. No light leaves at the edges."""
    for axis in list(range(x.ndim)) * SMOOTHINGS:
        flow = x.diff(dim=axis)
        x.narrow(axis, 0, flow.shape[axis]).add_(flow, alpha=0.25)
        x.narrow(axis, 1, flow.shape[axis]).sub_(flow, alpha=0.25)
    return x


ALL = slice(None)
WATCHED_PIXELS = 2**18  # from which a loss is taken
EDGE_MARGIN = 84  # pixels
LEAST_LIGHT = 0.01  # of the noise


@dataclass(frozen=True)
class Problem:
    """One grey frame or volume, scaled to about 0..1 with bright objects."""

    observed: Tensor
    missing: Tensor | None
    """True where nothing was observed; `observed` holds a guess there."""
    saturated: Tensor | None
    """True where the sensor clipped, so that the light lay beyond `observed`."""
    clipped_below: bool
    """Whether beyond means below, as it does in an inverted frame."""
    blur: Convolution
    statistics: SpectrumStatistics
    floor: float
    ceiling: float
    """The scene lies between `floor` and `ceiling`; either may be infinite."""
    ground: float
    """The level of empty space, which sparsity pulls towards."""
    z_ratio: float
    """A volume's z step over its pixel size; 1 if that is unknown."""
    camera: Callable[[], Camera]
    """Measured on first use, once for the whole channel."""
    dark_level: Callable[[], Tensor]
    """The level without light under `observed`, from the whole frame if this is a tile."""

    def part(self, box: Box) -> "Problem":
        """The same problem on a part of the frame."""
        missing, saturated = (m if m is None else m[box] for m in (self.missing, self.saturated))
        observed = self.observed[box]
        psf, aligned, spare = self.blur.psf, self.blur.aligned, []
        for part, n, margin in zip(
            box, self.observed.shape, padding(psf, False, True), strict=True
        ):
            # For trained layers: a part that holds its objects' halos needs little room around it,
            # but one at the frame's edge needs enough for their mirror images.
            inner = part.start > 0 and part.stop < n
            spare.append(
                (LAYER_MARGIN - margin if inner else max(EDGE_MARGIN - margin, 0)) * aligned
            )
        blur = Convolution(psf, observed.shape, spare=spare, aligned=aligned)
        return replace(self, observed=observed, missing=missing, saturated=saturated, blur=blur)

    def bounded(self, scene: Tensor) -> Tensor:
        """Clamp `scene` in place. Where it comes near the floor, its flux is then set right.

        Sparsity over a raised `ground` does not keep the flux anyway.
        """
        floor, window, noise = self.floor, self.blur.window, self.statistics.noise
        if floor > -inf and not self.ground and scene[window].min() < floor + noise:
            # Nothing could be made of an exact zero.
            blurred = self.blur.forward(scene.clamp_(min=floor + LEAST_LIGHT * noise))[window]
            gain = local_gain(self.blur, self.excess(blurred), blurred - floor)
            scene.sub_(floor).mul_(gain).add_(floor)
        return scene.clamp_(floor, self.ceiling)

    def weights(self) -> Tensor:
        """1 where the grid is observed, and 0 elsewhere."""
        weights = self.observed.new_zeros(self.blur.grid)
        weights[self.blur.window] = 1 if self.missing is None else ~self.missing
        return weights

    def explained_by_clipping(self, blurred: Tensor, rows: slice = ALL) -> Tensor:
        """True where `blurred` differs from the observation only as the sensor would clip it."""
        assert self.saturated is not None
        return self.saturated[rows] & ((blurred > self.observed[rows]) != self.clipped_below)

    def excess(self, blurred: Tensor, rows: slice = ALL) -> Tensor:
        """How far `blurred` lies above these rows of the observation, where that is known."""
        excess = blurred - self.observed[rows]
        if self.saturated is not None:
            excess.masked_fill_(self.explained_by_clipping(blurred, rows), 0)
        if self.missing is not None:
            excess.masked_fill_(self.missing[rows], 0)
        return excess

    def residual(self, blurred: Tensor, factor: float) -> float:
        """The root mean square of what ``factor * blurred`` leaves unexplained, in deviations.

        It is only for watching, so some rows of a large frame stand for all.
        """
        rows = slice(None, None, 1 + blurred.numel() // WATCHED_PIXELS)
        excess = self.excess(blurred[rows] * factor, rows)
        return float(excess.square_().mean().sqrt()) / self.statistics.noise


@dataclass(frozen=True)
class Iterate:
    """One step of an engine. The callables are valid until the engine is advanced."""

    phase: str
    progress: float
    loss: Callable[[], float] | None
    estimate: Callable[[], Tensor]
    """The scene on the blur's grid."""
    stages: Callable[[], list[Tensor]] = list
    stop_here: Mapping[str, object] = field(default_factory=dict)
    """The settings with which a run would end on this iterate."""
