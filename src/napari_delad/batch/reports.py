"""What a batch tells of itself."""

import logging
from pathlib import Path
from typing import Literal, NamedTuple

from napari_delad.errors import InputError, WriteError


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
