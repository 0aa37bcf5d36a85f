"""Settings that describe a point spread function."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from napari_delad.settings.base import Settings, Stored

PsfModel = Literal[
    "given", "edof", "gaussian", "defocus", "gibson-lanni", "confocal", "focus-sweep"
]
Mode = Literal[
    "widefield", "confocal", "spinning-disk", "two-photon", "light-sheet", "sted", "transmitted"
]

_OPTICS = (
    "pixel_um",
    "na",
    "wavelength_nm",
    "n_immersion",
    "z_step_um",
    "channel_wavelengths_nm",
    "n_sample",
    "depth_um",
    "defocus_um",
    "coverslip_um",
    "n_coverslip",
    "design_coverslip_um",
    "design_n_coverslip",
    "design_n_immersion",
    "working_distance_um",
)
# The settings that each model reads, most important first.
MODEL_SETTINGS: dict[PsfModel, tuple[str, ...]] = {
    "given": (),
    "edof": ("radius_px", "sweep"),
    "gaussian": ("sigma_px",),
    "defocus": ("radius_px",),
    "gibson-lanni": _OPTICS,
    "confocal": ("pinhole_airy", "excitation_nm", *_OPTICS),
    "focus-sweep": ("sweep_um", "sweep", *_OPTICS),
}
# The one width of each simple model, which is fitted to the image when it is left out.
FITTED_SETTING: dict[PsfModel, str] = {
    "edof": "radius_px",
    "gaussian": "sigma_px",
    "defocus": "radius_px",
}


class PsfSettings(Settings):
    """The point spread function."""

    psf_model: PsfModel = Field(
        "given",
        title="PSF",
        description="How the PSF is simulated. With 'given' it is the array, layer or file that "
        "you supply, or is estimated from the image when there is none.",
    )
    psf_file: str | None = Field(None, title="PSF file", description="An image file of the PSF.")
    psf_pixels: Stored | None = Field(
        None, title="PSF pixels", description="A PSF that was given as an array or a layer."
    )
    psf_spacing_um: tuple[Annotated[float, Field(gt=0)], ...] | None = Field(
        None,
        title="PSF voxel size (µm)",
        description="The voxel size of a given PSF. It is resampled if the image's differs.",
    )
    radius_px: float | None = Field(
        None,
        gt=0,
        le=500,
        title="Blur radius (px)",
        description="How far the haze reaches beyond an object's edge. Too small a radius leaves "
        "haze; too large a one darkens and thickens objects. Left out, it is fitted to the image.",
    )
    sigma_px: float | None = Field(
        None,
        gt=0,
        le=200,
        title="Gaussian sigma (px)",
        description="The Gaussian's standard deviation. Left out, it is fitted to the image.",
    )
    sweep: Literal["sinusoidal", "linear"] = Field(
        "sinusoidal",
        title="Sweep",
        description="How the focus moves during an exposure. A resonant lens is sinusoidal.",
    )
    sweep_um: float | None = Field(
        None,
        gt=0,
        le=1e6,
        title="Sweep range (µm)",
        description="The distance between the nearest and the farthest focus of an exposure.",
    )
    pixel_um: float | None = Field(
        None,
        ge=0.001,
        le=1000,
        title="Pixel size (µm)",
        description="A pixel's width in the sample: the camera's pixel over the magnification.",
    )
    z_step_um: float | None = Field(
        None,
        ge=0.001,
        le=10_000,
        title="Z step (µm)",
        description="The distance between the planes of a volume.",
    )
    na: float | None = Field(
        None,
        ge=0.0001,
        le=2,
        title="NA",
        description="The numerical aperture printed on the objective.",
    )
    wavelength_nm: float = Field(
        520,
        ge=100,
        le=3000,
        title="Emission (nm)",
        description="The wavelength that reaches the camera: for fluorescence, the emission.",
    )
    channel_wavelengths_nm: tuple[Annotated[float, Field(ge=100, le=3000)], ...] | None = Field(
        None,
        title="By channel (nm)",
        description="One emission wavelength for each channel, which then gets a PSF of its own.",
    )
    channel_modes: tuple[Mode, ...] | None = Field(
        None,
        title="Mode by channel",
        description="How each channel was imaged, which decides its PSF model: widefield, "
        "confocal, spinning-disk, two-photon, light-sheet, sted or transmitted.",
    )
    n_immersion: float = Field(
        1.515,
        ge=1,
        le=2,
        title="Immersion index",
        description="The refractive index at the objective: air 1, water 1.333, oil 1.515.",
    )
    n_sample: float | None = Field(
        None,
        ge=1,
        le=2,
        title="Sample index",
        description="The refractive index of the sample. Left out, it is that of the immersion.",
    )
    depth_um: float = Field(
        0,
        ge=0,
        le=1e5,
        title="Depth (µm)",
        description="How far the object lies beyond the coverslip.",
    )
    defocus_um: float = Field(
        0,
        ge=-1e5,
        le=1e5,
        title="Defocus (µm)",
        description="The distance of the PSF's middle plane from the best focus.",
    )
    coverslip_um: float = Field(
        170,
        ge=0,
        le=10_000,
        title="Coverslip (µm)",
        description="The thickness of the coverslip in use.",
    )
    n_coverslip: float = Field(
        1.515,
        ge=1,
        le=2,
        title="Coverslip index",
        description="The refractive index of the coverslip in use.",
    )
    design_coverslip_um: float = Field(
        170,
        ge=0,
        le=10_000,
        title="Design coverslip (µm)",
        description="The coverslip thickness that the objective is corrected for.",
    )
    design_n_coverslip: float = Field(
        1.515,
        ge=1,
        le=2,
        title="Design coverslip index",
        description="The coverslip index that the objective is corrected for.",
    )
    design_n_immersion: float | None = Field(
        None,
        ge=1,
        le=2,
        title="Design immersion index",
        description="The immersion that the objective is made for. Left out, it is the one in use.",
    )
    working_distance_um: float = Field(
        150,
        ge=0,
        le=1e6,
        title="Working distance (µm)",
        description="The design thickness of the immersion. It matters with the wrong immersion.",
    )
    pinhole_airy: float = Field(
        1,
        gt=0,
        le=20,
        title="Pinhole (Airy units)",
        description="The diameter of the confocal pinhole.",
    )
    excitation_nm: float | None = Field(
        None,
        ge=100,
        le=3000,
        title="Excitation (nm)",
        description="The laser's wavelength. Left out, it is 6% shorter than the emission.",
    )

    @field_validator("wavelength_nm", "excitation_nm", mode="before")
    @classmethod
    def _catch_micrometres(cls, value: object) -> object:
        number = float(value) if isinstance(value, str | int | float) else 0
        if 0.1 <= number <= 3:
            raise ValueError(
                f"A wavelength of {number:g} nm looks like micrometres. Give {number * 1000:g}."
            )
        return value

    @model_validator(mode="after")
    def _check_aperture(self) -> Self:
        if self.na is not None and self.na > self.n_immersion:
            raise ValueError(
                f"An NA of {self.na} is above the immersion index {self.n_immersion}, which cannot "
                "be. Is the immersion right? Water is 1.333 and oil 1.515."
            )
        return self
