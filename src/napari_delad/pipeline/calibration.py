"""Fix all that frames and tiles share: the PSF, the method, the scaling and the strength."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from napari_delad.device import choose_device
from napari_delad.errors import warning
from napari_delad.events import Result, Step
from napari_delad.image import Array
from napari_delad.pipeline.channel import Channel
from napari_delad.pipeline.choice import Choice, choose_method
from napari_delad.pipeline.estimation import FoundPsf, find_psf
from napari_delad.pipeline.gauge import Measures
from napari_delad.pipeline.known import known_psf
from napari_delad.pipeline.scene import Scene
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe

TITLES = {"delad": "DELAD", "fast": "The fast solver", "rl": "Richardson-Lucy"}
BRIGHTFIELD = (
    "Channel {number} looks like transmitted light, which a fluorescence PSF does not describe, so "
    "it is unchanged. To restore it all the same, give channel_modes."
)


@dataclass(frozen=True)
class Calibration:
    recipe: Recipe
    """With the axes, the method and any fitted width filled in."""
    psf: Array
    measures: tuple[Measures, ...]
    """For each channel."""
    notes: tuple[str, ...] = ()
    estimated: bool = False
    """Whether the PSF was estimated blind, and so says nothing of what a camera can record."""

    def apply_to(self, scene: Scene) -> None:
        """Spare the scene its own measuring, and free what that held."""
        for channel, measures in zip(scene.channels, self.measures, strict=True):
            channel.dark = measures.scale.dark
            channel.expect(None if self.estimated else scene.psf_of(channel, self.psf))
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
        channel.expect(None if optics is None else scene.psf_of(channel, optics))
        for _ in channel.look_over():
            yield Step("Looking over the image", 0)
    found = yield from find_psf(scene, recipe, choose_device(recipe.device), glimpse)
    recipe, notes = recipe.fitted(**found.settings), found.notes

    estimated = not found.blurred or _psf_before_any_search(scene, recipe) is None
    measures, methods = [], set()
    for channel in scene.channels:
        channel.expect(None if estimated else scene.psf_of(channel, found.psf))
        own, said = _measured(scene, channel, recipe, found)
        measures.append(own)
        notes += said
        methods |= set() if own.sharp or channel.blank else {own.method}
    # Where channels differ, the method stays "auto", and a rerun chooses alike.
    if len(methods) <= 1:
        recipe = recipe.fitted(method=methods.pop() if methods else measures[0].method)
    return Calibration(recipe, found.psf, tuple(measures), notes, estimated)


def _measured(
    scene: Scene, channel: Channel, recipe: Recipe, found: FoundPsf
) -> tuple[Measures, tuple[str, ...]]:
    """A channel's measures with its method, and the notes on what was decided for it."""
    psf = scene.psf_of(channel, found.psf) if found.blurred else None
    number, notes = scene.channels.index(channel) + 1, tuple[str, ...]()
    if scene.passes_through(channel):
        psf = None
    elif recipe.method != "hs" and _is_unnamed_brightfield(scene, channel, recipe):
        psf, notes = None, (warning(BRIGHTFIELD.format(number=number)),)
    if recipe.method == "auto":
        method, reason = Choice("fast")
        if psf is not None and not channel.blank:
            method, reason = choose_method(channel, psf, recipe)
        recipe = recipe.model_copy(update={"method": method})
        name = f" for channel {number}" * (len(scene.channels) > 1)
        notes += (f"{TITLES[method]} was chosen{name}, as {reason}.",) * bool(reason)
    return replace(channel.gauge.measures(psf, recipe, found.doubt), method=recipe.method), notes


def _is_unnamed_brightfield(scene: Scene, channel: Channel, recipe: Recipe) -> bool:
    """Whether a channel shows transmitted light beside fluorescence, though no mode says so."""
    if recipe.psf.channel_modes or not recipe.psf.is_optical or len(scene.channels) == 1:
        return False
    lit = (other for other in scene.channels if not other.blank)
    return channel.transmitted and not all(other.transmitted for other in lit)


def _psf_before_any_search(scene: Scene, recipe: Recipe) -> Array | None:
    width = FITTED_SETTING.get(recipe.psf.psf_model)
    searched = recipe.method == "hs" or (width and getattr(recipe.psf, width) is None)
    return None if searched else known_psf(scene, recipe)
