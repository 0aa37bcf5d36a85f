"""Compare the defaults' results and times with those of an earlier commit.

    python -m benchmarks.regression save FOLDER             on the earlier commit
    python -m benchmarks.regression compare FOLDER [TEXT]   on the later one

The cases cover every solver, kind of PSF and layout. Only those with TEXT in their name are run.
"""

import json
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.cases import DATA, levin
from benchmarks.specimens import tool
from napari_delad import deconvolve

TOLERANCE_DB = 0.05


def cases() -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray | None, dict]]:
    """Yield a name, an image, its truth, any PSF and the settings."""
    specimens, data = tool("specimens"), DATA / "specimens"
    planes = list(specimens.planes(data))
    for case in planes[::4]:
        yield f"plane {case.name}", case.image, case.truth, None, case.settings
    _, image, settings, truth, psf = planes[1]
    for method in ("delad", "fast", "rl"):
        chosen = {"method": method}
        yield f"plane {method}", image, truth, psf, chosen
        damaged = np.minimum(image, np.percentile(image, 99.5)).astype(np.float32)
        damaged[:, :6], damaged[40:44, 50:60] = 0, np.nan
        yield f"masked {method}", damaged, truth, psf, chosen
    mosaic, whole = np.tile(image, (2, 2)), np.tile(truth, (2, 2))
    yield "plane in tiles", mosaic, whole, psf, {"memory_gb": 0.05}
    yield "plane fitted gaussian", image, truth, None, {"psf_model": "gaussian"}
    yield "movie", np.stack([image, image[::-1]]), np.stack([truth, truth[::-1]]), psf, {}
    for case in islice(specimens.exposures(data), 0, None, 3):
        yield f"blind {case.name}", case.image, case.truth, None, {}
    for shake in islice(levin(), 0, None, 13):
        yield f"blind {shake.name}", shake.blurred, shake.sharp, None, {}
    _, image, psf, truth = shake
    for method in ("auto", "delad"):
        yield f"shake {method}", image, truth, psf, {"method": method}
    yield "shake paper", image, truth, psf, {"method": "delad", "schedule": "paper", "steps": 5}
    stacks = list(specimens.stacks(data))
    for case in stacks[::3]:
        yield f"stack {case.name}", case.image, case.truth, None, case.settings
    _, image, settings, truth, _ = stacks[1]
    crop = np.s_[:24, :64, :64]
    for method in ("fast", "delad"):
        yield f"stack {method}", image[crop], truth[crop], None, settings | {"method": method}
    yield "stack confocal", image[crop], truth[crop], None, settings | {"preset": "confocal"}
    for name, image, settings, truth, _ in islice(specimens.plankton(data), 0, None, 2):
        yield f"plankton {name}", image, 200 * truth, None, settings


def restored(image: np.ndarray, psf: np.ndarray | None, settings: dict) -> tuple[np.ndarray, float]:
    start = time.process_time()
    result = deconvolve(image, psf, **settings).image
    return result, time.process_time() - start


def decibels(result: np.ndarray, truth: np.ndarray) -> float:
    span = np.nanmax(truth) - np.nanmin(truth)
    return float(
        10 * np.log10(float(span) ** 2 / (float(np.nanmean((result - truth) ** 2)) + 1e-30))
    )


def save(folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, (name, image, truth, psf, settings) in enumerate(cases()):
        result, seconds = restored(image, psf, settings)
        arrays = {"image": image, "truth": truth, "result": result}
        arrays |= {} if psf is None else {"psf": psf}
        about = json.dumps([name, settings, seconds])
        np.savez(folder / f"{number:02}.npz", about=about, **arrays)


def compare(folder: Path, text: str = "") -> bool:
    """Print each case's change in PSNR, its likeness to the earlier result, and its CPU time."""
    worst = 0.0
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as stored:
            name, settings, before = json.loads(stored["about"].item())
            if text not in name:
                continue
            result, seconds = restored(stored["image"], stored.get("psf"), settings)
            earlier, truth = stored["result"], stored["truth"]
        change = decibels(result, truth) - decibels(earlier, truth)
        worst = max(worst, abs(change))
        print(
            f"{name:34}{change:+7.3f} dB, alike to {decibels(result, earlier):3.0f} dB, "
            f"{seconds:6.2f} s for {before:6.2f}",
            flush=True,
        )
    print(f"The largest change is {worst:.3f} dB.")
    return worst <= TOLERANCE_DB


if __name__ == "__main__":
    command, folder, *text = sys.argv[1:]
    if command == "save":
        save(Path(folder))
    else:
        sys.exit(not compare(Path(folder), *text))
