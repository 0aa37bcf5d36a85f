"""Keep outputs off the inputs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from napari_delad.errors import InputError
from napari_delad.io.images import TIFF_SUFFIXES
from napari_delad.io.lazy import reading


class Guard:
    """Knows the inputs by identity, so that no link or spelling lets an output land on one."""

    def __init__(self, inputs: Sequence[Path]) -> None:
        self._inputs = {_identity(path) for path in inputs} - {None}
        folders = {path.parent for path in inputs} | {p.resolve() for p in inputs if p.is_symlink()}
        around = {each for folder in folders for each in (folder, *folder.resolve().parents)}
        self._around = {_identity(folder) for folder in around} - {None}
        self._cleared: set[Path] = set()
        self._tiffs = [path for path in inputs if path.suffix.lower() in TIFF_SUFFIXES]

    def check(self, target: Path) -> None:
        above = () if target.parent in self._cleared else target.resolve().parents
        inside = any(_identity(path) in self._inputs for path in (target, *above))
        identity = _identity(target)
        beside = identity is not None and _identity(target.parent) in self._around
        if inside or identity in self._around or (beside and identity in self._companions):
            raise InputError(
                f"{target} is an input, or part of one, and is never replaced. Choose another."
            )
        self._cleared.add(target.parent)

    @cached_property
    def _companions(self) -> set[object]:
        from napari_delad.io.tiff import companions

        found: set[object] = set()
        for path in self._tiffs:
            with suppress(InputError), reading(path):
                found.update(map(_identity, companions(path)))
        return found


def _identity(path: Path) -> tuple[int, int] | Path | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
