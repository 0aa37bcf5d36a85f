"""The errors and warnings that users are meant to read."""

WARNING = "Warning: "


class InputError(ValueError):
    """An image, PSF, file or setting cannot be used; the message gives the cause and a remedy."""


class WriteError(InputError):
    """The system refused a write, as it does when the disk is full."""


def warning(text: str) -> str:
    """Mark `text` as a note that says the result may be wrong, unlike a routine note."""
    return WARNING + text


def is_warning(note: str) -> bool:
    return note.startswith(WARNING)
