"""Settings of Richardson-Lucy."""

from pydantic import Field

from napari_delad.settings.base import Settings


class RlSettings(Settings):
    """Richardson-Lucy."""

    rl_iterations: int | None = Field(
        None,
        ge=1,
        le=100_000,
        title="Richardson-Lucy iterations",
        description="How many accelerated iterations to run. Left out, the count follows from the "
        "number of photons. More add little noise, because the result settles.",
    )
    camera_offset: float | None = Field(
        None,
        title="Camera offset (grey levels)",
        description="What the camera reads in the dark. Left out, it is measured.",
    )
