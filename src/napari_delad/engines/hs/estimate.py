"""Run the estimates in turn, and report the kernel that the image supports."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from math import hypot

from torch import Tensor

from napari_delad.engines.hs import verdict
from napari_delad.engines.hs.kernels import centred, framed, odd, trimmed
from napari_delad.engines.hs.optical import Rings, optical_fits
from napari_delad.engines.hs.pyramid import Draft, Method, drafts
from napari_delad.engines.hs.regions import informative_regions
from napari_delad.engines.hs.spectrum import Spectrum
from napari_delad.settings.hs import HsSettings

LEAST_SIDE = 24
EDGE_SIDE, EDGE_REGIONS = 320, 2
SPECTRUM_SIDE, SPECTRUM_REGIONS = 512, 8
LONGEST_PATH, WIDEST_HALO = 81, 181  # the bounds on the kernel when none is given
GROWTH = 1.25  # how much wider than the first kernel the second search looks
ROUNDS_PER_PICTURE = 4
USABLE_ZOOM = 1.5  # restoring with a coarser kernel turns the image into a maze
FREE_MISFIT, OPTICAL_MISFIT = 0.004, 0.002  # what a kernel's errors add to the noise

SCHEDULES: dict[str, dict[Method, float]] = {
    "default": {"annealed": 0.6, "cartoon": 0.35},
    "paper": {"paper": 0.95},
}
"""The searches for a free kernel that each formula may run, with their shares of the progress."""


@dataclass(frozen=True)
class KernelStep:
    """The estimate so far."""

    kernel: Tensor
    """At the image's resolution, with odd sides, a sum of 1 and its centroid at ``n // 2``."""
    progress: float
    loss: float
    usable: bool
    """Whether a level has just ended, and is fine enough to restore the image with."""
    blur_found: bool
    """Meaningful on the last step: False if the image is best left as it is."""
    misfit: float
    """The deviation of the noise that a restoration should assume."""


def estimate_kernel(
    observed: Tensor,
    valid: Tensor | None,
    noise: float,
    settings: HsSettings,
    start: Tensor | None = None,
) -> Iterator[KernelStep]:
    """Estimate the blur of a 2D image whose range is about 0..1.

    `valid` is False where `observed` holds a guess, `noise` is a lower bound on the deviation of
    the noise, and `start` is a PSF to refine.
    """
    step = KernelStep(observed.new_ones(1, 1), 0, 0, False, False, noise)
    if min(observed.shape) >= LEAST_SIDE:
        step = yield from _Search(observed, valid, settings, start, step).run()
    yield replace(step, progress=1, usable=True)


class _Search:
    """What the stages share. `step` is the latest report, which slow stages repeat."""

    def __init__(
        self,
        observed: Tensor,
        valid: Tensor | None,
        settings: HsSettings,
        start: Tensor | None,
        step: KernelStep,
    ) -> None:
        self.step, self.formula = step, settings.formula
        side, size = min(observed.shape), settings.psf_size
        self.path_bound = odd(min(size - 1, side / 2) if size else min(LONGEST_PATH, side / 5.5))
        self.halo_bound = odd(min(size - 1 if size else WIDEST_HALO, side / 2))
        if start is not None:
            start = framed(start.to(observed), min(odd(max(start.shape)), self.halo_bound))
            if start.isnan().any():  # a hollow PSF with no light inside the bound
                start = None
        self.start = start
        edge_side = max(EDGE_SIDE, 3 * self.path_bound)
        self.regions = informative_regions(observed, valid, edge_side, EDGE_REGIONS)
        wide = informative_regions(observed, valid, SPECTRUM_SIDE, SPECTRUM_REGIONS)
        self.spectrum = Spectrum(wide)
        self.noise = max(step.misfit, self.spectrum.noise_floor())

    def run(self) -> Generator[KernelStep, None, KernelStep]:
        best = self.step
        if not verdict.has_structure(self.spectrum, self.noise):
            return best
        optical = (yield from self._optical_kernel()) if self.formula == "default" else None
        if optical is not None:
            best = self._accepted(optical, OPTICAL_MISFIT)
        rival = least = yield from self._surprise(best.kernel)

        bound = self.path_bound
        for method, share in SCHEDULES[self.formula].items():
            kernel = yield from self._free_kernel(method, share, bound)
            surprise = yield from self._surprise(kernel)
            price = verdict.price_of_growth(self.spectrum, best.kernel, kernel) * (least < rival)
            wins = verdict.free_form_wins(self.spectrum, kernel, surprise, rival)
            if wins and surprise + price < least:
                best, least = self._accepted(kernel, FREE_MISFIT), surprise
            if verdict.is_settled(least, rival):
                break
            # Even a poor kernel shows the blur's extent, and spare room fills with echoes of edges.
            bound = min(bound, odd(GROWTH * len(kernel)))
        return replace(best, loss=self.step.loss)

    def _accepted(self, kernel: Tensor, misfit: float) -> KernelStep:
        doubt = hypot(1, misfit / self.noise)
        return replace(self.step, kernel=kernel, blur_found=True, misfit=doubt * self.step.misfit)

    def _optical_kernel(self) -> Generator[KernelStep, None, Tensor | None]:
        rings, fits = Rings(self.spectrum, self.noise), []
        for fit in optical_fits(rings, self.halo_bound, self.start):
            if fit is not None:
                fits.append(fit)
            yield self.step
        best = verdict.optical_blur(fits, rings.sharp_deviance(), self.regions, self.noise)
        if best is None:
            return None
        return trimmed(best, self.halo_bound).to(self.regions.pixels)

    def _free_kernel(
        self, method: Method, share: float, bound: int
    ) -> Generator[KernelStep, None, Tensor]:
        before = self.step.progress
        rounds = drafts(self.regions, self.noise, bound, self.start, method)
        for index, draft in enumerate(rounds):
            if index % ROUNDS_PER_PICTURE and not draft.level_done:
                yield self.step
                continue
            self.step = replace(
                self.step,
                kernel=self._presentable(draft),
                progress=before + share * draft.progress,
                loss=float(draft.loss),
            )
            yield replace(self.step, usable=draft.level_done and draft.zoom < USABLE_ZOOM)
        self.step = replace(self.step, kernel=self._presentable(draft))
        return self.step.kernel

    def _presentable(self, draft: Draft) -> Tensor:
        return trimmed(centred(draft.kernel, draft.zoom), self.path_bound)

    def _surprise(self, kernel: Tensor) -> Generator[KernelStep, None, float]:
        yield self.step
        return self.spectrum.surprise(kernel, self.noise)
