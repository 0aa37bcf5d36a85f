"""The progress of a batch, the outcome of each image, and the table that lists the outcomes."""

import csv
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from napari_delad.errors import InputError, WriteError, warning
from napari_delad.io.atomic import BusyError, atomic_write, locked, writing


class Outcome(NamedTuple):
    source: Path
    target: Path
    status: Literal["done", "kept", "failed"]
    """'kept' is an output that an earlier run made from the same input and recipe."""
    seconds: float = 0
    message: str = ""
    """The notes on the result, or the cause of the failure."""
    unwritable: bool = False
    busy: bool = False
    """Whether it failed only because another run was writing the output."""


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
    unwritable, busy = isinstance(error, WriteError), isinstance(error, BusyError)
    return Outcome(source, target, "failed", 0, message, unwritable, busy)


TABLE_NAME, OVERFLOW_NAME = "delad-results.csv", "delad-results-new.csv"
LOCK_WAIT_S = 30
OBJECTS_NAME, ARCHIVE_NAME = "delad-objects.csv", "delad-ecotaxa.zip"
COLUMNS = ["input", "output", "status", "seconds", "message"]
FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


class ResultsTable:
    """A CSV file with a row for each output, appended at once so that a kill loses none.

    Several batches may share it. While it cannot be written, as when Excel has it open on Windows,
    the rows go into a second file, which is merged into it as soon as a batch can.
    """

    def __init__(self, folder: Path) -> None:
        self._path, self._overflow = folder / TABLE_NAME, folder / OVERFLOW_NAME
        try:
            self._merge()
        except WriteError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            with writing(self._overflow):
                self._append(self._overflow, [])

    def warnings(self) -> list[str]:
        held = f"{self._path} is open in another program. New rows go into {OVERFLOW_NAME}."
        return [warning(held)] if self._overflow.exists() else []

    def add(self, outcome: Outcome) -> None:
        if outcome.busy:  # the batch that is writing it will give it a row
            return
        source, target, status, seconds, message, *_ = outcome
        row = list(map(as_text, (source, target, status, f"{seconds:.2f}", message)))
        # On a full disk, the outputs' own failures say so.
        with suppress(OSError, InputError), locked(self._path, LOCK_WAIT_S):
            try:
                self._append(self._overflow if self._overflow.exists() else self._path, [row])
            except PermissionError:
                self._append(self._overflow, [row])

    def close(self) -> None:
        with suppress(InputError):
            self._merge()

    @staticmethod
    def _append(path: Path, rows: list[list[str]]) -> None:
        write_rows(path, "a", rows if path.exists() else [COLUMNS, *rows])

    def _merge(self) -> None:
        """Rewrite the table from what all batches have appended, without the outdated rows."""
        with locked(self._path, LOCK_WAIT_S), writing(self._path):
            rows = _current([*_read_rows(self._path), *_read_rows(self._overflow)])
            with atomic_write(self._path, overwrite=True) as scratch:
                write_rows(scratch, "w", [COLUMNS, *rows])
            self._overflow.unlink(missing_ok=True)


def _read_rows(path: Path) -> list[list[str]]:
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            heading, *rows = list(csv.reader(file)) or [COLUMNS]
    except csv.Error as error:
        raise InputError(f"{path} could not be read: {error}") from error
    if heading != COLUMNS:
        raise InputError(f"{path} is not as delad wrote it, and would be replaced. Rename it.")
    return [row for row in rows if len(row) == len(COLUMNS)]


def _current(rows: Iterable[list[str]]) -> list[list[str]]:
    """Keep the last row of each input and output. Only one input can have made an output."""
    by_output: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        source, target, status = row[:3]
        by_input = by_output.setdefault(target, {})
        made = [name for name, earlier in by_input.items() if earlier[2] != "failed"]
        if status == "kept" and any(by_input[name][2] == "done" for name in made):
            continue  # the earlier row has its time and notes
        for name in made if status != "failed" else ():
            del by_input[name]
        by_input[source] = row
    return [row for by_input in by_output.values() for row in by_input.values()]


def write_rows(path: Path, mode: str, rows: Iterable[list[str]]) -> None:
    """Write rows with the byte-order mark by which Excel recognises UTF-8."""
    with path.open(mode, encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(rows)


def as_text(cell: object) -> str:
    """Quote a cell that a spreadsheet would otherwise run as a formula."""
    text = str(cell)
    return f"'{text}" if text.startswith(FORMULA_SIGNS) else text
