"""Recipes as versioned TOML."""

import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import tomli_w

from napari_delad.errors import InputError
from napari_delad.io.files import written_whole
from napari_delad.settings.presets import with_preset
from napari_delad.settings.recipe import Recipe

RecipeSource = Recipe | str | os.PathLike[str]
VERSION = 1
LARGEST_FILE = 2**30
BACKSLASHES = "A backslash between double quotes is an escape: write a path with / instead."


def chosen_settings(recipe: Recipe) -> dict[str, Any]:
    """Those that differ from the defaults."""
    defaults = Recipe().flat()
    return {name: value for name, value in recipe.flat().items() if value != defaults[name]}


def recipe_to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps({"version": VERSION} | recipe.model_dump(mode="json", exclude_none=True))


def recipe_from_toml(text: str) -> Recipe:
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = f" {BACKSLASHES}" if re.search(r'=\s*"[^"\\\n]*\\[^\\]', text) else ""
        raise InputError(f"The recipe is not valid TOML: {error}.{hint}") from error
    version = values.pop("version", None)
    if not isinstance(version, int):
        raise InputError(f"This is not a recipe: its first line should be `version = {VERSION}`.")
    if version != VERSION:
        raise InputError(
            f"The recipe has version {version!r}, and this release reads version {VERSION}. "
            "Upgrade napari-delad."
        )
    return Recipe.checked(values)


def save_recipe(recipe: Recipe, path: str | Path, overwrite: bool = False) -> None:
    try:
        with written_whole(Path(path), overwrite) as scratch:
            scratch.write_text(recipe_to_toml(recipe), encoding="utf-8")
    except UnicodeEncodeError as error:
        raise InputError("The recipe names a file whose path is not UTF-8. Rename it.") from error


def load_recipe(path: str | Path) -> Recipe:
    """Read a recipe. Files that it names are looked for beside it."""
    path = Path(path)
    not_utf8 = InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.")
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} is past the limit of 1 GiB for a recipe.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"The recipe {path} could not be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise not_utf8 from error
    if "\0" in text:
        raise not_utf8
    recipe, folder = recipe_from_toml(text), path.absolute().parent
    files = {"psf_file": recipe.psf.psf_file, "flat_file": recipe.ground.flat_file}
    return recipe.changed(**{name: _located(file, folder) for name, file in files.items() if file})


def _located(file: str, folder: Path) -> str:
    with suppress(OSError):
        if (folder / file).exists():
            return str(folder / file)
    if re.search("[\b\t\n\f\r]", file):
        raise InputError(f"The recipe names the file {file!r}. {BACKSLASHES}")
    as_on_windows = PureWindowsPath(file)
    return file if as_on_windows.drive else str(folder / as_on_windows.as_posix())


def combined(recipe: RecipeSource | None, preset: str | None, settings: dict[str, Any]) -> Recipe:
    """`settings` override the `preset`, which overrides the `recipe`."""
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else load_recipe(os.fspath(recipe))
    if "psf_file" in settings:
        settings = {"psf_model": "given", "psf_pixels": None} | settings
    if "flat_file" in settings:
        settings = {"flat_pixels": None} | settings
    return (recipe if preset is None else with_preset(recipe, preset)).changed(**settings)
