"""Run the estimates in turn, and report the kernel that the image supports."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from math import hypot, sqrt

from torch import Tensor

from napari_delad.settings.methods import HsSettings
from napari_delad.solvers.blind import verdict
from napari_delad.solvers.blind.kernels import centred, framed, odd, trimmed
from napari_delad.solvers.blind.optical import gaussian, optical_fits
from napari_delad.solvers.blind.pyramid import Draft, Method, drafts
from napari_delad.solvers.blind.regions import Regions, informative_regions
from napari_delad.solvers.blind.rings import SCENE_SOFTNESS, Rings
from napari_delad.solvers.blind.spectrum import Spectrum

LEAST_SIDE = 24
EDGE_SIDE, EDGE_REGIONS = 320, 2
SPECTRUM_SIDE, SPECTRUM_REGIONS = 512, 8
LONGEST_PATH, WIDEST_HALO = 81, 181  # the bounds on the kernel when none is given
PATTERN_PATH = 33  # the bound in the later searches, since more room lets a pattern in
GROWTH = 1.25  # how much wider than the first kernel the cartoon's may be
SOFT_RIVAL = 1.5  # the sigma of a Gaussian that a free kernel must also beat
ROUNDS_PER_PICTURE = 4
USABLE_ZOOM = 1.5  # restoring with a coarser kernel turns the image into a maze
FREE_MISFIT, OPTICAL_MISFIT = 0.004, 0.002  # what a kernel's errors add to the noise

SCHEDULES: dict[str, dict[Method, float]] = {
    "default": {"annealed": 0.5, "cartoon": 0.28, "robust": 0.17},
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
    """Meaningful on the last step: whether the image gives evidence of this very kernel."""
    noise_inflation: float
    """How many times the noise a restoration should allow for."""
    mild_sigma: float | None = None
    """Set if no kernel is evident, but the image gains by a restoration with this Gaussian."""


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
    step = KernelStep(observed.new_ones(1, 1), 0, 0, False, False, 1)
    if min(observed.shape) >= LEAST_SIDE:
        step = yield from _Search(observed, valid, settings, start, step, noise).run()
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
        noise: float,
    ) -> None:
        self.step, self.formula = step, settings.formula
        side, size = min(observed.shape), settings.psf_size
        self.path_bound = odd(min(size - 1, side / 2) if size else min(LONGEST_PATH, side / 5.5))
        self.later_bound = self.path_bound if size else min(self.path_bound, PATTERN_PATH)
        self.halo_bound = odd(min(size - 1 if size else WIDEST_HALO, side / 2))
        if start is not None:
            start = framed(start.to(observed), min(odd(max(start.shape)), self.halo_bound))
            if start.isnan().any():  # a hollow PSF with no light inside the bound
                start = None
        self.start = start
        edge_side = max(EDGE_SIDE, 3 * self.path_bound)
        self.regions = informative_regions(observed, valid, edge_side, EDGE_REGIONS)
        wide = informative_regions(observed, valid, SPECTRUM_SIDE, SPECTRUM_REGIONS)
        self.spectrum, self.large = Spectrum(wide), observed.numel() > SPECTRUM_SIDE**2
        self.noise = max(noise, self.spectrum.noise_floor())

    def run(self) -> Generator[KernelStep, None, KernelStep]:
        best, spectrum = self.step, self.spectrum
        if verdict.clear_rings(spectrum, self.noise) < 2:
            return best
        rings = Rings(spectrum, self.noise)
        if not verdict.has_structure(spectrum, self.noise):
            return self._mildest(rings) if verdict.ends_in_noise(spectrum, self.noise) else best
        if self.formula == "default":
            best = yield from self._optical(rings)
        return (yield from self._free_form(best))

    def _free_form(self, best: KernelStep) -> Generator[KernelStep, None, KernelStep]:
        """Return the free kernel of most merit, or `best` if none has any."""
        spectrum, regions, bound, most = self.spectrum, self.regions, self.path_bound, 0.0
        # The scene's smooth profile cannot fall as steeply as soft objects do without some help.
        soft = yield from self._surprise(gaussian(SOFT_RIVAL, self.halo_bound))
        rival = least = min(soft, (yield from self._surprise(best.kernel)))
        for index, (method, share) in enumerate(SCHEDULES[self.formula].items()):
            if not verdict.may_hide_shake(spectrum, least, searched=index > 0):
                break
            kernel = yield from self._free_kernel(regions, method, share, bound)
            surprise = yield from self._surprise(kernel)
            merit = verdict.free_form_merit(spectrum, kernel, surprise, rival)
            if merit > most and (
                verdict.is_conclusive(surprise, rival)
                or verdict.overshoot(regions, kernel, self.noise).moats < verdict.FREE_OVERSHOOT
            ):
                best, least, most = self._accepted(kernel, FREE_MISFIT), surprise, merit
            if verdict.is_conclusive(least, rival) or (index == 0 and verdict.is_point(kernel)):
                break
            # Even a poor kernel shows the blur's extent, and spare room fills with echoes of edges.
            bound = (
                min(self.later_bound, odd(GROWTH * len(kernel))) if index == 0 else self.later_bound
            )
            if self.large:  # one more search, on one crop, keeps the time in bounds
                if index > 0:
                    break
                regions = Regions(regions.pixels[:1], regions.weights[:1])
        return replace(best, loss=self.step.loss)

    def _accepted(self, kernel: Tensor, misfit: float) -> KernelStep:
        doubt = hypot(1, misfit / self.noise)
        return replace(self.step, kernel=kernel, blur_found=True, noise_inflation=doubt)

    def _optical(self, rings: Rings) -> Generator[KernelStep, None, KernelStep]:
        fits = []
        for fit in optical_fits(rings, self.halo_bound, self.start):
            if fit is not None:
                fits.append(fit)
            yield self.step
        kernel = verdict.evident_blur(fits, rings, self.regions, self.start is not None)
        if kernel is None:
            return self._mildest(rings)
        kernel = trimmed(kernel, self.halo_bound).to(self.regions.pixels)
        return self._accepted(kernel, OPTICAL_MISFIT)

    def _mildest(self, rings: Rings) -> KernelStep:
        sigma = sqrt(max(verdict.mildest_sigma(rings) ** 2 - SCENE_SOFTNESS**2, 0))
        noisy = verdict.ends_in_noise(self.spectrum, self.noise)
        if sigma <= verdict.LEAST_OPTICAL_WIDTH and not noisy:
            return self.step
        kernel = gaussian(sigma, self.halo_bound).to(self.step.kernel)
        return replace(self.step, kernel=kernel, mild_sigma=sigma)

    def _free_kernel(
        self, regions: Regions, method: Method, share: float, bound: int
    ) -> Generator[KernelStep, None, Tensor]:
        before = self.step.progress
        rounds = drafts(regions, self.noise, bound, self.start, method)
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
