"""A 4 GB volume under a 2 GB budget. It needs 15 GB of disk."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile

from benchmarks.command import watch
from benchmarks.report import Row
from napari_delad import simulate_psf
from napari_delad.io.images import open_image
from napari_delad.samples.fluorescence import VOLUME_OPTICS, simulate_volume

SHAPE, BUDGET_GB = (240, 2048, 2048), 2
# The first iterations take all the memory that any will, and a whole run would take an hour.
FLAGS = ("--axes", "ZYX", "--rl-iterations", 2)


def rows() -> Iterator[Row]:
    block = simulate_volume(8, (40, 256, 256), psf_model="confocal").image.astype(np.float32)
    with TemporaryDirectory() as name:
        folder = Path(name)
        tifffile.imwrite(folder / "psf.tif", simulate_psf("confocal", 8, **VOLUME_OPTICS))
        tifffile.imwrite(folder / "small.tif", block[:8, :64, :64])
        planes = (np.tile(block[z % len(block)], (8, 8)) for z in range(SHAPE[0]))
        tifffile.imwrite(folder / "large.tif", planes, shape=SHAPE, dtype="f4", bigtiff=True)
        flags = (*FLAGS, "--psf", folder / "psf.tif", "--memory-gb", BUDGET_GB)
        idle = max(watch("run", folder / "small.tif", "-o", folder / "s.zarr", *flags).memory)
        run = watch("run", folder / "large.tif", "-o", folder / "l.zarr", *flags)
        pixels, header = open_image(folder / "l.zarr")
        gain = np.asarray(pixels[-len(block) :, -256:, -256:]).max() / block.max()
        yield Row(
            f"{(folder / 'large.tif').stat().st_size / 1e9:.2f} GB, {header.recipe.method}",
            f"{(max(run.memory) - idle) / 1e9:.2f} GB above the idle {idle / 1e9:.2f} GB, "
            f"{run.seconds:.0f} s; the last corner's peak rose {gain:.1f} times",
            f"{BUDGET_GB} GB",
        )
