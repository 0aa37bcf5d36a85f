"""Interactive deconvolution of microscopy images."""

from importlib import import_module
from typing import TYPE_CHECKING

from napari_delad.errors import InputError

if TYPE_CHECKING:
    from napari_delad.background import estimate_background
    from napari_delad.batch.run import run_batch
    from napari_delad.events import Result, Step
    from napari_delad.io.recipes import load_recipe, save_recipe
    from napari_delad.pipeline.run import deconvolve, iterate
    from napari_delad.psf.build import gibson_lanni, simulate_psf
    from napari_delad.settings.batch import BatchSettings
    from napari_delad.settings.recipe import Recipe

__all__ = [
    "BatchSettings",
    "InputError",
    "Recipe",
    "Result",
    "Step",
    "deconvolve",
    "estimate_background",
    "gibson_lanni",
    "iterate",
    "load_recipe",
    "run_batch",
    "save_recipe",
    "simulate_psf",
]

# Imported on first use, so that importing the package does not wait for torch.
_HOMES = {
    "BatchSettings": "settings.batch",
    "Recipe": "settings.recipe",
    "Result": "events",
    "Step": "events",
    "deconvolve": "pipeline.run",
    "estimate_background": "background",
    "gibson_lanni": "psf.build",
    "iterate": "pipeline.run",
    "load_recipe": "io.recipes",
    "run_batch": "batch.run",
    "save_recipe": "io.recipes",
    "simulate_psf": "psf.build",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
