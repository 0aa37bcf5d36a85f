"""An image, checked and arranged: all that comes before the PSF is known."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from napari_delad.cache import Cache
from napari_delad.errors import InputError
from napari_delad.image import Array, as_source, guess_axes
from napari_delad.pipeline.channel import Channel
from napari_delad.pipeline.flat import read_flat
from napari_delad.pipeline.frame import Lighting
from napari_delad.pipeline.given import by_channel, one_point, read_given
from napari_delad.pipeline.stack import Index, Stack, holds_dyes
from napari_delad.settings.psf import MODEL_SETTINGS
from napari_delad.settings.recipe import Recipe

# A scene serves every recipe that agrees with its own on these.
SCENE_SETTINGS = (
    "axes",
    "stacks",
    "objects",
    "psf_model",
    "psf_file",
    "psf_pixels",
    "psf_axes",
    "channel_modes",
    "psf_spacing_um",
)


class Scene:
    def __init__(
        self,
        image: ArrayLike,
        recipe: Recipe,
        neighbours: Sequence[Any] = (),
        kept: Cache | None = None,
    ) -> None:
        """`neighbours` are images like this one, from which a rolling background may be taken."""
        self.image, self._recipe, self.kept = as_source(image), recipe, kept or Cache()
        self.notes: list[str] = []
        psfs = self._given_psfs(recipe)
        self.given_psf = psfs[0] if psfs else None
        self.stack = stack = self._arrange(recipe, self.given_psf)
        flat = self.kept.get("flat", recipe.ground, lambda: read_flat(recipe.ground))
        others = [Stack(other, stack.axes, stack.volumes, stack.dyes) for other in neighbours]
        lighting = Lighting(recipe.ground, flat, others)
        self.channels = [Channel(stack, own, recipe, lighting) for own in stack.channels()]
        self._colours = len(stack.colours_of(self.channels[0].frames[0]))
        self.channel_count = len(self.channels) // self._colours
        """That of the image's C axes; colours that are dyes share their channel's optics."""
        modes = recipe.psf.channel_modes
        if modes and len(modes) != self.channel_count:
            raise InputError(
                f"channel_modes has {len(modes)} values, but the image, with axes {stack.axes}, "
                f"has {self.channel_count} channels."
            )
        if len(psfs) > 1:
            if len(psfs) != self.channel_count:
                raise InputError(
                    f"The PSF's file has {len(psfs)} channels, but the image, with axes "
                    f"{stack.axes}, has {self.channel_count}."
                )
            self.given_psf = by_channel(psfs)

    def serves(self, recipe: Recipe) -> bool:
        """Whether `recipe` can be run on this scene without measuring the image again."""
        return _what_matters(recipe) == _what_matters(self._recipe)

    def channel_of(self, index: Index) -> Channel:
        return next(channel for channel in self.channels if index in channel.frames)

    def psf_of(self, channel: Channel, psf: Array) -> Array:
        """A channel's own PSF, out of one that may be stacked by channel."""
        ndim = len(self.stack.frame_shape)
        if self.passes_through(channel):
            return one_point(ndim)
        return np.asarray(psf[self.number_of(channel)]) if psf.ndim > ndim else psf

    def number_of(self, channel: Channel) -> int:
        return self.channels.index(channel) // self._colours

    def passes_through(self, channel: Channel) -> bool:
        """Whether a channel is left as it is, being alpha or named as transmitted light."""
        alpha = self.channels.index(channel) % self._colours == 3
        return alpha or self._recipe.psf.passes_through(self.number_of(channel))

    @property
    def liveliest(self) -> Channel:
        """The channel that stands out most from its noise, on which a PSF is estimated."""
        restored = [channel for channel in self.channels if not self.passes_through(channel)]
        lit = [channel for channel in restored if not channel.blank]
        if len(lit) < 2:
            return (lit or restored)[0]
        return min(lit, key=lambda channel: channel.gauge.statistics(None, None).noise)

    def _given_psfs(self, recipe: Recipe) -> list[Array]:
        key = (recipe.psf, recipe.stacks == "planes")
        given = self.kept.get("given PSF", key, lambda: read_given(*key))
        if given is None:
            return []
        raw, psfs, notes, _ = given
        if raw.size > 1 and raw.shape in (self.image.shape, self.image.shape[:-1]):
            grey = np.asarray(self.image, np.float32).reshape(*raw.shape, -1)[..., 0]
            if np.array_equal(raw.astype(np.float32), grey):
                raise InputError("The PSF is the image itself. Choose the image of a single point.")
        self.notes += notes
        return psfs

    def _arrange(self, recipe: Recipe, psf: Array | None) -> Stack:
        planewise = recipe.stacks == "planes"
        shape, axes = self.image.shape, recipe.axes
        planes = axes or guess_axes(shape, 2)
        stacked = len(planes.replace("S", "")) > 2
        if psf is not None:
            volumes = psf.ndim == 3
        elif "z_step_um" in MODEL_SETTINGS[recipe.psf.psf_model] and stacked and not planewise:
            volumes = "Z" in axes if axes else recipe.psf.z_step_um is not None
        else:
            volumes = False
        if volumes and (not stacked or "Z" not in (axes or "Z")):
            raise InputError(
                f"The PSF is 3D, but the image, of shape {shape} and axes {planes}, is not a "
                "volume. Use a 2D PSF, or name the image's Z axis."
            )
        no_psf = psf is None and recipe.psf.psf_model == "given"
        z_stack = stacked and not planewise and "Z" in (axes or "Z")
        if (no_psf or recipe.method == "hs") and (volumes or z_stack):
            raise InputError(
                "The blur of a volume cannot be estimated from the image. Give a measured 3D PSF, "
                "or the optics (NA, wavelength, pixel size and z step) to simulate one. If these "
                "are separate frames or channels, say so with axes such as TYX or CYX."
            )
        if axes is None:
            axes = guess_axes(shape, 2 + volumes)
            if len(shape) > 2:
                self.notes.append(f"The axes were taken to be {axes}.")
        stack = Stack(self.image, axes, volumes)
        if recipe.objects == "dark" or not holds_dyes(stack):
            return stack
        self.notes.append("The colours look like separate dyes, so each was restored by itself.")
        return Stack(self.image, axes, volumes, dyes=True)


def _what_matters(recipe: Recipe) -> tuple[object, ...]:
    settings = recipe.flat()
    voxel = (recipe.psf.psf_spacing_um or recipe.psf.psf_file) and (
        recipe.psf.pixel_um,
        recipe.psf.z_step_um,
    )
    switches = (recipe.sparsity > 0, recipe.psf.z_step_um is None, recipe.method == "hs")
    return (*(settings[name] for name in SCENE_SETTINGS), recipe.ground, voxel, switches)
