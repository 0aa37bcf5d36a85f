"""Turn files, folders and patterns into a list of images, each with a name for its output."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from napari_delad.errors import InputError
from napari_delad.io.images import READERS

WILDCARDS = re.compile(r"[*?[]")


def find_inputs(inputs: Sequence[str | Path], output: Path, skipped: set[Path]) -> dict[Path, Path]:
    """Map each image to its name under the output folder, which keeps a pattern's subfolders.

    What is found rather than named leaves out `skipped`, hidden files and the output folder.
    """
    found: dict[Path, Path] = {}
    for typed in inputs:
        given = absolute(typed)
        if str(typed).endswith(("/", os.sep)) and not given.exists():
            given /= "*"
        if is_one_image(given):
            found.setdefault(given, Path(given.name))
            continue
        root = next(path for path in (given, *given.parents) if path.is_dir())
        if root.resolve() == output.resolve():
            raise InputError(
                f"The outputs would land among the inputs in {root}. Choose another folder."
            )
        pattern = "*" if given == root else str(given.relative_to(root))
        within = root.resolve() in output.resolve().parents
        names = [
            name
            for name in _images(root, pattern)
            if root / name not in skipped
            and not (within and (root.resolve() / name).is_relative_to(output.resolve()))
        ]
        if not names:
            raise InputError(
                f"There are no images in {given}. Known are: {', '.join(READERS)}. "
                f'For subfolders, give a pattern in quotes, such as "{root / "**" / "*"}".'
            )
        for name in sorted(names, key=in_natural_order):
            found.setdefault(root / name, name)
    return found


def absolute(path: str | Path) -> Path:
    # Path.resolve would rename links, and Path.expanduser raises on an unknown user.
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def is_one_image(path: Path) -> bool:
    """A name that exists is taken literally, whatever signs it holds."""
    if path.is_dir():
        return path.suffix.lower() == ".zarr"
    root = next(parent for parent in path.parents if parent.is_dir())
    return path.exists() or not WILDCARDS.search(str(path.relative_to(root)))


def in_natural_order(path: Path) -> list[str | int]:
    """So that frame 9 comes before frame 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", str(path)))]


def _images(root: Path, pattern: str) -> Iterator[Path]:
    for name in map(Path, glob.iglob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207
        in_a_store = any(parent.suffix.lower() == ".zarr" for parent in name.parents)
        if name.suffix.lower() in READERS and not in_a_store:
            yield name
