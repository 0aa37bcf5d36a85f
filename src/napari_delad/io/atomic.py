"""Write a file or folder so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4
from zlib import crc32

from napari_delad.errors import InputError, WriteError


class BusyError(InputError):
    """Another run holds the lock on an output."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write into a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path} could not be written: {error.strerror or error}.") from error


@contextmanager
def atomic_write(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place if the block succeeds."""
    scratch = scratch_path(path, uuid4().hex)
    try:
        with writing(path):
            _check_free(path, overwrite)
            yield scratch
            move_into_place(scratch, path, overwrite)
    finally:
        _remove(scratch)


def scratch_path(path: Path, tag: str) -> Path:
    """Return a hidden name beside `path`, from which a later run can tell what it was for."""
    return path.parent / f".{crc32(os.fsencode(path.name)):08x}.{tag}.part"


def move_into_place(scratch: Path, path: Path, overwrite: bool) -> None:
    _check_free(path, overwrite)  # a long write leaves time for the name to be taken
    if scratch.is_dir() and path.is_dir():
        _replace_folder(scratch, path)
    else:
        scratch.replace(path)


def scratch_paths(path: Path) -> list[Path]:
    return list(path.parent.glob(scratch_path(path, "*").name))


@contextmanager
def locked(path: Path, wait_s: float = 0) -> Iterator[None]:
    """Keep other runs from working on `path`. The system releases the lock of a killed run."""
    # Imported here so that reading a recipe does not wait for it.
    from filelock import FileLock, Timeout

    lock = FileLock(scratch_path(path, "lock"), timeout=wait_s, thread_local=False)
    with writing(path):
        try:
            lock.acquire()
        except Timeout:
            raise BusyError(f"Another run is writing {path}.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


def remove_leftovers(spared_tags: Mapping[Path, str]) -> None:
    """Remove each path's scratch files, except the one with its tag. A tag of "" spares none."""
    owners = {scratch_path(path, ""): path for path in spared_tags}
    for folder in {path.parent for path in spared_tags}:
        for scratch in list(folder.glob(".*.*.part")):
            path = owners.get(folder / f".{scratch.name.split('.')[1]}..part")
            if path is not None and scratch != scratch_path(path, spared_tags[path]):
                with suppress(InputError), locked(path):
                    if scratch != scratch_path(path, "lock"):
                        _remove(scratch)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"The folder {path} could not be made: {error.strerror}.") from error


def _remove(scratch: Path) -> None:
    if scratch.is_dir() and not scratch.is_symlink():
        shutil.rmtree(scratch, ignore_errors=True)
    elif scratch.exists():
        scratch.unlink()


def _check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or ask to overwrite it.")


def _replace_folder(new: Path, path: Path) -> None:
    """A rename cannot replace a full folder, so the old one is moved aside and removed after."""
    old = path.rename(new.with_suffix(".old"))
    try:
        new.rename(path)
    except OSError:
        old.rename(path)
        raise
    _remove(old)
