"""The PSF fitted to beads against the distilled one, on an independent simulator's optics."""

from collections.abc import Iterator
from time import process_time

import numpy as np
from scipy import fft
from scipy.signal import fftconvolve

from benchmarks.cases import DATA, volume_psnr
from benchmarks.specimens import tool
from napari_delad import deconvolve, fit_beads
from napari_delad.io.images import read_image
from napari_delad.psf.beads import distil_psf

COLUMNS = ("beads", "worst term's error", "NA", "distilled", "fitted", "true PSF", "CPU time")
SPACING, TERMS, TRUE_NA = (0.2, 0.08, 0.08), (0.5, 0.3, -0.25), 1.3
CENTRES = ((15.3, 30.2, 33.6), (14.6, 35.5, 95.1), (15.9, 96.7, 60.4))
CASES = ((0.1, 60), (0.1, 5000), (0.2, 300), (0.5, 500))  # diameter in µm, and peak photons


def bead_light(psf: np.ndarray, diameter_um: float) -> np.ndarray:
    """Return three solid spheres between voxels, as seen through a PSF, with a peak of 1."""
    shape = (56, 160, 160)
    cycles = np.ix_(fft.fftfreq(shape[0]), fft.fftfreq(shape[1]), fft.rfftfreq(shape[2]))
    v = (
        np.pi
        * diameter_um
        * np.sqrt(sum((f / s) ** 2 for f, s in zip(cycles, SPACING, strict=True)))
    )
    v += 1e-3
    places = sum(
        np.exp(-2j * np.pi * sum(f * at for f, at in zip(cycles, centre, strict=True)))
        for centre in np.subtract(CENTRES, np.array(psf.shape) // 2)
    )
    spectrum = fft.rfftn(psf, shape) * places * (np.sin(v) - v * np.cos(v)) / v**3
    light = fft.irfftn(spectrum, shape)[:31, :128, :128]
    return light / light.max()


def rows() -> Iterator[tuple[str, ...]]:
    imaging, rng = tool("imaging"), np.random.default_rng(0)
    psf = imaging.widefield_psf((41, 101), *SPACING[:2], TRUE_NA, 520, 1.515, None, 0, *TERMS)
    scene = read_image(DATA / "specimens/stacks/pollen.tif").pixels.astype(np.float32)
    box = tuple(
        slice(max(n - m, 0) // 2, (n + m) // 2)
        for n, m in zip(scene.shape, (32, 96, 96), strict=True)
    )
    scene -= scene.min()
    light = fftconvolve(scene, psf, "same")[box]
    image, truth = imaging.photographed(light * (1000 / light.max()), rng), scene[box]

    def restored(kernel: np.ndarray) -> str:
        """The PSNR at the best gain and offset, since a PSF without its cones leaves haze."""
        result = deconvolve(image, kernel, preset="widefield").image
        line = np.polyfit(result.ravel().astype(float), truth.ravel(), 1)
        return f"{volume_psnr(np.polyval(line, result), truth):.1f} dB"

    best = restored(psf)
    for diameter, photons in CASES:
        beads = imaging.photographed(photons * bead_light(psf, diameter) + 3, rng)
        start = process_time()
        fit = fit_beads(beads, diameter, na=1.4, pixel_um=SPACING[1], z_step_um=SPACING[0])
        seconds = process_time() - start
        error = np.abs(np.subtract(fit.optics.zernike, (*TERMS[:2], 0, TERMS[2], 0))).max()
        yield (
            f"{diameter} µm, {photons} photons",
            f"{error:.3f} rad",
            f"{fit.optics.na:.3f}",
            restored(distil_psf(beads).psf),
            restored(fit.psf),
            best,
            f"{seconds:.1f} s",
        )
