"""The error that users are meant to read."""


class InputError(ValueError):
    """An image, PSF, file or setting cannot be used; the message gives the cause and a remedy."""


class WriteError(InputError):
    """The system refused a write, as it does when the disk is full."""
