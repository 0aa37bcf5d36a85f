"""Folders of simulated 2560x2560 EDOF frames, and of many small files, from files to files."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from PIL import Image
from scipy import signal

from benchmarks.baselines import fft_pair_seconds
from benchmarks.command import watch
from benchmarks.objects import diameters
from benchmarks.report import Row
from napari_delad import simulate_psf
from napari_delad.io.images import read_image
from napari_delad.samples.organisms import Sketch, marine_snow
from napari_delad.samples.plankton import LIGHT, simulate_plankton

SIDE, RADIUS, FRAMES = 2560, 55, 24
Pair = tuple[np.ndarray, np.ndarray]


def organisms(seed: int) -> Pair:
    """Copepods, diatom chains and radiolarians, with bristles a pixel wide."""
    return simulate_plankton(seed, SIDE, RADIUS)[:2]


def particles(seed: int, count: int = 300) -> Pair:
    """Aggregates of 10 to 200 px, with the power law of sizes that the sea has."""
    rng, truth = np.random.default_rng(seed), np.ones((SIDE, SIDE), np.float32)
    for size in np.minimum(10 * (1 + rng.pareto(1.5, count)), 200).astype(int):
        marine_snow(sketch := Sketch(int(size), 0), rng)
        shadow = sketch.absorption()
        top, left = rng.integers(SIDE - len(shadow), size=2)
        truth[top : top + len(shadow), left : left + len(shadow)] *= 1 - shadow
    blurred = 1 - signal.fftconvolve(1 - truth, simulate_psf("edof", radius_px=RADIUS), "same")
    y, x = np.ogrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    image = rng.normal(LIGHT * (1 - (x**2 + y**2) / 8) * blurred)
    return np.rint(image).astype(np.uint8), np.rint(LIGHT * truth).astype(np.uint8)


def rows() -> Iterator[Row]:
    kinds: dict[str, Callable[[int], Pair]] = {
        "organisms": organisms,
        "particles": particles,
        "clear water": lambda seed: particles(seed, 15),
    }
    for name, simulate in kinds.items():
        with TemporaryDirectory() as folder:
            yield from _series(name, simulate, Path(folder))
    with TemporaryDirectory() as folder:
        yield from _small_files(Path(folder))


def _series(name: str, simulate: Callable[[int], Pair], folder: Path) -> Iterator[Row]:
    (folder / "in").mkdir()
    true: dict[bool, list[float]] = {True: [], False: []}
    for number in range(FRAMES):
        image, truth = simulate(2000 + number)
        Image.fromarray(image).save(folder / f"in/{number}.png", compress_level=1)
        for bridged, sizes in true.items():
            sizes.extend(diameters(truth, bridged))
    runs = {"series": ("--preset", "series")}
    if name == "organisms":
        runs["wavelet background"] = ("--preset", "edof")
        runs["series, 2 workers"] = (*runs["series"], "--workers", "2")
    for how, flags in runs.items():
        pair = fft_pair_seconds((SIDE, SIDE))
        run = watch("run", folder / "in", "-o", folder / how, "--format", "png", *flags)
        each = (run.finished[-1] - run.finished[3]) / (FRAMES - 4)
        whole = f"{run.seconds / FRAMES / pair:.0f} with the start and the fit"
        speed = f"{each:.2f} s, {each / pair:.0f} FFT pairs of {1000 * pair:.0f} ms; {whole}"
        yield Row(
            f"{name}, {how}: a frame", speed, "15 pairs" if name == "clear water" else "55 pairs"
        )
    results = [read_image(path).pixels for path in (folder / "series").glob("*.png")]
    for bridged, sizes in true.items():
        found = np.concatenate([diameters(result, bridged) for result in results])
        count, median = len(found) / len(sizes) - 1, np.median(found) / np.median(sizes) - 1
        what = f"{name}: {len(sizes)} objects" + ", gaps of 2 px bridged" * bridged
        yield Row(what, f"count {count:+.1%}, median diameter {median:+.1%}", "5%, 10%")


def _small_files(folder: Path) -> Iterator[Row]:
    tifffile.imwrite(folder / "one.tif", simulate_plankton(5, 512, 8).image[:128, :128])
    for count in (100, 1000):
        (inputs := folder / str(count)).mkdir()
        for number in range(count):
            shutil.copy(folder / "one.tif", inputs / f"{number}.tif")
        flags = ("--method", "fast", "--psf-model", "edof", "--radius-px", 8, "--fit", "each")
        run = watch("run", inputs, "-o", folder / f"out{count}", *flags)
        each = (run.finished[-1] - run.finished[0]) / (count - 1)
        working = run.memory[int(len(run.memory) * run.finished[9] / run.seconds) :]
        first, last = (max(part) / 1e6 for part in np.array_split(working, 4)[::3])
        yield Row(
            f"{count:,} files of 128x128",
            f"{1000 * each:.1f} ms each; {first:.0f} MB, then {last:.0f} MB",
            "level",
        )
