"""The device on which the solvers compute, and its memory."""

from pathlib import Path

import psutil
import torch

from napari_delad.errors import InputError

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
MACHINE_SHARE, GPU_SHARE = 0.5, 0.8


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


def default_budget() -> float:
    """In bytes. From the memory there is, not what is free, so that a rerun tiles alike."""
    total = psutil.virtual_memory().total
    if CONTAINER_LIMIT.exists() and (limit := CONTAINER_LIMIT.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return float(MACHINE_SHARE * total)


def device_budget(device: torch.device, budget: float) -> float:
    if device.type == "cuda":
        return min(budget, GPU_SHARE * float(torch.cuda.get_device_properties(device).total_memory))
    return budget


def ran_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own; the others, and the FFTs, say so in words."""
    words = ("out of memory", "allocate memory", "not enough memory", "alloc_failed")
    said = isinstance(error, RuntimeError) and any(w in str(error).lower() for w in words)
    return said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def release_device_memory() -> None:
    """Hand cached GPU memory back, so that napari and other programs can use it."""
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
