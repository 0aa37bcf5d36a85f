"""Settings that describe a point spread function."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from napari_delad.settings.base import Settings, Stored

PsfModel = Literal[
    "given", "edof", "gaussian", "defocus", "gibson-lanni", "confocal", "focus-sweep"
]
Mode = Literal[
    "widefield",
    "confocal",
    "spinning-disk",
    "two-photon",
    "light-sheet",
    "sted",
    "other",
    "transmitted",
]
Wavelengths = tuple[Annotated[float, Field(ge=100, le=3000)], ...]

MODEL_TITLES = {
    "edof": "EDOF halo",
    "gaussian": "Gaussian",
    "defocus": "defocus",
    "gibson-lanni": "widefield",
    "confocal": "confocal",
    "focus-sweep": "focus-sweep",
}
# The modes that can be simulated. A disk's crosstalk between pinholes is left out.
MODE_MODELS: dict[Mode, PsfModel] = {
    "widefield": "gibson-lanni",
    "confocal": "confocal",
    "spinning-disk": "confocal",
}
# The optics that belong to a channel, each with the setting that lists it for all channels.
BY_CHANNEL = {
    "wavelength_nm": "channel_wavelengths_nm",
    "excitation_nm": "channel_excitations_nm",
    "pinhole_airy": "channel_pinholes_airy",
}
SCALAR_OF = {listed: name for name, listed in BY_CHANNEL.items()}
EXCITATION_RATIO = 0.94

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
_PINHOLE = ("pinhole_airy", "excitation_nm", "channel_pinholes_airy", "channel_excitations_nm")
# The settings that each model reads, most important first.
MODEL_SETTINGS: dict[PsfModel, tuple[str, ...]] = {
    "given": (),
    "edof": ("radius_px", "sweep", "sharp_share"),
    "gaussian": ("sigma_px",),
    "defocus": ("radius_px",),
    "gibson-lanni": (*_OPTICS, "channel_modes"),
    "confocal": (*_PINHOLE, *_OPTICS, "channel_modes"),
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
        "you supply, or is estimated from the image when there is none. Left out, it follows from "
        "the optics or the width that you or the file give.",
    )
    psf_file: str | None = Field(None, title="PSF file", description="An image file of the PSF.")
    psf_pixels: Stored | None = Field(
        None, title="PSF pixels", description="A PSF that was given as an array or a layer."
    )
    psf_axes: Literal["auto", "CYX", "CZYX"] = Field(
        "auto",
        title="PSF axes",
        description="The axes of a given PSF that holds one for each channel. With 'auto' they are "
        "its file's, and an array is one plane or volume.",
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
    sharp_share: float | None = Field(
        None,
        ge=0,
        lt=1,
        title="Sharp share",
        description="The share of the light that an EDOF PSF leaves sharp, beside its halo. Left "
        "out, it is fitted with the radius, and is 0 if that is given.",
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
    channel_wavelengths_nm: Wavelengths | None = Field(
        None,
        title="By channel (nm)",
        description="One emission wavelength for each channel, which then gets a PSF of its own.",
    )
    channel_modes: tuple[Mode, ...] | None = Field(
        None,
        title="Mode by channel",
        description="How each channel was imaged, which decides its PSF model: widefield, "
        "confocal or spinning-disk. A transmitted channel beside others is left as it is. "
        "two-photon, light-sheet, sted and other have no model, and need a measured PSF.",
    )
    n_immersion: float = Field(
        1.515,
        ge=1,
        le=2,
        title="Immersion index",
        description="The refractive index at the objective: air 1, water 1.333, oil 1.515. Left "
        "out, a run takes the first of these that allows the NA.",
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
    channel_pinholes_airy: tuple[Annotated[float, Field(gt=0, le=20)], ...] | None = Field(
        None,
        title="Pinhole by channel",
        description="One pinhole diameter for each channel, in Airy units.",
    )
    channel_excitations_nm: Wavelengths | None = Field(
        None,
        title="Excitation by channel",
        description="One laser wavelength for each channel, in nm.",
    )

    @property
    def is_optical(self) -> bool:
        """Whether the PSF is simulated from the microscope's optics."""
        return "na" in MODEL_SETTINGS[self.psf_model]

    @property
    def channel_count(self) -> int:
        """The number of channels that every list has an entry for; 1 if there is no list."""
        return min(map(len, self.channel_lists().values()), default=1)

    def restored_channels(self) -> list[int]:
        return [n for n in range(self.channel_count) if not self.passes_through(n)] or [0]

    def of_channel(self, number: int) -> Self:
        """Return the settings of one channel, with its own model, wavelengths and pinhole."""
        own: dict[str, object] = dict.fromkeys(("channel_modes", *BY_CHANNEL.values()))
        for name, listed in BY_CHANNEL.items():
            if values := getattr(self, listed):
                own[name] = values[number]
        if self.channel_modes and self.psf_model in MODE_MODELS.values():
            own["psf_model"] = MODE_MODELS.get(self.channel_modes[number], self.psf_model)
        return self.model_copy(update=own)

    def channel_lists(self) -> dict[str, tuple[object, ...]]:
        """Return the settings that are given channel by channel."""
        names = ("channel_modes", *BY_CHANNEL.values())
        return {name: values for name in names if (values := getattr(self, name))}

    def passes_through(self, number: int) -> bool:
        """Whether a channel is transmitted light beside fluorescence, whose PSF is not its own."""
        modes = self.channel_modes or ()
        return len(set(modes)) > 1 and modes[number : number + 1] == ("transmitted",)

    @field_validator(
        "wavelength_nm",
        "excitation_nm",
        "channel_wavelengths_nm",
        "channel_excitations_nm",
        mode="before",
    )
    @classmethod
    def _catch_micrometres(cls, value: object) -> object:
        for number in value if isinstance(value, tuple | list) else [value]:
            if isinstance(number, int | float) and 0.1 <= number <= 3:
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
