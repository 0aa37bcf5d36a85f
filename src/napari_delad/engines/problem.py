"""What an engine is given, and what it yields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur
from napari_delad.engines.camera import Camera
from napari_delad.engines.noise import Statistics
from napari_delad.image import Box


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
    blur: Blur
    statistics: Statistics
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
        blur = Blur(self.blur.psf, observed.shape)
        return replace(self, observed=observed, missing=missing, saturated=saturated, blur=blur)

    def bounded(self, scene: Tensor) -> Tensor:
        """Clamp `scene` in place. The light that the floor adds is taken from what lies nearby.

        Sparsity, which has a `ground`, does not keep the flux anyway.
        """
        blur = self.blur
        if self.floor > -inf and not self.ground and scene[blur.window].min() < self.floor:
            debt = blur.padded((self.floor - scene[blur.window]).clamp_(min=0))
            light = blur.padded((scene[blur.window] - self.floor).clamp_(min=0))
            nearby = torch.view_as_real(blur.otf).square().sum(-1).pow_(3)
            debt /= blur.filtered(light, nearby).add_(debt, alpha=0.1).clamp_(min=1e-6)
            scene.sub_(light.mul_(blur.filtered(debt, nearby).clamp_(0, 1)))
        return scene.clamp_(self.floor, self.ceiling)

    def weights(self) -> Tensor:
        """1 where the grid is observed, and 0 elsewhere."""
        weights = self.observed.new_zeros(self.blur.grid)
        weights[self.blur.window] = 1 if self.missing is None else ~self.missing
        return weights

    def explained_by_clipping(self, blurred: Tensor) -> Tensor:
        """True where `blurred` differs from the observation only as the sensor would clip it."""
        assert self.saturated is not None
        return self.saturated & ((blurred > self.observed) != self.clipped_below)

    def residual(self, blurred: Tensor) -> float:
        """The root mean square of what `blurred` leaves unexplained, in noise deviations."""
        left = blurred - self.observed
        if self.saturated is not None:
            left.masked_fill_(self.explained_by_clipping(blurred), 0)
        if self.missing is not None:
            left.masked_fill_(self.missing, 0)
        return float(left.square_().mean().sqrt()) / self.statistics.noise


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
