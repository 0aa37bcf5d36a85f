"""What a run reports: a stream of steps, each of which can be turned into a result."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TypeVar

from napari_delad.errors import InputError, is_warning
from napari_delad.image import Array
from napari_delad.settings.methods_text import methods_text
from napari_delad.settings.psf import ZERNIKE_TERMS
from napari_delad.settings.recipe import Recipe

A = TypeVar("A")
B = TypeVar("B")
T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """A restored image, and how it was made.

    Attributes
    ----------
    image : ndarray
        float32, with the input's shape, position and grey levels. Lazy if written with `out`.
    psf : ndarray
        The PSF that was used or found, centred and summing to 1. If the channels' optics differ,
        there is one for each along the first axis.
    stages : tuple of ndarray
        DELAD's Landweber stages x(1), x(2) and x(3), each like `image`. Empty for other methods.
    recipe : Recipe
        Every setting, with the method, axes and fitted widths filled in.
    notes : tuple of str
        What was read, assumed, repaired or found along the way.
    finished : bool
        False while some frames or tiles still hold the input. No recipe reproduces such an image.

    Examples
    --------
    >>> from napari_delad import deconvolve
    >>> from napari_delad.samples import load_sample
    >>> image = load_sample("fluorescence").image[192:320, 192:320]
    >>> result = deconvolve(image, sigma_px=2.2, method="fast")
    >>> result.recipe.axes, result.warnings
    ('YX', ())
    >>> bool((deconvolve(image, recipe=result.recipe).image == result.image).all())
    True
    """

    image: Array
    psf: Array
    stages: tuple[Array, ...]
    recipe: Recipe
    notes: tuple[str, ...] = ()
    finished: bool = True

    @property
    def aberrations(self) -> dict[str, float]:
        """The first channel's fitted Zernike terms in radians rms; empty if none was fitted."""
        terms, origins = self.recipe.psf.of_channel(0).zernike, self.recipe.origins
        fitted = "fitted" in (origins.get("spherical"), origins.get("channel_aberrations"))
        return dict(zip(ZERNIKE_TERMS, terms, strict=True)) if fitted and any(terms) else {}

    @property
    def warnings(self) -> tuple[str, ...]:
        """The notes that cast doubt on the result."""
        return tuple(filter(is_warning, self.notes))

    def methods_text(self) -> str:
        """Return a paragraph for a paper: what was run, with which values, and what to cite."""
        if not self.finished:
            raise InputError("This result is unfinished: some frames are not restored yet.")
        return methods_text(self.recipe)


@dataclass(frozen=True)
class Step:
    """One step of a run. Its callables cost nothing unless used, and expire at the next step.

    Attributes
    ----------
    phase : str
        What the run is doing, such as "Fitting the PSF" or the name of a method.
    progress : float
        From 0 to 1 within the whole run. Only the last step has 1.
    loss : callable or None
        Returns the solver's objective at this iterate.
    snapshot : callable or None
        Returns the `Result` so far. The last step always has one.
    kernel : callable or None
        Returns the PSF so far, while it is being estimated.
    filled : bool
        Whether a tile, or one of several frames, has just been finished and stored.
    stage : bool
        Whether the snapshot is one of DELAD's Landweber stages of the whole image.
    more : callable or None
        On the last step, if the run has one tile and its method can go on: takes a number of
        further iterations, and yields their steps.

    Examples
    --------
    >>> from napari_delad import iterate
    >>> from napari_delad.samples import load_sample
    >>> image = load_sample("fluorescence").image[192:320, 192:320]
    >>> *_, last = iterate(image, sigma_px=2.2, method="rl", rl_iterations=5)
    >>> *_, later = last.more(3)
    >>> later.progress, later.snapshot().recipe.rl.rl_iterations
    (1.0, 8)
    """

    phase: str
    progress: float
    loss: Callable[[], float] | None = None
    snapshot: Callable[[], Result] | None = None
    kernel: Callable[[], Array] | None = None
    filled: bool = False
    stage: bool = False
    more: Callable[[int], Iterator["Step"]] | None = None


def relayed(work: Generator[A, None, T], convert: Callable[[A], B]) -> Generator[B, None, T]:
    """Yield each report of `work` through `convert`, and return what `work` returns."""
    while True:
        try:
            report = next(work)
        except StopIteration as end:
            result: T = end.value
            return result
        yield convert(report)


def outcome(work: Generator[A, None, T]) -> T:
    """Run `work` to its end without looking at its reports, and return what it returns."""
    results: list[T] = []

    def kept() -> Generator[A, None, None]:
        results.append((yield from work))

    for _ in kept():
        pass
    return results[0]
