"""Keep outputs off the inputs."""

from collections.abc import Sequence
from pathlib import Path

from napari_delad.errors import InputError


class Guard:
    """Knows the inputs by identity, so that no link or spelling lets an output land on one."""

    def __init__(self, inputs: Sequence[Path]) -> None:
        self._inputs = {_identity(path) for path in inputs} - {None}
        folders = {path.parent for path in inputs} | {p.resolve() for p in inputs if p.is_symlink()}
        around = {each for folder in folders for each in (folder, *folder.resolve().parents)}
        self._around = {_identity(folder) for folder in around} - {None}
        self._cleared: set[Path] = set()

    def check(self, target: Path) -> None:
        above = () if target.parent in self._cleared else target.resolve().parents
        inside = any(_identity(path) in self._inputs for path in (target, *above))
        if inside or _identity(target) in self._around:
            raise InputError(
                f"{target} is an input, or part of one, and is never replaced. Choose another."
            )
        self._cleared.add(target.parent)


def _identity(path: Path) -> tuple[int, int] | Path | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
