"""Reach a dask cluster, or start one on this machine. Scheduling and retries are dask's."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil
from typing import Any

from napari_delad.device import MACHINE_SHARE, allowed_cores, default_budget, gpu_budget, gpus_for
from napari_delad.errors import InputError
from napari_delad.pipeline.solve import Pool
from napari_delad.settings.batch import BatchSettings

CONNECT_S = 10
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
DASK_HASH_SEED = "6640"
# A terminal sends Ctrl-C to the workers too, but it is this process that must stop them.
IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
# The workers are named 0, 1 and so on. This runs before they first touch CUDA.
TAKE_A_GPU = """
import os
def dask_setup(worker):
    gpus = {!r}
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(worker.name) % len(gpus)]
"""


@contextmanager
def connect(options: BatchSettings, device: str) -> Iterator[Pool | None]:
    """Yield the workers that `options` ask for, or None to work in this process."""
    if not options.workers and not options.scheduler:
        yield None
        return
    # Imported here so that a run in this process does not wait for it.
    from distributed import Client

    gpus = [] if options.scheduler else gpus_for(device)
    with ExitStack() as stack:
        address = options.scheduler or stack.enter_context(local_cluster(options.workers, gpus))
        try:
            client = stack.enter_context(Client(address, timeout=CONNECT_S, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"No dask scheduler answers at {address}: {error}") from error

        def size() -> int:
            return sum(client.nthreads().values())

        def budget() -> float | None:
            if options.workers:
                return local_budget(options.workers, len(gpus))
            workers = client.scheduler_info()["workers"].values()
            limits = [w["memory_limit"] / w["nthreads"] for w in workers if w["memory_limit"]]
            return float(MACHINE_SHARE * min(limits)) if limits else None

        yield Pool(client.get_executor(pure=False), size, budget)


def local_budget(workers: int, gpus: int) -> float:
    """Return a worker's share of the memory, or of its GPU's if that is less."""
    on_gpus = (gpu_budget(number) / ceil(workers / gpus) for number in range(min(gpus, workers)))
    return min([default_budget() / workers, *on_gpus])


@contextmanager
def local_cluster(workers: int, gpus: Sequence[str] = ()) -> Iterator[Any]:
    """Start worker processes on loopback, which share the cores equally and take `gpus` in turn."""
    import dask
    from distributed import LocalCluster

    # dask's own choice is one thread, and an allocator that hands every large array back at once.
    threads = str(max(allowed_cores() // max(workers, 1), 1))
    variables = dict.fromkeys(THREAD_VARIABLES, threads) | {"PYTHONHASHSEED": DASK_HASH_SEED}
    # dask passes a variable to a worker by setting it in this process, unless it is set already.
    added = {name: value for name, value in variables.items() if name not in os.environ}

    def remove_added() -> None:
        for name, value in added.items():
            if os.environ.get(name) == value:
                del os.environ[name]

    try:
        with (
            dask.config.set({"distributed.nanny.pre-spawn-environ": variables}),
            LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                memory_limit=0,
                preload=[IGNORE_CTRL_C, *([TAKE_A_GPU.format(list(gpus))] if gpus else [])],
                silence_logs=logging.CRITICAL,
            ) as cluster,
        ):
            remove_added()
            yield cluster
    finally:
        remove_added()  # dask sets them again to replace a worker that died
