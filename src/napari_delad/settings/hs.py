"""Settings of blind deconvolution."""

from typing import Literal

from pydantic import Field

from napari_delad.settings.base import Settings


class HsSettings(Settings):
    """Blind deconvolution."""

    psf_size: int | None = Field(
        None,
        ge=3,
        le=255,
        title="Largest PSF (px)",
        description="An upper bound on the width of the blur. Leave it out to have it estimated.",
    )
    formula: Literal["default", "paper"] = Field(
        "default",
        title="Blind formula",
        description="'default' sets its weights from the image and also tries optical blurs. "
        "'paper' uses the published Hyperbolic-Secant update and its fixed alpha and beta.",
    )
