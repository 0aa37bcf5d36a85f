"""Tell, from an output alone, whether it was made from this input with this recipe.

An output's header holds a stamp, "<recipe hash>-<input hash>". A rerun keeps the outputs whose
stamps match, which is how a batch resumes.
"""

import hashlib
import os
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from napari_delad.errors import InputError
from napari_delad.image import StoredArray
from napari_delad.io.header import Header
from napari_delad.io.images import read_header
from napari_delad.io.recipes import FILE_SETTINGS
from napari_delad.pipeline.frames import read_flat
from napari_delad.pipeline.psfs import read_given
from napari_delad.pipeline.resolve import Resolver
from napari_delad.settings.recipe import Recipe

# These say where the work is done, and may change between the runs of one batch.
HARDWARE_SETTINGS = ("device", "memory_gb")
SAMPLED_BYTES = 2**16


def digest(*things: object) -> str:
    return hashlib.sha256(ascii(things).encode()).hexdigest()[:12]


def files_hash(recipe: Recipe) -> str:
    """Hash the release, and the pixels and voxel size of the PSF and the flat field."""
    given = read_given(recipe.psf.model_copy(update={"psf_spacing_um": None}))
    background = Resolver(recipe, None).values["background"]
    flat = read_flat(recipe.ground.model_copy(update={"background": background}))
    arrays = [*(() if given is None else given.psfs), *(() if flat is None else [flat])]
    contents = [(x.shape, hashlib.sha256(x.tobytes()).hexdigest()) for x in arrays]
    file = None if given is None or recipe.psf.psf_pixels is not None else recipe.psf.psf_file
    steps = None if file is None else read_header(file).steps()
    return digest(version("napari-delad"), contents, steps)


def recipe_hash(recipe: Recipe, *others: object) -> str:
    settings = {
        name: value.to_text() if isinstance(value, StoredArray) else value
        for name, value in recipe.flat().items()
        if name not in HARDWARE_SETTINGS + FILE_SETTINGS
    }
    return digest(settings, *others)


def input_hash(files: Iterable[Path]) -> str:
    """Hash the name, size and time of each file of an input, and the bytes in its middle."""
    return digest([_file_hash(path) for path in sorted(files) if path.exists()])


def _file_hash(path: Path) -> str:
    files = [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]
    states = [each.stat() for each in files]
    newest = max((state.st_mtime_ns for state in states), default=0)
    return digest(path.name, sum(state.st_size for state in states), newest, _middle_hash(path))


def _middle_hash(path: Path) -> bytes:
    """Tell apart files of one size that a copy or an archive gave the same time."""
    if path.is_dir():
        return b""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size // 2 - SAMPLED_BYTES // 2, 0))
        return hashlib.sha256(file.read(SAMPLED_BYTES)).digest()


def header_of_output(target: Path) -> Header:
    """Read an earlier output's header, which is empty if the file is missing or unreadable."""
    try:
        return read_header(target) if os.path.lexists(target) else Header()
    except InputError:
        return Header()


def differences(old: Recipe | None, new: Recipe) -> str:
    """Name the settings that differ, except those that a run fills in."""
    before = {} if old is None else old.flat()
    return ", ".join(
        f"{name} was {before[name]} and is {value}"
        for name, value in new.flat().items()
        if before.get(name, value) != value
        and value not in (None, "auto")
        and name not in HARDWARE_SETTINGS
    )
