"""Settings that describe fluorescent beads. They are no part of a recipe."""

from pydantic import Field

from napari_delad.settings.base import Settings


class BeadSettings(Settings):
    """The beads."""

    bead_um: float | None = Field(
        None,
        ge=0,
        le=10,
        title="Bead size (µm)",
        description="The beads' diameter in µm. Left out, they count as points, and their size "
        "stays in the PSF and its widths.",
    )
