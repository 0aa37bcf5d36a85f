"""Step 1 of a run: open an image, and arrange it as channels of frames."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from napari_delad.background.wavelet import objects_are_dark, polynomial_trend, robust_spread
from napari_delad.cache import Cache
from napari_delad.errors import InputError
from napari_delad.image import (
    LUMA,
    Array,
    StoredArray,
    as_source,
    binned,
    central_box,
    check_axes,
    filled,
    guess_axes,
)
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.model.validity import UNKNOWN_SHOULDER, Patch, least_shoulder
from napari_delad.pipeline.frames import Frame, FrameOptions, Index, RawFrame, Stack, read_flat
from napari_delad.pipeline.measurements import SIMILAR_SIGNAL, NoiseEstimator
from napari_delad.pipeline.psfs import identity_psf, read_given, simulated_by_channel, stack_psfs
from napari_delad.psf.build import build_psf
from napari_delad.psf.measure import is_halo
from napari_delad.settings.psf import FITTED_SETTING, MODEL_SETTINGS
from napari_delad.settings.recipe import Recipe

ImageSource = ArrayLike | str | os.PathLike[str]

REFERENCE_FRAMES = 4
DYE_TEST_SIDE = 1024
DYE_DETAIL = 0.25  # the power of detail that one colour lacks, over that of the luma
# The settings that `arrange` depends on as they stand.
ARRANGING_SETTINGS = (
    "axes",
    "stacks",
    "objects",
    "psf_model",
    "psf_file",
    "psf_pixels",
    "psf_axes",
    "channel_modes",
    "skip_channels",
    "psf_spacing_um",
)


def open_input(image: ImageSource) -> tuple[Any, Header | None]:
    """Return the pixels, which stay lazy if they can be read in parts, and a file's header."""
    if not isinstance(image, str | os.PathLike):
        return as_source(image), None
    pixels, header = open_image(os.fspath(image))
    return pixels if pixels.reads_in_part else np.asarray(pixels), header


@dataclass(frozen=True, eq=False)
class RawChannel:
    """A channel's frames before background correction."""

    stack: Stack
    indices: tuple[Index, ...]
    shoulder: float = UNKNOWN_SHOULDER

    @cached_property
    def first(self) -> RawFrame:
        return RawFrame(self.stack, self.indices[0], self.shoulder)

    def frame(self, index: Index) -> RawFrame:
        first = index == self.indices[0]
        return self.first if first else RawFrame(self.stack, index, self.shoulder)

    @cached_property
    def references(self) -> list[RawFrame]:
        """A frame that is not blank from the middle of each of a few equal spans of the channel."""
        picks, count = [], len(self.indices)
        for span in np.array_split(range(count), min(REFERENCE_FRAMES, count)):
            frames = (self.frame(self.indices[at]) for at in np.roll(span, -(len(span) // 2)))
            picks.append(next((raw for raw in frames if not raw.summary.blank), None))
        return [raw for raw in picks if raw is not None] or [self.first]


@dataclass(frozen=True, eq=False)
class Channel:
    """Frames that share a PSF, a scaling and a strength, measured on a few reference frames."""

    raw: RawChannel
    options: FrameOptions
    objects: str
    """"bright" or "dark", or "auto" to tell from the frames."""
    number: int
    """Its position on the image's C axes, which the dyes of one RGB picture share."""
    passes_through: bool
    """Whether it is left as it is, being alpha, skipped or named as transmitted light."""
    others: tuple["Channel", ...] = ()
    """The same channel in other files of a series, which give reference frames too."""
    _cache: Cache = field(default_factory=Cache, init=False, repr=False)

    def with_psf(self, psf: Array | None) -> "Channel":
        """Return the channel as it is read once its PSF is known, or with None while it is not.

        The PSF says which spots are too sharp to be light, and how far halos darken a background.
        """
        shoulder, sweep = least_shoulder(psf), None
        if psf is not None and self.shows_swept_shadows(psf):
            shoulder, sweep = min(shoulder, UNKNOWN_SHOULDER), psf
        return self._with_optics(shoulder, sweep)

    def _with_optics(self, shoulder: float, sweep: Array | None) -> "Channel":
        """What was already read is reused as far as it still holds, which keeps a preview quick."""
        old, new = (x if x is None else StoredArray(x) for x in (self.options.sweep_psf, sweep))
        raw = self.raw
        if shoulder != raw.shoulder:
            raw = self._cache.get("raw", shoulder, lambda: replace(self.raw, shoulder=shoulder))
        elif old == new:
            return self

        def changed() -> Channel:
            others = tuple(other._with_optics(shoulder, sweep) for other in self.others)
            options = replace(self.options, sweep_psf=sweep)
            return replace(self, raw=raw, options=options, others=others)

        return self._cache.get("channel", (shoulder, new), changed)

    def with_polarity(self, dark: bool) -> "Channel":
        """Return the channel with its objects taken to be dark or bright, whatever it shows."""
        objects = "dark" if dark else "bright"
        return self if objects == self.objects else replace(self, objects=objects)

    def unread(self) -> "Channel":
        """Return an equal channel that holds no frames in memory."""
        return replace(self, raw=replace(self.raw))

    def frame(self, index: Index) -> Frame:
        for frame in vars(self).get("references", ()):  # only if they have been read
            if frame.stack is self.raw.stack and frame.index == index:
                return frame  # type: ignore[no-any-return]
        return self._cache.get("frame", index, lambda: self._corrected(self.raw.frame(index)))

    def _corrected(self, raw: RawFrame) -> Frame:
        return Frame(raw, self.options, self.dark)

    @cached_property
    def references(self) -> list[Frame]:
        """The few frames on which the channel is measured."""
        own = list(map(self._corrected, self.raw.references))
        files = [own, *(other.with_polarity(self.dark).references for other in self.others)]
        files = [frames for frames in files if not frames[0].summary.blank] or [own]
        return [frame for frames in files for frame in frames[: -(-REFERENCE_FRAMES // len(files))]]

    @property
    def blank(self) -> bool:
        return self.references[0].summary.blank

    @cached_property
    def dark(self) -> bool:
        """Whether the objects are darker than the background."""
        matters = self.options.sparse or self.options.background.background != "none"
        if self.objects != "auto" or not matters:
            return self.objects == "dark"
        raw = self.raw.references[len(self.raw.references) // 2]
        return objects_are_dark(filled(raw.read(raw.summary.samples[0])))

    def shows_swept_shadows(self, psf: Array) -> bool:
        """Whether this is an EDOF camera's view: sparse, dark objects through a focus sweep."""
        return self.options.sparse and is_halo(psf) and self.dark

    @cached_property
    def looks_transmitted(self) -> bool:
        """Whether it looks like brightfield or phase contrast: an even field with darker parts."""
        grey = self.clearest_sample.grey
        plane = grey[len(grey) // 2] if grey.ndim == 3 else grey
        plane = plane[(slice(None, None, 1 + min(plane.shape) // 512),) * 2]
        residual = plane - polynomial_trend(plane, (2, 2))
        darkest, brightest = np.percentile(residual, [0.3, 99.7])
        return bool(-darkest > max(0.6 * brightest, 4.5 * robust_spread(residual)))

    @cached_property
    def clearest_sample(self) -> Patch:
        """The part of the reference frames with the most contrast, on which a PSF is estimated."""
        samples = [patch for frame in self.references for patch in frame.samples]
        return max(samples, key=lambda patch: patch.grey.std()) if len(samples) > 1 else samples[0]

    @cached_property
    def noise(self) -> NoiseEstimator:
        if len(frames := self.references) == 1:
            return frames[0].noise
        # One frame in which something flashes must not set the weights of all.
        median = sorted(frame.noise.signal for frame in frames)[len(frames) // 2]
        typical = [frame for frame in frames if frame.noise.signal <= SIMILAR_SIGNAL * median]
        patches = [patch for frame in typical for patch in frame.samples]
        return NoiseEstimator(patches, self.dark, self.options.sparse)


@dataclass(frozen=True, eq=False)
class Dataset:
    """An image that has been checked against a recipe and split into channels. See `arrange`."""

    stack: Stack
    recipe: Recipe
    channels: tuple[Channel, ...]
    given_psf: Array | None
    """The PSF from a file or an array, stacked if there is one for each channel."""
    notes: tuple[str, ...]
    cache: Cache
    """PSFs and FFT plans, which the images of a batch share."""

    @property
    def image(self) -> Any:
        return self.stack.image

    def serves(self, recipe: Recipe) -> bool:
        """Whether `recipe` can be run on this dataset, with no need to arrange the image again."""
        return _arranging_values(recipe) == _arranging_values(self.recipe)

    def channel_of(self, index: Index) -> Channel:
        return next(channel for channel in self.channels if index in channel.raw.indices)

    def clearest_channel(self) -> Channel:
        """Return the channel with the best signal-to-noise ratio, on which a PSF is estimated."""
        restored = [channel for channel in self.channels if not channel.passes_through]
        not_blank = [channel for channel in restored if not channel.blank]
        if len(not_blank) < 2:
            return (not_blank or restored)[0]
        return min(not_blank, key=lambda channel: channel.noise.statistics(None, None).noise)

    def psf_of(self, channel: Channel, psf: Array) -> Array:
        """Return a channel's own PSF, out of one that may be stacked by channel."""
        ndim = len(self.stack.frame_shape)
        if channel.passes_through:
            return identity_psf(ndim)
        return np.asarray(psf[channel.number]) if psf.ndim > ndim else psf

    def known_psf(self, recipe: Recipe) -> Array | None:
        """Return the given or simulated PSF, if any; stacked if the channels' optics differ."""
        if recipe.psf.psf_model == "given":
            return self.given_psf
        planes = self.stack.frame_shape[0] if self.stack.volumes else None
        settings, blind, count = recipe.psf, recipe.method == "hs", self.channels[-1].number + 1

        def simulated() -> Array:
            if not settings.is_optical:
                return build_psf(settings, planes)
            for name, values in settings.channel_lists().items():
                _check_count(f"{name} has {len(values)} values", len(values), self.stack, count)
            if blind:
                return build_psf(settings.of_channel(self.clearest_channel().number), planes)
            return simulated_by_channel(settings, planes)

        return self.cache.get("simulated PSF", (settings, blind, planes, count), simulated)

    def with_channels(self, channels: Sequence[Channel]) -> Self:
        return replace(self, channels=tuple(channels))

    def with_psf(self, psf: Array | None) -> Self:
        """Apply `Channel.with_psf` to each channel, with its own part of a stacked PSF."""
        return self.with_channels(
            [c.with_psf(None if psf is None else self.psf_of(c, psf)) for c in self.channels]
        )

    def with_references(self, others: Sequence["Dataset"]) -> Self:
        """Return the dataset with reference frames from other files of its series too."""
        alike = [other.channels for other in others if len(other.channels) == len(self.channels)]
        columns = zip(self.channels, *alike, strict=True)
        return self.with_channels([replace(own, others=tuple(rest)) for own, *rest in columns])

    def prefetch(self) -> None:
        """Read and correct the first frame now, as a batch does while it solves another image."""
        self.channels[0].frame(self.channels[0].raw.indices[0]).prepare()


def arrange(
    image: ArrayLike, recipe: Recipe, neighbours: Sequence[Any] = (), cache: Cache | None = None
) -> Dataset:
    """Split an image into channels of frames, or raise an `InputError` if the recipe does not fit.

    `neighbours` are other images of its series, for a rolling background.
    """
    pixels, cache = as_source(image), cache or Cache()
    key = (recipe.psf, recipe.stacks == "planes")
    given = cache.get("given PSF", key, lambda: read_given(*key))
    psfs, notes = ([], []) if given is None else (given.psfs, list(given.notes))
    if given is not None and _is_same_picture(given.raw, pixels):
        raise InputError("The PSF is the image itself. Choose the image of a single point.")

    volumes = _frames_are_volumes(pixels.shape, recipe, psfs[0] if psfs else None)
    axes = recipe.axes or guess_axes(pixels.shape, 2 + volumes)
    if recipe.axes is None and len(axes) > 2:
        notes.append(f"The axes were taken to be {axes}.")
    for each in (pixels, *neighbours):
        check_axes(axes, each.shape)
    stack = Stack(pixels, axes, volumes)
    if recipe.objects != "dark" and _colours_are_dyes(stack):
        notes.append("The colours look like separate dyes, so each was restored by itself.")
        stack = replace(stack, dyes=True)

    frames = list(stack.channels())
    colours = len(stack.colours_of(frames[0][0]))
    count = len(frames) // colours
    if modes := recipe.psf.channel_modes:
        _check_count(f"channel_modes has {len(modes)} values", len(modes), stack, count)
    _check_channel_settings(recipe, stack, count)
    if len(psfs) > 1:
        _check_count(f"The PSF's file has {len(psfs)} channels", len(psfs), stack, count)
        psfs = [stack_psfs(psfs)]
    flat = cache.get("flat", recipe.ground, lambda: read_flat(recipe.ground))
    others = [replace(stack, image=other) for other in neighbours]
    options = FrameOptions(recipe.ground, flat, others, sparse=recipe.sparsity > 0)
    channels = []
    for position, indices in enumerate(frames):
        number, colour = divmod(position, colours)
        skipped = colour == 3 or _is_skipped(recipe, number)  # the fourth colour is alpha
        raw = RawChannel(stack, indices)
        channels.append(Channel(raw, options, recipe.objects, number, skipped))
    return Dataset(stack, recipe, tuple(channels), psfs[0] if psfs else None, tuple(notes), cache)


def _is_skipped(recipe: Recipe, number: int) -> bool:
    return number in (recipe.skip_channels or ()) or recipe.psf.passes_through(number)


def _check_channel_settings(recipe: Recipe, stack: Stack, count: int) -> None:
    if strengths := recipe.channel_strengths:
        _check_count(f"channel_strengths has {len(strengths)} values", len(strengths), stack, count)
    if (last := max(recipe.skip_channels or (0,))) >= count:
        _check_count(f"skip_channels names channel {last}, counting from 0", last + 1, stack, count)
    if all(_is_skipped(recipe, number) for number in range(count)):
        raise InputError("Every channel is skipped or is transmitted light, so none is left.")


def _check_count(claim: str, found: int, stack: Stack, count: int) -> None:
    if found != count:
        raise InputError(f"{claim}, but the image, with axes {stack.axes}, has {count} channels.")


def _is_same_picture(psf: Array, image: Any) -> bool:
    if psf.size == 1 or psf.shape not in (image.shape, image.shape[:-1]):
        return False
    grey = np.asarray(image, np.float32).reshape(*psf.shape, -1)[..., 0]
    return np.array_equal(psf.astype(np.float32), grey)


def _frames_are_volumes(shape: tuple[int, ...], recipe: Recipe, psf: Array | None) -> bool:
    """Whether a z-stack is restored in 3D, which takes a 3D PSF."""
    planewise, axes = recipe.stacks == "planes", recipe.axes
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
    return volumes


def _colours_are_dyes(stack: Stack) -> bool:
    """Whether RGB holds fluorescence channels: a dark background, and details that differ.

    In a photograph or a stained section, every colour shows the same outlines.
    """
    if not stack.colour or min(stack.frame_shape[-2:]) < 16:
        return False
    planes = [slice(n // 2, n // 2 + 1) for n in stack.frame_shape[:-2]]
    middle, frames = central_box(stack.frame_shape[-2:], DYE_TEST_SIDE), next(stack.channels())
    pixels = stack.pixels(frames[len(frames) // 2], (*planes, *middle))
    colours = np.moveaxis(pixels.reshape(pixels.shape[-3:])[..., :3], -1, 0).astype(np.float32)
    colours = binned(np.nan_to_num(colours, posinf=0, neginf=0), 2)
    low, median, high = np.percentile(colours.mean(0), [0.5, 50, 99.9])
    details = np.concatenate([np.diff(colours, axis=axis).reshape(3, -1) for axis in (1, 2)], 1)
    shared = LUMA @ details
    # Restoring the luma would add its details to each colour, whether that has them or not.
    foreign = np.square(details - shared).sum(1).max()
    return bool(median - low < high - median and foreign > DYE_DETAIL * np.square(shared).sum())


def _arranging_values(recipe: Recipe) -> tuple[object, ...]:
    settings, psf = recipe.flat(), recipe.psf
    voxel = (psf.psf_spacing_um or psf.psf_file) and (psf.pixel_um, psf.z_step_um)
    switches = (recipe.sparsity > 0, psf.z_step_um is None, recipe.method == "hs")
    return (*(settings[name] for name in ARRANGING_SETTINGS), recipe.ground, voxel, switches)


def psf_without_search(dataset: Dataset, recipe: Recipe) -> Array | None:
    """Return the run's PSF, unless it has to be fitted or estimated first."""
    return None if recipe.method == "hs" or unset_width(recipe) else dataset.known_psf(recipe)


def unset_width(recipe: Recipe) -> str | None:
    """Return the name of the PSF model's width, if the recipe leaves it to be fitted."""
    name = FITTED_SETTING.get(recipe.psf.psf_model)
    return name if name is not None and getattr(recipe.psf, name) is None else None
