"""A run from start to end, and the two functions through which scripts start one."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from napari_delad.errors import InputError
from napari_delad.events import Result, Step, relayed
from napari_delad.io.atomic import atomic_write
from napari_delad.io.images import open_image
from napari_delad.io.recipes import RecipeSource, combined
from napari_delad.pipeline.calibrate import Calibration, calibrate
from napari_delad.pipeline.dataset import Dataset, ImageSource, arrange, open_input
from napari_delad.pipeline.device_check import device_warnings
from napari_delad.pipeline.frames import IN_MEMORY_PIXELS
from napari_delad.pipeline.outputs import DiskStore, MemoryStore, ResultWriter, Store
from napari_delad.pipeline.psfs import stored_psf
from napari_delad.pipeline.resolve import Resolved, resolve
from napari_delad.pipeline.solve import Pool, plan_tiles, solve_tiles
from napari_delad.settings.recipe import Recipe


def run(
    image: ImageSource | Dataset,
    recipe: Recipe | Resolved,
    *,
    store: Store | None = None,
    calibration: Calibration | None = None,
    pool: Pool | None = None,
    budget: float | None = None,
) -> Iterator[Step]:
    """Restore an image, and yield each step. The snapshot of the last step is the result.

    The API, the command and the docks all call this. A caller that has done a step already passes
    its outcome: a `Dataset`, `Resolved` settings, or the `calibration` of a series. The result goes
    into `store`, by default in memory. A `pool` solves the tiles on its workers. `budget` is the
    memory in bytes, unless the recipe gives it.
    """
    # 1. Open.
    pixels, header = open_input(image.image if isinstance(image, Dataset) else image)

    # 2. Resolve the settings, which say how the image divides into channels and frames.
    resolved = recipe if isinstance(recipe, Resolved) else resolve(recipe, pixels, header)
    dataset = image if isinstance(image, Dataset) else arrange(pixels, resolved.recipe)
    store = store or MemoryStore()
    notes = (*resolved.notes, *dataset.notes, *device_warnings(resolved.recipe.device))
    writer = ResultWriter(store, dataset.stack, notes)

    # 3. Calibrate: find each channel's PSF, method and noise.
    if calibration is not None and calibration.fits(dataset):
        dataset = calibration.applied_to(dataset)
        calibration = replace(
            calibration, recipe=calibration.recipe.of_image(resolved.recipe.image)
        )
    else:
        report = partial(writer.calibrating, measured_pixels=IN_MEMORY_PIXELS)
        calibration, dataset = yield from relayed(calibrate(dataset, resolved.recipe), report)

    # 4. Solve each tile that the store does not hold yet.
    store.begin(dataset.stack, calibration.recipe, header)
    plan = plan_tiles(dataset, calibration, store.has, budget)
    iterates = solve_tiles(plan.tasks, pool)

    # 5. Write each tile as it is finished.
    yield from writer.write(calibration, plan, iterates)


def deconvolve(
    image: ImageSource,
    psf: ImageSource | None = None,
    *,
    recipe: RecipeSource | None = None,
    preset: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Restore a blurred image.

    Parameters
    ----------
    image : array_like or path
        A plane, stack, movie or colour picture, or a file that holds one.
    psf : array_like or path, optional
        The point spread function. Without one, it is simulated if the settings or the file
        describe the optics, and otherwise estimated from the image.
    recipe : Recipe or path, optional
        Saved settings, such as those of an earlier result.
    preset : str, optional
        The name of a set of settings, such as "widefield" or "edof". It overrides the recipe.
    out : path, optional
        A new OME-Zarr to write the result to as it is made. The result is then lazy, and the
        image may be larger than memory.
    **settings
        Any of those in docs/settings.md, such as `method`, `strength` or `axes`. They override
        the preset.

    Returns
    -------
    Result
        The restored image, with the PSF, recipe and notes of the run.

    Raises
    ------
    InputError
        If an input or a setting cannot be used.

    Examples
    --------
    >>> from napari_delad import deconvolve, simulate_psf
    >>> from napari_delad.samples import load_sample
    >>> image = load_sample("fluorescence").image[192:320, 192:320]
    >>> result = deconvolve(image, simulate_psf("gaussian", sigma_px=2.2), method="fast")
    >>> result.image.shape, bool(result.image.max() > image.max())
    ((128, 128), True)
    """
    steps = iterate(image, psf, recipe=recipe, preset=preset, out=out, **settings)
    last = deque(steps, maxlen=1).pop()
    assert last.snapshot is not None
    return last.snapshot()


def iterate(
    image: ImageSource,
    psf: ImageSource | None = None,
    *,
    recipe: RecipeSource | None = None,
    preset: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Iterator[Step]:
    """Restore an image step by step, in order to watch it or to stop early.

    Parameters
    ----------
    image, psf, recipe, preset, out, **settings
        As for `deconvolve`.

    Yields
    ------
    Step
        The snapshot of the last one is what `deconvolve` returns. The image is opened when the
        first is asked for.

    Examples
    --------
    >>> from napari_delad import iterate
    >>> from napari_delad.samples import load_sample
    >>> image = load_sample("fluorescence").image[192:320, 192:320]
    >>> for step in iterate(image, sigma_px=2.2, method="rl", rl_iterations=20):
    ...     if step.progress >= 0.5:
    ...         break
    >>> step.snapshot().recipe.rl.rl_iterations
    10
    """
    if isinstance(psf, str | os.PathLike):
        settings["psf_file"] = os.path.abspath(psf)  # noqa: PTH100
    elif psf is not None:
        channel_axis = None if settings.get("psf_axes", "auto") == "auto" else 0
        settings |= {"psf_file": None, "psf_pixels": stored_psf(psf, channel_axis)}
    asked = combined(recipe, preset, settings)
    if out is None:
        return run(image, asked)
    if Path(out).suffix.lower() != ".zarr":
        raise InputError(f"out = {os.fspath(out)!r} must end in .zarr.")
    return _run_to_zarr(image, asked, Path(out))


def _run_to_zarr(image: ImageSource, recipe: Recipe, out: Path) -> Iterator[Step]:
    """The store gets its name only once it is whole, so the last step waits for that."""
    with atomic_write(out, overwrite=False) as scratch:
        store = DiskStore(scratch)
        for step in run(image, recipe, store=store):
            if step.progress < 1:
                yield step
        assert step.snapshot is not None
        result = step.snapshot()
        store.close()
    yield replace(step, snapshot=partial(replace, result, image=open_image(out).pixels))
