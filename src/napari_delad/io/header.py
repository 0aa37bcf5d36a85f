"""What a file says about its pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isclose
from typing import Self

from napari_delad.settings.psf import Mode
from napari_delad.settings.recipe import Recipe

SQUARE_WITHIN = 0.005
CHANNEL_FIELDS = ("channel_names", "wavelengths_nm", "modes", "excitations_nm", "pinholes_airy")


@dataclass(frozen=True)
class Header:
    """Whatever the file does not state is None; nothing here is assumed."""

    axes: str | None = None
    pixel_um: float | None = None
    """The side of a square pixel. Other pixels are in `oblong_pixel_um`."""
    z_step_um: float | None = None
    na: float | None = None
    n_immersion: float | None = None
    channel_names: tuple[str, ...] | None = None
    wavelengths_nm: tuple[float | None, ...] | None = None
    """The emission of each channel."""
    confocal: bool | None = None
    """True if every channel is confocal, and False if every one is widefield."""
    recipe: Recipe | None = None
    """How the file was made, if it is one of our results."""
    oblong_pixel_um: tuple[float, float] | None = None
    """The height and width of a pixel that is not square."""
    time_step_s: float | None = None
    unitless_scale: tuple[float, float, float] | None = None
    """The steps along Z, Y and X of a layer that had a scale but no unit."""
    origin: tuple[float, float, float] | None = None
    """Where the first voxel lies along Z, Y and X, in the units of the steps."""
    stamp: str | None = None
    """Opaque text by which a batch recognises its own outputs."""
    modes: tuple[Mode | None, ...] | None = None
    """How each channel was imaged, where `confocal` does not tell it."""
    excitations_nm: tuple[float | None, ...] | None = None
    pinholes_airy: tuple[float | None, ...] | None = None
    deconvolved: str | None = None
    """The words by which the file's history tells of a deconvolution."""

    def modes_of(self, count: int) -> tuple[Mode | None, ...]:
        """Return the mode of each of `count` channels."""
        if self.modes is not None:
            return self.modes if len(self.modes) == count else (None,) * count
        kinds: dict[bool | None, Mode] = {True: "confocal", False: "widefield"}
        return (kinds.get(self.confocal),) * count

    def with_modes(self, modes: Sequence[Mode | None]) -> Self:
        """Return a copy from which `modes_of` gives these."""
        kinds = set(modes)
        confocal = bool(kinds) and kinds <= {"confocal", "spinning-disk"}
        plain = kinds in ({"confocal"}, {"widefield"}, {None}, set())
        return replace(
            self,
            confocal=confocal or (False if kinds == {"widefield"} else None),
            modes=None if plain else tuple(modes),
        )

    def steps(self) -> dict[str, float]:
        """The known step along each axis: seconds for T, and micrometres for Z, Y and X."""
        height, width = self.oblong_pixel_um or (self.pixel_um, self.pixel_um)
        steps = {"T": self.time_step_s, "Z": self.z_step_um, "Y": height, "X": width}
        return {axis: step for axis, step in steps.items() if step}

    def with_steps(self, steps: Mapping[str, float | None]) -> Self:
        """The inverse of `steps`."""
        height, width = steps.get("Y"), steps.get("X")
        sides = (height, width) if height and width else None
        square = sides is not None and isclose(*sides, rel_tol=SQUARE_WITHIN)
        return replace(
            self,
            time_step_s=steps.get("T"),
            z_step_um=steps.get("Z"),
            pixel_um=width if square else None,
            oblong_pixel_um=None if square else sides,
        )
