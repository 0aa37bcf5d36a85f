"""Where the engines compute."""

import torch

from napari_delad.errors import InputError


def choose_device(name: str) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    if not available[name]:
        raise InputError(f"torch finds no {name} device here. Set the device to 'auto' or 'cpu'.")
    return torch.device(name)


def release_device_memory() -> None:
    """Hand cached GPU memory back, so that napari and other programs can use it."""
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
