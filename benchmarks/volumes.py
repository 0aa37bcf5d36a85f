"""Richardson-Lucy on volumes: quality, speed and memory, beside whichever peers are installed."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from importlib.util import find_spec
from math import prod
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import psutil
import tifffile
import torch
from scipy import ndimage, signal
from skimage.restoration import richardson_lucy

from benchmarks.baselines import fft_pair_seconds
from benchmarks.cases import DATA, volume_psnr
from benchmarks.report import Row, seconds
from benchmarks.specimens import tool
from napari_delad import deconvolve, gibson_lanni, iterate
from napari_delad.model.operators import Convolution
from napari_delad.samples.fluorescence import simulate_volume

PHANTOM = DATA / "phantom3d"
DECONWOLF_OFFSET = 5  # which it leaves in its output
OIL = {"na": 1.4, "n_immersion": 1.515}
SIMULATED = {
    "water, NA 1.2": ({}, (30, 1000)),
    "oil, NA 1.4, 670 nm": (OIL | {"wavelength_nm": 670, "z_step_um": 0.2}, (100, 10_000)),
    "air, NA 0.75": (
        {"na": 0.75, "n_immersion": 1, "pixel_um": 0.16, "z_step_um": 0.6, "thickness_um": 0.45},
        (300, 3000),
    ),
    "confocal": (OIL | {"psf_model": "confocal", "pixel_um": 0.07, "z_step_um": 0.2}, (30, 3000)),
}
DECONWOLF_COUNTS = (25, 50, 100)
HAND_STRENGTHS = (0.25, 0.5, 1, 2, 4)
HAND_ITERATIONS, BRIEF = 120, 24
restore = partial(deconvolve, method="rl", device="cpu")


def rows() -> Iterator[Row]:
    if PHANTOM.is_dir():
        yield from _phantom()
        if shutil.which("dw"):
            yield from _against_deconwolf()
    yield from _automatic_settings()
    yield from _flux_and_position()
    yield from _psf_speed()


def _read_phantom() -> list[np.ndarray]:
    return [tifffile.imread(PHANTOM / f"{name}.tif") for name in ("blurred", "psf", "truth")]


def _phantom() -> Iterator[Row]:
    image, psf, truth = _read_phantom()
    pair = fft_pair_seconds(image.shape)

    def measured(work: Callable[[], np.ndarray]) -> str:
        start = perf_counter()
        result = work()
        took = perf_counter() - start
        return f"{volume_psnr(result, truth):.1f} dB, {took:.1f} s, {took / pair:.0f} FFT pairs"

    ours = measured(lambda: restore(image, psf).image)
    yield Row("phantom3d, rl", ours, "46.1 dB, 500 FFT pairs, half of Deconwolf's time at 65")
    brief = measured(lambda: restore(image, psf, rl_iterations=BRIEF).image)
    yield Row(f"phantom3d, rl, {BRIEF} iterations", brief, "47 dB in a quarter of Deconwolf's time")
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        used = fresh.submit(_peak_bytes).result()
    grid = Convolution(torch.tensor(psf), image.shape, tight=True).grid
    copies = f"{used / (4 * prod(grid)):.1f} float32 copies of {'x'.join(map(str, grid))}"
    yield Row("phantom3d, rl, peak memory", f"{used / 2**20:.0f} MiB, {copies}", "10 copies")
    for name, work in _peers(image.astype(np.float32), psf):
        yield Row(f"phantom3d, {name}", measured(work) if work else "not installed")


def _peak_bytes() -> int:
    """How far the process grows while it restores the phantom, once its libraries are loaded."""
    image, psf, _ = _read_phantom()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(restore, image[:8, :32, :32], psf[28:35, 40:55, 40:55]).result()
        process = psutil.Process()
        before = peak = process.memory_info().rss
        run = thread.submit(restore, image, psf, rl_iterations=6)
        while wait([run], 0.001).not_done:
            peak = max(peak, process.memory_info().rss)
        run.result()
    return peak - before


def _peers(
    image: np.ndarray, psf: np.ndarray
) -> Iterator[tuple[str, Callable[[], np.ndarray] | None]]:
    def ci_deconvolve() -> np.ndarray:
        from core.deconvolve_ci import ci_rl_deconvolve

        settings = {"background": 0, "start": "flat", "convergence": "fixed", "device": "cpu"}
        return ci_rl_deconvolve(image, psf, niter=100, **settings)["result"]

    def red_lionfish() -> np.ndarray:
        from RedLionfishDeconv import doRLDeconvolutionFromNpArrays

        return doRLDeconvolutionFromNpArrays(image, psf, niter=100, method="cpu")

    wolf = partial(_deconwolf, image, psf) if shutil.which("dw") else None
    yield "Deconwolf, its own stopping rule", wolf
    yield "Deconwolf, 65 iterations", partial(wolf, "--iter", "65") if wolf else None
    yield "ci-deconvolve, 100 iterations", ci_deconvolve if find_spec("ci_deconvolve") else None
    yield "RedLionfish, 100 iterations", red_lionfish if find_spec("RedLionfishDeconv") else None
    yield "scikit-image, 30 iterations", partial(richardson_lucy, image, psf, 30, clip=False)


def _deconwolf(image: np.ndarray, psf: np.ndarray, *options: str) -> np.ndarray:
    with TemporaryDirectory() as folder:
        out, threads = Path(folder) / "out.tif", str(torch.get_num_threads())
        command = ["dw", "--float", "--threads", threads, "--out", out, *options]
        files = {"image.tif": image, "psf.tif": psf}
        for name, pixels in files.items():  # it cannot read the compressed originals
            tifffile.imwrite(Path(folder) / name, pixels)
        subprocess.run([*command, *files], check=True, capture_output=True, cwd=folder)
        return tifffile.imread(out) - DECONWOLF_OFFSET


def _against_deconwolf() -> Iterator[Row]:
    """Deconwolf gets the true PSF and no offset. Our run gets the optics, and fits nothing."""
    image, psf, truth = _read_phantom()
    yield _race("phantom3d", image, psf, 0, partial(volume_psnr, truth=truth), psf=psf, method="rl")
    specimens = tool("specimens")
    for case in specimens.stacks(DATA / "specimens"):

        def score(result: np.ndarray, case: object = case) -> float:
            return specimens.psnr_at_best_gain(result, case)["dB"]

        settings = case.settings | {"aberrations": "none"}
        yield _race(case.name, case.image, case.psf, specimens.OFFSET, score, **settings)


def _race(
    name: str,
    image: np.ndarray,
    true_psf: np.ndarray,
    offset: float,
    score: Callable[[np.ndarray], float],
    **settings: object,
) -> Row:
    """Compare CPU times to Deconwolf's best PSNR. Its count grows for as long as it gains."""

    def timed(work: Callable[[], np.ndarray]) -> tuple[float, float]:
        start = sum(os.times()[:4])  # with the time of child processes
        result = work()
        took = sum(os.times()[:4]) - start
        return score(result), took

    light, best = np.maximum(image.astype(np.float32) - offset, 0), (-np.inf, 0.0, 0)
    _deconwolf(light, true_psf, "--iter", "1")  # it plans its FFTs once, and keeps the plans
    for count in DECONWOLF_COUNTS:
        found = timed(lambda n=count: _deconwolf(light, true_psf, "--iter", str(n)) + offset)
        if found[0] < best[0]:
            break
        best = (*found, count)
    wanted, theirs, count = best
    ours = partial(deconvolve, image, device="cpu", **settings)
    steps = iterate(image, device="cpu", rl_iterations=HAND_ITERATIONS, **settings)
    results = (step.snapshot() for step in steps if step.snapshot)
    enough = next((r.recipe.rl.rl_iterations for r in results if score(r.image) >= wanted), None)
    steps.close()
    parts = [f"Deconwolf {wanted:.2f} dB at {count} iterations in {theirs:.1f} s"]
    runs = {f"{enough} iterations": enough, "the default": None}
    for label, iterations in (runs if enough else {"never reached; the default": None}).items():
        decibels, took = timed(lambda n=iterations: ours(rl_iterations=n).image)
        parts.append(f"{label} {decibels:.2f} dB in {took / theirs:.2f} of that")
    return Row(f"{name}, to Deconwolf's best", "; ".join(parts), "0.2 of its time")


def _automatic_settings() -> Iterator[Row]:
    """Compare the defaults with the strength and count that score best against the truth."""
    for name, (optics, peaks) in SIMULATED.items():
        for peak in peaks:
            image, truth, recipe = simulate_volume(100 + peak, (20, 64, 64), peak, **optics)
            recipe = recipe.changed(method="rl", device="cpu")
            automatic = best = volume_psnr(deconvolve(image, recipe=recipe).image, truth)
            for strength in HAND_STRENGTHS:
                run = iterate(
                    image, recipe=recipe, strength=strength, rl_iterations=HAND_ITERATIONS
                )
                images = (step.snapshot().image for step in run if step.snapshot)
                best = max(best, *(volume_psnr(result, truth) for result in images))
            found = f"{automatic:.1f} dB, {best - automatic:.2f} dB under the best hand-set"
            yield Row(f"simulated, {name}, {peak} photons", found, "within 0.7 dB")


def _flux_and_position() -> Iterator[Row]:
    """Beads between voxels, in a widefield stack with photon noise and an offset."""
    rng, shape, offset = np.random.default_rng(0), (32, 96, 96), 100
    centres = np.array([[14.3, 30.6, 28.2], [17.8, 33.1, 66.4], [15.5, 67.7, 47.9]])
    grid = np.moveaxis(np.indices(shape), 0, -1)
    distances = np.linalg.norm(grid[None] - centres[:, None, None, None], axis=-1)
    truth = np.tensordot([4e4, 1e5, 2e5], np.exp(-(distances**2) / 2), 1)
    psf = gibson_lanni((31, 63, 63), (0.2, 0.08, 0.08), wavelength_nm=520, **OIL)
    image = rng.poisson(signal.fftconvolve(truth, psf, "same").clip(0)) + offset
    result = restore(image, psf).image - offset
    near = distances < 8
    flux = max(abs(result[bead].sum() / truth[bead].sum() - 1) for bead in near)
    found = np.array([ndimage.center_of_mass(result * bead) for bead in near])
    yield Row("three simulated beads, total flux", f"{result.sum() / truth.sum() - 1:+.2%}", "1%")
    yield Row("the worst bead's flux", f"{flux:.2%}", "1%")
    yield Row("the worst bead's position", f"{np.abs(found - centres).max():.3f} voxel", "0.05")


def _psf_speed() -> Iterator[Row]:
    ours = partial(gibson_lanni, (63, 95, 95), (0.2, 0.08, 0.08), wavelength_nm=520, **OIL)
    target = "50 ms, and faster than psfmodels"
    yield Row("63x95x95 Gibson-Lanni PSF", f"{1000 * seconds(ours, 5):.0f} ms", target)
    if find_spec("psfmodels"):
        from psfmodels import make_psf

        optics = {"dxy": 0.08, "dz": 0.2, "NA": 1.4, "wvl": 0.52, "ns": 1.515, "model": "scalar"}
        took = seconds(partial(make_psf, 63, 95, **optics), 5)
        yield Row("the same from psfmodels' scalar model", f"{1000 * took:.0f} ms")
