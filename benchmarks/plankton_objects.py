"""The counts and sizes that `find_objects` gives, and the time that measuring adds to a batch."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time, thread_time
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.cases import DATA
from benchmarks.objects import diameters
from benchmarks.report import Row
from benchmarks.specimens import tool
from napari_delad import BatchSettings, Recipe, deconvolve, find_objects, run_batch
from napari_delad.batch.objects import ObjectRecords
from napari_delad.settings.recipe import with_preset

SEEDS, LIGHT, LEAST_AREA = range(4), 215, 15
SIDE, FRAMES = 2560, 4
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
    specimens = tool("specimens")
    for name, (animals, particles) in WATERS.items():
        rng, water = np.random.default_rng(0), {"animals": animals, "particles": particles}
        image, _ = specimens.edof_frame(DATA / "specimens", rng, side=SIDE, **water)
        with TemporaryDirectory() as temporary:
            (inputs := Path(temporary, "in")).mkdir()
            for turns in range(FRAMES):
                Image.fromarray(np.rot90(image, turns)).save(inputs / f"{turns}.png")
            (plain, measured), (again, exported) = (
                _seconds(inputs, Path(temporary, option), option)
                for option in ("measure", "ecotaxa")
            )
            count = Path(temporary, "measure/delad-objects.csv").read_bytes().count(b"\n") // FRAMES
        added = f"`--measure` {measured / plain:+.0%}, `--ecotaxa` {exported / again:+.0%}"
        yield Row(f"{name}, {count:,} objects a frame", f"{plain:.2f} s; {added}", "25%")


def _seconds(inputs: Path, output: Path, option: str) -> tuple[float, float]:
    """The processor's time to restore a frame, and to measure it and gather its objects.

    Both come from one run, since two runs differ by more than measuring takes.
    """
    measure, added, began = ObjectRecords.measure, [], {}

    def timed(*arguments: object) -> None:
        start = thread_time()
        measure(*arguments)
        added.append(thread_time() - start)

    recipe = with_preset(Recipe(), "series").changed(pixel_um=22.5)
    with patch.object(ObjectRecords, "measure", timed):
        options = BatchSettings(format="png", **{option: True})
        for report in run_batch([inputs], output, recipe, options):
            began.setdefault(report.phase.split()[-1], process_time())
    restoring = began["objects"] - began["images"] - sum(added)
    return restoring / FRAMES, (sum(added) + began["Done"] - began["objects"]) / FRAMES
