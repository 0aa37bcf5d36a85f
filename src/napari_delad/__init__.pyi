from .background import estimate_background
from .batch.run import run_batch
from .errors import InputError
from .events import Result, Step
from .io.recipes import load_recipe, save_recipe
from .measure.objects import Objects, find_objects
from .measure.resolution import measure_resolution
from .pipeline.beads import fit_beads, measure_beads
from .pipeline.html_report import save_report
from .pipeline.run import deconvolve, iterate
from .psf.build import gibson_lanni, simulate_psf
from .settings.batch import BatchSettings
from .settings.recipe import Recipe

__all__ = [
    "BatchSettings",
    "InputError",
    "Objects",
    "Recipe",
    "Result",
    "Step",
    "deconvolve",
    "estimate_background",
    "find_objects",
    "fit_beads",
    "gibson_lanni",
    "iterate",
    "load_recipe",
    "measure_beads",
    "measure_resolution",
    "run_batch",
    "save_recipe",
    "save_report",
    "simulate_psf",
]
