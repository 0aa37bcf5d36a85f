"""Run the estimates in turn, and report the kernel that the image supports."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from napari_delad.engines.hs import verdict
from napari_delad.engines.hs.kernels import blur_width, centred, framed, odd, trimmed
from napari_delad.engines.hs.optical import Rings, optical_fits
from napari_delad.engines.hs.pyramid import drafts
from napari_delad.engines.hs.regions import Regions, informative_regions
from napari_delad.engines.hs.spectrum import Spectrum
from napari_delad.settings.hs import HsSettings

LEAST_SIDE = 24
EDGE_SIDE, EDGE_REGIONS = 352, 3
SPECTRUM_SIDE, SPECTRUM_REGIONS = 512, 8
LONGEST_PATH, WIDEST_HALO = 81, 181  # the bounds on the kernel when none is given
FREE_FORM_SHARE = 0.9  # of the progress


@dataclass(frozen=True)
class KernelStep:
    """The estimate so far."""

    kernel: Tensor
    """At the image's resolution, with odd sides, a sum of 1 and its centroid at ``n // 2``."""
    progress: float
    loss: float
    level_done: bool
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
    no_blur = KernelStep(observed.new_ones(1, 1), 1, 0, True, False, noise)
    side = min(observed.shape)
    if side < LEAST_SIDE:
        yield no_blur
        return
    spectrum = Spectrum(informative_regions(observed, valid, SPECTRUM_SIDE, SPECTRUM_REGIONS))
    floor = max(noise, spectrum.noise_floor())
    if not verdict.has_structure(spectrum, floor):
        yield no_blur
        return

    size, paper = settings.psf_size, settings.formula == "paper"
    path_bound = odd(min(size - 1, side / 2) if size else min(LONGEST_PATH, side / 5.5))
    halo_bound = odd(min(size - 1 if size else WIDEST_HALO, side / 2))
    if start is not None:
        start = framed(start.to(observed), min(odd(max(start.shape)), halo_bound))
    regions = informative_regions(observed, valid, max(EDGE_SIDE, 4 * path_bound), EDGE_REGIONS)

    step = no_blur
    for draft in drafts(regions, floor, path_bound, start, paper):
        kernel = trimmed(centred(draft.kernel, draft.zoom), path_bound)
        progress = FREE_FORM_SHARE * draft.progress
        step = KernelStep(kernel, progress, float(draft.loss), draft.level_done, True, noise)
        yield step

    step = replace(step, level_done=False)
    optical = None
    if not paper:
        optical = yield from _optical_kernel(step, spectrum, regions, floor, halo_bound, start)
    chosen = optical
    if blur_width(step.kernel) > verdict.LEAST_FREE_WIDTH:
        surprises = []
        for kernel in (step.kernel, no_blur.kernel if optical is None else optical):
            yield step
            surprises.append(spectrum.surprise(kernel, floor))
        if verdict.free_form_wins(spectrum, *surprises):
            chosen = step.kernel
    if chosen is None:
        yield replace(no_blur, loss=step.loss)
    else:
        yield replace(step, kernel=chosen, progress=1, level_done=True)


def _optical_kernel(
    step: KernelStep,
    spectrum: Spectrum,
    regions: Regions,
    noise: float,
    bound: int,
    start: Tensor | None,
) -> Generator[KernelStep, None, Tensor | None]:
    """Return the optical kernel, if there is one, repeating `step` meanwhile."""
    rings, fits = Rings(spectrum, noise), []
    for fit in optical_fits(rings, bound, start):
        if fit is not None:
            fits.append(fit)
        yield step
    best = verdict.optical_blur(fits, rings.sharp_deviance(), regions, noise)
    return None if best is None else trimmed(best.kernel, bound).to(regions.pixels)
