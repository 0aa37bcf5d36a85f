"""The accuracy and the time of `measure_resolution`.

Each figure is the measured period over a reference, so under 1 claims too much. The reference is
the cut-off where the signal reaches it. Otherwise it is the period at which the image's correlation
with the true scene falls to 1/2.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

import imageio.v3 as iio
import numpy as np
import tifffile
from scipy import fft, ndimage
from scipy.signal import fftconvolve
from skimage.filters import window
from skimage.restoration import richardson_lucy

from benchmarks.cases import DATA
from benchmarks.report import Row, seconds
from benchmarks.specimens import tool
from napari_delad import InputError, deconvolve, measure_resolution

SPECIMENS = DATA / "specimens"
RNG = np.random.default_rng(0)
axial = partial(measure_resolution, z_step_um=1, direction="axial")


def rows() -> Iterator[Row]:
    yield from _hard_cut_offs()
    yield from _microscope_cut_offs()
    yield from _specimens()
    for shape in ((512, 512), (8192, 8192), (100, 1024, 1024)):
        block = _noisy(ndimage.gaussian_filter(_points([min(n, 256) for n in shape]), 2), 0.1)
        image = np.tile(block.astype(np.float32), np.floor_divide(shape, block.shape))
        yield Row(f"time, {shape}", f"{seconds(partial(measure_resolution, image), 2):.2f} s")


def _hard_cut_offs() -> Iterator[Row]:
    planes = [_points((n, n)) for n in (128, 512)]
    planes += [iio.imread(path) * 1.0 for path in sorted(SPECIMENS.glob("planes/*.png"))]
    ratios = [
        measure_resolution(_noisy(_low_pass(scene, (cut, cut)), noise)) * cut
        for scene, cut, noise in product(planes, (0.08, 0.15, 0.3), (0, 0.003, 0.02))
    ]
    yield _row("hard cut-off, lateral", ratios)
    stacks = [_points((n, 96, 96)) for n in (32, 64)]
    stacks += [tifffile.imread(path) * 1.0 for path in sorted(SPECIMENS.glob("stacks/*.tif"))]
    ratios = [
        axial(_noisy(_low_pass(scene, (cut, 0.25, 0.25)), noise)) * cut
        for scene, cut, noise in product(stacks, (0.15, 0.25, 0.35), (0, 0.02, 0.1))
    ]
    yield _row("hard cut-off, axial", ratios)


def _microscope_cut_offs() -> Iterator[Row]:
    """Beads have detail up to the optics' cut-off, which most specimens lack."""
    imaging, specimens, across, along = tool("imaging"), tool("specimens"), [], []
    for optics, photons in product((specimens.OIL, specimens.WATER), (300, 3000, 30000)):
        na, n, nm = optics["na"], optics["n_immersion"], optics["wavelength_nm"]
        psf = imaging.widefield_psf((47, 95), 0.15, **optics)
        for scene, kernel in ((_points((256, 256)), psf[23]), (_points((48, 96, 96)), psf)):
            light = fftconvolve(scene, kernel, "same")
            image = imaging.photographed(photons * light / light.max(), RNG)
            across.append(measure_resolution(image, optics["pixel_um"]) * 2000 * na / nm)
        along.append(axial(image) * 0.15 * 1000 * (n - (n**2 - na**2) ** 0.5) / nm)
    yield _row("widefield cut-off, beads, lateral", across)
    yield _row("widefield cut-off, beads, axial", along)


def _specimens() -> Iterator[Row]:
    specimens, found = tool("specimens"), dict[str, list[float]]()

    def add(name: str, image, reference: float, measure=measure_resolution, **raw) -> None:
        try:
            found.setdefault(name, []).append(measure(image, **raw) / reference)
        except InputError:
            found[name].append(np.nan)

    for case in specimens.exposures(SPECIMENS):
        add("real short exposures", case.image, _true_period(case.image, case.truth))
    for case in specimens.planes(SPECIMENS):
        raw, supported = case.image * 1.0, _true_period(case.image, case.truth)
        add("specimens at 30 to 3000 photons", raw, supported)
        restored = deconvolve(case.image, **case.settings).image
        period = _true_period(restored, case.truth)
        add("their results, with `raw`", restored, period, raw=raw)
        add("their results, alone", restored, period)
        for name, image in _amplified(raw, case.psf).items():
            add("all of the filters below, with `raw`", image, supported, raw=raw)
            add(f"{name}, alone", image, supported)
    for case in specimens.stacks(SPECIMENS):
        restored = deconvolve(case.image, aberrations="none", **case.settings).image
        add("stacks, axial", case.image, _true_period(case.image, case.truth), axial)
        period = _true_period(restored, case.truth)
        add("their results, axial, with `raw`", restored, period, axial, raw=case.image)
    yield from (_row(name, ratios) for name, ratios in found.items())


def _amplified(raw, psf) -> dict[str, np.ndarray]:
    padded, inner = np.pad(raw, 32, "reflect"), np.s_[32:-32, 32:-32]
    transfer, spectrum = np.abs(fft.rfft2(psf, padded.shape)), fft.rfft2(padded)
    gains = {
        "inverse filter": 1 / np.maximum(transfer, 1e-3),
        "Wiener filter, 1e-4": transfer / (transfer**2 + 1e-4),
        "Wiener filter, 1e-2": transfer / (transfer**2 + 1e-2),
    }
    return {
        "added noise": _noisy(raw, 0.3),
        "unsharp mask": raw + 3 * (raw - ndimage.gaussian_filter(raw, 1.5)),
        "100 plain Richardson-Lucy iterations": richardson_lucy(padded - 90, psf, 100, False)[
            inner
        ],
        **{name: fft.irfft2(spectrum * gain, padded.shape)[inner] for name, gain in gains.items()},
        "Gaussian smoothing": ndimage.gaussian_filter(raw, 1),
    }


def _true_period(image, truth) -> float:
    """The period at which an image's correlation with the truth falls to 1/2; axial for a stack."""
    taper = window(("tukey", 0.5), image.shape) if image.ndim == 2 else np.ones(())
    for n in image.shape if image.ndim == 3 else ():
        taper = taper[..., None] * np.hanning(n + 2)[1:-1]
    a, b = (fft.rfftn((each - np.average(each, weights=taper)) * taper) for each in (image, truth))
    radial = np.hypot(fft.fftfreq(image.shape[-2])[:, None], fft.rfftfreq(image.shape[-1]))
    count, cycles = 96, radial
    if image.ndim == 3:  # away from the missing cone
        band = (radial > 0.04) & (radial < 0.15)
        a, b, count = a[:, band], b[:, band], len(image)
        cycles = np.broadcast_to(np.abs(fft.fftfreq(count))[:, None], a.shape)
    rings = np.rint(cycles * count).astype(int).ravel()
    cross, first, second = (
        np.bincount(rings, (x * y.conj()).real.ravel()) for x, y in ((a, b), (a, a), (b, b))
    )
    correlation = np.r_[1, (cross / np.sqrt(first * second))[1 : count // 2], 0]
    below = int(np.argmax(correlation < 0.5))
    return count / np.interp(0.5, correlation[[below, below - 1]], [below, below - 1])


def _points(shape) -> np.ndarray:
    scene = np.zeros(shape)
    scene[tuple(RNG.integers(0, n, 200) for n in shape)] = 1
    return scene


def _low_pass(scene, cut_offs) -> np.ndarray:
    axes = np.ix_(*(fft.fftfreq(n) / cut for n, cut in zip(scene.shape, cut_offs, strict=True)))
    return fft.ifftn(fft.fftn(scene) * (sum(axis**2 for axis in axes) < 1)).real


def _noisy(image, share: float) -> np.ndarray:
    return image + RNG.normal(0, share * image.std(), image.shape)


def _row(what: str, ratios: list[float]) -> Row:
    low, middle, high = np.nanpercentile(ratios, (0, 50, 100))
    within = sum(abs(ratio - 1) <= 0.15 for ratio in ratios)
    return Row(
        what, f"{middle:.2f} ({low:.2f} to {high:.2f}); {within} of {len(ratios)} within 15%"
    )
