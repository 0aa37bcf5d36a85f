"""The counts and sizes that `find_objects` gives, and the time that measuring adds to a batch."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
from PIL import Image

from benchmarks.cases import DATA
from benchmarks.objects import diameters
from benchmarks.report import Row
from benchmarks.specimens import tool
from napari_delad import BatchSettings, Recipe, deconvolve, find_objects, run_batch
from napari_delad.settings.recipe import with_preset

SEEDS, LIGHT, LEAST_AREA = range(4), 215, 15
SIDE, FRAMES = 2560, 6
WATERS = {"clear": (2, 15), "crowded": (60, 900), "a bloom": (60, 15_000)}  # animals, particles


def rows() -> Iterator[Row]:
    yield from counts()
    yield from times()


def counts() -> Iterator[Row]:
    """Against the truth's objects, as labelled by SciPy alone."""
    sizes: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for seed in SEEDS:
        for case in tool("specimens").plankton(DATA / "specimens", seed):
            found = find_objects(deconvolve(case.image, **case.settings).image).table["diameter_px"]
            truth = LIGHT * np.nan_to_num(case.truth, nan=1)
            true = diameters(truth, least=2 * np.sqrt(LEAST_AREA / np.pi))
            sizes.setdefault(case.name, []).append((found.to_numpy(), true))
    for name, pairs in sizes.items():
        pooled = tuple(map(np.concatenate, zip(*pairs, strict=True)))
        errors = [
            (len(a) / len(b) - 1, np.median(a) / np.median(b) - 1) for a, b in (pooled, *pairs)
        ]
        count, median = (
            f"{every:+.1%} ({min(each):+.1%} to {max(each):+.1%})"
            for every, *each in np.transpose(errors)
        )
        yield Row(f"{name}: {len(pooled[1])} objects", f"count {count}, median {median}", "5%, 10%")


def times() -> Iterator[Row]:
    for name, (animals, particles) in WATERS.items():
        with TemporaryDirectory() as temporary:
            (inputs := Path(temporary, "in")).mkdir()
            for seed in range(FRAMES):
                rng, water = (
                    np.random.default_rng(seed),
                    {"animals": animals, "particles": particles},
                )
                image, _ = tool("specimens").edof_frame(DATA / "specimens", rng, side=SIDE, **water)
                Image.fromarray(image).save(inputs / f"{seed}.png", compress_level=1)
            plain, measured, exported = (
                _frame_seconds(inputs, Path(temporary, f"out{number}"), options)
                for number, options in enumerate([{}, {"measure": True}, {"ecotaxa": True}])
            )
            count = Path(temporary, "out1/delad-objects.csv").read_bytes().count(b"\n") // FRAMES
        added = f"`--measure` {measured / plain - 1:+.0%}, `--ecotaxa` {exported / plain - 1:+.0%}"
        yield Row(f"{name}, {count:,} objects a frame", f"{plain:.2f} s; {added}", "25%")


def _frame_seconds(inputs: Path, output: Path, options: dict[str, bool]) -> float:
    """The processor's time for a frame, from the end of the series' fit to the last archive."""
    recipe, began = with_preset(Recipe(), "series"), None
    for report in run_batch([inputs], output, recipe, BatchSettings(format="png", **options)):
        if began is None and report.phase.endswith("images"):
            began = process_time()
    return (process_time() - began) / FRAMES
