"""The device on which the solvers compute, and the cores and memory that this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from math import ceil
from pathlib import Path, PurePosixPath

import psutil
import torch

from napari_delad.errors import InputError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MACHINE_SHARE, GPU_SHARE = 0.5, 0.8
_CPU_STANDS_IN = ContextVar("cpu_stands_in", default=False)


def choose_device(name: str) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto" or (_CPU_STANDS_IN.get() and not available[name]):
        name = next(kind for kind, present in available.items() if present)
    if not available[name]:
        raise InputError(f"torch finds no {name} device here. Set the device to 'auto' or 'cpu'.")
    return torch.device(name)


@contextmanager
def device_left_to_workers() -> Iterator[None]:
    """Let this thread calibrate on what it has, as on a login node without the workers' GPUs."""
    _CPU_STANDS_IN.set(True)
    try:
        yield
    finally:
        _CPU_STANDS_IN.set(False)  # not `reset`: a generator may be closed from another thread


def default_budget() -> float:
    """In bytes. From the memory there is, not what is free, so that a rerun tiles alike."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    per_core = _slurm("MEM_PER_CPU") * (_slurm("CPUS_ON_NODE") or 1)
    limits.append(2**20 * (_slurm("MEM_PER_NODE") or per_core))
    return float(MACHINE_SHARE * min(limit for limit in limits if limit))


def allowed_cores() -> int:
    """Count the cores that the affinity mask, a container's quota and Slurm leave this process."""
    mask: list[int] = getattr(psutil.Process(), "cpu_affinity", list)()  # macOS has none
    counts = [os.cpu_count(), len(mask), _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")]
    for folder in _cgroups("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(times := [n for name in names for n in _numbers(folder / name)]) == 2:
            counts.append(ceil(times[0] / times[1]))  # a quota, and the period that it is for
    return min(filter(None, counts), default=1)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's control groups of versions 1 and 2, and those above, which bind too."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Read a control group's file. A limit of "max" or -1 is none."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0


def gpus_for(name: str) -> list[str]:
    """Return the CUDA GPUs that the device `name` may use, as CUDA_VISIBLE_DEVICES calls them."""
    count = torch.cuda.device_count() if choose_device(name).type == "cuda" else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def gpu_budget(number: int | torch.device) -> float:
    return GPU_SHARE * float(torch.cuda.get_device_properties(number).total_memory)


def device_budget(device: torch.device, budget: float) -> float:
    return min(budget, gpu_budget(device)) if device.type == "cuda" else budget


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
