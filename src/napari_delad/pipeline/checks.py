"""Warnings of likely slips: settings that are valid, but do not suit the image or each other."""

from collections.abc import Iterator

from napari_delad.io.header import Header
from napari_delad.pipeline.excerpt import Excerpt
from napari_delad.settings.psf import MODE_MODELS, PsfSettings
from napari_delad.settings.recipe import Recipe

# As multiples of a widefield microscope's Nyquist step. Binned and low-power images reach about 5.
PLAUSIBLE_PIXELS = (1 / 15, 6)
PLAUSIBLE_Z_STEPS = (1 / 30, 3)
FLUORESCENCE_MODELS = set(MODE_MODELS.values())


def history_warnings(header: Header) -> Iterator[str]:
    again = "Restoring it again overshoots; use the raw image."
    if header.recipe is not None:
        yield f"This image is already a result of napari-delad. {again}"
    elif header.deconvolved is not None:
        yield f'The file\'s history says that it is deconvolved ("{header.deconvolved}"). {again}'


def pixel_warnings(recipe: Recipe, header: Header, excerpt: Excerpt) -> Iterator[str]:
    if excerpt.looks_labelled:
        yield (
            "This looks like a label image or a mask: flat patches with sharp edges. Restoring it "
            "makes its values meaningless."
        )
    modes = set(recipe.psf.channel_modes or ())
    fluorescence = any(header.wavelengths_nm or ()) and modes != {"transmitted"}
    seen = None if "transmitted" in modes else excerpt.objects
    if recipe.objects == "dark" and (seen == "bright" or (fluorescence and seen is None)):
        evidence = "its objects look bright" if seen else "the file states an emission wavelength"
        yield (
            f"The settings are for dark objects, as in a plankton camera, but {evidence}. For "
            "fluorescence, choose the Widefield or Confocal preset."
        )
    if recipe.objects == "bright" and seen == "dark":
        yield (
            "The settings are for bright objects, as in fluorescence, but this image's look dark. "
            "Check the preset."
        )


def optics_warnings(psf: PsfSettings, volume: bool) -> Iterator[str]:
    """Yield what is implausible in the optics. The first channel stands for all in the sampling."""
    channels = list(map(psf.of_channel, psf.restored_channels()))
    optics = channels[0]
    if optics.psf_model not in FLUORESCENCE_MODELS or not (optics.na and optics.pixel_um):
        return
    wavelength, index = optics.wavelength_nm / 1000, optics.n_immersion
    lateral = wavelength / (4 * optics.na)
    axial = wavelength / (2 * (index - (index**2 - optics.na**2) ** 0.5))
    yield from _sampling(
        f"A pixel of {optics.pixel_um:.4g} µm",
        optics.pixel_um,
        optics.na,
        (lateral, *PLAUSIBLE_PIXELS),
        "Is that the camera's pixel, not yet divided by the magnification?",
    )
    if volume and optics.z_step_um:
        yield from _sampling(
            f"A z step of {optics.z_step_um:.4g} µm",
            optics.z_step_um,
            optics.na,
            (axial, *PLAUSIBLE_Z_STEPS),
            "Check it. If it is right, restore Z as planes (stacks = planes).",
        )
    if any(
        c.psf_model == "confocal" and (c.excitation_nm or 0) > c.wavelength_nm for c in channels
    ):
        yield (
            "The excitation wavelength is longer than the emission. Are they swapped? A two-photon "
            "image needs a measured PSF."
        )


def _sampling(
    what: str, step: float, na: float, limits: tuple[float, float, float], advice: str
) -> Iterator[str]:
    nyquist, least, most = limits
    if step > most * nyquist:
        if step / 1000 > 4 * least * nyquist:
            advice = f"Is it in nm, and so {step / 1000:.4g} µm?"
        yield f"{what} is too coarse for NA {na:g}, which needs about {nyquist:.2g} µm. {advice}"
    elif step < least * nyquist:
        yield (
            f"{what} is far finer than the {nyquist:.2g} µm that NA {na:g} needs. Check its unit "
            "and the NA."
        )
