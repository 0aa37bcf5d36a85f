"""Tiles against the whole frame."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
from scipy import signal
from skimage import data

from benchmarks.cases import DATA, levin
from benchmarks.report import Row
from napari_delad import deconvolve, simulate_psf
from napari_delad.io.images import read_image
from napari_delad.samples.fluorescence import simulate_volume
from napari_delad.samples.plankton import simulate_plankton
from napari_delad.solvers.methods import METHODS

RIM = 32


def rows() -> Iterator[Row]:
    plankton = simulate_plankton(21, 2560, 55)
    yield _compare("EDOF plankton", plankton.image, "delad", recipe=plankton.recipe)
    scene = np.pad(data.moon() / 2 + data.brick() / 2, (0, 1200), "symmetric")
    psfs = {
        "Gaussian": simulate_psf("gaussian", sigma_px=2),
        "defocus": simulate_psf("defocus", radius_px=6),
    }
    if DATA.is_dir():
        psfs["27 px camera shake"] = list(levin())[3].psf
    for name, psf in psfs.items():
        image = np.random.default_rng(0).normal(signal.fftconvolve(scene, psf, "valid"))[
            :1600, :1600
        ]
        for method in ("fast", "delad", "rl") if name == "Gaussian" else ("fast",):
            yield _compare(name, image, method, psf=psf)
    confocal = simulate_volume(21, (32, 320, 320), psf_model="confocal")
    yield _compare("confocal stack", confocal.image, "rl", 1.6, recipe=confocal.recipe)
    if DATA.is_dir():
        image, psf = (
            read_image(DATA / f"phantom3d/{name}.tif").pixels for name in ("blurred", "psf")
        )
        yield _compare("widefield phantom", image, "rl", 1.6, psf=psf)


def _compare(
    name: str, image: np.ndarray, method: str, share: float = 0.45, **settings: object
) -> Row:
    budget = 4 * image.size * (4 + share * METHODS[method].copies[image.ndim - 2]) / 1e9
    results, times = [], []
    for memory_gb in (None, budget):
        start = perf_counter()
        results.append(deconvolve(image, method=method, memory_gb=memory_gb, **settings))
        times.append(perf_counter() - start)
    whole, tiled = results
    error = np.abs(tiled.image - whole.image) / np.ptp(whole.image)
    (count,) = (note.split()[-2] for note in tiled.notes if note.endswith(" tiles."))
    found = f"{error.max():.2%} at most, {error[..., RIM:-RIM, RIM:-RIM].max():.2%} off the rim"
    return Row(
        f"{name}, {'x'.join(map(str, image.shape))}, {method}, {count} tiles",
        f"{found}, {np.sqrt(np.mean(error**2)):.3%} rms; {times[1] / times[0]:.2f} times the time",
        "3%, 1%" if "widefield" in name else "0.5%" + "; 1.5 times" * (image.ndim == 2),
    )
