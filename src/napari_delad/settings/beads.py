"""Settings that describe fluorescent beads. They are no part of a recipe."""

from pydantic import Field

from napari_delad.settings.base import Settings
from napari_delad.settings.psf import MODE_MODELS, MODEL_SETTINGS, ZERNIKE_TERMS

_FITTED = (*ZERNIKE_TERMS, "channel_aberrations", "aberrations", "depth_variant")
_OPTICS = dict.fromkeys(name for model in MODE_MODELS.values() for name in MODEL_SETTINGS[model])
# The settings of a recipe that describe an image of beads.
BEAD_IMAGE_SETTINGS = ("axes", "psf_model", *(name for name in _OPTICS if name not in _FITTED))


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
