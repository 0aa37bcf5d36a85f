"""The progress of a batch, the outcome of each image, and the table that lists the outcomes."""

import csv
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from napari_delad.errors import InputError, WriteError
from napari_delad.io.atomic import atomic_write


class Outcome(NamedTuple):
    source: Path
    target: Path
    status: Literal["done", "kept", "failed"]
    """'kept' is an output that an earlier run made from the same input and recipe."""
    seconds: float = 0
    message: str = ""
    """The notes on the result, or the cause of the failure."""
    unwritable: bool = False


class Progress(NamedTuple):
    phase: str
    """What is being done. Before the work begins, each warning on the settings is a phase too."""
    progress: float
    seconds_left: float | None = None
    outcome: Outcome | None = None


def failure(source: Path, target: Path, error: BaseException) -> Outcome:
    message = str(error)
    if not isinstance(error, InputError):
        logging.getLogger(__name__).error("%s failed", source, exc_info=error)
        message = f"Something went wrong: {type(error).__name__}: {error}"
    return Outcome(source, target, "failed", 0, message, isinstance(error, WriteError))


TABLE_NAME = "delad-results.csv"
OBJECTS_NAME, ARCHIVE_NAME = "delad-objects.csv", "delad-ecotaxa.zip"
COLUMNS = ["input", "output", "status", "seconds", "message"]
FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


class ResultsTable:
    """A CSV file with a row for each output, appended at once so that a kill loses none."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / TABLE_NAME
        self._rows: dict[str, list[str]] = {}
        if self._path.exists():
            try:
                with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                    heading, *rows = list(csv.reader(file)) or [COLUMNS]
            except (OSError, csv.Error) as error:
                raise InputError(f"{self._path} could not be read: {error}") from error
            if heading != COLUMNS:
                raise InputError(
                    f"{self._path} is not as delad wrote it, and would be replaced. Rename it."
                )
            self._rows = {row[1]: row for row in rows if len(row) == len(COLUMNS)}
        self._rewrite()

    def add(self, outcome: Outcome) -> None:
        source, target, status, seconds, message, _ = outcome
        row = list(map(as_text, (source, target, status, f"{seconds:.2f}", message)))
        if status == "kept" and self._rows.get(row[1], row)[2] == "done":
            return
        self._rows[row[1]] = row
        with suppress(OSError):  # on a full disk, the outputs' own failures say so
            write_rows(self._path, "a", [row])

    def close(self) -> None:
        with suppress(WriteError):
            self._rewrite()

    def _rewrite(self) -> None:
        with atomic_write(self._path, overwrite=True) as scratch:
            write_rows(scratch, "w", [COLUMNS, *self._rows.values()])


def write_rows(path: Path, mode: str, rows: Iterable[list[str]]) -> None:
    """Write rows with the byte-order mark by which Excel recognises UTF-8."""
    with path.open(mode, encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(rows)


def as_text(cell: object) -> str:
    """Quote a cell that a spreadsheet would otherwise run as a formula."""
    text = str(cell)
    return f"'{text}" if text.startswith(FORMULA_SIGNS) else text
