"""Time every feature through every interface, at the usual size and at ten times that."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import tifffile
from scipy.fft import next_fast_len

from benchmarks.baselines import fft_pair_seconds
from benchmarks.features import Feature, features
from benchmarks.report import in_a_thread, seconds
from benchmarks.user import User
from napari_delad import Recipe, save_recipe

COLUMNS = ("feature", "size", "API", "FFT pairs", "over its peer", "command", "dock", "per pixel")
DELAD = [sys.executable, "-m", "napari_delad"]


def rows(*only: str) -> Iterator[tuple[str, ...]]:
    """The last column is a pixel's cost over that at the usual size. `only` picks features."""
    user, usual = User(), {}
    for times in (1, 10):
        with TemporaryDirectory() as name:
            for feature in in_a_thread(list, features(times, folder := Path(name))):
                if only and feature.name not in only:
                    continue
                api = in_a_thread(_best, feature.api)
                smooth = tuple(8 * next_fast_len(-(-n // 8), real=True) for n in feature.shape)
                per_pixel = api / prod(feature.shape)
                peer = feature.peer and f"{api / _best(feature.peer[1]):.2f} of {feature.peer[0]}"
                dock = feature.dock and _least(
                    partial(getattr(user, feature.dock), feature.image, feature.settings), 1
                )
                yield (
                    feature.name,
                    "x".join(map(str, feature.shape)),
                    _duration(api),
                    f"{api / in_a_thread(fft_pair_seconds, smooth):,.1f}",
                    peer or "",
                    _duration(_command(feature, folder)) if feature.command else "",
                    f"{_duration(dock)} ({dock / api:.2f})" if dock else "",
                    f"{per_pixel / usual[feature.name]:.2f}" if times > 1 else "",
                )
                usual.setdefault(feature.name, per_pixel)
    user.viewer.close()
    for name, words in {
        "start-up: `delad --help`": [*DELAD, "--help"],
        "start-up: importing the engines": [
            sys.executable,
            "-c",
            "import napari_delad.pipeline.run",
        ],
        "start-up: importing torch alone": [sys.executable, "-c", "import torch"],
    }.items():
        took = seconds(lambda words=words: subprocess.check_output(words), 3)
        yield name, "", "", "", "", _duration(took), "", ""


def _best(work: Callable[[], object]) -> float:
    return _least(partial(seconds, work), 4)


def _least(timed: Callable[[], float], repeats: int) -> float:
    """Work is repeated unless it is slow, since its first run also loads what it needs."""
    first = timed()
    return min([first, *(timed() for _ in range(repeats if first < 0.5 else int(first < 15)))])


def _command(feature: Feature, folder: Path) -> float:
    image, recipe, output = folder / "in.tif", folder / "recipe.toml", folder / "out.tif"
    if feature.image is not None:
        tifffile.imwrite(image, feature.image)
    save_recipe(Recipe().changed(**feature.settings), recipe, overwrite=True)
    output.unlink(missing_ok=True)
    words = [image if word == "IN" else word for word in feature.command]
    return seconds(
        lambda: subprocess.check_output([*DELAD, *words, "--recipe", recipe, "-o", output])
    )


def _duration(time: float) -> str:
    return f"{time:.2f} s" if time >= 0.1 else f"{1000 * time:.1f} ms"
