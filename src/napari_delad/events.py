"""What a run reports: a stream of steps, each of which can be turned into a result."""

from collections.abc import Callable
from dataclasses import dataclass

from napari_delad.errors import is_warning
from napari_delad.image import Array
from napari_delad.settings.recipe import Recipe


@dataclass(frozen=True)
class Result:
    """A restored image, and how it was made."""

    image: Array
    """float32, with the input's shape, position and grey levels; lazy if written to a file."""
    psf: Array
    """The PSF that was used or found, centred and summing to 1; one for each channel, stacked, if
    their wavelengths were given."""
    stages: tuple[Array, ...]
    """DELAD's Landweber stages x(1), x(2), x(3), like `image`; empty for other methods."""
    recipe: Recipe
    """Every setting, with the method, axes and fitted widths filled in."""
    notes: tuple[str, ...] = ()
    """What was guessed, repaired or found along the way."""
    finished: bool = True
    """False while some frames or tiles are still as they came in. No recipe gives that image."""

    @property
    def warnings(self) -> tuple[str, ...]:
        """The notes that cast doubt on the result."""
        return tuple(filter(is_warning, self.notes))


@dataclass(frozen=True)
class Step:
    """One step of a run. The callables cost nothing unless used, and expire at the next step."""

    phase: str
    progress: float
    """From 0 to 1, within the whole run."""
    loss: Callable[[], float] | None = None
    snapshot: Callable[[], Result] | None = None
    kernel: Callable[[], Array] | None = None
    """The PSF so far, while it is being estimated."""
    filled: bool = False
    """Whether a tile, or one of several frames, has just been finished and stored."""
    stage: bool = False
    """Whether the snapshot is one of the few Landweber stages of the whole image."""
