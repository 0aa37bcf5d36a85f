"""Settings that describe a point spread function."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from napari_delad.settings.base import Settings, Stored

PsfModel = Literal[
    "given",
    "edof",
    "gaussian",
    "defocus",
    "gibson-lanni",
    "confocal",
    "spinning-disk",
    "two-photon",
    "light-sheet",
    "focus-sweep",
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
    "spinning-disk": "spinning-disk",
    "two-photon": "two-photon",
    "light-sheet": "light-sheet",
    "focus-sweep": "focus-sweep",
}
# The modes that can be simulated.
MODE_MODELS: dict[Mode, PsfModel] = {
    "widefield": "gibson-lanni",
    "confocal": "confocal",
    "spinning-disk": "spinning-disk",
    "two-photon": "two-photon",
    "light-sheet": "light-sheet",
}
LASER_MODELS = ("confocal", "spinning-disk", "two-photon")
# The optics that belong to a channel, each with the setting that lists it for all channels.
BY_CHANNEL = {
    "wavelength_nm": "channel_wavelengths_nm",
    "excitation_nm": "channel_excitations_nm",
    "pinhole_airy": "channel_pinholes_airy",
}
SCALAR_OF = {listed: name for name, listed in BY_CHANNEL.items()}
ZERNIKE_TERMS = ("spherical", "astigmatism", "astigmatism_oblique", "coma", "coma_y")
Radians = Annotated[float, Field(ge=-10, le=10)]

_OPTICS = (
    "pixel_um",
    "na",
    "wavelength_nm",
    "n_immersion",
    "z_step_um",
    "channel_wavelengths_nm",
    "n_sample",
    "depth_um",
    "z_direction",
    "vectorial",
    "defocus_um",
    "coverslip_um",
    "n_coverslip",
    "design_coverslip_um",
    "design_n_coverslip",
    "design_n_immersion",
    "working_distance_um",
)
_MICROSCOPE = (
    *_OPTICS,
    "channel_modes",
    "depth_variant",
    "aberrations",
    *ZERNIKE_TERMS,
    "channel_aberrations",
)
_LASER = ("excitation_nm", "channel_excitations_nm")
_PINHOLE = ("pinhole_airy", "channel_pinholes_airy", *_LASER)
# The settings that each model reads, most important first.
MODEL_SETTINGS: dict[PsfModel, tuple[str, ...]] = {
    "given": (),
    "edof": ("radius_px", "sweep", "sharp_share"),
    "gaussian": ("sigma_px",),
    "defocus": ("radius_px",),
    "gibson-lanni": _MICROSCOPE,
    "confocal": (*_PINHOLE, *_MICROSCOPE),
    "spinning-disk": (*_PINHOLE, "pinhole_spacing", *_MICROSCOPE),
    "two-photon": (*_LASER, *_MICROSCOPE),
    "light-sheet": ("sheet_um", *_MICROSCOPE),
    "focus-sweep": ("sweep_um", "sweep", *_OPTICS),
}
# The one width of each simple model, which is fitted to the image when it is left out.
FITTED_SETTING: dict[PsfModel, str] = {
    "edof": "radius_px",
    "gaussian": "sigma_px",
    "defocus": "radius_px",
}


def laser_ratio(mode: str) -> float:
    """Return a laser's usual wavelength over the emission's: 488 or 920 nm for 520 nm."""
    return 1.77 if mode == "two-photon" else 0.94


def _five_each(terms: tuple[float, ...] | None) -> tuple[float, ...] | None:
    if terms and len(terms) % len(ZERNIKE_TERMS):
        raise ValueError(
            f"channel_aberrations has {len(terms)} values, and needs these five for each channel: "
            f"{', '.join(ZERNIKE_TERMS)}."
        )
    return terms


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
        "confocal, spinning-disk, two-photon or light-sheet. A transmitted channel beside others "
        "is left as it is. sted and other have no model, and need a measured PSF.",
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
        description="How far the object, or the middle of a stack, lies beyond the coverslip. A "
        "stack that would begin before the coverslip is taken to begin at it.",
    )
    z_direction: Literal["deeper", "shallower"] = Field(
        "deeper",
        title="Later planes lie",
        description="Whether the stack was scanned away from the objective, or towards it. Left "
        "out, the file or the fit of the aberrations can reverse it.",
    )
    depth_variant: bool = Field(
        True,
        title="PSF by depth",
        description="Let the PSF change from plane to plane where the sample's index differs from "
        "the immersion's and the stack is thick enough for that to matter.",
    )
    vectorial: bool = Field(
        True,
        title="Vectorial model",
        description="Allow for the polarisation of light. The scalar model is about 9% too narrow "
        "at an NA of 1.2 to 1.4.",
    )
    aberrations: Literal["auto", "none"] = Field(
        "auto",
        title="Aberrations",
        description="'auto' fits spherical aberration, astigmatism and coma to a stack, unless any "
        "of them is given. 'none' fits nothing.",
    )
    spherical: Radians | None = Field(
        None,
        title="Spherical (rad)",
        description="Spherical aberration in radians rms. It is negative where a sample's index is "
        "lower than the immersion's.",
    )
    astigmatism: Radians | None = Field(
        None, title="Astigmatism (rad)", description="Astigmatism along x and y, in radians rms."
    )
    astigmatism_oblique: Radians | None = Field(
        None,
        title="Astigmatism, 45° (rad)",
        description="Astigmatism along the diagonals, in radians rms.",
    )
    coma: Radians | None = Field(
        None, title="Coma, x (rad)", description="Coma along x, in radians rms."
    )
    coma_y: Radians | None = Field(
        None, title="Coma, y (rad)", description="Coma along y, in radians rms."
    )
    channel_aberrations: Annotated[tuple[Radians, ...] | None, AfterValidator(_five_each)] = Field(
        None,
        title="Aberrations by channel",
        description="The five terms above for the first channel, then for the second, and so on.",
    )
    defocus_um: float = Field(
        0,
        ge=-1e5,
        le=1e5,
        title="Defocus (µm)",
        description="How far the PSF's middle plane lies from the best focus, towards the lens.",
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
        description="The laser's wavelength. Left out, it is 6% shorter than the emission, or for "
        "two-photon imaging 1.77 times as long.",
    )
    pinhole_spacing: float = Field(
        5,
        ge=1.5,
        le=100,
        title="Pinhole spacing",
        description="The distance between a spinning disk's pinholes, over their diameter.",
    )
    sheet_um: float = Field(
        3,
        ge=0.1,
        le=1000,
        title="Sheet thickness (µm)",
        description="The light sheet's full width at half maximum.",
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
    def laser_nm(self) -> float:
        """The excitation wavelength, as given or as usual for the emission."""
        return self.excitation_nm or laser_ratio(self.psf_model) * self.wavelength_nm

    @property
    def nyquist_um(self) -> tuple[float, float]:
        """The z step and the pixel size that just sample all the detail that the optics pass."""
        assert self.na is not None
        frequency = 1000 / self.wavelength_nm
        if self.psf_model in LASER_MODELS:
            laser = 1000 / self.laser_nm
            frequency = laser + (laser if self.psf_model == "two-photon" else frequency)
        cap = self.n_immersion - (self.n_immersion**2 - self.na**2) ** 0.5
        return 1 / (2 * cap * frequency), 1 / (4 * self.na * frequency)

    @property
    def zernike(self) -> tuple[float, ...]:
        """The `ZERNIKE_TERMS` in radians rms, with 0 for those left out."""
        return tuple(getattr(self, name) or 0.0 for name in ZERNIKE_TERMS)

    def with_zernike(self, terms: Iterable[float]) -> Self:
        """Return a copy with these values of the `ZERNIKE_TERMS`."""
        return self.model_copy(update=dict(zip(ZERNIKE_TERMS, map(float, terms), strict=True)))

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
        settings = self.model_copy(update=own | {"channel_aberrations": None})
        terms = self.channel_lists().get("channel_aberrations")
        return settings.with_zernike(terms[number]) if terms else settings

    def channel_lists(self) -> dict[str, tuple[Any, ...]]:
        """Return the settings that are given channel by channel, with an entry for each."""
        names = ("channel_modes", *BY_CHANNEL.values())
        lists = {name: values for name in names if (values := getattr(self, name))}
        if terms := self.channel_aberrations:
            lists["channel_aberrations"] = tuple(
                zip(*[iter(terms)] * len(ZERNIKE_TERMS), strict=True)
            )
        return lists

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
