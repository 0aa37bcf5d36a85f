"""The functions that scripts call."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from napari_delad.errors import InputError
from napari_delad.events import Result, Step
from napari_delad.image import as_source
from napari_delad.io.atomic import atomic_write
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.io.recipes import RecipeSource, combined
from napari_delad.pipeline.given import stored_psf
from napari_delad.pipeline.job import Job
from napari_delad.pipeline.outputs import DiskStore
from napari_delad.pipeline.resolve import resolve
from napari_delad.pipeline.scene import Scene
from napari_delad.settings.recipe import Recipe

ImageSource = ArrayLike | str | os.PathLike[str]


def deconvolve(
    image: ImageSource,
    psf: ImageSource | None = None,
    *,
    recipe: RecipeSource | None = None,
    preset: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Restore `image`, an array or a file.

    `psf` is an array or a file. Without one, the PSF is simulated if the settings describe one, and
    else estimated from the image. `settings` are those in docs/settings.md, such as `method`,
    `strength` and `axes`. They override the `preset`, which overrides the `recipe`.

    With `out`, the name of a new OME-Zarr, the result is written there and is lazy, so that a dask
    or zarr array or a file may be larger than memory.

    Raises `InputError` if an input or a setting cannot be used.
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
    """Yield the steps of `deconvolve`. The snapshot of the last one is its result."""
    asked = combined(recipe, preset, settings | _psf_settings(psf, settings))
    pixels, header = opened(image)
    resolved = resolve(asked, pixels, header)
    chosen, notes = resolved.recipe, resolved.notes
    if out is None:
        return Job(Scene(pixels, chosen), chosen, notes).steps()
    if Path(out).suffix.lower() != ".zarr":
        raise InputError(f"out = {os.fspath(out)!r} must end in .zarr.")
    return _written(Scene(pixels, chosen), chosen, notes, header or Header(), Path(out))


def opened(image: ImageSource) -> tuple[Any, Header | None]:
    """Return the pixels, and the header if `image` is a file."""
    if not isinstance(image, str | os.PathLike):
        return as_source(image), None
    pixels, header = open_image(os.fspath(image))
    return pixels if pixels.reads_in_part else np.asarray(pixels), header


def _written(
    scene: Scene, recipe: Recipe, notes: Sequence[str], header: Header, out: Path
) -> Iterator[Step]:
    with atomic_write(out, overwrite=False) as scratch:
        store = DiskStore(scratch, replace(header, stamp=None))
        for step in Job(scene, recipe, notes, store).steps():
            if step.progress < 1:
                yield step
        assert step.snapshot is not None
        result = step.snapshot()
        store.close()
    yield replace(step, snapshot=partial(replace, result, image=open_image(out).pixels))


def _psf_settings(psf: ImageSource | None, settings: dict[str, Any]) -> dict[str, Any]:
    if psf is None:
        return {}
    if isinstance(psf, str | os.PathLike):
        return {"psf_file": os.path.abspath(psf)}  # noqa: PTH100
    channel_axis = None if settings.get("psf_axes", "auto") == "auto" else 0
    return {"psf_file": None, "psf_pixels": stored_psf(psf, channel_axis)}
