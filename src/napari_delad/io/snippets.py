"""A recipe as Python, or as a command line, that reproduces its result."""

import os
import shlex
import subprocess
from typing import Any

from napari_delad.image import StoredArray
from napari_delad.io.recipes import chosen_settings
from napari_delad.settings.effects import why_unused
from napari_delad.settings.recipe import Recipe


def _chosen(recipe: Recipe) -> dict[str, Any]:
    """A setting that was only read, and has no effect, would be reported as such once typed."""
    values, origins = recipe.flat(), recipe.origins
    return {
        name: value.to_text() if isinstance(value, StoredArray) else value
        for name, value in chosen_settings(recipe).items()
        if origins[name] == "typed" or why_unused(name, values) is None
    }


def as_python(recipe: Recipe, source: str | None) -> str:
    """Code that leaves a `result`, from the file `source` or else from an array `image`."""
    arguments = ["image" if source is None else repr(source)]
    arguments += [f"{name}={value!r}" for name, value in _chosen(recipe).items()]
    lines = "".join(f"    {argument},\n" for argument in arguments)
    return f"from napari_delad import deconvolve\n\nresult = deconvolve(\n{lines})\n"


def as_command(recipe: Recipe, source: str, output: str, recipe_file: str | None = None) -> str:
    """A `delad run` line, with the settings as flags unless they are in `recipe_file`."""
    words = ["delad", "run", source, "-o", output]
    if recipe_file is not None:
        words += ["--recipe", recipe_file]
    else:
        for name, value in _chosen(recipe).items():
            if isinstance(value, tuple):
                words += [flag(name), *map(str, value)]
            else:
                words.append(f"{flag(name)}={value}")
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
