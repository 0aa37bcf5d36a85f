"""Settings of Richardson-Lucy."""

from pydantic import Field

from napari_delad.settings.base import Settings


class RlSettings(Settings):
    """Richardson-Lucy."""

    camera_offset: float | None = Field(
        None,
        title="Camera offset (grey levels)",
        description="What the camera reads in the dark. Left out, it is measured.",
    )
