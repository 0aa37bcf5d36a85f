"""The PSF that needs no search: given, or simulated for each channel."""

from napari_delad.errors import InputError
from napari_delad.image import Array
from napari_delad.pipeline.given import simulated_by_channel
from napari_delad.pipeline.scene import Scene
from napari_delad.psf.build import build_psf
from napari_delad.settings.recipe import Recipe


def known_psf(scene: Scene, recipe: Recipe) -> Array | None:
    """The given or simulated PSF, if there is one; stacked if the channels' optics differ."""
    if recipe.psf.psf_model == "given":
        return scene.given_psf
    planes = scene.stack.frame_shape[0] if scene.stack.volumes else None
    key = (recipe.psf, recipe.method == "hs", planes, scene.channel_count)
    return scene.kept.get("simulated PSF", key, lambda: _simulated(scene, recipe, planes))


def _simulated(scene: Scene, recipe: Recipe, planes: int | None) -> Array:
    settings, count = recipe.psf, scene.channel_count
    if not settings.is_optical:
        return build_psf(settings, planes)
    for name, values in settings.channel_lists().items():
        if len(values) != count:
            raise InputError(
                f"{name} has {len(values)} values, but the image, with axes "
                f"{scene.stack.axes}, has {count} channels."
            )
    if recipe.method == "hs":
        return build_psf(settings.of_channel(scene.number_of(scene.liveliest)), planes)
    return simulated_by_channel(settings, planes)
