"""Fix all that frames and tiles share: the PSF, the method, the scaling and the strength."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from napari_delad.engines.camera import photon_limited
from napari_delad.engines.device import choose_device
from napari_delad.events import Result, Step
from napari_delad.image import Array
from napari_delad.pipeline.channel import Channel
from napari_delad.pipeline.estimation import find_psf
from napari_delad.pipeline.gauge import Measures
from napari_delad.pipeline.known import known_psf
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.validity import least_shoulder
from napari_delad.settings.methods import DeladSettings
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe


@dataclass(frozen=True)
class Calibration:
    recipe: Recipe
    """With the axes, the method and any fitted width filled in."""
    psf: Array
    measures: tuple[Measures, ...]
    """For each channel."""
    notes: tuple[str, ...] = ()

    def apply_to(self, scene: Scene) -> None:
        """Spare the scene its own measuring, and free what that held."""
        for channel, measures in zip(scene.channels, self.measures, strict=True):
            channel.dark = measures.scale.dark
            channel.expect(measures.shoulder)
            channel.forget()


def calibrate(
    scene: Scene, recipe: Recipe, glimpse: Callable[[Array], Result] | None = None
) -> Generator[Step, None, Calibration]:
    """Yield the steps of any search, and return the outcome. `glimpse` restores with a PSF."""
    recipe = recipe.assumed(axes=scene.stack.axes)
    if recipe.method == "auto" and scene.given_psf is None and recipe.psf.psf_model == "given":
        recipe = recipe.fitted(method="hs")
    optics = _psf_before_any_search(scene, recipe)
    for channel in scene.channels:
        channel.expect(least_shoulder(None if optics is None else scene.psf_of(channel, optics)))
        for _ in channel.look_over():
            yield Step("Looking over the image", 0)
    found = yield from find_psf(scene, recipe, choose_device(recipe.device), glimpse)
    recipe, notes = recipe.fitted(**found.settings), found.notes

    if recipe.method == "auto":
        method, why = _best_method(scene, recipe, found.psf)
        recipe, notes = recipe.fitted(method=method), notes + why

    def measured(channel: Channel) -> Measures:
        psf = scene.psf_of(channel, found.psf) if found.blurred else None
        measures = channel.gauge.measures(psf, recipe, found.doubt)
        return replace(measures, shoulder=channel.shoulder)

    return Calibration(recipe, found.psf, tuple(map(measured, scene.channels)), notes)


def _psf_before_any_search(scene: Scene, recipe: Recipe) -> Array | None:
    width = FITTED_SETTING.get(recipe.psf.psf_model)
    searched = recipe.method == "hs" or (width and getattr(recipe.psf, width) is None)
    return None if searched else known_psf(scene, recipe)


def _best_method(scene: Scene, recipe: Recipe, psf: Array) -> tuple[str, tuple[str, ...]]:
    channel, wants_delad = scene.liveliest, recipe.delad != DeladSettings()
    fluorescence = scene.stack.volumes or recipe.psf.psf_model in ("gibson-lanni", "confocal")
    plain = not (channel.dark or recipe.sparsity or wants_delad)
    if fluorescence and plain:
        camera = channel.gauge.camera(scene.psf_of(channel, psf), recipe.rl.camera_offset)
        if photon_limited(camera):
            return "rl", ("Richardson-Lucy was chosen, as the image shows photon noise.",)
    if wants_delad or not scene.stack.volumes:
        return "delad", ()
    return "fast", ("The fast solver was chosen for this volume.",)
