"""The errors and warnings that users are meant to read."""

WARNING = "Warning: "


class InputError(ValueError):
    """An image, PSF, file or setting cannot be used; the message gives the cause and a remedy."""


class WriteError(InputError):
    """The system refused a write, as it does when the disk is full."""


def warning(text: str) -> str:
    """Return `text` as a note that casts doubt on the result, unlike a routine one."""
    return WARNING + text


def is_warning(note: str) -> bool:
    return note.startswith(WARNING)
