"""The PSF that needs no search: given, or simulated for each channel."""

from napari_delad.errors import InputError
from napari_delad.image import Array
from napari_delad.pipeline.given import by_wavelength
from napari_delad.pipeline.scene import Scene
from napari_delad.psf.build import build_psf
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe


def known_psf(scene: Scene, recipe: Recipe) -> Array | None:
    """The given or simulated PSF, if there is one; stacked if the channels' wavelengths differ."""
    if recipe.psf.psf_model == "given":
        return scene.given_psf
    planes = scene.stack.frame_shape[0] if scene.stack.volumes else None
    key = (recipe.psf, recipe.method == "hs", planes, len(scene.channels))
    return scene.kept.get("simulated PSF", key, lambda: _simulated(scene, recipe, planes))


def _simulated(scene: Scene, recipe: Recipe, planes: int | None) -> Array:
    settings = recipe.psf
    wavelengths = settings.channel_wavelengths_nm
    if not wavelengths or settings.psf_model in FITTED_SETTING or recipe.method == "hs":
        return build_psf(settings, planes)
    if len(wavelengths) != len(scene.channels):
        raise InputError(
            f"There are {len(wavelengths)} channel wavelengths, but the image, with axes "
            f"{scene.stack.axes}, has {len(scene.channels)} channels."
        )
    return by_wavelength(recipe, wavelengths, planes)
