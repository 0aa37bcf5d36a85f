"""What a file says about its pixels."""

from dataclasses import dataclass

from napari_delad.settings.recipe import Recipe


@dataclass(frozen=True)
class Header:
    """Whatever the file does not state is None; nothing here is assumed."""

    axes: str | None = None
    pixel_um: float | None = None
    z_step_um: float | None = None
    na: float | None = None
    n_immersion: float | None = None
    channel_names: tuple[str, ...] | None = None
    wavelengths_nm: tuple[float | None, ...] | None = None
    """The emission of each channel."""
    confocal: bool | None = None
    recipe: Recipe | None = None
    """How the file was made, if it is one of our results."""
