"""Write a file or folder so that it appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from napari_delad.errors import InputError


@contextmanager
def written_whole(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place if the block succeeds."""
    scratch = path.with_name(f".{uuid4().hex}.part")
    try:
        _check_free(path, overwrite)
        yield scratch
        _check_free(path, overwrite)  # a long write leaves time for the name to be taken
        if scratch.is_dir() and path.is_dir():
            _replace_folder(scratch, path)
        else:
            scratch.replace(path)
    except OSError as error:
        raise InputError(f"{path} could not be written: {error.strerror or error}.") from error
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
        elif scratch.exists():
            scratch.unlink()


def _check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or ask to overwrite it.")


def _replace_folder(new: Path, path: Path) -> None:
    """A rename cannot land on a full folder, so the old one steps aside until the new is in."""
    old = path.rename(new.with_suffix(".old"))
    try:
        new.rename(path)
    except OSError:
        old.rename(path)
        raise
    shutil.rmtree(old, ignore_errors=True)
